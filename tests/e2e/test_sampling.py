"""Sampling: its agreement with the trainer, its distribution, and where it stops."""

import time

import numpy as np
import pytest
import tinker
import tokenizers
import torch

from support.agreement import assert_sampler_agrees_with_trainer
from support.data import assert_close, random_data, random_tokens, same_bits
from support.models import END_TOKEN, FAMILIES
from support.raw import Raw
from support.reference import Reference
from support.runs import Run, sample

PROMPT = random_tokens(0, 12)


def base_sampler(server):
    return server.client().create_sampling_client(base_model=server.model).result()


def tokens_of(samples):
    return [each.tokens for each in samples]


@pytest.mark.parametrize("name", [*FAMILIES, "wide"])
def test_sampled_logprobs_equal_the_trainers_exactly(shared, name):
    assert_sampler_agrees_with_trainer(shared(name))


def test_sampled_logprobs_equal_the_trainers_on_two_replicas(shared):
    assert_sampler_agrees_with_trainer(shared(ranks=3))


def test_sampled_logprobs_equal_the_trainers_when_sequences_are_evicted(shared):
    assert_sampler_agrees_with_trainer(shared("llama", "--kv-cache-memory", "500K"))


def test_a_sequence_that_the_cache_cannot_hold_fails_alone(shared):
    sampler = base_sampler(shared("llama", "--kv-cache-memory", "50K"))
    with pytest.raises(tinker.RequestFailedError, match="--kv-cache-memory"):
        sample(sampler, PROMPT, max_tokens=100, stop=[])
    assert [len(each.tokens) for each in sample(sampler, PROMPT, 5, max_tokens=20, stop=[])] == [20] * 5


@pytest.mark.parametrize(
    "parameters",
    [{}, {"temperature": 0.5}, {"top_k": 4}, {"top_p": 0.3}, {"temperature": 2.0, "top_k": 30, "top_p": 0.5}],
    ids=str,
)
def test_draws_follow_the_distribution_that_was_asked_for(shared, parameters):
    run = Run(shared()).train(1)
    with torch.no_grad():
        logprobs = Reference(shared().model, run.checkpoint().weights).distribution(PROMPT)[-1].double().numpy()
    order = np.argsort(-logprobs)[: parameters.get("top_k")]
    weights = np.exp(logprobs[order] / parameters.get("temperature", 1))
    kept = (np.cumsum(weights) - weights) / weights.sum() < parameters.get("top_p", 1)
    expected = np.zeros(len(logprobs))
    expected[order[kept]] = weights[kept] / weights[kept].sum()

    count = 4000
    samples = sample(run.sampler(), PROMPT, count, max_tokens=1, seed=0, **parameters)
    drawn = [each.tokens[0] for each in samples]
    observed = np.bincount(drawn, minlength=len(expected))
    assert not observed[expected == 0].any()
    assert observed[expected * count > 20].all()
    assert np.all(np.abs(observed - count * expected) <= 5 * np.sqrt(count * expected) + 1)
    assert_close([each.logprobs[0] for each in samples], logprobs[drawn], 1e-4, "logprobs, which ignore the cuts")


def test_every_way_of_asking_for_the_likeliest_text_gives_it(shared):
    run = Run(shared()).train(1)
    reference, expected = Reference(shared().model, run.checkpoint().weights), []
    for _ in range(12):
        expected.append(int(reference.distribution(PROMPT + expected)[-1].argmax()))
    sampler = run.sampler()
    for parameters in (
        {"temperature": 0},
        {"top_k": 1},
        {"temperature": 1e-8},
        {"temperature": 1e-300},
        {"top_p": 1e-300},
    ):
        samples = sample(sampler, PROMPT, 100, max_tokens=12, stop=[], **parameters)
        assert tokens_of(samples) == [expected] * 100
        assert np.isfinite([each.logprobs for each in samples]).all()


def test_a_seed_gives_each_sample_its_own_repeatable_stream(shared):
    sampler = base_sampler(shared())

    def draw(count, seed):
        return tokens_of(sample(sampler, PROMPT, count, max_tokens=16, stop=[], seed=seed))

    first = draw(6, 2**64 - 3)
    assert len(set(map(tuple, first))) == 6
    assert draw(2, 2**64 - 3) == first[:2]
    assert draw(2, 2**64 - 4) != first[:2]
    assert draw(2, None) != draw(2, None)


