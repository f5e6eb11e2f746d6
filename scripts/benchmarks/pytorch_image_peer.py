"""PyTorch + PEFT at its best, with images. It prints each step's seconds and loss.

It has all that pytorch_peer.py has, and the vision model runs without gradients. Decoding, transformers' processor and
the positions are left out of its time, as if a data loader had prepared them on other cores.

usage: python -m benchmarks.pytorch_image_peer MODEL eager|compiled|bf16 nothing|image|prompt
The last word says what the datums of a group share, so that it is computed only once.
"""

from __future__ import annotations

import io
import os
import sys
import time
from dataclasses import dataclass

import torch
import transformers
from PIL import Image
from transformers.models.qwen3_5 import modeling_qwen3_5

from benchmarks import image_workloads
from benchmarks.image_workloads import IMAGE_END, IMAGE_START, PROMPT_TOKENS, ImageExample
from benchmarks.pytorch_peer import Peer

MICRO_BATCH_DATUMS = 2  # about 512 tokens


@dataclass(frozen=True)
class Loaded:
    """What a data loader makes of examples that all have one length."""

    examples: list[ImageExample]
    tokens: torch.Tensor  # [examples, length]
    positions: torch.Tensor  # [3, examples, length]
    patches: torch.Tensor  # [examples, patches, values]
    grids: torch.Tensor  # [examples, 3]


def causal_convolution(
    inputs: torch.Tensor, weight: torch.Tensor, _bias: None, activation: str, **_: object
) -> torch.Tensor:
    """Gated DeltaNet's convolution of [examples, channels, length], as a sum of shifted rows. On a CPU that takes half
    the time of transformers' conv1d."""
    length, width = inputs.shape[2], weight.shape[1]
    rows = torch.nn.functional.pad(inputs.transpose(1, 2), (0, 0, width - 1, 0))
    total = sum(rows[:, shift : shift + length] * tap for shift, tap in enumerate(weight.T.contiguous()))
    outputs: torch.Tensor = transformers.activations.ACT2FN[activation](total)
    return outputs.transpose(1, 2)


class ImagePeer(Peer):
    def __init__(self, name: str, variant: str, shared: str) -> None:
        super().__init__(name, variant)  # which loads the text model alone
        self.shared = shared
        self.processor = transformers.AutoImageProcessor.from_pretrained(name)
        self.multimodal = transformers.AutoModel.from_pretrained(name, dtype=self.head.weight.dtype)
        del self.multimodal.language_model
        self.vision = self.multimodal.visual

        modeling_qwen3_5.causal_conv1d_fn = causal_convolution
        # This convolution's kernel is a whole patch, so it is a matrix product, which a CPU computes much faster.
        convolution = self.vision.patch_embed.proj
        self.vision.patch_embed.forward = lambda patches: torch.nn.functional.linear(
            patches, convolution.weight.flatten(1), convolution.bias
        )
        if variant == "compiled":
            for block in self.vision.blocks:
                block.compile()

    def load(self, examples: list[ImageExample]) -> Loaded:
        processed = self.processor([Image.open(io.BytesIO(each.jpeg)) for each in examples], return_tensors="pt")
        tokens = torch.tensor([each.tokens[:-1] for each in examples])
        is_image = torch.zeros_like(tokens)
        is_image[:, IMAGE_START:IMAGE_END] = 1
        positions, _ = self.multimodal.get_rope_index(tokens, is_image, processed.image_grid_thw)
        patches = processed.pixel_values.unflatten(0, (len(examples), -1)).to(self.vision.dtype)
        return Loaded(examples, tokens, positions, patches, processed.image_grid_thw)

    @torch.no_grad()
    def embed(self, data: Loaded) -> torch.Tensor:
        embedded: torch.Tensor = self.body.embed_tokens(data.tokens)
        images = len(embedded) if self.shared == "nothing" else 1
        encodings = [self.vision(data.patches[i], data.grids[i : i + 1]).pooler_output for i in range(images)]
        embedded[:, IMAGE_START:IMAGE_END] = torch.stack(encodings)
        return embedded

    def backward_whole(self, data: Loaded, embedded: torch.Tensor) -> float:
        loss = 0.0
        for start in range(0, len(embedded), MICRO_BATCH_DATUMS):
            part = slice(start, start + MICRO_BATCH_DATUMS)
            output = self.body(inputs_embeds=embedded[part], position_ids=data.positions[:, part], use_cache=False)
            loss += self.backward(output.last_hidden_state, data.examples[part])
        return loss

    def backward_prompt_once(self, data: Loaded, embedded: torch.Tensor) -> float:
        prompt, rest = slice(PROMPT_TOKENS), slice(PROMPT_TOKENS, None)
        cache = transformers.DynamicCache(config=self.body.config)
        self.body(inputs_embeds=embedded[:1, prompt], position_ids=data.positions[:, :1, prompt], cache=cache)
        cache.reorder_cache(torch.zeros(len(embedded), dtype=torch.long))  # a copy for each completion
        cache.update_recurrent_state = lambda *_: None  # or it would overwrite states that the backward pass needs
        output = self.body(inputs_embeds=embedded[:, rest], position_ids=data.positions[:, :, rest], cache=cache)
        return self.backward(output.last_hidden_state, data.examples, PROMPT_TOKENS)

    def step_on(self, data: Loaded) -> float:
        """Returns the loss."""
        backward = self.backward_prompt_once if self.shared == "prompt" else self.backward_whole
        loss = backward(data, self.embed(data))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


def main() -> None:
    torch.set_flush_denormal(True)  # Gated DeltaNet's decays underflow, and denormal numbers are slow
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch._dynamo.config.automatic_dynamic_shapes = False  # or the vision model's shapes would make the text's dynamic
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # rather than fall back to eager, and be called compiled
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it would recommend kernels that need a GPU
    peer = ImagePeer(*sys.argv[1:])
    for line in sys.stdin:
        name, seed = line.split()
        data = peer.load(image_workloads.make(name, int(seed)))
        start = time.perf_counter()
        loss = peer.step_on(data)
        print(time.perf_counter() - start, loss, flush=True)


if __name__ == "__main__":
    main()
