"""What a phase works with: the program, the device, and a folder of its own."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpu.client import CheckError, Session
from gpu.shapes import REAL, TOY, Config, Sizes
from lib.mpi import LOCAL_MPI


class NotRunError(Exception):
    """The node lacks something that the phase needs. That is neither a pass nor a failure."""


def say(line: str) -> None:
    """Adds a line to the phase's section of the report."""
    print(line, flush=True)


def nvidia_wheel_folders(kind: str) -> list[str]:
    """CUDA's libraries and tools may have come as Python packages, as they do with PyTorch."""
    return [str(folder) for entry in sys.path for folder in sorted(Path(entry).glob(f"nvidia/*/{kind}"))]


@dataclass(frozen=True)
class Node:
    binary: Path
    pack: Path | None  # the unpacked archive, if the binary and its MPI come from it
    folder: Path  # if the phase fails, the report gets the end of each *.log in it
    device: str
    gpus: int
    toy: bool

    @property
    def sizes(self) -> Sizes:
        return TOY if self.toy else REAL

    def layouts(self) -> list[tuple[int, int]]:
        """Pairs of a number of replicas and of the ranks in each."""
        return [(self.gpus // ranks, ranks) for ranks in (1, 2) if ranks <= self.gpus]

    def environment(self) -> dict[str, str]:
        if not self.pack:
            return os.environ | LOCAL_MPI
        # The node's own MPI, if it has one, must not pass its settings or plugins to the archive's.
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("OMPI_", "OPAL_", "PMIX_"))
        }
        libraries = [f"{self.pack}/lib", os.environ.get("LD_LIBRARY_PATH"), *nvidia_wheel_folders("lib")]
        relocated = {
            "LD_LIBRARY_PATH": ":".join(filter(None, libraries)),
            "OPAL_PKGDATADIR": f"{self.pack}/share/openmpi",
            "OMPI_MCA_mca_base_component_path": f"{self.pack}/lib/openmpi",
            "OMPI_MCA_mca_base_param_files": "none",
            "PMIX_MCA_mca_base_component_path": f"{self.pack}/lib/pmix",
            "PMIX_MCA_pcompress_base_silence_warning": "1",
            "HWLOC_PLUGINS_PATH": "",
        }
        return inherited | LOCAL_MPI | relocated

    def start(self, ranks: int, *words: object, log: Path | None = None) -> subprocess.Popen[bytes]:
        """Without a log, what the ranks print goes into the report."""
        mpirun = [self.pack / "bin/mpirun" if self.pack else "mpirun", "--oversubscribe", "--bind-to", "none"]
        command = [*map(str, [*mpirun, "-n", ranks, *words, "--device", self.device])]
        with log.open("wb") if log else contextlib.nullcontext(sys.stdout) as output:
            return subprocess.Popen(
                command, env=self.environment(), stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
            )

    @contextlib.contextmanager
    def serve(self, config: Config, *options: object, replicas: int = 1, ranks: int = 1) -> Iterator[Session]:
        """Runs a server on random weights. After a failure it keeps running, until the phase's processes are killed."""
        model = Path(tempfile.mkdtemp(dir=self.folder))
        state = model / "state"
        (model / "config.json").write_text(json.dumps(config))
        options += ("--model", model, "--random-weights", "--ranks-per-replica", ranks, "--port", 0)
        options += ("--state-dir", state, "--snapshot-interval", "1h", "--session-timeout", "1h")
        log = self.folder / "server.log"
        server = self.start(1 + replicas * ranks, self.binary, *options, log=log)
        while b"ready at" not in log.read_bytes():
            if server.poll() is not None:
                raise CheckError("tinkerd did not start")
            time.sleep(0.02)
        url, key = (line.split("=", 1)[1] for line in (state / "env").read_text().splitlines())
        session = Session(url, key, str(model))
        yield session
        session.finish()
        stop = [str(self.binary), "stop", "--state-dir", str(state)]
        subprocess.run(stop, env=self.environment(), stdout=sys.stderr, check=True)
        if server.wait() != 0:
            raise CheckError(f"tinkerd ended with status {server.returncode} when it was told to stop")
        shutil.rmtree(model)
