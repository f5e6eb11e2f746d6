"""What a bug report needs to know about the node."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import subprocess
from collections import Counter
from pathlib import Path

from gpu.node import Node

PACKAGES = ("torch", "triton", "transformers", "peft", "nvidia-cuda-runtime", "nvidia-cublas", "nvidia-nccl-cu13")
TIMEOUT_SECONDS = 30  # nvidia-smi can hang


def output_of(*command: object, env: dict[str, str] | None = None) -> str:
    """Returns the command's output, or nothing if it fails."""
    try:
        words = [*map(str, command)]
        return subprocess.check_output(words, env=env, stderr=subprocess.DEVNULL, text=True, timeout=TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return ""


def ask_gpus(fields: str) -> Counter[str]:
    return Counter(output_of("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader").splitlines())


def setting(node: Node) -> str:
    """Describes the conditions that must be equal for two timings to be comparable."""
    device = (" and ".join(ask_gpus("name")) or "no GPU that nvidia-smi knows") if node.device == "cuda" else "the CPU"
    return f"{device}, with toy shapes" if node.toy else device


def cuda_libraries(node: Node) -> str:
    """Names the CUDA libraries that the module loads. Results depend on the version of cuBLAS."""
    listed = output_of("ldd", node.binary.with_name("tinkerd-cuda.so"), env=node.environment())
    libraries = re.findall(r"(lib(?:cudart|cublas|nccl)\S*) => (/\S+|not found)", listed)
    return ", ".join(
        f"{name} not found" if path == "not found" else str(Path(path).resolve()) for name, path in libraries
    )


def package_version(name: str) -> str:
    try:
        return f"{name} {importlib.metadata.version(name)}"
    except importlib.metadata.PackageNotFoundError:
        return ""


def describe(node: Node, origin: str) -> dict[str, str]:
    version = output_of(node.binary, "--version", env=node.environment()).strip()
    gpus = ask_gpus("name,memory.total,compute_cap")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    facts = {
        "Program": f"{version or 'it does not start'}, {origin}",
        "GPUs": "; ".join(f"{count} x {kind}" for kind, count in gpus.items()),
        "Driver": ", ".join(ask_gpus("driver_version")),
        "CUDA's libraries": cuda_libraries(node),
        "System": f"{platform.platform()}, {len(os.sched_getaffinity(0))} processors, {memory / 2**30:.0f} GiB",
        "Python": ", ".join(filter(None, [platform.python_version(), *map(package_version, PACKAGES)])),
    }
    return {name: value or "none found" for name, value in facts.items()}
