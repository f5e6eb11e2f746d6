"""The stand-in for a GPU that tests/cuda builds."""

import os

import pytest

from lib.server import BINARY
from support.servers import selftest

ROOT = BINARY.parents[2]
STAND_IN = ROOT / "build/sanitized/stand-in/tinkerd"
ASAN = {"ASAN_OPTIONS": "detect_leaks=0"}  # Open MPI leaks

needs_cuda_toolkit = pytest.mark.skipif(
    not (BINARY.with_name("tinkerd-cuda.so").exists() or os.environ.get("CI")), reason="the CUDA toolkit is missing"
)


def check_stand_in(*words, **how):
    return selftest("cuda", "--quick", *words, binary=STAND_IN, **ASAN, **how)
