import re
import time


def wait_for(condition, what, timeout=60, pause=0.01):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(pause)


def assert_refuses(server, message, status=2):
    """Every rank exits by itself, and the cause is given once."""
    server.spawn()
    assert server.process.wait(timeout=60) == status, server.log()
    errors = [line for line in server.log().splitlines() if "tinkerd: error:" in line]
    assert len(errors) == 1, server.log()
    assert re.search(message, errors[0]), errors[0]
