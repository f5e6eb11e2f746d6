"""The latency of a training step so small that only the round trip counts, compared with SkyRL's."""

from __future__ import annotations

import contextlib
import os
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.measure import Peer, Setting, environment_of, medians, report
from benchmarks.models import write_reshaped
from lib.server import Server


@contextlib.contextmanager
def skyrl(model: Path, folder: Path) -> Iterator[str]:
    """Runs a SkyRL server, and yields its URL."""
    folder.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    programs = environment_of("skyrl")
    settings = {
        "base-model": model,
        "host": "127.0.0.1",
        "port": port,
        "checkpoints-base": folder,
        "database-url": f"sqlite:///{folder}/tinker.db",
        "backend-config": '{"max_lora_adapters": 2}',
    }
    command = ["uv", "run", "--no-project", "--offline", "-m", "skyrl.tinker.api"]
    command += [str(word) for name, value in settings.items() for word in (f"--{name}", value)]
    env = os.environ | {"VIRTUAL_ENV": str(programs.parent), "PATH": f"{programs}:{os.environ['PATH']}"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)
    try:
        while "Uvicorn running" not in (folder / "log").read_text():
            if process.poll() is not None:
                raise RuntimeError(f"SkyRL did not start:\n{(folder / 'log').read_text()}")
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(process.pid)
            for each in [*root.children(recursive=True), root]:
                each.kill()
        process.wait()


def compare(setting: Setting) -> None:
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = write_reshaped(
        setting.model, setting.new_folder(), num_hidden_layers=2, head_dim=16, vocab_size=512, **shape
    )
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(model, setting.new_folder()))
        addresses = {
            "tinkerd": (server.url, server.key),
            "SkyRL": (stack.enter_context(skyrl(model, setting.new_folder())), "tml-unused"),
        }
        clients = {}
        for name, (url, key) in addresses.items():
            env = os.environ | {"TINKER_BASE_URL": url, "TINKER_API_KEY": key}
            clients[name] = Peer(
                environment_of("sdk-0.16") / "python", "-m", "benchmarks.round_trip_client", model, env=env
            )
            stack.callback(clients[name].close)
        seconds = medians({name: client.round("wall") for name, client in clients.items()}, setting.rounds)
        in_sdk = statistics.median(map(clients["tinkerd"].round("processor"), range(setting.rounds)))
    report("tinkerd", f"{seconds['tinkerd'] * 1e3:6.1f} ms, while the SDK computes for {in_sdk * 1e3:.1f} ms")
    report("SkyRL", f"{seconds['SkyRL'] * 1e3:6.1f} ms   tinkerd: {seconds['tinkerd'] / seconds['SkyRL']:.1%} of it")
