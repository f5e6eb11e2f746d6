"""Top-k and other extra logprobs of a sample, the prefix cache, and samplers that follow a run's weights."""

import numpy as np
import pytest
import tinker
import torch

from support.data import assert_close, random_tokens
from support.raw import Raw
from support.reference import pair
from support.runs import Run
from support.waiting import wait_for

PROMPT = random_tokens(1, 70)
LAYOUTS = pytest.mark.parametrize("size", [1, 3], ids=["one rank", "three ranks"])


def ask(sampler, prompt=PROMPT, count=1, temperature=1, tokens=5, **options):
    parameters = tinker.SamplingParams(max_tokens=tokens, seed=3, stop=[], temperature=temperature)
    return sampler.sample(tinker.ModelInput.from_ints(prompt), count, parameters, **options).result()


def sampler_and_reference(server):
    run, reference = pair(server, steps=(1,))
    return run.sampler(), lambda tokens: reference.distribution(tokens).detach()


def assert_top(rows, distribution, count):
    expected = distribution.topk(count)
    assert [[token for token, _ in row] for row in rows] == expected.indices.tolist()
    assert_close([[value for _, value in row] for row in rows], expected.values, 1e-4, "top logprobs")


@LAYOUTS
def test_top_k_logprobs_of_the_prompt_and_the_samples_match_pytorch(shared, size):
    sampler, distribution = sampler_and_reference(shared("llama", "--ranks-per-replica", size, ranks=1 + size))
    result = ask(sampler, count=2, topk_prompt_logprobs=4, topk_sample_logprobs=7)
    assert (result.topk_prompt_logprobs[0], result.prompt_logprobs) == (None, None)
    assert_top(result.topk_prompt_logprobs[1:], distribution(PROMPT[:-1]), 4)
    for sequence, plain in zip(result.sequences, ask(sampler, count=2).sequences, strict=True):
        assert (sequence.tokens, sequence.logprobs) == (plain.tokens, plain.logprobs)
        assert_top(sequence.topk_logprobs, distribution(PROMPT + sequence.tokens[:-1])[-5:], 7)
    last = ask(sampler, topk_prompt_logprobs=4, include_prompt_logprobs=True, prompt_logprobs_last_n=3)
    assert last.topk_prompt_logprobs == [None] * 67 + result.topk_prompt_logprobs[-3:]


@LAYOUTS
def test_named_tokens_are_scored_dense_or_sparse(shared, size):
    sampler, distribution = sampler_and_reference(shared("llama", "--ranks-per-replica", size, ranks=1 + size))
    ids = torch.randint(-100, 300, (69, 3), generator=torch.Generator().manual_seed(1)).clamp(min=-1)
    ids[:40] = -1
    expected = distribution(PROMPT[:-1]).gather(1, ids.clamp(min=0)) * (ids >= 0)
    for tensor in (tinker.TensorData.from_torch(ids), tinker.TensorData.from_torch_sparse(ids, pad_value=-1)):
        scored = ask(sampler, target_prompt_logprobs=tensor).target_prompt_logprobs
        assert scored.sparse_col_indices == tensor.sparse_col_indices
        assert_close(scored.to_torch(), expected, 1e-4, "logprobs")
    with pytest.raises(tinker.RequestFailedError, match="token 317 in row 0 is outside"):
        ask(sampler, target_prompt_logprobs=tinker.TensorData.from_torch(ids * 0 + 317))


def test_alternatives_are_drawn_at_the_temperature_and_scored(shared):
    sampler, distribution = sampler_and_reference(shared())
    logprobs = distribution(PROMPT[:3])
    drawn = ask(sampler, PROMPT[:4], temperature=0.5, prompt_alt_tokens_k=1000).prompt_alt_tokens
    tokens = drawn.tokens.to_torch()
    assert_close(drawn.logprobs.to_torch(), logprobs.gather(1, tokens), 1e-4, "logprobs")
    shares = np.array([np.bincount(row, minlength=317) / 1000 for row in tokens])
    assert_close(shares, (logprobs / 0.5).softmax(-1), 0.05, "shares")


