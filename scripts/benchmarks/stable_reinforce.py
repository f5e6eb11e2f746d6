"""What stable_reinforce costs: sampling with and without records, and a step with it and with importance_sampling."""

from __future__ import annotations

import functools
import statistics
from typing import Any

import numpy as np
import tinker
from numpy.typing import NDArray
from tinker.types import PromptProvenanceSpan, SampledProvenanceSpan

from benchmarks import workloads
from benchmarks.client import training_on
from benchmarks.measure import Round, Setting, interleave, report, timed
from lib.server import Server

PROMPT_TOKENS = 16  # few, since only sampled tokens have a cost to show
COMPLETIONS = 16
ROUNDS_EACH = 4  # for each of --rounds, since the differences are smaller than the noise of one round


def sample(sampler: tinker.SamplingClient, count: int, seed: int) -> list[tinker.SampledSequence]:
    prompt = tinker.ModelInput.from_ints(workloads.prompt(seed)[:PROMPT_TOKENS])
    settings = tinker.SamplingParams(max_tokens=workloads.NEW_TOKENS, stop=[], seed=seed)
    return list(sampler.sample(prompt, count, settings).result().sequences)


def sampling_round(sampler: tinker.SamplingClient, count: int) -> Round:
    return lambda seed: timed(lambda: sample(sampler, count, seed))


def as_datum(prompt: list[int], sequence: tinker.SampledSequence, advantage: float) -> tinker.Datum:
    assert sequence.logprobs and sequence.sequence_id
    tokens, padding, count = prompt + sequence.tokens, [0.0] * (len(prompt) - 1), len(sequence.tokens)
    tensors: dict[str, NDArray[Any]] = {
        "target_tokens": np.array(tokens[1:], np.int64),
        "logprobs": np.array(padding + sequence.logprobs, np.float32),
        "advantages": np.array(padding + [advantage] * count, np.float32),
    }
    inputs = {name: tinker.TensorData.from_numpy(values) for name, values in tensors.items()}
    in_prompt = functools.partial(PromptProvenanceSpan, sequence_id=sequence.sequence_id)
    sampled = functools.partial(SampledProvenanceSpan, sequence_id=sequence.sequence_id)
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs).with_provenance(
        [in_prompt(length=len(prompt)), sampled(length=count - 1)],
        [in_prompt(offset=1, length=len(padding)), sampled(length=count)],
    )


def report_cost(what: str, tokens: int, plain: Round, costly: Round, rounds: int) -> None:
    seconds = interleave({"plain": plain, "costly": costly}, rounds)
    ratios = [right / left - 1 for left, right in zip(seconds["plain"], seconds["costly"], strict=True)]
    rates = " and ".join(f"{tokens / statistics.mean(each):.1f}" for each in seconds.values())
    error = statistics.stdev(ratios) / rounds**0.5
    report(what, f"{statistics.mean(ratios):+.1%} time (standard error {error:.1%}); {rates} tokens/s")


def cost(setting: Setting) -> None:
    rounds = ROUNDS_EACH * setting.rounds
    with training_on(Server(setting.model, setting.new_folder())) as trainer:
        client = trainer.client
        trainer.step(workloads.sequences(0, 1, 8))
        plain = client.save_weights_and_get_sampling_client().result()
        recording = client.save_weights_and_get_sampling_client(record_stability_info=True).result()
        for count in (1, COMPLETIONS):
            systems = sampling_round(plain, count), sampling_round(recording, count)
            report_cost(f"recording, {count} completion(s) at a time", count * workloads.NEW_TOKENS, *systems, rounds)

        prompt = workloads.prompt(0)[:PROMPT_TOKENS]
        data = [as_datum(prompt, each, index - 7.5) for index, each in enumerate(sample(recording, COMPLETIONS, 0))]

        def step(loss: tinker.types.LossFnType) -> None:
            trained = client.forward_backward(data, loss)
            client.optim_step(tinker.AdamParams(learning_rate=1e-6)).result()
            trained.result()

        report_cost(
            "a step with stable_reinforce, against importance_sampling",
            sum(each.model_input.length for each in data),
            lambda _: timed(lambda: step("importance_sampling")),
            lambda _: timed(lambda: step("stable_reinforce")),
            rounds,
        )
