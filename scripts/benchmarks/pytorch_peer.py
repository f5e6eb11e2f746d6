"""PyTorch + PEFT at its best.

It has sdpa, tcmalloc, fused AdamW, micro-batches of 512 tokens sorted by length, and logits only where there is a loss.

usage: python -m benchmarks.pytorch_peer MODEL eager|compiled|shared-prompt|bf16
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Iterator, Sequence

import peft
import torch
import transformers

from benchmarks import workloads
from benchmarks.measure import timed
from benchmarks.workloads import Example

MICRO_BATCH = 512

# The linear layers that have no LoRA factors in tinkerd.
FROZEN = r".*\.(\w*hyper_connection\w*|ple|indexer|(q|kv)_b_proj|in_proj_[ab]|shared_expert_gate)(\..*)?"


def micro_batches(examples: list[Example], tokens: int) -> Iterator[list[Example]]:
    batch: list[Example] = []
    for example in sorted(examples, key=lambda example: example.length):
        if batch and (len(batch) + 1) * example.length > tokens:
            yield batch
            batch = []
        batch.append(example)
    yield batch


class Peer:
    def __init__(self, name: str, variant: str, micro_batch: int = MICRO_BATCH) -> None:
        self.micro_batch = micro_batch
        dtype = torch.bfloat16 if variant == "bf16" else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)  # with sdpa if the family has it
        experts = [name for name, each in model.named_parameters() if ".experts." in name and each.ndim == 3]
        lora = peft.LoraConfig(
            r=workloads.LORA_RANK,
            lora_alpha=32,
            target_modules="all-linear",
            exclude_modules=FROZEN,
            target_parameters=experts or None,
        )
        if model.config.model_type == "nemotron_h":
            # PEFT refuses Mamba's out_proj by this name, for a fused kernel that is not used outside training mode.
            model.config.model_type = ""
        peft.get_peft_model(model, lora)
        self.body, self.head, self.variant = model.model, model.lm_head, variant
        self.optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
        self.loss = self.plain_loss
        if variant == "compiled":
            for layer in self.body.layers:
                layer.compile()
            self.loss = torch.compile(self.plain_loss)

    def plain_loss(self, hidden: torch.Tensor, targets: torch.Tensor, advantages: torch.Tensor | None) -> torch.Tensor:
        losses = torch.nn.functional.cross_entropy(self.head(hidden).float(), targets, reduction="none")
        return (losses if advantages is None else -(-losses - workloads.OLD_LOGPROB).exp() * advantages).sum()

    def backward(self, hidden: torch.Tensor, batch: Sequence[Example], offset: int = 0) -> float:
        """Returns the loss. `hidden` starts at position `offset` of each example."""
        rows = torch.cat(
            [hidden[row, each.unweighted - offset : each.length - offset] for row, each in enumerate(batch)]
        )
        targets = torch.tensor([token for each in batch for token in each.tokens[each.unweighted + 1 :]])
        weighted = [each.advantage for each in batch for _ in range(each.unweighted, each.length)]
        advantages = None if batch[0].advantage is None else torch.tensor(weighted)
        gradients, total = [], 0.0
        for start in range(0, len(rows), self.micro_batch):
            part = slice(start, start + self.micro_batch)
            chunk = rows[part].detach().requires_grad_()
            loss = self.loss(chunk, targets[part], None if advantages is None else advantages[part])
            gradients.append(torch.autograd.grad(loss, chunk)[0])
            total += loss.item()
        torch.autograd.backward(rows, torch.cat(gradients))
        return total

    def backward_padded(self, batch: list[Example]) -> None:
        """Padding at the end needs no mask."""
        tokens = torch.tensor([each.tokens[:-1] + [0] * (batch[-1].length - each.length) for each in batch])
        self.backward(self.body(tokens, use_cache=False).last_hidden_state, batch)

    def backward_shared(self, batch: list[Example]) -> None:
        shared = batch[0].unweighted
        cache = self.body(torch.tensor([batch[0].tokens[:shared]]), use_cache=True).past_key_values
        cache.batch_repeat_interleave(len(batch))
        tokens = torch.tensor([each.tokens[shared:-1] for each in batch])
        self.backward(self.body(tokens, past_key_values=cache).last_hidden_state, batch, shared)

    def step(self, examples: list[Example]) -> None:
        if self.variant == "shared-prompt":
            for _, batch in itertools.groupby(examples, lambda each: each.tokens[: each.unweighted]):
                self.backward_shared(list(batch))
        else:
            for micro_batch in micro_batches(examples, self.micro_batch):
                self.backward_padded(micro_batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.head.weight.is_cuda:
            torch.cuda.synchronize()


def main() -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    transformers.logging.disable_progress_bar()
    peer = Peer(sys.argv[1], sys.argv[2])
    for line in sys.stdin:
        name, seed = line.split()
        print(timed(functools.partial(peer.step, workloads.make(name, int(seed)))), flush=True)


if __name__ == "__main__":
    main()
