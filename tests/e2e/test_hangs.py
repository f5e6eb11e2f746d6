"""Workers that answer the watchdog and yet get nowhere, and slow work that must not be taken for that."""

import os
import re
import time

import psutil
import pytest

from support.data import random_data, same_bits
from support.rank_faults import inject
from support.runs import Run, draw
from support.servers import QUICK_RESTARTS, layout
from support.stand_in import needs_cuda_toolkit
from support.waiting import in_background, wait_for

TIMEOUT = 1
PATIENCE = ("--progress-timeout", TIMEOUT)
SPLIT = ("--ranks-per-replica", 2)


def named_ranks(server):
    """Returns the ranks of each report of a hang."""
    reports = re.findall(r"error: (.*) made no progress for \d+ s \(--progress-timeout\)", server.log())
    return [[int(rank) for rank in re.findall(rf"rank (\d+) on {os.uname().nodename}", each)] for each in reports]


@pytest.mark.parametrize(
    ("options", "ranks", "rank", "function", "thread"),
    [
        pytest.param(SPLIT, 3, 2, "logf", "", id="kernel"),
        pytest.param(("--threads", 2), 2, 1, "logf", "compute", id="computing thread"),
        pytest.param((), 1, 0, "logf", "worker", id="job of one rank"),
        pytest.param(SPLIT, 3, 1, "MPI_Ialltoallv", "", id="collective of a pass"),
        pytest.param((), 3, 2, "MPI_Irecv", "", id="collective of a step"),
        pytest.param(SPLIT, 3, 2, "MPI_Imrecv", "", id="receiving a command"),
        pytest.param(layout(3, 1), 4, 2, "logf", "", id="stage that two wait for"),
        pytest.param(layout(2, 2), 5, 4, "logf", "", id="split last stage", marks=pytest.mark.long),
    ],
)
def test_a_hang_ends_the_job_naming_its_rank_and_the_script_only_pauses(
    private, options, ranks, rank, function, thread
):
    server = private(*PATIENCE, *QUICK_RESTARTS, *options, ranks=ranks, starter="launch")
    faults = inject(server)
    run, undisturbed = Run(server.start()), Run(server)
    faults.stall(rank, function, thread=thread)
    rounds = 0
    while not faults.hits:  # on a busy machine, a second thread may get no share of a small pass
        run.train(rounds := rounds + 1)
    assert same_bits(run.probe(), undisturbed.train(*range(1, rounds + 1)).probe())
    assert named_ranks(server) == [[rank]]


def test_a_collective_that_never_completes_names_the_ranks_in_it(private):
    server = private(*PATIENCE, *QUICK_RESTARTS, *SPLIT, ranks=3, starter="launch")
    faults = inject(server)
    run = Run(server.start())
    faults.stall(2, "requests")
    trained = in_background(run.train, 1)
    wait_for(lambda: named_ranks(server), "the report")
    faults.clear()
    trained.result(60)
    assert named_ranks(server)[0] == [1, 2]


@needs_cuda_toolkit
@pytest.mark.parametrize("rank", [1, *(pytest.param(rank, marks=pytest.mark.long) for rank in (2, 3))])
def test_a_gpu_that_hangs_is_named_and_not_the_stages_that_wait_for_it(on_stand_in, rank):
    """Every worker has queued its whole pass by then. The stand-in's stream is a thread with the program's name."""
    server = on_stand_in("--progress-timeout", 3 * TIMEOUT, *layout(3, 1), ranks=4)
    faults = inject(server)
    run = Run(server.start())
    faults.stall(rank, "logf", thread="tinkerd")
    run.client.forward_backward(random_data(1, [9]), "cross_entropy")
    assert server.process.wait(60) != 0
    assert named_ranks(server) == [[rank]]


def test_a_stage_may_wait_for_a_slow_one_as_long_as_that_advances(private):
    server = private(*PATIENCE, *layout(3, 1), "--threads", 1, ranks=4)
    faults = inject(server)
    run = Run(server.start())
    faults.stall(2, "logf", seconds=2.5 * TIMEOUT / (6 * 100))  # heads and tokens
    run.backward(random_data(1, [100]))
    assert faults.hits >= 6 * 100
    assert server.stop() == 0


def test_slow_work_and_long_waits_are_no_hang(private):
    """Rank 1 computes the pass, as the larger micro-batch or the only one goes to replica seed % 2."""
    server = private(*PATIENCE, "--threads", 1, ranks=3)
    faults = inject(server)
    slow, waiting = Run(server.start(), seed=0), Run(server, seed=1)
    waiting.backward(random_data(1, [3]))

    # Rank 2 waits for rank 1 in the sum of another run's step.
    faults.stall(1, "logf", seconds=2.5 * TIMEOUT / (3 * 6 * 100))  # layers, heads and tokens
    trained = in_background(slow.backward, random_data(1, [100]))
    wait_for(lambda: faults.hits, "the pass")
    waiting.step()
    trained.result(60)

    # The workers are idle, and a worker's export waits, while the head waits for its disk.
    faults.stall(0, "write", seconds=1.5 * TIMEOUT, thread="task")
    saved = in_background(waiting.save)
    wait_for(lambda: faults.hits > 1, "a slow write")
    faults.clear()
    saved.result(60)

    faults.stall(1, "logf", seconds=1e-3)
    trained = in_background(slow.backward, random_data(2, [20]))
    wait_for(lambda: faults.hits, "the pass")
    processes = server.rank_processes().values()
    for act in (psutil.Process.suspend, lambda process: time.sleep(TIMEOUT / 2), psutil.Process.resume):
        for process in processes:
            act(process)
    trained.result(60)
    draw(slow.sampler())
    assert server.stop() == 0
