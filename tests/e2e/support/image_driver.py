"""Decodes images with tests/image/decode.c."""

import os
import struct
import subprocess
from pathlib import Path

import numpy as np

from lib.server import BINARY

REQUEST = struct.Struct("<8siiQ")
REPLY = struct.Struct("<iiiiddQ")
ERROR_USER = 0


class ImageRefused(Exception):
    """The file is at fault."""


class ImageDriver:
    def __init__(self, program=BINARY.parent / "image-decode", env=None):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([program], stdin=pipe, stdout=pipe, stderr=pipe, env=os.environ | (env or {}))
        self.check_seconds = self.decode_seconds = 0.0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """The libraries must have printed nothing."""
        _, errors = self.process.communicate(timeout=60)
        assert (self.process.returncode, errors) == (0, b"")

    def _ask(self, file, format, size):
        format = format or ("jpeg" if file.startswith(b"\xff") else "png")
        self.process.stdin.write(REQUEST.pack(format.encode(), *size, len(file)) + file)
        self.process.stdin.flush()
        reply = self.process.stdout.read(REPLY.size)
        assert reply, self.process.stderr.read()
        failed, kind, height, width, self.check_seconds, self.decode_seconds, length = REPLY.unpack(reply)
        data = self.process.stdout.read(length)
        if failed:
            assert kind == ERROR_USER or b"out of memory" in data, data
            raise (ImageRefused if kind == ERROR_USER else MemoryError)(data.decode())
        return (height, width), data

    def check(self, file, format=None):
        """Returns the height and width."""
        return self._ask(file, format, (-1, -1))[0]

    def decode(self, file, size=None, format=None):
        """Returns [height, width, 3] bytes."""
        own_size, data = self._ask(file, format, size or (0, 0))
        return np.frombuffer(data, np.uint8).reshape(*(size or own_size), 3)

    def peak_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024
