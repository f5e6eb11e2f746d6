"""How long a quiet key waits while a heavy key does each thing that could starve it, compared with an ordinary load."""

from __future__ import annotations

import contextlib
import os
import random
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import transformers

from benchmarks.isolation_cases import CASES, VOCABULARY, Actions, HeavyKey, ordinary
from benchmarks.measure import Peer, Setting
from benchmarks.models import write_random
from lib.server import Server

SECONDS_PER_ROUND = 4
MAX_PAUSE_SECONDS = 0.05  # between the quiet key's requests, so that they do not fall in step with the heavy key's
WORKLOADS = ("step", "sample")
BOUND_MIB = 4800  # on the head's memory for one key, with one replica: see docs/api.md

# Small enough to score 32,768 tokens in well under a minute.
MODEL = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 40_000,
}


@dataclass(frozen=True)
class Outcome:
    seconds: dict[str, list[float]]  # of each request, by workload
    peak_mib: float


def repeat(key: HeavyKey, action: Callable[[], object]) -> None:
    try:
        while not key.done.is_set():
            action()
    except (httpx.HTTPError, OSError):
        if not key.done.is_set():  # afterwards the server is killed, so that nobody waits for what is queued
            raise


def time_requests(quiet: Peer, seconds: float) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {workload: [] for workload in WORKLOADS}
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for workload, values in times.items():
            time.sleep(random.uniform(0, MAX_PAUSE_SECONDS))
            values.append(quiet.round(workload)(random.getrandbits(32)))
    return times


def measure(setting: Setting, model: Path, case: Callable[[HeavyKey], Actions]) -> Outcome:
    """Each case has a server of its own, so that it inherits neither work nor a peak of memory."""
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(8))
        server = Server(model, setting.new_folder(), "--adapter-memory", "20M").start()
        stack.callback(server.kill)
        key = HeavyKey(server)
        stack.callback(key.done.set)
        env = os.environ | {"TINKER_API_KEY": server.add_key("quiet"), "TINKER_TELEMETRY": "0"}
        quiet = Peer(sys.executable, Path(__file__).with_name("isolation_client.py"), server.url, model, env=env)
        stack.callback(quiet.close)
        actions = case(key)
        time_requests(quiet, 0.1)  # the first requests load the run and open connections
        running = [threads.submit(repeat, key, action) for action in actions]
        seconds = time_requests(quiet, SECONDS_PER_ROUND * setting.rounds)
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.rank_processes()[0].pid}/status").read_text())
        assert peak
    key.close()
    for each in running:
        each.result()
    return Outcome(seconds, int(peak[1]) / 1024)


def print_row(name: str, outcome: Outcome, reference: Outcome, description: str | None) -> None:
    cells = []
    for workload in WORKLOADS:
        ours, theirs = outcome.seconds[workload], reference.seconds[workload]
        for value, base in [(statistics.median(ours), statistics.median(theirs)), (max(ours), max(theirs))]:
            cells.append(f"{value * 1000:6.0f} {value / base:5.1f}x")
    count = len(outcome.seconds["step"])
    print(f"  {name:<18}{' '.join(cells)} {count:6} {outcome.peak_mib:9.0f}  {description}", flush=True)


def compare(setting: Setting) -> None:
    model = write_random(transformers.LlamaConfig(**MODEL), setting.new_folder())
    print(f"  Milliseconds, and their ratio to the first row. The head may take {BOUND_MIB} MiB for the heavy key.")
    titles = [f"{workload} {summary}" for workload in WORKLOADS for summary in ("median", "worst")]
    print(f"  {'case':<18}{' '.join(f'{title:>13}' for title in titles)} {'count':>6} {'head, MiB':>9}  the heavy key")
    reference = measure(setting, model, ordinary)
    print_row("ordinary", reference, reference, ordinary.__doc__)
    for name in setting.cases or CASES:
        print_row(name, measure(setting, model, CASES[name]), reference, CASES[name].__doc__)
