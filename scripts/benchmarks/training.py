"""Training steps compared with PyTorch + PEFT and with the processor's peak."""

from __future__ import annotations

import contextlib
import ctypes.util
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.client import training_on
from benchmarks.measure import Peer, Setting, compile_program, medians, peak_memory, report
from lib.server import DEFAULT_MODEL, Server

DENSE_GFLOP_PER_TOKEN = 0.62  # of the default model: no gradients of base weights, nothing recomputed


def start_pytorch(module: str, *arguments: object) -> Peer:
    allocator = ctypes.util.find_library("tcmalloc_minimal")
    if allocator is None:
        raise RuntimeError("PyTorch is to be measured with tcmalloc, which is missing")
    return Peer(sys.executable, "-m", f"benchmarks.{module}", *arguments, env=os.environ | {"LD_PRELOAD": allocator})


def has_bf16() -> bool:
    return bool(re.search(r"\b(avx512_bf16|amx_bf16|bf16)\b", Path("/proc/cpuinfo").read_text()))


def variants_for(workload: str) -> list[str]:
    return (
        ["eager", "compiled"]
        + ["shared-prompt"] * (workload == "group")
        + ["bf16"] * (workload == "dense" and has_bf16())
    )


def compare(setting: Setting, workload: str, title: str = "") -> None:
    tokens = workloads.token_count(workload)
    with contextlib.ExitStack() as stack:
        trainer = stack.enter_context(training_on(Server(setting.model, setting.new_folder())))
        systems = {"tinkerd": trainer.round(workload)}
        processes = {"tinkerd": list(trainer.server.rank_processes().values())}
        for variant in variants_for(workload):
            peer = stack.enter_context(contextlib.closing(start_pytorch("pytorch_peer", setting.model, variant)))
            systems[f"PyTorch + PEFT, {variant}"] = peer.round(workload)
            processes[f"PyTorch + PEFT, {variant}"] = [psutil.Process(peer.process.pid)]
        if workload == "dense" and setting.model == DEFAULT_MODEL:
            program = compile_program("fma_peak.c", setting.folder)
            systems["FMA peak"] = lambda _: tokens * DENSE_GFLOP_PER_TOKEN / float(subprocess.check_output([program]))

        seconds = medians(systems, setting.rounds)
        peaks = {name: peak_memory(processes[name], systems[name]) for name in processes}
    for name, peak in peaks.items():
        speed, size = seconds[name] / seconds["tinkerd"], peaks["tinkerd"] / peak
        ratios = f"   tinkerd: {speed:.2f}x the speed, {size:.0%} of the memory"
        report(name, f"{tokens / seconds[name]:6.0f} tokens/s {peak:6.0f} MiB{ratios * (name != 'tinkerd')}")
    best = min(seconds[name] for name in peaks if name.endswith(("eager", "compiled")))
    setting.ratios[f"{title or workload}, against PyTorch + PEFT"] = best / seconds["tinkerd"]
    if limit := seconds.get("FMA peak"):
        report(
            "FMA peak",
            f"{tokens * DENSE_GFLOP_PER_TOKEN / limit:6.0f} GFLOP/s   tinkerd: {limit / seconds['tinkerd']:.0%} of it",
        )
