"""The packed program, on a node that has nothing of its own for it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpu.client import Client
from lib.mpi import LOCAL_MPI

START_SECONDS = 1800


@dataclass(frozen=True)
class Node:
    pack: Path
    device: str

    def environment(self) -> dict[str, str]:
        """CUDA's libraries are looked for among those that came with PyTorch too."""
        wheels = [str(folder) for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*/lib"))]
        libraries = [f"{self.pack}/lib", *filter(None, [os.environ.get("LD_LIBRARY_PATH")]), *wheels]
        relocated = {
            "LD_LIBRARY_PATH": ":".join(libraries),
            "OPAL_PKGDATADIR": f"{self.pack}/share/openmpi",
            "OMPI_MCA_mca_base_component_path": f"{self.pack}/lib/openmpi",
            "PMIX_MCA_pcompress_base_silence_warning": "1",
            "HWLOC_PLUGINS_PATH": "",
        }
        return os.environ | LOCAL_MPI | relocated

    def command(self, ranks: int, *words: object) -> list[str]:
        mpirun = [f"{self.pack}/bin/mpirun", "--oversubscribe", "--bind-to", "none", "-n", ranks]
        return [*map(str, [*mpirun, f"{self.pack}/bin/tinkerd", *words, "--device", self.device])]

    def selftest(self, ranks: int, *options: str) -> bool:
        return (
            subprocess.run(self.command(ranks, "selftest", *options), env=self.environment(), check=False).returncode
            == 0
        )

    @contextlib.contextmanager
    def serve(self, model: Path, workers: int, *options: object) -> Iterator[Client]:
        state = model / f"state-{time.time_ns()}"
        places = ["--model", model, "--state-dir", state, "--cache-dir", model / "packed", "--port", 0]
        process = subprocess.Popen(
            self.command(1 + workers, *places, *options), env=self.environment(), stdin=subprocess.DEVNULL
        )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (state / "env").exists():
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit("tinkerd did not start, so the check has FAILED.")
                time.sleep(0.05)
            url, key = (line.split("=", 1)[1] for line in (state / "env").read_text().splitlines())
            yield Client(url, key, str(model))
            stop = [f"{self.pack}/bin/tinkerd", "stop", "--state-dir", str(state)]
            subprocess.run(stop, env=self.environment(), check=True)
            process.wait(60)
        finally:
            process.terminate()
            process.wait()
