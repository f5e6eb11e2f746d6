import threading
import time
from concurrent.futures import Future


def wait_for(condition, what, timeout=60, pause=0.01):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(pause)


def in_background(function, *arguments):
    """Calls the function on a daemon thread, which cannot keep a failed test from ending. Returns a Future."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
