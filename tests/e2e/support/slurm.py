"""A real Slurm on the hosts of a Network: the controller on login, and the nodes n1 and n2."""

import os
import re
import stat
import subprocess
from pathlib import Path

from lib.mpi import LOCAL_MPI
from lib.server import BINARY
from support.waiting import wait_for

TEMPLATES = Path(__file__).parents[3] / "scripts/slurm"

CONFIGURATION = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/controller
SlurmdSpoolDir={folder}/spool-%n
TmpFS={folder}/tmp-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
ReturnToService=2
GresTypes=gpu
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""

MIXED_NODES = """
SelectTypeParameters=CR_CPU
NodeName=n1 CPUs=4 Features=plain
NodeName=n2 CPUs=4 Features=fast,roomy Gres=gpu:h100:2 Weight=10
"""
GPU_NODES = """
SelectTypeParameters=CR_CPU_Memory
NodeName=n[1-2] CPUs=16 RealMemory=250000 Gres=gpu:h100:2
"""


class Slurm:
    def __init__(self, network, folder, nodes):
        self.login, self.folder = network.hosts[0], folder
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, nodes=nodes))
        with_gpus = re.search(r"NodeName=(\S+) .*Gres", nodes)[1]
        (folder / "gres.conf").write_text(f"NodeName={with_gpus} Name=gpu Type=h100 File={folder}/gpu[0-1]\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for name in ("controller", "spool-n1", "spool-n2", "tmp-n1", "tmp-n2"):
            (folder / name).mkdir()
        for name in ("gpu0", "gpu1"):
            os.mknod(folder / name, stat.S_IFCHR | 0o666, os.makedev(1, 3))
        self.env = os.environ | LOCAL_MPI | network.mpi_environment()
        self.env |= {"SLURM_CONF": str(folder / "slurm.conf"), "TINKERD": str(BINARY), "PMIX_MCA_psec": "native"}
        self.run("mungekey", "--create", "--keyfile", folder / "munge.key")
        self.run(
            "munged",
            "--force",
            *(
                f"--{kind}={folder}/munge.{kind.split('-')[0]}"
                for kind in ("key-file", "socket", "pid-file", "seed-file", "log-file")
            ),
        )
        self.run("slurmctld", "-c")
        for node in network.hosts[1:3]:
            self.run("slurmd", "-N", node.name, host=node)
        wait_for(lambda: self.run("sinfo", "-h", "-o", "%D %T") == "2 idle", "Slurm's nodes", pause=0.2)

    def run(self, *words, host=None):
        command = [*(host or self.login).prefix, f"--wd={self.folder}", *map(str, words)]
        result = subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=60, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def submit(self, *words):
        return self.run("sbatch", "--parsable", "--output=tinkerd-%j.out", *words)

    def output(self, job):
        path = self.folder / f"tinkerd-{job}.out"
        return path.read_text() if path.exists() else ""

    def await_output(self, job, text, count=1):
        try:
            wait_for(lambda: self.output(job).count(text) >= count, text, pause=0.1)
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.output(job)}{self.run('squeue')}") from None

    def describe(self, job, fields):
        return self.run("squeue", "-h", "-t", "all", "-j", job, "-o", fields).splitlines()[0]
