"""Checks and measures tinkerd on a GPU, and writes a report that can be pasted into a bug report."""

from __future__ import annotations

import argparse
import dataclasses
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from gpu import archive, facts, phases
from gpu.node import Node
from gpu.phases import PHASES
from gpu.report import Report, Section, Verdict


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("phases", nargs="*", metavar="PHASE", help="a name, or its first word, such as values (default: all)")
    add("--list", action="store_true", help="show the phases")
    add("--pack", action="store_true", help="only build the archive, to take it to a node")
    add(
        "--report",
        type=Path,
        default="gpu-check-report.md",
        metavar="FILE",
        help="its other phases are kept (default: %(default)s)",
    )
    add("--gpus", type=int, default=1, metavar="N", help="with several, replicas and collectives are checked too")
    add("--time-limit", type=float, default=180, metavar="SECONDS", help="for each phase (default: %(default)s)")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--toy", action="store_true", help="only small shapes, to try the check itself")
    add(
        "--binary", type=Path, metavar="FILE", help="check this tinkerd, with the node's mpirun, instead of the archive"
    )
    arguments = parser.parse_intermixed_args()

    chosen = []
    for word in arguments.phases:
        matching = [name for name in PHASES if word in (name, name.split("-")[0])]
        chosen += matching or parser.error(f"there is no phase called {word}; these are: {', '.join(PHASES)}")
    arguments.phases = [*dict.fromkeys(chosen or PHASES)]
    if arguments.gpus < 1:
        parser.error("--gpus must be positive")
    if not 0 < arguments.time_limit < 1e6:
        parser.error("--time-limit must be positive, and less than a million seconds")
    if arguments.binary and not (arguments.binary.is_file() and os.access(arguments.binary, os.X_OK)):
        parser.error(f"--binary: {arguments.binary} is not a program")
    return arguments


def run_phases(arguments: argparse.Namespace, report: Report, folder: Path) -> Counter[Verdict]:
    pack = None if arguments.binary else folder / "pack"
    origin = archive.unpack(pack) if pack else f"from {arguments.binary}"
    binary = pack / "bin/tinkerd" if pack else arguments.binary.resolve()
    node = Node(binary, pack, folder, arguments.device, arguments.gpus, arguments.toy)
    described, setting = facts.describe(node, origin), facts.setting(node)
    report.write(described)
    verdicts = Counter[Verdict]()
    for name in arguments.phases:
        print(f"Running {name}: {PHASES[name].description}", flush=True)
        provenance = f"{time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}; {origin}"
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
            outcome = phases.run(name, dataclasses.replace(node, folder=Path(scratch)), arguments.time_limit)
        report.sections[name] = Section(name, outcome, setting, provenance)
        report.write(described)
        print(report.sections[name], flush=True)
        verdicts[outcome.verdict] += 1
    return verdicts


def main() -> None:
    arguments = parse_arguments()
    if arguments.list:
        print("\n".join(f"{name:<16}{phase.description}" for name, phase in PHASES.items()))
        return
    if arguments.pack:
        sys.exit(not archive.pack())
    try:
        report = Report(arguments.report, [*PHASES])
        arguments.report.touch()
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot write the report to {arguments.report}: {error}")

    # A phase runs in its own process session, so a signal must raise SystemExit here for the phase to be killed.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(f"Interrupted. The finished phases are in {arguments.report}."))
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
        verdicts = run_phases(arguments, report, Path(folder))
    counts = ", ".join(f"{verdicts[each]} {each.value}" for each in Verdict if verdicts[each])
    print(f"{report.summary()}\nOf this call's phases, {counts}. The report is in {arguments.report}.")
    sys.exit(verdicts[Verdict.FAILED] > 0 or verdicts[Verdict.PASSED] == 0)


if __name__ == "__main__":
    main()
