"""Workers, threads, memory and other tenants leave a result the same, either to the bit or within rounding."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.data import LOSSES, assert_close, random_data, random_tokens, same_bits
from support.runs import Run, sample
from support.servers import SMALL_MICRO_BATCHES


def train(server, seed=1):
    run = Run(server, seed=seed)
    losses = []
    for step in range(3):
        losses.append(run.backward(random_data(step, [5, 70, 31, 32, 9, 18, 44])).metrics["loss:sum"])
        run.step()
    return run, losses


def outcome(server):
    run, losses = train(server)
    return [losses, *run.checkpoint().arrays]


@pytest.mark.parametrize("workers", [2, 3])
def test_more_workers_give_the_same_result_within_rounding(shared, workers):
    expected, actual = (outcome(shared("llama", *SMALL_MICRO_BATCHES, ranks=1 + count)) for count in (1, workers))
    assert not same_bits(actual, expected), "the other workers took no part"
    for name, left, right in zip(["losses", "weights", "first moment", "second moment"], actual, expected, strict=True):
        assert_close(left, right, 1e-4, name, relative=True)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_the_same_layout_twice_gives_the_same_bits(shared, private, workers):
    with private(*SMALL_MICRO_BATCHES, ranks=1 + workers) as again:
        assert same_bits(outcome(again), outcome(shared("llama", *SMALL_MICRO_BATCHES, ranks=1 + workers)))


@pytest.mark.parametrize(
    ("options", "how"),
    [
        ([], {"ranks": 1}),
        ([], {"starter": "alone"}),
        (["--threads", 1], {}),
        (["--threads", 5], {}),
        (["--activation-memory", "1K"], {}),
    ],
    ids=["one rank", "no mpirun", "one thread", "five threads", "recomputed layers"],
)
def test_one_replica_gives_the_same_bits_however_it_is_run(shared, private, options, how):
    with private(*SMALL_MICRO_BATCHES, *options, **how) as server:
        assert same_bits(outcome(server), outcome(shared("llama", *SMALL_MICRO_BATCHES, ranks=2)))


def test_the_portable_kernels_give_the_same_result_within_rounding(shared, private):
    with private(*SMALL_MICRO_BATCHES, "--kernels", "portable") as server:
        assert "portable kernels" in server.log()
        assert_close(
            outcome(server)[1], outcome(shared("llama", *SMALL_MICRO_BATCHES, ranks=2))[1], 1e-4, "weights", True
        )


def test_clients_that_train_at_once_never_affect_each_other(shared):
    server = shared("llama", *SMALL_MICRO_BATCHES, ranks=3)

    def tenant(seed):
        run, losses = train(server, seed)
        samples = sample(run.sampler(), random_tokens(seed, 10), 3, seed=seed, max_tokens=20, stop=[])
        return [losses, *run.probe(), *(np.array(each.logprobs) for each in samples)]

    alone = [tenant(seed) for seed in range(5)]
    with ThreadPoolExecutor(5) as threads:
        together = list(threads.map(tenant, range(5)))
    assert all(same_bits(left, right) for left, right in zip(alone, together, strict=True))
    assert not same_bits(alone[0], alone[1])


def test_small_requests_of_several_runs_share_a_pass_and_keep_their_bits(shared):
    server = shared("wide")
    runs, blocker = [Run(server, rank=2 + seed, seed=seed) for seed in range(5)], Run(server)
    batches = [random_data(seed, [30, 9 + 20 * seed], loss) for seed, loss in enumerate(LOSSES[:5])]
    alone = []
    for run, data, loss in zip(runs, batches, LOSSES, strict=False):
        alone.append([run.train(1).backward(data, loss).metrics["loss:sum"], run.take_gradient()])
    blocker.client.forward_backward(random_data(1, [600] * 4), "cross_entropy")  # later requests must queue
    futures = [run.client.forward_backward(data, loss) for run, data, loss in zip(runs, batches, LOSSES, strict=False)]
    for run, future, expected in zip(runs, futures, alone, strict=True):
        assert same_bits([future.result().metrics["loss:sum"], run.take_gradient()], expected)


def cpus_of(process):
    return set().union(*(os.sched_getaffinity(thread.id) for thread in process.threads()))


def test_workers_divide_the_cores(shared):
    ranks = shared("llama", *SMALL_MICRO_BATCHES, ranks=3).rank_processes()
    assert cpus_of(ranks[1]) | cpus_of(ranks[2]) <= cpus_of(ranks[0]) == os.sched_getaffinity(0)
    assert cpus_of(ranks[1]).isdisjoint(cpus_of(ranks[2])) or len(os.sched_getaffinity(0)) == 1


def test_a_worker_gets_the_cores_that_plain_mpirun_would_keep_from_it(shared):
    assert cpus_of(shared("llama", *SMALL_MICRO_BATCHES, ranks=2).rank_processes()[1]) == os.sched_getaffinity(0)


def test_a_worker_stays_within_the_cores_that_the_job_was_given(private):
    last = max(os.sched_getaffinity(0))
    with private(prefix=["taskset", "-c", str(last)]) as server:
        assert cpus_of(server.rank_processes()[1]) == {last}
