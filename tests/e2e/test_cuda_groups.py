"""Groups of workers on GPUs, which here are the stand-in of tests/cuda."""

import os

import pytest

from lib.server import BINARY
from support.data import random_data, same_bits
from support.runs import Run
from support.servers import replica_states
from support.waiting import wait_for

STAND_IN = BINARY.parents[2] / "build/sanitized/stand-in/tinkerd"
ASAN = {"ASAN_OPTIONS": "detect_leaks=0"}  # Open MPI leaks

pytestmark = pytest.mark.skipif(
    not (BINARY.with_name("tinkerd-cuda.so").exists() or os.environ.get("CI")), reason="the CUDA toolkit is missing"
)


@pytest.fixture
def on_stand_in(private):
    def make(*options, ranks=3, env=None, **how):
        return private(*options, ranks=ranks, binary=STAND_IN, env=ASAN | (env or {}), **how)

    return make


def scale(server, active):
    server.ask("scale", active).check_returncode()
    wait_for(lambda: replica_states(server).count("parked") == len(replica_states(server)) - active, "it to scale")


def test_ranks_end_their_communicators_together_as_replicas_park_wake_and_stop(on_stand_in):
    """The stand-in's NCCL lets no rank end a communicator alone. Those that park hold part of a gradient."""
    server = on_stand_in("--device", "cuda", "--token-budget", 8, "--min-replicas", 0, ranks=4).start()
    run, data = Run(server), random_data(1, [8, 8, 8])
    run.backward(data)
    scale(server, 2)
    scale(server, 1)
    run.step()
    expected = run.forward(data[:1])
    scale(server, 0)
    scale(server, 2)
    assert same_bits(run.forward(data[:1]), expected)
    server.stop()
    assert server.process.returncode == 0, server.log()
