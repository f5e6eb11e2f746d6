"""A program on a pseudo-terminal, as a person would run it."""

import os
import pty
import select
import subprocess
import termios
import time

from lib.server import BINARY
from support.hub import OUTSIDE_SETTINGS


class Terminal:
    def __init__(self, command, env):
        self.keyboard, self.device = pty.openpty()
        os.set_blocking(self.keyboard, False)
        self.unread, self.first_mode = b"", self.mode()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.device)
        # A shell that starts the tests in the background makes them ignore Ctrl-C, which the program would inherit.
        prefix = ["setsid", "--ctty", "env", "--default-signal=INT"]
        self.process = subprocess.Popen([*prefix, *command], env={"TERM": "xterm"} | env, **streams)

    def mode(self):
        return termios.tcgetattr(self.device)

    def type(self, keys):
        """Reads the output meanwhile, since the program may wait until there is room for it."""
        keys = keys.encode() if isinstance(keys, str) else keys
        while keys:
            readable, writable, _ = select.select([self.keyboard], [self.keyboard], [], 30)
            assert readable or writable
            self.unread += os.read(self.keyboard, 2**16) if readable else b""
            keys = keys[os.write(self.keyboard, keys) :] if writable else keys

    def expect(self, text):
        """Waits for the text, and returns the output since the last call, up to the text's end."""
        deadline = time.monotonic() + 30
        while text.encode() not in self.unread:
            assert time.monotonic() < deadline, f"{text!r} is not in {self.unread[-2000:]}"
            if select.select([self.keyboard], [], [], 1)[0]:
                self.unread += os.read(self.keyboard, 2**16)
        before, found, self.unread = self.unread.partition(text.encode())
        return (before + found).decode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
        os.close(self.device)


def environment(server=None, **changes):
    """Has none of this machine's settings for servers, proxies, certificates and terminals."""
    names = {*OUTSIDE_SETTINGS, "SSL_CERT_DIR", "TINKER_BASE_URL", "TINKER_API_KEY", "TERM", "NO_COLOR"}
    ours = {"TINKER_BASE_URL": server.url + "/", "TINKER_API_KEY": server.key} if server else {}
    return {name: value for name, value in os.environ.items() if name not in names} | ours | changes


def chat(server, text, *words, cwd=None, **variables):
    """Returns the exit status, standard output and standard error."""
    command, env = [BINARY, "chat", *map(str, words)], environment(server, **variables)
    text = text.encode() if isinstance(text, str) else text
    done = subprocess.run(command, input=text, env=env, cwd=cwd, capture_output=True, timeout=60, check=False)
    return done.returncode, done.stdout.decode(), done.stderr.decode()
