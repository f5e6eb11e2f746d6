import re
import threading
import time
from concurrent.futures import Future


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


def replica_states(server):
    return sorted(replica["state"] for replica in server.status()["replicas"])


def in_background(function, *arguments):
    """On a thread that does not keep a failed test from ending."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
