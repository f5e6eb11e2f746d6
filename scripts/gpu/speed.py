"""How fast tinkerd trains and decodes on one GPU, as a client sees it. A slow result is not a failure."""

from __future__ import annotations

import itertools
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.workloads import Example
from gpu.agreement import require_equal
from gpu.client import Run, Session, batch_input, logprobs_of, sample_request
from gpu.node import Node, say
from gpu.shapes import Config, Sizes, random_tokens

KV_PAGE = 32
SUBMITTING_THREADS = 8

Workload = Callable[[random.Random, Config, Sizes], list[Example]]
Step = Callable[[list[Example]], float]  # trains on the examples, and returns the seconds that it took


def supervised(rng: random.Random, config: Config, sizes: Sizes) -> list[Example]:
    return [Example(random_tokens(rng, config, sizes.sequence + 1)) for _ in range(sizes.batch)]


def rl_group(rng: random.Random, config: Config, sizes: Sizes) -> list[Example]:
    """The first half of each sequence is a prompt that they share, and has no loss."""
    half = sizes.sequence // 2
    prompt = random_tokens(rng, config, half)
    return [Example(prompt + random_tokens(rng, config, half + 1), half, rng.gauss(0, 1)) for _ in range(sizes.batch)]


def long_datum(rng: random.Random, config: Config, sizes: Sizes) -> list[Example]:
    return [Example(random_tokens(rng, config, sizes.long_datum + 1))]


WORKLOADS: dict[str, dict[str, Workload]] = {
    "8b": {"supervised": supervised, "RL group": rl_group},
    "30b": {"supervised": supervised},
    "9b": {"supervised": supervised, "long datum": long_datum},
}


def say_training_rates(step: Step, model: str, sizes: Sizes, variant: str = "") -> None:
    """Each round has fresh tokens, and the first is not counted. Tokens count as submitted, shared or not."""
    for name, workload in WORKLOADS[model].items():
        batches = [workload(random.Random(seed), sizes.config(model), sizes) for seed in range(1 + sizes.rounds)]
        seconds = statistics.median([step(each) for each in batches][1:])
        count, length = len(batches[0]), batches[0][0].length
        say(f"{name}, {count} x {length:,}{variant}: {count * length / seconds:,.0f} tokens/s")


def say_step_time(seconds: float, count: int, sizes: Sizes, variant: str = "") -> None:
    say(f"{count} sequence(s) at {sizes.context:,} tokens{variant}: {1000 * seconds:,.2f} ms a step")


def training_step(run: Run, examples: list[Example]) -> float:
    """The optimizer's step is sent without waiting for the gradient, as the cookbook's loops do."""
    requests = {
        "forward_backward": run.request(forward_backward_input=batch_input(examples)),
        "optim_step": run.request(adam_params={"learning_rate": 1e-5}),
    }
    start = time.perf_counter()
    futures = [*itertools.starmap(run.session.call, requests.items())]
    trained, _ = map(run.session.wait, futures)
    seconds = time.perf_counter() - start
    logprobs_of(trained)  # it refuses any that are not finite
    return seconds


def train(node: Node, model: str) -> None:
    with node.serve(node.sizes.config(model)) as session:
        say_training_rates(partial(training_step, Run(session, train_unembed=False)), model, node.sizes)


def time_sampling(session: Session, sampler: str, prompts: list[list[int]], length: int) -> float:
    requests = [sample_request(sampler, prompt, 1, length) for prompt in prompts]
    with ThreadPoolExecutor(SUBMITTING_THREADS) as threads:
        start = time.perf_counter()
        for future in [*threads.map(partial(session.call, "asample"), requests)]:
            session.wait(future)
        return time.perf_counter() - start


def decode(node: Node, model: str) -> None:
    """A step's time is the difference between sampling twice as many tokens and once as many, which leaves out the
    start, when requests still arrive, and the end. Each sequence has a prompt of its own, or they would share pages.
    All of a prompt but its last token is whole pages, so that the prefix cache holds it from the first round on."""
    sizes, config, rng = node.sizes, node.sizes.config(model), random.Random(1)
    length = (sizes.context - 3 * sizes.steps // 2) // KV_PAGE * KV_PAGE + 1
    prompts = [random_tokens(rng, config, length) for _ in range(sizes.decode_batch)]
    with node.serve(config) as session:
        run = Run(session, train_unembed=False).train([Example(prompts[0])])
        sampler = run.sampler()
        for count in (1, sizes.decode_batch):
            sample = partial(time_sampling, session, sampler, prompts[:count])
            sample(1)
            differences = [sample(2 * sizes.steps) - sample(sizes.steps) for _ in range(1 + sizes.rounds)]
            say_step_time(statistics.median(differences[1:]) / sizes.steps, count, sizes)

        (drawn,) = session.wait(session.call("asample", sample_request(sampler, prompts[0], 1, sizes.steps)))[
            "sequences"
        ]
        (scored,) = run.forward([Example(prompts[0] + drawn["tokens"])])
        require_equal("sampler and trainer at full depth", [drawn["logprobs"]], [scored[length - 1 :]])
