"""Orders for faults.c, in a file that both sides map."""

import ctypes
import mmap
import subprocess
from pathlib import Path

POISON = [13, 113, 213, 113, 13]  # a worker that is sent these tokens dies
KILL, HOLD = 0, -1


class Orders(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int) for name in ("countdown", "error", "lasting", "hits")),
        ("only", ctypes.c_char * 32),
        ("victim", ctypes.c_char * 112),
    ]

    def arm(self, error, countdown=1, lasting=False, only=""):
        self.clear()
        self.error, self.lasting, self.only, self.victim = error, lasting, only.encode(), b""
        self.countdown = countdown

    def clear(self):
        self.countdown = self.lasting = self.hits = 0


def inject(server):
    """Call before the server starts."""
    library, file = server.state.with_name("faults.so"), server.state.with_name("orders")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    file.write_bytes(bytes(ctypes.sizeof(Orders)))
    server.env |= {"LD_PRELOAD": str(library), "FAULT_ORDERS": str(file), "FAULT_DIRECTORY": f"{server.state}/"}
    with file.open("r+b") as opened:
        return Orders.from_buffer(mmap.mmap(opened.fileno(), 0))
