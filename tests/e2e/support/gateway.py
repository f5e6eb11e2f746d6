import contextlib
import subprocess

from lib.server import BINARY


@contextlib.contextmanager
def gateway(state, prefix=(), options=()):
    """Runs a gateway for the state directory, and yields its URL and key."""
    command = [*prefix, BINARY, "gateway", "--state-dir", state, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "the gateway is ready" in process.stderr.readline()
            yield [line.split("=", 1)[1] for line in (state / "gateway.env").read_text().splitlines()]
        finally:
            process.terminate()
        assert process.wait(timeout=30) == 0
