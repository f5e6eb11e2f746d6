"""Several hosts on one machine. Each has its own network, name and mounts, and all share a bridge in host 0."""

import contextlib
import ctypes
import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

SUBNET = "10.77.0.0/24"
CLONE_NEWNET = 0x40000000


def require_root():
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("making namespaces takes root")


@dataclass
class Host:
    name: str
    address: str
    holder: subprocess.Popen  # keeps the namespaces alive until its input is closed

    @property
    def prefix(self):
        return ["nsenter", "--target", str(self.holder.pid), "--net", "--uts", "--mount"]

    def run(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True, timeout=30)

    def processes(self):
        ours = Path(f"/proc/{self.holder.pid}/ns/net").readlink()
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid != self.holder.pid and Path(f"/proc/{process.pid}/ns/net").readlink() == ours:
                    found.append(process)
        return found

    def kill_processes(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def close(self):
        self.kill_processes()
        self.holder.communicate(timeout=30)

    def socket(self):
        def make():
            with Path(f"/proc/{self.holder.pid}/ns/net").open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
            return socket.socket()

        with ThreadPoolExecutor(1) as thread:  # a namespace is entered by one thread
            return thread.submit(make).result()


def start_host(name, address, setup="true"):
    """Makes a host whose only interface is loopback. `setup` is a shell script that runs there first."""
    require_root()
    script = f"{setup}; ip link set lo up; echo; exec cat"
    command = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", script]
    host = Host(name, address, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    assert host.holder.stdout.readline()
    return host


def relay(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


class Network:
    """`hosts[0]` is called login, and the others n1, n2 and so on."""

    def __init__(self, folder, count):
        self.hosts, self._listeners = [], []
        folder.mkdir()
        names = ["login", *(f"n{index + 1}" for index in range(count))]
        table = "".join(f"10.77.0.{index + 1} {name}\n" for index, name in enumerate(names))
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{table}")
        for index, name in enumerate(names):
            self._add_host(name, f"10.77.0.{index + 1}", folder / "hosts")
        self.agent = folder / "agent"  # stands in for ssh
        cases = "".join(f"{host.name}) enter='{' '.join(host.prefix)}' ;; " for host in self.hosts)
        self.agent.write_text(
            f'#!/bin/sh\nwhile [ "${{1#-}}" != "$1" ]; do shift; done\ncase $1 in {cases}esac\n'
            f'[ -e "{folder}/$1.down" ] && exit 255\nshift\nexec $enter sh -c "$*"\n'
        )
        self.agent.chmod(0o755)

    def _add_host(self, name, address, table):
        setup = f"hostname {name}; mount --bind {table} /etc/hosts; mount -t tmpfs none /dev/shm"
        host = start_host(name, address, setup)
        self.hosts.append(host)
        if name == "login":
            host.run("ip link add eth0 type bridge")
        else:
            self.hosts[0].run(
                f"ip link add name {name} type veth peer name eth0 netns {host.holder.pid};"
                f"ip link set {name} master eth0 up"
            )
        host.run(f"ip address add {address}/24 dev eth0; ip link set eth0 up")

    def mpi_environment(self):
        interfaces = ["OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include", "PRTE_MCA_prte_if_include"]
        agents = ["OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"]
        return dict.fromkeys(interfaces, SUBNET) | dict.fromkeys(agents, str(self.agent))

    def spread(self, *ranks):
        """Returns the arguments for a Server that has ranks[0] ranks on n1, ranks[1] on n2, and so on."""
        slots = ",".join(f"n{index + 1}:{count}" for index, count in enumerate(ranks))
        return {
            "ranks": sum(ranks),
            "prefix": self.hosts[1].prefix,
            "env": self.mpi_environment(),
            "mpirun_arguments": ["-H", slots, "--bind-to", "none"],
        }

    def set_link(self, host, up):
        """A cut link drops packets in silence: the host's own interface stays as it was."""
        self.hosts[0].run(f"ip link set {host.name} {'master eth0' if up else 'nomaster'}")
        marker = self.agent.with_name(f"{host.name}.down")
        marker.unlink() if up else marker.touch()

    def tunnel(self, host, url):
        """Forwards a local port to `url` as the host sees it, like ssh -L, and returns the local URL."""
        name, port = url.removeprefix("http://").rsplit(":", 1)
        address = next((each.address for each in self.hosts if each.name == name), name)
        listener = socket.create_server(("127.0.0.1", 0))
        self._listeners.append(listener)

        def carry(near):
            with near, contextlib.suppress(OSError), host.socket() as far:
                far.connect((address, int(port)))
                threading.Thread(target=relay, args=(far, near), daemon=True).start()
                relay(near, far)

        def accept():
            with contextlib.suppress(OSError):
                while True:
                    threading.Thread(target=carry, args=(listener.accept()[0],), daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    def start(self, server):
        server.start()
        server.url = self.tunnel(self.hosts[1], server.url)
        return server

    def close(self):
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()
        for host in self.hosts:
            host.close()
