"""Measures tinkerd through the SDK, beside its peers. Nothing else should be running."""

from __future__ import annotations

import argparse
import functools
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import durability, planning, replicas, training, workloads
from benchmarks.measure import Setting
from lib.server import BINARY, DEFAULT_MODEL

BENCHMARKS: dict[str, Callable[[Setting], None]] = {
    **{name: functools.partial(training.compare, workload=name) for name in workloads.WORKLOADS},
    "scaling": replicas.scaling,
    "durability": durability.cost,
    "recovery": durability.recovery,
    "planning": planning.large_job,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="to take the median of")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark called {unknown.pop()}")

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{arguments.model} on {len(os.sched_getaffinity(0))} processors ({processor[1] if processor else 'unknown'})"
    )
    # Beside the program, since /tmp may be in memory and make syncs free.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=BINARY.parent) as folder:
        for name in arguments.names or BENCHMARKS:
            print(name, flush=True)
            BENCHMARKS[name](Setting(arguments.model, Path(folder), arguments.rounds))


if __name__ == "__main__":
    main()
