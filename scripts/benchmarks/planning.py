"""How long the placement of a large job takes."""

from __future__ import annotations

import subprocess

from benchmarks.measure import Setting, medians, report, timed
from lib.server import BINARY
from lib.topology import write_topology

HOSTS, GPUS = 512, 8


def large_job(setting: Setting) -> None:
    topology = write_topology(setting.folder / "host.xml", cores=56, gpus=GPUS // 2)

    def plan(strategy: str) -> float:
        config = setting.folder / "plan.yaml"
        config.write_text(f"groups: [{{ranks_per_replica: 4, strategy: {strategy}, bundle: {{cpu: 12, gpu: 1}}}}]")
        options = ["-n", str(1 + HOSTS * GPUS), "--hosts", f"node[1-{HOSTS}]", "--topology", str(topology)]
        return timed(
            lambda: subprocess.check_output([str(BINARY), "plan", *options, "--config", str(config), "--json"])
        )

    for strategy, seconds in medians(
        {"pack": lambda _: plan("pack"), "spread": lambda _: plan("spread")}, setting.rounds
    ).items():
        report(f"tinkerd plan, {HOSTS * GPUS} workers on {HOSTS} hosts, {strategy}", f"{seconds:.2f} s")
