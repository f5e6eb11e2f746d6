"""Measures tinkerd through the SDK, and compares it with other systems. Nothing else should be running."""

from __future__ import annotations

import argparse
import functools
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    chart,
    durability,
    families,
    image_workloads,
    images,
    isolation,
    isolation_cases,
    load,
    planning,
    product,
    quantized,
    replicas,
    round_trip,
    sampling,
    stable_reinforce,
    streams,
    tokenizer,
    traffic,
    training,
    workloads,
)
from benchmarks.measure import Setting
from lib.server import BINARY, DEFAULT_MODEL

BENCHMARKS: dict[str, Callable[[Setting], None]] = {
    **{name: functools.partial(training.compare, workload=name) for name in workloads.WORKLOADS},
    **{name: functools.partial(families.compare, family=name) for name in families.SHAPES},
    **{name: functools.partial(images.compare, workload=name) for name in image_workloads.WORKLOADS},
    **{f"sample-{count}": functools.partial(sampling.compare, count=count) for count in (1, 16)},
    "stable-reinforce": stable_reinforce.cost,
    "streams": streams.compare,
    "quantized": quantized.compare,
    "tokenizer": tokenizer.compare,
    "round-trip": round_trip.compare,
    "scaling": replicas.scaling,
    "stages": replicas.stages,
    "adapter-memory": replicas.adapter_memory,
    "traffic": traffic.compare,
    "tenants": load.tenants,
    "isolation": isolation.compare,
    "batch": load.batch,
    "length": load.length,
    "idle": load.idle,
    "product": product.compare,
    "durability": durability.cost,
    "recovery": durability.recovery,
    "planning": planning.large_job,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="to take the median of")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--cases",
        nargs="+",
        default=(),
        choices=isolation_cases.CASES,
        metavar="CASE",
        help="of the isolation benchmark: %(choices)s (default: all)",
    )
    parser.add_argument(
        "--layers",
        type=int,
        default=Setting.layers,
        choices=range(4, images.LAYERS + 1, 4),
        help=f"how many of Qwen3.5-0.8B's {images.LAYERS} layers the benchmarks with images use (default: %(default)s)",
    )
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the ratios there")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark called {unknown.pop()}")

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{arguments.model} on {len(os.sched_getaffinity(0))} processors ({processor[1] if processor else 'unknown'})"
    )
    # Beside the program, since /tmp may be in memory and make syncs free.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=BINARY.parent) as folder:
        setting = Setting(arguments.model, Path(folder), arguments.rounds, arguments.cases, arguments.layers)
        for name in arguments.names or BENCHMARKS:
            print(name, flush=True)
            BENCHMARKS[name](setting)
            if arguments.chart and setting.ratios:
                chart.draw(setting.ratios, arguments.chart)


if __name__ == "__main__":
    main()
