"""The method: contenders take turns, because a machine's speed drifts."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import psutil

MIB = 2**20
_seeds = itertools.count(1)

Round = Callable[[int], float]  # takes a seed, and gives seconds


@dataclass(frozen=True)
class Setting:
    model: str
    folder: Path
    rounds: int

    def new_folder(self) -> Path:
        return self.folder / str(next(_seeds))


def take_turns(contenders: Mapping[str, Round], rounds: int) -> dict[str, list[float]]:
    """After one round to warm up. The order is reversed every round."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(rounds + 1):
        seed = next(_seeds)
        for name in list(contenders)[:: 1 if index % 2 else -1]:
            seconds[name].append(contenders[name](seed))
    return {name: values[1:] for name, values in seconds.items()}


def medians(contenders: Mapping[str, Round], rounds: int) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in take_turns(contenders, rounds).items()}


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def memory(processes: Iterable[psutil.Process]) -> float:
    """PSS in MiB: a page that several processes share is counted once."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / MIB


def peak_memory(processes: list[psutil.Process], work: Round) -> float:
    """In a round of its own, since looking takes time."""
    with ThreadPoolExecutor(1) as thread:
        running, peak = thread.submit(work, next(_seeds)), 0.0
        while not wait([running], timeout=0.05).done:
            peak = max(peak, memory(processes))
        running.result()
    return max(peak, memory(processes))


def compile_program(source: str, folder: Path, *flags: str) -> Path:
    program = folder / Path(source).stem
    command = [
        "cc",
        "-O3",
        "-march=native",
        "-D_GNU_SOURCE",
        "-pthread",
        "-o",
        program,
        Path(__file__).with_name(source),
    ]
    subprocess.run([*map(str, command), *flags], check=True)
    return program


def report(what: str, figure: str) -> None:
    print(f"  {what:<58} {figure}", flush=True)
