"""Times the systems that are compared. Their rounds are interleaved, because a machine's speed drifts."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path

import psutil

MIB = 2**20
_seeds = itertools.count(1)

Round = Callable[[int], float]  # takes a seed, and returns the seconds that the work took


@dataclass(frozen=True)
class Setting:
    model: str
    folder: Path
    rounds: int
    cases: Sequence[str] = ()  # of the isolation benchmark; none stands for all
    layers: int = 4  # of the text model of the benchmarks with images
    ratios: dict[str, float] = field(default_factory=dict)  # our speed over a peer's, for the chart

    def new_folder(self) -> Path:
        return self.folder / str(next(_seeds))


class Peer:
    """A baseline in a process of its own, so that its memory and threads are measured alone. For each line
    "WORKLOAD SEED" on its input it does the work, and prints the seconds."""

    def __init__(self, *command: object, env: Mapping[str, str] | None = None) -> None:
        self.process = subprocess.Popen(
            [*map(str, command)], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def run(self, workload: str, seed: int) -> list[float]:
        """Returns the seconds, and any further numbers that the peer prints on their line."""
        assert self.process.stdin and self.process.stdout
        print(workload, seed, file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"a peer has ended: {self.process.args!r}")
        return [float(word) for word in line.split()]

    def round(self, workload: str) -> Round:
        return lambda seed: self.run(workload, seed)[0]

    def close(self) -> None:
        self.process.communicate()


def environment_of(peer: str) -> Path:
    """The programs of the Python environment that scripts/bench made for a peer."""
    return Path(f"{sys.prefix}-{peer}/bin")


def interleave(systems: Mapping[str, Round], rounds: int) -> dict[str, list[float]]:
    """Returns each system's times. One round warms up first, and the order is reversed every round."""
    seconds: dict[str, list[float]] = {name: [] for name in systems}
    for index in range(rounds + 1):
        seed = next(_seeds)
        for name in list(systems)[:: 1 if index % 2 else -1]:
            seconds[name].append(systems[name](seed))
    return {name: values[1:] for name, values in seconds.items()}


def medians(systems: Mapping[str, Round], rounds: int) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in interleave(systems, rounds).items()}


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
    """Measures peak memory in a separate round, since sampling it would slow a timed one."""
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
