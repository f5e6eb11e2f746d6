"""The work that every compared system does. Each round has fresh random tokens, so no cache can help."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

LORA_RANK = 32
FIRST_TOKEN, LAST_TOKEN = 100, 49_000
PROMPT_TOKENS, NEW_TOKENS = 128, 64  # of a sample
OLD_LOGPROB = -12.0  # about that of a random token


@dataclass(frozen=True)
class Example:
    tokens: list[int]  # one more than the model reads
    unweighted: int = 0  # leading positions without a loss
    advantage: float | None = None  # for importance_sampling

    @property
    def length(self) -> int:
        return len(self.tokens) - 1

    @property
    def loss(self) -> Literal["cross_entropy", "importance_sampling"]:
        return "cross_entropy" if self.advantage is None else "importance_sampling"

    def loss_inputs(self) -> dict[str, list[float]]:
        mask = [0.0] * self.unweighted + [1.0] * (self.length - self.unweighted)
        if self.advantage is None:
            return {"weights": mask}
        return {"advantages": [self.advantage * each for each in mask], "logprobs": [OLD_LOGPROB] * len(mask)}


def random_tokens(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(FIRST_TOKEN, LAST_TOKEN) for _ in range(count)]


def sequences(seed: int, count: int, length: int) -> list[Example]:
    rng = random.Random(seed)
    return [Example(random_tokens(rng, length + 1)) for _ in range(count)]


def dense(rng: random.Random) -> list[Example]:
    return [Example(random_tokens(rng, 257)) for _ in range(8)]


def ragged(rng: random.Random) -> list[Example]:
    return [Example(random_tokens(rng, length + 1), length // 2) for length in range(32, 273, 16)]


def group(rng: random.Random) -> list[Example]:
    prompts = [random_tokens(rng, 192) for _ in range(2)]
    return [Example(prompt + random_tokens(rng, 65), 192, rng.gauss(0, 1)) for prompt in prompts for _ in range(8)]


def long(rng: random.Random) -> list[Example]:
    return [Example(random_tokens(rng, 4097))]


WORKLOADS: dict[str, Callable[[random.Random], list[Example]]] = {
    workload.__name__: workload for workload in (dense, ragged, group, long)
}


def make(name: str, seed: int) -> list[Example]:
    return WORKLOADS[name](random.Random(seed))


def token_count(name: str) -> int:
    return sum(example.length for example in make(name, 0))


def prompt(seed: int) -> list[int]:
    return random_tokens(random.Random(seed), PROMPT_TOKENS)
