"""Keys share a replica's prefill, batch and KV cache, and samples that nobody waits for are cancelled."""

import random

import pytest

from support.data import random_data, random_tokens
from support.keys import Key, random_request
from support.models import write_model
from support.runs import Run
from support.waiting import wait_for


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("long"), "llama", max_position_embeddings=40000)


@pytest.fixture(scope="module")
def server(new_server, long_model, tmp_path_factory):
    with new_server(long_model, tmp_path_factory.mktemp("server"), "--kv-cache-memory", "64M", ranks=2) as server:
        yield server


def test_a_one_token_sample_and_a_step_do_not_wait_for_another_keys_sixty_prompts(server):
    heavy, light = Key(server, "sixty"), Key(server, "one")
    run = Run(server)
    futures = [heavy.submit(random_tokens(seed, 4000)) for seed in range(60)]
    assert len(light.completions(light.submit([1, 2, 3]))) == 1
    run.backward(random_data(1))
    run.step()
    assert heavy.unfinished() > 30
    heavy.cancel(futures)


@pytest.mark.parametrize(
    ("length", "count", "options"),
    [(32000, 1, {}), (1, 4096, {}), (16000, 1, {"prompt_alt_tokens_k": 1024})],
    ids=["one long prompt", "4096 completions", "wide tables"],
)
def test_a_key_prefills_and_fills_many_batches_while_another_keys_one_large_sample_runs(server, length, count, options):
    heavy, light = Key(server, f"heavy-{length}"), Key(server, f"light-{length}")
    alone = light.completions(light.submit(random_tokens(1, 700), 300, 2))
    future = heavy.submit(random_tokens(2, length), count, 2000, **options)
    light.completions(light.submit(random_tokens(3, 700), 300, 2))
    assert light.completions(light.submit(random_tokens(1, 700), 300, 2)) == alone
    assert heavy.unfinished() == 1
    heavy.cancel([future])


def test_a_short_sample_does_not_wait_for_its_own_keys_long_one(server):
    """One token of each of the long sample's completions is more work than a step may have."""
    key = Key(server, "long-and-short")
    alone = key.completions(key.submit([1, 2, 3], 2, 5))
    prompt = random_tokens(1, 3000)
    key.completions(key.submit(prompt))
    future = key.submit(prompt, 64, 300)
    assert key.completions(key.submit([1, 2, 3], 2, 5)) == alone
    assert key.unfinished() == 1
    key.cancel([future])


@pytest.mark.parametrize(("family", "workers"), [("llama", 2), ("qwen3_5", 1)])
def test_keys_share_a_full_kv_cache_and_get_the_same_bits(private, model, family, workers):
    """One key's endless sample would fill the cache. A prompt of 420 tokens needs more than any key's share."""
    rng = random.Random(1)
    options = ("--kv-cache-memory", f"{900 // workers}K", "--ranks-per-replica", workers, "--threads", 1)
    with private(*options, model_folder=model(family), ranks=1 + workers) as server:
        hog, *keys = [Key(server, f"key-{index}") for index in range(4)]
        requests = [random_request(rng) for _ in range(10)]
        assert any(len(request["prompt"]) == 420 for request in requests)
        expected = [hog.answer(hog.submit(**request)) for request in requests]
        hog.submit([1], 4096, 100)
        sent = []
        for index in [*range(10)] * 3:
            key = rng.choice(keys)
            sent.append((key, key.submit(**requests[index]), expected[index]))
            if rng.random() < 0.2:
                key, future, _ = sent.pop(rng.randrange(len(sent)))
                key.cancel([future])
        assert all(key.answer(future) == alone for key, future, alone in sent)
        assert hog.unfinished() == 1


def test_a_prompt_that_can_never_fit_fails_without_waiting_for_other_keys(private, long_model):
    with private("--kv-cache-memory", "8M", model_folder=long_model) as server:
        busy, greedy = Key(server, "busy"), Key(server, "greedy")
        busy.submit([1], 4096, 4000)
        assert "--kv-cache-memory" in greedy.result(greedy.submit(random_tokens(1, 30000)))["error"]
        assert busy.unfinished() == 1


def flood(key, **fields):
    """Queues 288,000 tokens, of which some run and some wait for the batch, and behind them more than the key's memory
    for results can hold."""
    futures = [key.submit([1 + index], 16, 600, **fields) for index in range(30)]
    return futures + [key.submit([1], 4096, 4000, **fields) for _ in range(3)]


def assert_nothing_is_left(key):
    wait_for(lambda: key.unfinished() == 0, "the samples to go", 20)
    counts = key.counts()
    assert counts["sampled_tokens"] < 288_000 / 2
    assert counts["failed_requests"] == 0


def test_revoking_a_key_cancels_its_samples_and_nobody_elses(server):
    revoked, other = Key(server, "revoked"), Key(server, "bystander")
    kept = other.submit([1], 4096, 4000)
    futures = flood(revoked)
    assert server.ask("key", "revoke", "revoked").returncode == 0
    assert_nothing_is_left(revoked)
    assert other.unfinished() == 1
    other.cancel([kept])
    again = Key(server, "revoked")
    assert "its API key was revoked" in again.result(futures[-1])["error"]
    assert len(again.completions(again.submit([1]))) == 1


def test_finishing_a_session_cancels_its_samples_and_no_other_sessions(server):
    key = Key(server, "finishing")
    (session, sampler), (_, other_sampler) = key.create_sampler(), key.create_sampler()
    futures = flood(key, **sampler)
    kept = key.submit([1], **other_sampler)
    assert key.post(f"sessions/{session}/finish", json={"reason": {"type": "success"}}).is_success
    assert_nothing_is_left(key)
    assert "its session has finished" in key.result(futures[-1])["error"]
    assert len(key.completions(kept)) == 1


def test_a_silent_sessions_samples_are_cancelled_but_not_those_of_one_that_polls(private, long_model):
    with private("--session-timeout", "0.2s", model_folder=long_model) as server:
        silent, polling = Key(server, "silent"), Key(server, "polling")
        awaited = polling.submit([1], 4096, 4000, **polling.create_sampler()[1])
        _, sampler = silent.create_sampler()
        silent.submit([1], 4096, 4000, **sampler)
        future = silent.submit([2], 2, 3, seq_id=7, **sampler)
        wait_for(lambda: polling.poll(awaited).status_code == 408 and not silent.unfinished(), "the timeout", 20)
        assert polling.poll(awaited).status_code == 408
        assert_nothing_is_left(silent)

        assert silent.poll(future).status_code == 410  # which makes the SDK send the request again
        assert silent.submit([2], 2, 3, seq_id=7, **sampler) == future
        assert len(silent.completions(future)) == 2
