"""A second core, used as a second replica or as a second rank of one replica."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from benchmarks import workloads
from benchmarks.client import training_on
from benchmarks.measure import MIB, Setting, medians, report
from benchmarks.models import write_reshaped
from lib.server import Server


def weight_memory(server: Server, cache: Path) -> float:
    """Returns the largest resident size of the packed weights on any rank."""
    ranks = server.rank_processes().values()
    return max(sum(area.rss for area in rank.memory_maps() if area.path.startswith(str(cache))) for rank in ranks) / MIB


def scaling(setting: Setting) -> None:
    """Measures a model whose heads divide evenly between two ranks."""
    shape = {"hidden_size": 640, "num_attention_heads": 10, "num_key_value_heads": 2}
    model = write_reshaped(setting.model, setting.new_folder(), **shape)
    cache, cpus = setting.new_folder(), sorted(os.sched_getaffinity(0))
    layouts = {"one rank": (1, 1), "one replica of two ranks": (2, 2), "two replicas": (2, 1)}
    with contextlib.ExitStack() as stack:
        trainers = {}
        for name, (workers, size) in layouts.items():
            options = ["--threads", 1, "--ranks-per-replica", size, "--cache-dir", cache]
            prefix = ["taskset", "-c", ",".join(map(str, cpus[:workers]))]
            server = Server(model, setting.new_folder(), *options, ranks=1 + workers, prefix=prefix)
            trainers[name] = stack.enter_context(training_on(server))
        seconds = medians({name: trainer.round("dense") for name, trainer in trainers.items()}, setting.rounds)
        weights = {name: weight_memory(trainer.server, cache) for name, trainer in trainers.items()}
    for name in layouts:
        rate = workloads.token_count("dense") / seconds[name]
        speed = f"{rate:6.0f} tokens/s ({seconds['one rank'] / seconds[name]:.2f}x)"
        report(
            f"{name}, a core to a rank",
            f"{speed}, {weights[name]:.0f} MiB of weights a rank ({weights[name] / weights['one rank']:.0%})",
        )
