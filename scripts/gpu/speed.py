"""Training steps on one GPU, beside PyTorch + PEFT in bf16. They take turns at its memory, so tinkerd goes first."""

from __future__ import annotations

import functools
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from benchmarks import pytorch_peer, workloads
from benchmarks.measure import medians, report, timed
from benchmarks.models import write_random
from benchmarks.workloads import Example
from gpu.node import Node

QWEN3_8B = {
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
}
TOY = {
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": workloads.LAST_TOKEN,
}
SEQUENCE = 2048


def measure(step: Callable[[list[Example]], None], toy: bool) -> dict[str, float]:
    """Tokens a second."""
    makers = {
        "dense": lambda seed: workloads.sequences(seed, 8, 16 if toy else SEQUENCE),
        "group": lambda seed: workloads.group(random.Random(seed)),
    }

    def one_round(name: str, seed: int) -> float:
        examples = makers[name](seed)
        return timed(lambda: step(examples)) / sum(example.length for example in examples)

    seconds = medians({name: functools.partial(one_round, name) for name in makers}, 1 if toy else 3)
    return {name: 1 / each for name, each in seconds.items()}


def compare(node: Node, toy: bool) -> None:
    with tempfile.TemporaryDirectory() as name, torch.device(node.device):
        model = write_random(transformers.Qwen3Config(**(TOY if toy else QWEN3_8B)), Path(name))
        torch.cuda.empty_cache()
        with node.serve(model, 1) as client:

            def step(examples: list[Example]) -> None:
                client.backward(examples)
                client.step()

            ours = measure(step, toy)
        theirs = measure(pytorch_peer.Peer(name, "bf16", SEQUENCE).step, toy)
    for workload, rate in ours.items():
        report(
            f"{workload}: tinkerd {rate:.0f} tokens/s, PyTorch + PEFT {theirs[workload]:.0f}",
            f"{rate / theirs[workload]:.2f}x",
        )