def test_stop_tokens_and_the_end_token_stop_a_sample_and_are_included(shared):
    sampler = base_sampler(shared())
    settings = {"max_tokens": 60, "seed": 5, "temperature": 3.0}
    free = tokens_of(sample(sampler, PROMPT, 40, stop=[], **settings))
    assert all(len(tokens) == 60 for tokens in free)
    assert any(END_TOKEN in tokens for tokens in free)
    for stop in (None, [free[0][10], 7]):
        for whole, actual in zip(free, sample(sampler, PROMPT, 40, stop=stop, **settings), strict=True):
            ends = [i for i, token in enumerate(whole) if token in [END_TOKEN, *(stop or [])]]
            assert (actual.tokens, actual.stop_reason) == (
                (whole[: ends[0] + 1], "stop") if ends else (whole, "length")
            )
            assert len(actual.logprobs) == len(actual.tokens)


def test_stop_strings_end_at_the_token_that_completes_them(shared):
    """The strings come from the samples' own text, cut without regard to tokens. The real tokenizer is the judge."""
    sampler = base_sampler(shared())
    tokenizer = tokenizers.Tokenizer.from_file(f"{shared().model}/tokenizer.json")
    settings = {"max_tokens": 80, "seed": 1, "temperature": 3.0}
    free = tokens_of(sample(sampler, PROMPT, 24, stop=[], **settings))
    texts = [tokenizer.decode(tokens, skip_special_tokens=False) for tokens in free]
    texts = [text.split("<|end|>")[0] for text in texts]
    pieces = {text[i : i + 3] for text in texts for i in range(10, 60, 7)}
    wide_characters = {c for text in texts for c in text if ord(c) > 127}
    stops = sorted(s for s in pieces | wide_characters if s and "\ufffd" not in s and "\0" not in s)
    assert sum(not s.isascii() for s in stops) > 10

    for stop in (stops[0], stops[-1], stops[::2], stops[1::2]):
        wanted = ["<|end|>", *([stop] if isinstance(stop, str) else stop)]
        samples = sample(sampler, PROMPT, 24, stop=stop, **settings)
        for whole, actual in zip(free, samples, strict=True):
            starts = (tokenizer.decode(whole[:length], skip_special_tokens=False) for length in range(1, 81))
            length = next((1 + i for i, text in enumerate(starts) if any(s in text for s in wanted)), 80)
            assert actual.tokens == whole[:length]
        assert any(each.stop_reason == "stop" and each.tokens[-1] != END_TOKEN for each in samples)


def test_without_max_tokens_a_sample_runs_to_the_end_of_the_context(shared):
    sampler = base_sampler(shared())
    (only,) = sample(sampler, random_tokens(1, 600), stop=[])
    assert (len(only.tokens), only.stop_reason) == (40, "length")
    assert len(sampler.compute_logprobs(tinker.ModelInput.from_ints(random_tokens(1, 640))).result()) == 640


def test_only_the_last_prompt_tokens_are_scored_on_request(shared):
    sampler, prompt = base_sampler(shared()), tinker.ModelInput.from_ints(PROMPT)
    assert sampler.compute_logprobs(prompt, 3).result() == [None] * 9 + sampler.compute_logprobs(prompt).result()[-3:]


def test_a_sampler_is_a_snapshot_taken_at_its_place_in_the_queue(shared):
    """There are more samplers than the workers keep, so the old ones come back from disk."""
    run, probe = Run(shared()), random_data(999, [40])
    samplers, expected = [], []
    for step in range(14):
        expected.append(run.client.forward(probe, "cross_entropy"))
        samplers.append(
            run.client.save_weights_and_get_sampling_client()
            if step % 5
            else run.client.save_weights_for_sampler(f"s{step}")
        )
        run.client.forward_backward(random_data(step), "cross_entropy")
        last = run.client.optim_step(tinker.AdamParams(learning_rate=0.01))
    last.result()
    for step, future in enumerate(samplers):
        sampler = future.result() if step % 5 else run.client.create_sampling_client(future.result().path).result()
        tokens = probe[0].model_input.append_int(probe[0].loss_fn_inputs["target_tokens"].data[-1])
        assert same_bits(
            [sampler.compute_logprobs(tokens).result()[1:]],
            [expected[step].result().loss_fn_outputs[0]["logprobs"].data],
        )


def test_two_thousand_samples_at_once_all_finish_while_the_server_still_answers(shared):
    sampler = base_sampler(shared())
    parameters = tinker.SamplingParams(max_tokens=4, stop=[])
    futures = [sampler.sample(tinker.ModelInput.from_ints(random_tokens(i, 5)), 1, parameters) for i in range(2000)]
    with Raw(shared()) as raw:
        while not futures[-1].done():
            assert raw.get("healthz").status_code == 200
            time.sleep(0.2)
    assert all(len(future.result().sequences[0].tokens) == 4 for future in futures)
