"""The matrix product alone, compared with BLAS libraries."""

from __future__ import annotations

import functools
import os
import subprocess

from benchmarks.measure import Setting, medians, report
from lib.server import BINARY

LIBRARIES = {"tinkerd": "", "oneDNN": "libdnnl.so.2", "BLIS": "libblis.so.4", "OpenBLAS": "libopenblas.so.0"}
SHAPES = [(512, 576, 576), (512, 576, 1536), (512, 1536, 576), (256, 576, 49152), (16, 576, 1536), (1, 576, 1536)]


def rate(library: str, shape: tuple[int, int, int], _seed: int) -> float:
    threads = str(len(os.sched_getaffinity(0)))
    env = os.environ | {"OMP_NUM_THREADS": threads, "OMP_PROC_BIND": "true"}
    command = [str(BINARY.with_name("bench-product")), library, threads, *map(str, shape)]
    return float(subprocess.check_output(command, env=env))


def compare(setting: Setting) -> None:
    report("GFLOP/s at rows x inputs x outputs", "".join(f"{name:>10}" for name in LIBRARIES))
    for shape in SHAPES:
        rates = medians(
            {name: functools.partial(rate, file, shape) for name, file in LIBRARIES.items()}, setting.rounds
        )
        report(" x ".join(map(str, shape)), "".join(f"{each:10.0f}" for each in rates.values()))
