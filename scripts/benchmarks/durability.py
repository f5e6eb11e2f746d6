"""What the journal and snapshots cost, and how long a crash pauses a script."""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.client import Trainer, training_on
from benchmarks.measure import Setting, interleave, report
from lib.server import Server

SNAPSHOT_INTERVAL = 60  # the default


def cost(setting: Setting) -> None:
    """Durability cannot be switched off, so the other server has its state in memory and takes no snapshots. The
    totals count, not the medians, which would leave the snapshots out."""
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory,
        training_on(Server(setting.model, setting.new_folder())) as durable,
        training_on(Server(setting.model, Path(in_memory), "--snapshot-interval", "1000h")) as volatile,
    ):
        systems = {"durable": durable.round("dense"), "volatile": volatile.round("dense")}
        rounds = max(setting.rounds, round(3.5 * SNAPSHOT_INTERVAL / systems["durable"](0)))
        head = durable.server.rank_processes()[0]
        head_before = sum(head.cpu_times()[:2])
        seconds = interleave(systems, rounds)
        head_seconds = sum(head.cpu_times()[:2]) - head_before
    ratios = [left / right - 1 for left, right in zip(seconds["durable"], seconds["volatile"], strict=True)]
    overhead, error = sum(seconds["durable"]) / sum(seconds["volatile"]) - 1, statistics.stdev(ratios) / rounds**0.5
    report(f"journal on disk and snapshots, over {rounds} dense steps", f"{overhead:+.1%} (standard error {error:.1%})")
    report(
        "all that the head does, as a share of one core", f"{head_seconds / sum(map(sum, seconds.values())) * 2:.1%}"
    )


def recovery(setting: Setting) -> None:
    """The worker is killed between steps, with more and more of them to replay."""
    with training_on(Server(setting.model, setting.new_folder(), starter="launch")) as trainer:
        step = trainer.round("dense")
        for steps in (0, 2, 4):
            trainer.client = Trainer(trainer.server, trainer.service).client
            undisturbed = [step(seed) for seed in range(steps)]
            starts, killed_at = trainer.server.log().count("ready at"), time.perf_counter()
            trainer.server.rank_processes()[1].kill()
            trainer.server.await_log("ready at", starts + 1)
            ready = time.perf_counter() - killed_at
            step(steps)
            figure = f"{time.perf_counter() - killed_at:.1f} s (serving again after {ready:.1f} s)"
            report(f"kill to next finished step, {sum(undisturbed):.0f} s of work to replay", figure)
