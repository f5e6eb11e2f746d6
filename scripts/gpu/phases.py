"""The phases. Each runs in a process of its own, so that it starts with an empty GPU and can be ended at any moment.

That process is this module. What it prints is the phase's section of the report, and its exit status is the verdict.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from gpu.client import CheckError
from gpu.node import Node, NotRunError, say
from gpu.report import Outcome, Verdict
from gpu.shapes import NAMES

NOT_RUN_STATUS = 77
VERDICTS: dict[int | None, Verdict] = {0: Verdict.PASSED, NOT_RUN_STATUS: Verdict.NOT_RUN}
LOG_TAIL_LINES = 40
GRACE_SECONDS = 3


@dataclass(frozen=True)
class Phase:
    description: str
    function: str  # MODULE.FUNCTION, imported only when it is run: PyTorch takes seconds, and may be missing
    arguments: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()


TORCH = ("torch", "transformers")
SANITIZER_TOOLS = {"memcheck": "bad addresses", "racecheck": "races in shared memory", "synccheck": "bad barriers"}

PHASES = {
    "selftest": Phase("each operation against the portable kernels, and its rate", "selftest.operations"),
    "collectives": Phase("the same for the collectives, with --gpus N", "selftest.collectives"),
    **{
        tool: Phase(f"compute-sanitizer looks for {faults} in the self-test", "selftest.sanitized", (tool,))
        for tool, faults in SANITIZER_TOOLS.items()
    },
    **{
        f"values-{model}": Phase(
            f"logprobs and gradients against PyTorch, as wide as {name}", "values.check", (model,), TORCH
        )
        for model, name in NAMES.items()
    },
    **{
        f"sampler-{model}": Phase(f"sampler = trainer to the bit, as wide as {name}", "agreement.check", (model,))
        for model, name in NAMES.items()
    },
    "images-9b": Phase("values and speed of the vision model of Qwen3.5-9B", "images.check", (), TORCH),
    **{f"train-{model}": Phase(f"training speed of {name}", "speed.train", (model,)) for model, name in NAMES.items()},
    "decode-8b": Phase("time of a decoding step of Qwen3-8B", "speed.decode", ("8b",)),
    "peft-train-8b": Phase("train-8b in PyTorch + PEFT", "peer.train", ("8b",), (*TORCH, "peft")),
    "peft-decode-8b": Phase("decode-8b in PyTorch + PEFT", "peer.decode", ("8b",), (*TORCH, "peft")),
}


def living_members(session: int) -> list[int]:
    """mpirun gives each rank a process group of its own, but they all stay in the phase's session."""
    members = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, _parent, _group, its_session, *_ = path.read_text().rpartition(")")[2].split()
            if int(its_session) == session and state != "Z":
                members.append(int(path.parent.name))
    return members


def end_session(session: int) -> None:
    """SIGTERM comes first, so that mpirun can remove its files."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        for member in living_members(session):
            with contextlib.suppress(ProcessLookupError):
                os.kill(member, number)
        deadline = time.monotonic() + GRACE_SECONDS * (10 if number == signal.SIGKILL else 1)
        while living_members(session) and time.monotonic() < deadline:
            time.sleep(0.05)


def log_tails(folder: Path) -> list[str]:
    lines = []
    for log in sorted(folder.glob("*.log")):
        if tail := log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]:
            lines += ["", f"The end of {log.name}:", *tail]
    return lines


def run(name: str, node: Node, time_limit: float) -> Outcome:
    start, output = time.monotonic(), node.folder / "output"
    (node.folder / "node").write_bytes(pickle.dumps(node))
    with output.open("ab") as out, (node.folder / "python.log").open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "gpu.phases", name, node.folder / "node"],
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=log,
            start_new_session=True,
        )
    try:
        status = process.wait(time_limit)
        last_words = [] if status >= 0 else [f"The phase was killed by signal {-status}."]
    except subprocess.TimeoutExpired:
        status, last_words = None, [f"FAILED: it was stopped at the limit of {time_limit:g} s (see --time-limit)"]
    finally:
        tails = log_tails(node.folder)  # read before the kill below adds its own errors to the logs
        end_session(process.pid)
        process.poll()
    verdict = VERDICTS.get(status, Verdict.FAILED)
    lines = output.read_text(errors="replace").strip("\n").splitlines() + last_words
    return Outcome(verdict, time.monotonic() - start, lines + tails * (verdict == Verdict.FAILED))


def main() -> None:
    phase, node = PHASES[sys.argv[1]], pickle.loads(Path(sys.argv[2]).read_bytes())
    module, function = phase.function.split(".")
    try:
        if missing := [name for name in phase.packages if not importlib.util.find_spec(name)]:
            raise NotRunError(f"it needs these Python packages: {' '.join(missing)}")
        getattr(importlib.import_module(f"gpu.{module}"), function)(node, *phase.arguments)
    except NotRunError as error:
        say(f"Not run: {error}")
        sys.exit(NOT_RUN_STATUS)
    except CheckError as error:
        say(f"FAILED: {error}")
        sys.exit(1)


if __name__ == "__main__":
    main()