def test_a_prefix_is_computed_once_for_one_set_of_weights_and_one_key_and_changes_no_bit(shared):
    server = shared()
    run = Run(server).train(1)
    sampler = run.sampler()
    first, again = ask(sampler, tokens=30), ask(sampler, tokens=30)
    assert (first.prompt_cache_hit_tokens, again.prompt_cache_hit_tokens) == (0, 64)
    assert first.sequences[0].logprobs == again.sequences[0].logprobs
    turn = PROMPT + first.sequences[0].tokens + [1, 2, 3]
    cached, fresh = ask(sampler, turn), ask(run.sampler(), turn)
    assert (cached.prompt_cache_hit_tokens, fresh.prompt_cache_hit_tokens) == (96, 0)
    assert cached.sequences[0].logprobs == fresh.sequences[0].logprobs
    assert ask(sampler, include_prompt_logprobs=True, prompt_logprobs_last_n=10).prompt_cache_hit_tokens == 32
    assert ask(sampler, [0, *PROMPT[1:]]).prompt_cache_hit_tokens == 0

    ours, theirs = (
        server.client(key).create_sampling_client(base_model=server.model).result()
        for key in (None, server.add_key("other"))
    )
    assert [ask(each).prompt_cache_hit_tokens for each in (ours, theirs, ours)] == [0, 0, 64]


def test_a_preempted_prompt_does_not_count_its_own_pages_as_cache_hits(shared):
    server = shared("llama", "--kv-cache-memory", "500K")
    sampler, parameters = Run(server).sampler(), tinker.SamplingParams(max_tokens=100, stop=[])
    futures = [sampler.sample(tinker.ModelInput.from_ints(random_tokens(i, 250)), 2, parameters) for i in range(8)]
    assert [future.result().prompt_cache_hit_tokens for future in futures] == [0] * 8


def test_inflight_samplers_move_on_together_and_snapshots_do_not(private):
    server = private().start()
    run = Run(server).train(1)
    early, fixed = run.client.save_weights_and_get_sampling_client(kind="inflight").result(), run.sampler()
    old = ask(early).sequences[0].logprobs
    run.train(2).client.save_weights_and_get_sampling_client(kind="inflight").result()
    new = ask(run.sampler()).sequences[0].logprobs
    server.kill()
    server.start()
    assert [ask(each).sequences[0].logprobs for each in (early, fixed)] == [new, old]
    assert new != old


def test_a_cancelled_sample_fails_and_gives_up_its_place(shared):
    with Raw(shared("wide")) as raw:

        def submit(count, tokens):
            parameters = {"max_tokens": tokens, "stop": []}
            future = raw.call(
                "asample",
                base_model=raw.model,
                prompt={"chunks": [{"tokens": [1]}]},
                num_samples=count,
                sampling_params=parameters,
            )
            return {"request_id": future["request_id"]}

        endless = [submit(4096, 600) for _ in range(2)]  # hours of work, one request running and one queued
        short = submit(300, 1)
        for future in endless:
            raw.call("cancel_future", **future)
            assert "cancelled" in raw.result(future)["error"]
        assert len(raw.result(short, tinker.SampleResponse).sequences) == 300


def test_a_sample_is_cancelled_while_it_waits_for_its_sampler(private, model):
    server = private("--snapshot-interval", "1h", model_folder=model("wide")).start()
    sampler = Run(server).train(1, 2, 3).sampler()
    server.kill()  # only a replay can bring the sampler back
    with Raw(server.start()) as raw:
        future = raw.call(
            "asample",
            sampling_session_id=sampler._sampling_session_id,
            prompt={"chunks": [{"tokens": [1]}]},
            num_samples=4096,
            sampling_params={"max_tokens": 600, "stop": []},
        )
        raw.call("cancel_future", request_id=future["request_id"])
    wait_for(lambda: not any(each["queued_samples"] for each in server.status()["tenants"]), "the sample to go", 20)
