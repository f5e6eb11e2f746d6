"""tinkerd selftest on the CPU."""

import os
import re
import subprocess

from lib.mpi import LOCAL_MPI
from lib.server import BINARY


def selftest(*words):
    command = ["mpirun", "--oversubscribe", "-n", "3", BINARY, "selftest", "--device", "cpu", *words]
    return subprocess.run(command, env=os.environ | LOCAL_MPI, capture_output=True, text=True, check=False)


def test_every_operation_and_collective_passes():
    result = selftest("--quick")
    assert (result.returncode, result.stdout.count(" ok ")) == (0, 17), result.stdout + result.stderr


def test_one_check_can_be_asked_for_and_gives_its_rate():
    assert re.fullmatch(r".*\nnorm +ok .* GB/s\n", selftest("norm").stdout)
    assert "there is no check called nrom; these are: linear" in selftest("nrom").stderr
