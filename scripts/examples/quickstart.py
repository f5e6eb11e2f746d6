"""Starts a server of its own under mpirun, runs the supervised example on it, and stops it."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
from pathlib import Path

from lib.server import DEFAULT_MODEL, Server
from supervised import fine_tune

DOWNLOAD_SECONDS = 3600


def echo_log(server: Server, done: threading.Event) -> None:
    shown = 0
    while True:
        last = done.wait(0.2)
        text = server.log() if server.log_path.exists() else ""
        print(text[shown:], end="", flush=True)
        shown = len(text)
        if last:
            return


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it needs no PyTorch to be a tokenizer
    with tempfile.TemporaryDirectory(prefix="tinkerd-quickstart-") as folder:
        server = Server(DEFAULT_MODEL, Path(folder), ranks=3)
        print(*server.command(), flush=True)
        started = threading.Event()
        echo = threading.Thread(target=echo_log, args=(server, started))
        echo.start()
        try:
            server.start(timeout=DOWNLOAD_SECONDS)
        except RuntimeError:
            sys.exit("The server did not start.")
        finally:
            started.set()
            echo.join()
        try:
            with server.client() as service:
                before, after = fine_tune(service, DEFAULT_MODEL)
        except BaseException:
            server.kill()
            raise
        status = server.stop()
    print(f"Accuracy went from {before:.0%} to {after:.0%}. The server has stopped, with status {status}.")
    print(f"The README shows how to start a server of your own. This Python has the tinker SDK: {sys.executable}")
    sys.exit(status)


if __name__ == "__main__":
    main()
