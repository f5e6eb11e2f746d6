"""What more workers give: a second core as a replica, as a rank of one stage or as a stage, and memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks import families, workloads
from benchmarks.client import Trainer, new_client, step_together, training_on
from benchmarks.load import steps_of
from benchmarks.measure import MIB, Setting, medians, report
from benchmarks.models import write_random, write_reshaped
from benchmarks.sampling import sampling_round
from lib.server import Server

PIPELINE_DATUMS, PIPELINE_LENGTH = 32, 256  # 16 micro-batches
SAMPLES = 16


@dataclass(frozen=True)
class Layout:
    replicas: int = 1
    stages: int = 1
    stage_size: int = 1

    def server(self, model: str | Path, folder: Path, *options: object) -> Server:
        """Gives each worker one core, as far as the machine has them."""
        size = self.stages * self.stage_size
        cpus = sorted(os.sched_getaffinity(0))[: self.replicas * size]
        options = ("--threads", 1, "--ranks-per-replica", size, "--pipeline-stages", self.stages, *options)
        prefix = ["taskset", "-c", ",".join(map(str, cpus))]
        return Server(model, folder, *options, ranks=1 + self.replicas * size, prefix=prefix)


@contextlib.contextmanager
def training_on_each(
    layouts: Mapping[str, Layout], setting: Setting, model: str | Path, *options: object
) -> Iterator[dict[str, Trainer]]:
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(training_on(layout.server(model, setting.new_folder(), *options)))
            for name, layout in layouts.items()
        }


def speed(tokens: int, seconds: Mapping[str, float], name: str) -> str:
    """Compares a system with the first."""
    return f"{tokens / seconds[name]:6.0f} tokens/s ({next(iter(seconds.values())) / seconds[name]:.2f}x)"


def weight_memory(server: Server, cache: Path) -> float:
    """Returns the largest resident size of the packed weights on any rank."""
    ranks = server.rank_processes().values()
    return max(sum(area.rss for area in rank.memory_maps() if area.path.startswith(str(cache))) for rank in ranks) / MIB


def scaling(setting: Setting) -> None:
    """Measures a model whose heads divide evenly between two ranks."""
    shape = {"hidden_size": 640, "num_attention_heads": 10, "num_key_value_heads": 2}
    model, cache = write_reshaped(setting.model, setting.new_folder(), **shape), setting.new_folder()
    layouts = {"one rank": Layout(), "one replica of two ranks": Layout(stage_size=2), "two replicas": Layout(2)}
    with training_on_each(layouts, setting, model, "--cache-dir", cache) as trainers:
        seconds = medians({name: trainer.round("dense") for name, trainer in trainers.items()}, setting.rounds)
        weights = {name: weight_memory(trainer.server, cache) for name, trainer in trainers.items()}
    for name in layouts:
        share = f"{weights[name]:.0f} MiB of weights a rank ({weights[name] / weights['one rank']:.0%})"
        report(f"{name}, a core to a rank", f"{speed(workloads.token_count('dense'), seconds, name)}, {share}")


def stages(setting: Setting) -> None:
    layouts = {"one stage": Layout(), "two stages": Layout(stages=2)}
    with training_on_each(layouts, setting, setting.model) as trainers:
        steps = {name: steps_of(trainer, PIPELINE_DATUMS, PIPELINE_LENGTH) for name, trainer in trainers.items()}
        training = medians(steps, setting.rounds)
        sampling = medians({name: sampling_round(each, SAMPLES) for name, each in trainers.items()}, setting.rounds)
    for name in layouts:
        report(f"training on {name} of one core", speed(PIPELINE_DATUMS * PIPELINE_LENGTH, training, name))
    for name in layouts:
        report(f"{SAMPLES} samples on {name} of one core", speed(SAMPLES * workloads.NEW_TOKENS, sampling, name))


def memory_of_a_run(trainer: Trainer) -> float:
    """Returns the most MiB by which any worker grows for a second run, which takes the same step as the first."""
    examples = workloads.sequences(0, 1, 8)
    workers = [process for rank, process in trainer.server.rank_processes().items() if rank > 0]
    trainer.step(examples)
    before = [worker.memory_info().rss for worker in workers]
    step_together([(new_client(trainer.service, trainer.server.model), examples)])
    return max(worker.memory_info().rss - size for worker, size in zip(workers, before, strict=True)) / MIB


def adapter_memory(setting: Setting) -> None:
    model = write_random(families.SHAPES["moe"], setting.new_folder())
    layouts = {
        "one rank": Layout(),
        "one stage of four ranks": Layout(stage_size=4),
        "two stages of two ranks": Layout(stages=2, stage_size=2),
    }
    with training_on_each(layouts, setting, model, "--snapshot-interval", "1h") as trainers:
        sizes = {name: memory_of_a_run(trainer) for name, trainer in trainers.items()}
    for name, size in sizes.items():
        report(f"a run on {name}", f"{size:6.0f} MiB a rank ({size / sizes['one rank']:.0%})")
