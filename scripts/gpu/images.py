"""Checks and times the whole vision model of Qwen3.5-9B, in front of a few layers of its text model.

The node may lack Pillow and torchvision. So the PNG files are written here, in sizes that need no resizing.
"""

from __future__ import annotations

import base64
import random
import statistics
import struct
import time
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from gpu.agreement import require_equal
from gpu.client import CheckError, Run, Session, encode, logprobs_of
from gpu.node import Node, say
from gpu.shapes import Config, random_tokens
from gpu.values import Outcome, compare
from gpu.weights import random_model, torch_device, transformers_config

PATCH, MERGE, FRAMES = 16, 2, 2
IMAGE_TOKEN = 0
TEXT_TOKENS = 100  # before and after each image
SAMPLES = 3


@dataclass(frozen=True)
class Picture:
    """Diagonal stripes of random colours, which compress well: row y is the strip from its pixel y on."""

    height: int
    width: int
    strip: bytes

    @staticmethod
    def draw(rng: random.Random, height: int, width: int) -> Picture:
        return Picture(height, width, b"".join(rng.randbytes(3) * rng.randint(1, 40) for _ in range(height + width)))

    @property
    def tokens(self) -> int:
        return self.height * self.width // (PATCH * MERGE) ** 2

    def rows(self) -> list[bytes]:
        return [self.strip[3 * y : 3 * (y + self.width)] for y in range(self.height)]

    def png(self) -> bytes:
        header = struct.pack(">2I5B", self.width, self.height, 8, 2, 0, 0, 0)  # 8 bits each of red, green and blue
        unfiltered = b"".join(b"\0" + row for row in self.rows())
        parts = [b"IHDR" + header, b"IDAT" + zlib.compress(unfiltered), b"IEND"]
        framed = (struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts)
        return b"\x89PNG\r\n\x1a\n" + b"".join(framed)

    def patches(self) -> torch.Tensor:
        """Returns what the published processor makes of the picture."""
        pixels = torch.frombuffer(bytearray().join(self.rows()), dtype=torch.uint8) / 127.5 - 1
        squares = pixels.view(-1, MERGE, PATCH, self.width // (MERGE * PATCH), MERGE, PATCH, 3)
        patches = squares.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, PATCH * PATCH)
        return patches.expand(-1, -1, FRAMES, -1).flatten(1)


Parts = list[list[int] | Picture]


def text(rng: random.Random, config: Config, count: int) -> list[int]:
    return [max(token, IMAGE_TOKEN + 1) for token in random_tokens(rng, config["text_config"], count)]


def tokens_of(parts: Parts) -> list[int]:
    return [token for part in parts for token in (part if isinstance(part, list) else [IMAGE_TOKEN] * part.tokens)]


def model_input(parts: Parts) -> dict[str, Any]:
    chunks = [
        {"type": "encoded_text", "tokens": part}
        if isinstance(part, list)
        else {"type": "image", "format": "png", "data": base64.b64encode(part.png()).decode()}
        for part in parts
    ]
    return {"chunks": chunks}


def forward_request(run: Run, parts: Parts, last_target: int = IMAGE_TOKEN) -> bytes:
    targets = [*tokens_of(parts)[1:], last_target]
    inputs = {
        "target_tokens": {"data": targets, "dtype": "int64"},
        "weights": {"data": [0.0] * len(targets), "dtype": "float32"},
    }
    datum = {"model_input": model_input(parts), "loss_fn_inputs": inputs}
    return run.request(forward_input={"data": [datum], "loss_fn": "cross_entropy"})


def forward(session: Session, request: bytes) -> list[float]:
    return logprobs_of(session.wait(session.call("forward", request)))[0]


def check_sampler(run: Run, prompt: Parts, length: int) -> None:
    """A new run's adapter changes nothing, so the base model stands for it."""
    session, settings = run.session, {"max_tokens": length, "seed": 1, "stop": []}
    request = encode(
        sampling_session_id=session.base_sampler(),
        prompt=model_input(prompt),
        num_samples=SAMPLES,
        sampling_params=settings,
    )
    samples = session.wait(session.call("asample", request))["sequences"]
    requests = (forward_request(run, [*prompt, each["tokens"][:-1]], each["tokens"][-1]) for each in samples)
    scored = [forward(session, each)[-length:] for each in requests]
    require_equal("sampler and trainer after images", [each["logprobs"] for each in samples], scored)


def time_forward(run: Run, parts: Parts) -> float:
    request = forward_request(run, parts)
    start = time.perf_counter()
    forward(run.session, request)
    return time.perf_counter() - start


def say_times(run: Run, rng: random.Random, config: Config, node: Node) -> None:
    """Each round has a new picture, and the first is not counted. The difference includes decoding the file."""
    for side in node.sizes.timed_images:
        pictures = [Picture.draw(rng, side, side) for _ in range(1 + node.sizes.rounds)]
        extra = [time_forward(run, [each]) - time_forward(run, [text(rng, config, each.tokens)]) for each in pictures]
        milliseconds = 1000 * statistics.median(extra[1:])
        say(f"{side} x {side} pixels, {(side // PATCH) ** 2:,} patches: {milliseconds:,.1f} ms more than as much text")


def in_pytorch(config: Config, parts: Parts, dtype: torch.dtype, device: str) -> Outcome:
    model = random_model(transformers_config(config), dtype, device, attn_implementation="sdpa")
    pictures = [part for part in parts if isinstance(part, Picture)]
    tokens = torch.tensor([tokens_of(parts)], device=device)
    with torch.no_grad():
        logits = model(
            tokens,
            pixel_values=torch.cat([each.patches() for each in pictures]).to(device),
            image_grid_thw=torch.tensor([[1, each.height // PATCH, each.width // PATCH] for each in pictures]).to(
                device
            ),
            mm_token_type_ids=(tokens == IMAGE_TOKEN).int(),
            use_cache=False,
        ).logits[0, :-1]
    return Outcome(-torch.nn.functional.cross_entropy(logits.float(), tokens[0, 1:], reduction="none").cpu(), {})


def check(node: Node) -> None:
    config, device, rng = (
        node.sizes.vision_config() | {"image_token_id": IMAGE_TOKEN},
        torch_device(node),
        random.Random(1),
    )
    torch.backends.cudnn.enabled = False  # it would round the fp32 inputs of a convolution to TF32
    parts: Parts = [text(rng, config, TEXT_TOKENS)]
    for height, width in node.sizes.checked_images:
        parts += [Picture.draw(rng, height, width), text(rng, config, TEXT_TOKENS)]
    with node.serve(config) as session:  # all before PyTorch takes any of the GPU's memory
        run = Run(session)
        ours = Outcome(torch.tensor(forward(session, forward_request(run, parts))[:-1]), {})
        check_sampler(run, parts, node.sizes.new_tokens)
        say_times(run, rng, config, node)
    truth, peer = (in_pytorch(config, parts, each, device) for each in (torch.float32, torch.bfloat16))
    if compare(ours, truth, peer):
        raise CheckError("the logprobs are more than twice as far from fp32 as those of PyTorch in bf16")
