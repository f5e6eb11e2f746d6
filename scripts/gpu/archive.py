"""The archive that takes the program to a node. It records a hash of its sources, and is used only with those."""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ARCHIVE = Path(os.environ.get("GPU_CHECK_ARCHIVE", ROOT / "build/gpu-check.tar.gz")).absolute()
ORIGIN = "origin.json"

SOURCE_FOLDERS = ("api", "base", "collectives", "engine", "image", "kernels", "launcher", "model", "text")
SOURCE_SUFFIXES = {".c", ".h", ".cu", ".cuh", ".am", ".proto", ".css", ".html", ".js"}
BUILD_FILES = ("Makefile.am", "configure.ac", "scripts/gpu/pack.sh")


def sources_hash() -> str:
    """Hashes the sources without git, which a node may lack."""
    sources = [path for name in SOURCE_FOLDERS for path in (ROOT / name).rglob("*") if path.suffix in SOURCE_SUFFIXES]
    digest = hashlib.sha256()
    for path in sorted([*sources, *(ROOT / name for name in BUILD_FILES)]):
        digest.update(f"{path.relative_to(ROOT)} {hashlib.sha256(path.read_bytes()).hexdigest()}\n".encode())
    return digest.hexdigest()[:16]


def commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
        return subprocess.check_output(command, cwd=ROOT, stderr=subprocess.DEVNULL, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def pack() -> bool:
    """Returns whether the program could be built. If not, an earlier archive stays as it was."""
    origin = {"commit": commit(), "sources": sources_hash()}
    ARCHIVE.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ARCHIVE.parent) as name:
        folder, draft = Path(name) / "pack", Path(name) / "draft"
        if subprocess.run([ROOT / "scripts/gpu/pack.sh", folder], check=False).returncode != 0:
            return False
        (folder / ORIGIN).write_text(json.dumps(origin))
        subprocess.run(["tar", "-C", folder, "-czf", draft, "."], check=True)
        draft.replace(ARCHIVE)
    print(f"Packed {ARCHIVE}: {ARCHIVE.stat().st_size / 2**20:.1f} MiB", flush=True)
    return True


def read_origin() -> dict[str, str]:
    """Returns the archive's commit and hash of sources, or nothing if it is missing, damaged or too old."""
    result = subprocess.run(["tar", "-xzOf", ARCHIVE, f"./{ORIGIN}"], capture_output=True, check=False)
    return dict(json.loads(result.stdout)) if result.returncode == 0 else {}


def unpack(folder: Path) -> str:
    """Unpacks the archive, after rebuilding it if it is stale. Returns the program's origin, for the report."""
    if read_origin().get("sources") != sources_hash():
        problem = f"{ARCHIVE} {'was not built from the sources in this tree' if ARCHIVE.exists() else 'is missing'}"
        print(f"{problem}: packing it.", flush=True)
        if not pack():
            sys.exit(
                f"{problem}, and it cannot be built here. Run `scripts/gpu-check --pack` on a machine with a network "
                "and the CUDA toolkit, and bring the archive here together with the same sources."
            )
    folder.mkdir()
    subprocess.run(["tar", "-C", folder, "--no-same-owner", "-xzf", ARCHIVE], check=True)
    return "commit {commit}, sources {sources}".format_map(read_origin())
