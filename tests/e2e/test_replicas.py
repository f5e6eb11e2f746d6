"""Replicas of several ranks."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import tinker

from support.agreement import assert_sampler_agrees_with_trainer
from support.data import assert_close, datum, random_data, random_tokens, same_bits
from support.models import FAMILIES, shape, write_model
from support.reference import assert_matches_pytorch
from support.runs import Run
from support.servers import SMALL_MICRO_BATCHES, assert_refuses, layout


@pytest.mark.parametrize(("size", "replicas"), [(1, 1), (2, 1), (3, 1), (4, 1), (2, 2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_and_gradients_match_pytorch(private, model, family, size, replicas):
    options = [*SMALL_MICRO_BATCHES, "--ranks-per-replica", size]
    with private(*options, model_folder=model(family), ranks=1 + replicas * size) as server:
        assert_matches_pytorch(server, random_data(1))


@pytest.mark.parametrize("family", FAMILIES)
def test_two_replicas_of_two_ranks_match_pytorch_across_two_hosts(private, model, network, family):
    options = [*SMALL_MICRO_BATCHES, *layout(1, 2)]
    server = network.start(private(*options, model_folder=model(family), **network.spread(2, 3)))
    places = sorted((rank["replica"], rank["host"]) for rank in server.status()["ranks"][1:])
    assert places == [(0, "n2"), (0, "n2"), (1, "n1"), (1, "n2")]
    assert "ranks on different hosts split the same layers" in server.log()
    assert_matches_pytorch(server, random_data(1))
    assert server.stop() == 0


def test_a_vocabulary_in_many_chunks_matches_pytorch(private, model):
    with private("--ranks-per-replica", 3, model_folder=model("wide"), ranks=4) as server:
        assert_matches_pytorch(server, random_data(2, [17, 530], vocabulary=50021))


@pytest.mark.parametrize(("family", "size"), [("llama", 2), ("llama", 3), ("qwen2", 3), ("qwen3", 3)])
def test_sampled_logprobs_equal_the_trainers_exactly(private, model, family, size):
    with private("--ranks-per-replica", size, model_folder=model(family), ranks=1 + size) as server:
        assert_sampler_agrees_with_trainer(server)


def test_initial_weights_and_checkpoints_do_not_depend_on_the_layout(private):
    server = private(*SMALL_MICRO_BATCHES).start()
    initial = Run(server).checkpoint().arrays
    run = Run(server).train(1)
    path = run.save()[0]
    for step, (size, ranks) in enumerate([(3, 4), (2, 5), (1, 2)], 2):
        saved, expected = run.checkpoint().arrays, run.train(step).probe()
        assert server.stop() == 0
        server.ranks = ranks
        server.options.append(f"--ranks-per-replica={size}")
        assert same_bits(Run(server.start()).checkpoint().arrays, initial)
        resumed = Run.resume(server, path, optimizer=True)
        assert same_bits(resumed.checkpoint().arrays, saved)
        assert_close(resumed.train(step).probe(), expected, 1e-4, "logprobs")
        run, path = resumed, resumed.save()[0]


def test_a_rank_holds_only_its_shard(private, model):
    def weights(size):
        with private("--ranks-per-replica", size, model_folder=model("wide"), ranks=1 + size) as server:
            return max(float(amount) for amount in re.findall(r"([\d.]+) MiB of weights", server.log()))

    assert weights(2) < 0.6 * weights(1)


def tenant(server, seed):
    """Sends a seeded mixture of all kinds of request, several at a time. Returns every result."""
    rng, run, answers = random.Random(seed), Run(server, rank=3 + seed, seed=seed), []
    sampler = run.sampler()
    for _ in range(8):
        futures = []
        for number in rng.sample(range(1000), 4):
            prompt = tinker.ModelInput.from_ints(random_tokens(number, rng.randrange(1, 90)))
            data = random_data(number, [rng.randrange(1, 80) for _ in range(rng.randrange(1, 5))])
            futures.append(
                rng.choice(
                    [
                        lambda data=data: run.client.forward_backward(data, "cross_entropy"),
                        lambda data=data: run.client.forward(data, "cross_entropy"),
                        lambda data=data: run.client.forward_backward(
                            [*data, datum([10**6], [1], weights=[1])], "cross_entropy"
                        ),
                        lambda: run.client.forward_backward(
                            [datum([1, 2], [2, 3], weights=[3e38, 3e38])], "cross_entropy"
                        ),
                        lambda: run.client.optim_step(tinker.AdamParams(learning_rate=0.01)),
                        lambda prompt=prompt, sampler=sampler: sampler.sample(
                            prompt, 3, tinker.SamplingParams(max_tokens=20, seed=1)
                        ),
                        lambda prompt=prompt, sampler=sampler: sampler.sample(
                            prompt, 1, tinker.SamplingParams(max_tokens=10**6)
                        ),
                    ]
                )()
            )
        sampler = run.sampler()
        for future in futures:
            try:
                result = future.result(timeout=120)
                answers.append(
                    [each.logprobs for each in result.sequences]
                    if hasattr(result, "sequences")
                    else str(result.metrics)
                )
            except tinker.RequestFailedError:
                answers.append("failed")
    return [*answers, run.probe()[0].tolist()]


def test_tenants_that_train_sample_and_fail_at_once_get_what_they_would_alone(private):
    with private(*SMALL_MICRO_BATCHES, "--ranks-per-replica", 2, "--kv-cache-memory", "200K", ranks=5) as server:
        with ThreadPoolExecutor(5) as threads:
            together = list(threads.map(lambda seed: tenant(server, seed), range(5)))
        assert together == [tenant(server, seed) for seed in range(5)]
    assert all("failed" in answers for answers in together)


def test_ranks_that_make_no_whole_replicas_are_refused_with_numbers_that_do(private):
    assert_refuses(private("--ranks-per-replica", 2, ranks=4), "start 3 or 5 ranks")


def test_a_model_that_cannot_fit_is_refused_with_the_smallest_replica_that_would(private, model, tmp_path):
    config = json.loads((model() / "config.json").read_text())
    sizes = shape(8192, 64, 8, 28672, 128256, 80, head_dim=128)  # 131 GiB of weights, which need not exist
    (tmp_path / "config.json").write_text(json.dumps(config | sizes))
    server = private("--host-memory", "44G", model_folder=tmp_path)
    assert_refuses(server, "does not fit.*the smallest replica that fits.* is --ranks-per-replica 4")


@pytest.mark.parametrize(
    ("change", "message"), [({"seed": 1}, "other weights"), ({"rms_norm_eps": 0.1}, "another config.json")]
)
def test_hosts_with_different_files_under_one_name_are_found(private, model, network, tmp_path, change, message):
    network.hosts[2].run(f"mount --bind {write_model(tmp_path / 'other', 'llama', **change)} {model()}")
    assert_refuses(private("--ranks-per-replica", 2, **network.spread(2, 1)), f"on n[12] has {message}")
