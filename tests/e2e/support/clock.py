"""Moves a server's clock forward with clock.c, so that a test need not wait for a timeout."""

import ctypes
import mmap
import subprocess
from pathlib import Path


def control_clock(server):
    """Preloads clock.c into a server that has not started yet. Add to the result's `value` to skip so many seconds."""
    library, file = server.state.with_name("clock.so"), server.state.with_name("clock")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    file.write_bytes(bytes(ctypes.sizeof(ctypes.c_int)))
    server.env |= {"LD_PRELOAD": str(library), "CLOCK_CONTROL": str(file)}
    with file.open("r+b") as opened:
        return ctypes.c_int.from_buffer(mmap.mmap(opened.fileno(), 0))
