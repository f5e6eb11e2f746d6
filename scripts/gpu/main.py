"""Runs the self-test, compares training and sampling with PyTorch + PEFT, and measures both on Qwen3-8B's shape."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from pathlib import Path

from gpu.node import Node


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("pack", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--gpus", type=int, default=1, help="with several, the collectives are checked too")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--toy", action="store_true", help="only small shapes, to try the check itself")
    arguments = parser.parse_args()
    node = Node(arguments.pack, arguments.device)

    print("Self-test", flush=True)
    passed = node.selftest(arguments.gpus, *["--quick"] * arguments.toy)
    if missing := [name for name in ("torch", "transformers", "peft") if not importlib.util.find_spec(name)]:
        sys.exit(f"The rest needs these Python packages: {' '.join(missing)}")
    from gpu import comparison, speed

    for size in sorted({1, min(arguments.gpus, 2)}):
        print(f"Beside PyTorch + PEFT: {arguments.gpus // size} replica(s) of {size} rank(s)", flush=True)
        passed &= comparison.compare(node, arguments.gpus // size * size, size)
    print("Speed", flush=True)
    speed.compare(node, arguments.toy)
    print("All checks passed." if passed else "A check has FAILED.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
