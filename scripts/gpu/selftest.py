"""tinkerd selftest, by itself and under NVIDIA's compute-sanitizer."""

from __future__ import annotations

import os
import re
import shutil

from gpu.client import CheckError
from gpu.node import Node, NotRunError, nvidia_wheel_folders, say

# The sanitizer knows too little of how cuBLAS's kernels synchronize, and reports races and barriers that are sound.
CUBLAS_KERNELS = "kns=nvjet,kns=cutlass,kns=xmma,kns=cublas,kns=ampere_,kns=gemv,kns=gemmSN,kns=gemmk1"
MOST_LINES = 60  # of the sanitizer's output that go into the report
NOTHING_FOUND = re.compile(r"ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards")


def operations(node: Node) -> None:
    if node.start(1, node.binary, "selftest", *["--quick"] * node.toy).wait() != 0:
        raise CheckError("the self-test has failed")


def collectives(node: Node) -> None:
    if node.gpus == 1:
        raise NotRunError("it needs --gpus 2 or more")
    if node.start(node.gpus, node.binary, "selftest", "collectives", *["--quick"] * node.toy).wait() != 0:
        raise CheckError("the self-test has failed")


def find_sanitizer() -> str:
    toolkits = [f"{home}/bin" for home in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if home]
    folders = [*os.get_exec_path(), *toolkits, *nvidia_wheel_folders("bin")]
    if program := shutil.which("compute-sanitizer", path=os.pathsep.join(folders)):
        return program
    raise NotRunError("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")


def sanitized(node: Node, tool: str) -> None:
    """Only a summary that says that nothing was found counts as a pass."""
    if node.device != "cuda":
        raise NotRunError("it needs --device cuda")
    options = ["--tool", tool, "--error-exitcode", 1, "--print-limit", 4, "--show-backtrace", "device"]
    options += ["--launch-timeout", 120]
    # tinkerd looks at the status of each call itself, and some are meant to fail.
    options += ["--report-api-errors", "no"] if tool == "memcheck" else ["--kernel-name-exclude", CUBLAS_KERNELS]
    log = node.folder / f"{tool}.log"
    status = node.start(1, find_sanitizer(), *options, node.binary, "selftest", "--quick", log=log).wait()
    output = log.read_text(errors="replace")
    if "Device not supported" in output:
        raise NotRunError("compute-sanitizer does not support this GPU, or this virtual machine")
    for line in re.findall(r"^=+ (.+)", output, re.MULTILINE)[:MOST_LINES]:
        say(line)
    if status != 0 or not NOTHING_FOUND.search(output):
        raise CheckError(f"the self-test did not pass under {tool}")
