"""The archive that takes the program to a node. It names the sources that it was built from, and serves no others."""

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

SOURCE_FOLDERS = ("api", "base", "collectives", "engine", "kernels", "launcher", "model")
SOURCE_SUFFIXES = {".c", ".h", ".cu", ".cuh", ".am", ".proto", ".css", ".html", ".js"}
BUILD_FILES = ("Makefile.am", "configure.ac", "scripts/gpu/pack.sh")


def sources_hash() -> str:
    """It does without git, which a node may lack."""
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
    """Empty for an archive that is missing, damaged or of an older kind."""
    result = subprocess.run(["tar", "-xzOf", ARCHIVE, f"./{ORIGIN}"], capture_output=True, check=False)
    return dict(json.loads(result.stdout)) if result.returncode == 0 else {}


def unpack(folder: Path) -> str:
    """Packs anew first if need be. Returns what the report says of the program's origin."""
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
