"""Writes hwloc XML files of imaginary machines, for tinkerd plan --topology."""

from __future__ import annotations

import itertools
from pathlib import Path

GIB = 2**30


def write_topology(
    path: Path, sockets: int = 2, cores: int = 16, threads: int = 2, gpus: int = 4, memory: int = 256 * GIB
) -> Path:
    """The numbers are for each socket, which is one NUMA node. Each pair of GPUs has a PCI switch. As on Linux, the
    second thread of each core is numbered after the first threads of all."""
    indexes = itertools.count(1)

    def element(kind: str, attributes: str, inner: str = "") -> str:
        return f'<object type="{kind}" {attributes} gp_index="{next(indexes)}">{inner}</object>'

    def bitmap(bits: list[int]) -> str:
        value = sum(1 << bit for bit in bits)
        return ",".join(f"0x{value >> shift & 0xFFFFFFFF:08x}" for shift in range(max(bits) // 32 * 32, -1, -32))

    def placed(index: int, cpus: list[int], nodes: list[int]) -> str:
        sets = {"cpuset": bitmap(cpus), "nodeset": bitmap(nodes)}
        return f'os_index="{index}" ' + " ".join(
            f'{kind}{name}="{value}"' for name, value in sets.items() for kind in ("", "complete_")
        )

    def bridge(socket: int, bus: int, first: int, last: int, inner: str, slot: int = 0) -> str:
        address = f'pci_busid="{socket:04x}:{bus:02x}:{slot:02x}.0" pci_type="0604 [10b5:8747] [0000:0000] 00"'
        return element(
            "Bridge", f'bridge_type="1-1" bridge_pci="{socket:04x}:[{first:02x}-{last:02x}]" {address}', inner
        )

    def switch(socket: int, first: int) -> str:
        ports = ""
        for slot in range(min(2, gpus - first)):
            bus = 16 * first + 3 + slot
            gpu = element(
                "PCIDev", f'pci_busid="{socket:04x}:{bus:02x}:00.0" pci_type="0302 [10de:2330] [10de:16c1] a1"'
            )
            ports += bridge(socket, 16 * first + 2, bus, bus, gpu, slot)
        return bridge(socket, 0, 16 * first + 2, 16 * first + 4, ports, first)

    def cpus_of(core: int) -> list[int]:
        return [core + thread * sockets * cores for thread in range(threads)]

    def package(socket: int) -> str:
        own = range(socket * cores, (socket + 1) * cores)
        cpus = [cpu for core in own for cpu in cpus_of(core)]
        inner = element("NUMANode", f'{placed(socket, cpus, [socket])} local_memory="{memory}"')
        for core in own:
            siblings = "".join(element("PU", placed(cpu, [cpu], [socket])) for cpu in cpus_of(core))
            inner += element("Core", placed(core, cpus_of(core), [socket]), siblings)
        if switches := "".join(switch(socket, first) for first in range(0, gpus, 2)):
            inner += element("Bridge", f'bridge_type="0-1" bridge_pci="{socket:04x}:[00-ff]"', switches)
        return element("Package", placed(socket, cpus, [socket]), inner)

    cpus, nodes = list(range(sockets * cores * threads)), list(range(sockets))
    allowed = f'allowed_cpuset="{bitmap(cpus)}" allowed_nodeset="{bitmap(nodes)}"'
    machine = element("Machine", f"{placed(0, cpus, nodes)} {allowed}", "".join(map(package, nodes)))
    path.write_text(f'<?xml version="1.0" encoding="UTF-8"?>\n<topology version="2.0">{machine}</topology>\n')
    return path
