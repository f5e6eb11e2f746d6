"""tinkerd launch, the watchdog, and the ways to stop."""

import os
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from lib.server import is_alive
from support.data import random_data, same_bits
from support.runs import Run, adapter_files, read_checkpoint
from support.servers import write_mpirun
from support.waiting import wait_for


@pytest.fixture
def temporary():
    with tempfile.TemporaryDirectory() as folder:  # short, because Open MPI puts sockets in it
        yield Path(folder)


@pytest.mark.parametrize("victim", ["head", "worker", "mpirun"])
def test_launch_restarts_the_job_and_leaves_nothing_behind(private, temporary, victim):
    server = private(ranks=3, starter="launch", env={"TMPDIR": str(temporary)}).start()
    ranks = server.rank_processes()
    segments = {Path(area.path) for area in ranks[1].memory_maps() if area.path.startswith("/dev/shm/")}
    {"head": ranks[0], "worker": ranks[2], "mpirun": ranks[0].parent()}[victim].kill()
    server.await_log("ready at", 2)
    assert not any(process.is_running() for process in ranks.values())
    server.descendants()
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(timeout=60) == 0
    assert not server.descendants()
    assert not list(temporary.iterdir())
    assert segments
    assert not any(segment.parent.exists() for segment in segments)


@pytest.mark.parametrize(("version", "flag"), [("4.1.4", "--mca"), ("5.0.11", "--prtemca")])
def test_launch_restarts_even_after_status_0_backs_off_and_gives_up(private, tmp_path, version, flag):
    server = private("--mpirun", write_mpirun(tmp_path, version, "exit 0"), "--max-restarts", 3, starter="launch")
    server.spawn()
    assert server.process.wait(timeout=60) == 1
    assert all(f"again in {pause} s" in server.log() for pause in (0.1, 0.2, 0.4))
    assert "giving up" in server.log()
    calls = (tmp_path / "calls").read_text().splitlines()
    assert len(calls) == 4
    assert f"--bind-to none --oversubscribe {flag} oob_tcp_keepalive_time" in calls[0]


@pytest.mark.parametrize(
    ("starter", "way"),
    [
        ("mpirun", "stop"),
        ("mpirun", signal.SIGUSR1),
        ("launch", "stop"),
        ("launch", signal.SIGUSR1),
        ("launch", signal.SIGINT),
        ("alone", signal.SIGINT),
    ],
)
def test_a_graceful_stop_snapshots_and_exits_with_0_and_the_work_in_hand_is_finished_later(
    shared, private, starter, way
):
    server = private("--snapshot-interval", "1h", starter=starter).start()
    run = Run(server).train(1, 2)
    queued = [run.client.forward_backward(random_data(seed, [300] * 8), "cross_entropy") for seed in range(4)]
    queued[0].result()
    if way == "stop":
        assert server.stop() == 0
    else:
        os.killpg(server.process.pid, way) if way == signal.SIGINT else server.process.send_signal(way)
        assert server.process.wait(timeout=60) == 0
    assert [read_checkpoint(file).steps for file in adapter_files(server)] == [2]

    server.start()
    expected = Run(shared()).train(1, 2)
    for seed, future in enumerate(queued):
        assert future.result().metrics == expected.backward(random_data(seed, [300] * 8)).metrics
    assert run.step().metrics == expected.step().metrics


@pytest.mark.parametrize("rank", [0, 2])
def test_the_watchdog_names_a_stopped_rank_and_the_script_only_pauses(shared, private, rank):
    server = private("--watchdog-timeout", "1s", ranks=3, starter="launch").start()
    run = Run(server).train(1)
    server.rank_processes()[rank].suspend()
    assert same_bits(run.train(2).probe(), Run(shared(ranks=3)).train(1, 2).probe())
    assert f"rank {rank} on {os.uname().nodename} has been silent" in server.log()


def test_a_long_computation_does_not_trip_the_watchdog(private, model):
    server = private(
        "--watchdog-timeout",
        "0.5s",
        "--threads",
        1,
        "--kernels",
        "portable",
        "--token-budget",
        10**5,
        model_folder=model("wide"),
    )
    run, count, seconds = Run(server.start()), 1, 0
    while seconds < 2:  # one micro-batch, made larger until it outlasts several timeouts
        start, count = time.monotonic(), count * 2
        run.backward(random_data(1, [200] * count))
        seconds = time.monotonic() - start
    assert server.stop() == 0


def test_a_job_that_is_suspended_as_a_whole_carries_on(private):
    server = private("--watchdog-timeout", "1s", ranks=3).start()
    ranks = server.rank_processes().values()
    for act in (psutil.Process.suspend, lambda process: time.sleep(0.7), psutil.Process.resume):
        for process in ranks:
            act(process)
    Run(server).train(1)
    assert server.stop() == 0


def test_a_cut_link_ends_the_job_on_both_sides_and_the_script_carries_on_once_it_is_mended(shared, private, network):
    far = network.hosts[2]
    server = network.start(
        private("--watchdog-timeout", "1s", "--token-budget", 64, starter="launch", **network.spread(2, 1))
    )
    run = Run(server).train(1)
    far_rank = server.rank_processes()[2]
    network.set_link(far, up=False)
    backward = run.client.forward_backward(random_data(2), "cross_entropy")
    server.await_log("rank 2 on n2 has been silent")
    wait_for(lambda: not is_alive(far_rank), "the far rank to end")
    server.await_log("starting it again")
    network.set_link(far, up=True)
    backward.result()
    run.step()
    assert same_bits(run.probe(), Run(shared("llama", "--token-budget", 64, ranks=3)).train(1, 2).probe())
