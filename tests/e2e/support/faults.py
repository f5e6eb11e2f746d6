"""Controls the faults that faults.c injects, through a file that the test and the server both map."""

import ctypes
import mmap
import subprocess
from pathlib import Path

POISON = [13, 113, 213, 113, 13]  # a worker that is sent these tokens dies
KILL, HOLD = 0, -1
NEVER = 2**30  # a countdown that does not run out


class Control(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int) for name in ("countdown", "error", "lasting", "hits", "tolerates_poison")),
        ("only", ctypes.c_char * 32),
        ("victim", ctypes.c_char * 112),
    ]

    def arm(self, error, countdown=1, lasting=False, only=""):
        self.clear()
        self.error, self.lasting, self.only, self.victim = error, lasting, only.encode(), b""
        self.countdown = countdown

    def count(self, only, function):
        """Returns how many operations of a kind the server makes while the function runs."""
        self.arm(0, NEVER, only=only)
        function()
        counted = NEVER - self.countdown
        self.clear()
        return counted

    def clear(self):
        self.countdown = self.lasting = self.hits = 0


def inject(server):
    """Preloads faults.c into a server that has not started yet, and returns its control block."""
    library, file = server.state.with_name("faults.so"), server.state.with_name("control")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    file.write_bytes(bytes(ctypes.sizeof(Control)))
    server.env |= {"LD_PRELOAD": str(library), "FAULT_CONTROL": str(file), "FAULT_DIRECTORY": f"{server.state}/"}
    with file.open("r+b") as opened:
        return Control.from_buffer(mmap.mmap(opened.fileno(), 0))
