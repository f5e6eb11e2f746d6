"""Counts the bytes that a server's ranks exchange. MPI is made to use TCP, so that the kernel counts them."""

from __future__ import annotations

import re
import subprocess
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from lib.server import Server

OVER_TCP = {"OMPI_MCA_btl": "self,tcp"}  # the server's environment


@dataclass(frozen=True)
class Traffic:
    """Bytes by rank, with MPI's own headers and the heartbeats."""

    sent: Counter[int]
    received: Counter[int]

    @property
    def through_head(self) -> int:
        return self.sent[0] + self.received[0]

    @property
    def of_busiest_worker(self) -> int:
        """Returns the most that any worker has sent."""
        return max((size for rank, size in self.sent.items() if rank > 0), default=0)


def traffic_so_far(server: Server) -> Traffic:
    """Counts what each socket has received from another rank, which leaves out HTTP and mpirun."""
    ranks = {process.pid: rank for rank, process in server.rank_processes().items()}
    listing = subprocess.check_output(["ss", "-HOtinp", "state", "established"], text=True)
    sockets = {}  # by their own and their peer's address
    for line in listing.splitlines():
        owner, count = re.search(r"pid=(\d+)", line), re.search(r"bytes_received:(\d+)", line)
        if owner and int(owner[1]) in ranks:
            own, peer = line.split()[2:4]
            sockets[own, peer] = ranks[int(owner[1])], int(count[1]) if count else 0
    total = Traffic(Counter(), Counter())
    for (own, peer), (rank, size) in sockets.items():
        if (peer, own) in sockets:
            total.received[rank] += size
            total.sent[sockets[peer, own][0]] += size
    return total


def traffic_of(server: Server, work: Callable[[], object]) -> Traffic:
    before = traffic_so_far(server)
    work()
    after = traffic_so_far(server)
    return Traffic(after.sent - before.sent, after.received - before.received)
