"""A tinkerd process on loopback, for the examples, the benchmarks and the tests."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

import psutil
import tinker

from lib.mpi import LOCAL_MPI

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BINARY = Path(os.environ.get("TINKERD_BINARY", Path(__file__).parents[2] / "build/release/tinkerd"))

Starter = Literal["mpirun", "launch", "alone"]


class Server:
    """Runs tinkerd with its state and its log under `folder`. It can be started again after it has ended."""

    def __init__(
        self,
        model: str | Path,
        folder: Path,
        *options: object,
        ranks: int = 2,
        starter: Starter = "mpirun",
        env: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
        mpirun_arguments: Sequence[str] = (),
        binary: Path = BINARY,
    ) -> None:
        self.model = str(model)
        self.state = folder / "state"
        self.log_path = folder / "server.log"
        self.options = [str(option) for option in options]
        self.ranks = ranks
        self.binary = str(binary)
        self.starter = starter
        self.env = {**os.environ, **LOCAL_MPI, **(env or {})}
        self.prefix = list(prefix)
        self.mpirun_arguments = list(mpirun_arguments)
        self.url = self.key = ""
        self._process: subprocess.Popen[bytes] | None = None
        self._seen: set[psutil.Process] = set()
        self._log_start = 0
        folder.mkdir(parents=True, exist_ok=True)

    @property
    def process(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            raise RuntimeError("the server has not been started")
        return self._process

    def command(self) -> list[str]:
        options = ["--model", self.model, "--state-dir", str(self.state), "--port", "0", *self.options]
        ranks = ["-n", str(self.ranks)]
        commands = {
            "alone": [self.binary, *options],
            "mpirun": ["mpirun", "--oversubscribe", *ranks, *self.mpirun_arguments, self.binary, *options],
            "launch": [self.binary, "launch", *ranks, *options, "--", *self.mpirun_arguments],
        }
        return self.prefix + commands[self.starter]

    def spawn(self) -> None:
        with self.log_path.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                self.command(), env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def log(self) -> str:
        """Returns what the server has printed since it was last started."""
        return self.log_path.read_bytes()[self._log_start :].decode(errors="replace")

    def await_log(self, text: str, count: int = 1, timeout: float = 120) -> None:
        deadline = time.monotonic() + timeout
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline
            if self.log().count(text) >= count:
                return
            if over:
                raise RuntimeError(f"tinkerd did not say {text!r}:\n{self.log()}")
            time.sleep(0.01)

    def start(self, timeout: float = 120) -> Self:
        self.spawn()
        try:
            self.await_log("ready at", timeout=timeout)
        except BaseException:
            self.kill()
            raise
        env = subprocess.run([*self.prefix, "cat", self.state / "env"], capture_output=True, text=True, check=True)
        self.url, self.key = (line.split("=", 1)[1] for line in env.stdout.splitlines())
        self.descendants()
        return self

    def descendants(self) -> list[psutil.Process]:
        """Returns the job's living processes, including those whose parent has died."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                root = psutil.Process(self.process.pid)
                self._seen.update([root, *root.children(recursive=True)])
        self._seen = {process for process in self._seen if is_alive(process)}
        return list(self._seen)

    def rank_processes(self) -> dict[int, psutil.Process]:
        ranks = {}
        for process in self.descendants():
            with contextlib.suppress(psutil.Error):
                if rank := process.environ().get("OMPI_COMM_WORLD_RANK", "0" if self.starter == "alone" else None):
                    ranks[int(rank)] = process
        return ranks

    def client(self, key: str | None = None, **arguments: Any) -> tinker.ServiceClient:
        return tinker.ServiceClient(base_url=self.url, api_key=key or self.key, **arguments)

    def ask(self, *words: object) -> subprocess.CompletedProcess[str]:
        """Runs a subcommand on the server's state directory."""
        command = [*self.prefix, *map(str, (self.binary, *words, "--state-dir", self.state))]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)

    def status(self) -> Any:
        return json.loads(self.ask("status", "--json").stdout)

    def add_key(self, name: str) -> str:
        return self.ask("key", "add", name).stdout.strip()

    def rest_client(self, key: str | None = None) -> tinker.RestClient:
        return tinker.RestClient(base_url=self.url, api_key=key or self.key)

    def stop(self) -> int:
        """Stops it gracefully, and returns its exit status."""
        try:
            self.ask("stop").check_returncode()
            return self.process.wait(timeout=60)
        finally:
            self.kill()

    def kill(self) -> None:
        """Kills every process of the job at once, and removes the files that Open MPI then leaves behind."""
        processes = self.descendants()
        segments = set()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                segments |= {Path(area.path) for area in process.memory_maps() if area.path.startswith("/dev/shm/")}
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        while any(is_alive(process) for process in processes):
            time.sleep(0.01)
        for path in segments:
            path.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None or self.process.poll() is not None:
            self.kill()
        elif (status := self.stop()) != 0:
            raise RuntimeError(f"tinkerd exited with {status}:\n{self.log()}")


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
