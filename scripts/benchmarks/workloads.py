"""What every contender is asked to do. Each round has fresh random tokens, so no cache can help."""

from __future__ import annotations

import random
from dataclasses import dataclass

import tinker

LORA_RANK = 32
FIRST_TOKEN, LAST_TOKEN = 100, 49_000


@dataclass(frozen=True)
class Example:
    tokens: list[int]  # one more than the model reads
    weights: list[float]


def dense(seed: int) -> list[Example]:
    """8 sequences of 256 tokens, all weighted."""
    rng = random.Random(seed)
    return [Example([rng.randrange(FIRST_TOKEN, LAST_TOKEN) for _ in range(257)], [1.0] * 256) for _ in range(8)]


def token_count(examples: list[Example]) -> int:
    return sum(len(example.weights) for example in examples)


def as_datums(examples: list[Example]) -> list[tinker.Datum]:
    return [
        tinker.Datum(
            model_input=tinker.ModelInput.from_ints(example.tokens[:-1]),
            loss_fn_inputs={
                "target_tokens": tinker.TensorData(data=example.tokens[1:], dtype="int64"),
                "weights": tinker.TensorData(data=example.weights, dtype="float32"),
            },
        )
        for example in examples
    ]
