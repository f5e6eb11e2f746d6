"""Controls the faults that rank_faults.c injects, through a file that the test and the server both map."""

import ctypes
import mmap
import subprocess
from pathlib import Path


class Control(ctypes.Structure):
    """`thread` is a name that `top -H` shows, or empty for a rank's main thread."""

    _fields_ = [
        *((name, ctypes.c_int) for name in ("rank", "refused_size", "microseconds", "hits", "largest_message")),
        ("function", ctypes.c_char * 32),
        ("thread", ctypes.c_char * 16),
    ]

    def refuse_buffers(self, rank, size, thread=""):
        self.clear()
        self.rank, self.thread, self.refused_size = rank, thread.encode(), size

    def stall(self, rank, function, seconds=0, thread=""):
        """Delays every call of the function by that long. With 0, the next call never returns."""
        self.clear()
        self.rank, self.thread, self.microseconds = rank, thread.encode(), int(seconds * 1e6)
        self.function = function.encode()

    def clear(self):
        self.function = b""
        self.refused_size = self.hits = 0


def inject(server):
    """Preloads rank_faults.c into a server that has not started yet, and returns its control block."""
    library, file = server.state.with_name("rank_faults.so"), server.state.with_name("rank_control")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    file.write_bytes(bytes(ctypes.sizeof(Control)))
    server.env |= {"LD_PRELOAD": str(library), "RANK_FAULT_CONTROL": str(file)}
    with file.open("r+b") as opened:
        return Control.from_buffer(mmap.mmap(opened.fileno(), 0))
