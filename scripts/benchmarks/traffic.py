"""How the bytes that ranks exchange follow the number of ranks. All of them share this machine, so nothing is timed."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import tinker
import transformers

from benchmarks import workloads
from benchmarks.client import as_datum, training_on
from benchmarks.measure import MIB, Setting, report
from benchmarks.models import write_random
from benchmarks.replicas import Layout
from lib.traffic import OVER_TCP, traffic_of

WORKERS = (4, 16, 64)
LAYOUTS = {"replicas of one rank": Layout(), "replicas of two stages of two ranks": Layout(stages=2, stage_size=2)}
DATUMS_PER_REPLICA, LENGTH = 4, 512
TOY = transformers.LlamaConfig(
    num_hidden_layers=8,
    hidden_size=64,
    intermediate_size=256,
    num_attention_heads=4,
    num_key_value_heads=2,
    vocab_size=256,
)


def measure(setting: Setting, model: Path, layout: Layout, workers: int) -> dict[str, int]:
    replicas = workers // (layout.stages * layout.stage_size)
    server = dataclasses.replace(layout, replicas=replicas).server(
        model, setting.new_folder(), "--snapshot-interval", "1h"
    )
    server.env |= OVER_TCP
    examples = workloads.sequences(0, DATUMS_PER_REPLICA * replicas, LENGTH)
    data = [as_datum(workloads.Example([token % TOY.vocab_size for token in each.tokens])) for each in examples]
    with training_on(server) as trainer:
        client, paths = trainer.client, []
        passes = traffic_of(server, lambda: client.forward_backward(data, "cross_entropy").result())
        step = traffic_of(server, lambda: client.optim_step(tinker.AdamParams()).result())
        save = traffic_of(server, lambda: paths.append(client.save_state("saved").result().path))
        load = trainer.service.create_training_client_from_state_with_optimizer
        restore = traffic_of(server, lambda: load(paths[0]).result())
        return {
            "the checkpoint": max(file.stat().st_size for file in (server.state / "adapters").iterdir()),
            "through the head, for a restore": restore.through_head,
            "through the head, for a save": save.through_head,
            "through the head, for optim_step": step.through_head,
            "through the head, for each datum of forward_backward": passes.through_head // len(data),
            "a worker sends, for a restore": restore.of_busiest_worker,
            "a worker sends, for forward_backward": passes.of_busiest_worker,
            "a worker sends, for optim_step": step.of_busiest_worker,
            "a worker sends, for the whole step": passes.of_busiest_worker + step.of_busiest_worker,
        }


def compare(setting: Setting) -> None:
    model = write_random(TOY, setting.new_folder())
    for title, layout in LAYOUTS.items():
        columns = [measure(setting, model, layout, workers) for workers in WORKERS]
        report(f"MiB, by the number of workers in {title}", "".join(f"{workers:9}" for workers in WORKERS))
        for name in columns[0]:
            report(f"  {name}", "".join(f"{column[name] / MIB:9.3f}" for column in columns))
