"""How tinkerd launch sizes a job by its GPUs. test_slurm.py runs such jobs; here mpirun only notes its arguments."""

import json
import os
import re
import subprocess

import pytest

from lib.server import BINARY
from lib.topology import write_topology
from support.servers import write_mpirun

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]", "SLURM_GPUS_ON_NODE": "4"}
ALLOCATION = """JobId=7 JobName=tinkerd
   JOB_GRES=gpu:a100:5,gpu:h100:3,gpumem:64
     Nodes=n1 CPU_IDs=0-3 Mem=0 GRES=
     Nodes=n2 CPU_IDs=0-3 Mem=0 GRES=gpu:a100:3(IDX:0,2-3),gpumem(CNT:64),gpu:h100:3(IDX:4-6)
     Nodes=n3 CPU_IDs=0-3 Mem=0 GRES=gpu:2(IDX:0-1)
"""


@pytest.fixture
def launch(tmp_path):
    """Returns mpirun's ranks and hosts, or None, and the log. The machine has eight GPUs."""

    def run(*options, groups=None, allocation=ALLOCATION, **env):
        scontrol, calls = tmp_path / "scontrol", tmp_path / "calls"
        scontrol.write_text(f"#!/bin/sh\necho '{allocation}'" if allocation else "#!/bin/sh\nexit 1")
        scontrol.chmod(0o755)
        calls.write_text("")
        (tmp_path / "job.json").write_text(json.dumps({"groups": groups}))
        env |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HWLOC_XMLFILE": write_topology(tmp_path / "host.xml")}
        command = [BINARY, "launch", "--model", "any", "--config", "job.json", "--max-restarts", "0"]
        command += ["--mpirun", write_mpirun(tmp_path, "4.1.4", "exit 0"), *map(str, options)]
        result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False)
        job = " ".join(re.findall(r" -[nH] (\S+)", calls.read_text())) or None
        assert result.returncode == (1 if job else 2), result.stderr
        return job, result.stderr

    return run


@pytest.mark.parametrize(
    ("options", "how", "expected"),
    [
        ([], {}, "9"),
        (["--all-gpus", "--ranks-per-replica", 4], {}, "9"),
        ([], {"CUDA_VISIBLE_DEVICES": "1,5,6"}, "4"),
        (["--all-gpus"], {"groups": [{"bundle": {"gpu": 0.4}}]}, "17"),
        (["--all-gpus"], {"groups": [{"bundle": {"gpu": 2}}]}, "5"),
        ([], JOB, "9 n1:1,n2:6,n3:2"),
        (["--all-gpus"], JOB | {"SLURM_NTASKS": "3"}, "9 n1:1,n2:6,n3:2"),
        (["--ranks-per-replica", 4], JOB | {"SLURM_NTASKS": "3"}, "9 n1:1,n2:6,n3:2"),
        ([], JOB | {"allocation": None}, "13 n1:5,n2:4,n3:4"),
    ],
)
def test_every_gpu_gets_a_worker(launch, options, how, expected):
    assert launch(*options, **how)[0] == expected


@pytest.mark.parametrize(
    ("options", "how", "expected", "warns"),
    [
        (["-n", 3], {}, "3", False),
        (["--all-gpus", "--all-gpus=false", "-n", 3], {}, "3", False),
        (["--hosts", "a:2,b:1"], JOB, "3 a:2,b:1", False),
        ([], {"groups": [{"replicas": 2}]}, "3", False),
        ([], JOB | {"SLURM_NTASKS": "8"}, "9", False),
        ([], JOB | {"SLURM_NTASKS": "3"}, "4", True),
    ],
)
def test_ranks_hosts_tasks_and_replicas_come_before_the_gpus(launch, options, how, expected, warns):
    job, log = launch(*options, **how)
    assert (job, "3 worker(s) leave some of the job's 8 GPUs idle: --all-gpus" in log) == (expected, warns)


@pytest.mark.parametrize(
    ("options", "how", "message"),
    [
        (["--ranks-per-replica", 3], {}, r"8 GPU\(s\) .* do not make whole replicas .* of 3 rank.* or give -n 7 "),
        (["--ranks-per-replica", 16], JOB, r"8 GPU\(s\) .* of 16 rank\(s\)\): change .* the number of GPUs$"),
        (["--all-gpus"], {"groups": [{"replicas": 2}]}, r"needs 2 replica\(s\) .* give --all-gpus=false -n 3 "),
        (["--all-gpus", "--ranks-per-replica", 6], JOB, "with --all-gpus=false --hosts NODE:RANKS,... for 7 ranks"),
        (["--all-gpus"], {"CUDA_VISIBLE_DEVICES": ""}, "--all-gpus: this machine has no NVIDIA GPU"),
        (["--all-gpus"], JOB | {"allocation": "JobId=7"}, "--all-gpus: the Slurm job has no GPUs"),
        ([], JOB | {"SLURM_GPUS": "8"}, "spread the job's 8 GPUs unevenly.*--gpus-per-node"),
        (["--all-gpus", "-n", 3], {}, "--all-gpus: it takes the place of -n"),
        (["--all-gpus", "--device", "cpu"], {}, "--all-gpus: group default uses no GPUs"),
        (["--all-gpus"], {"groups": [{"name": "a"}, {"bundle": {"gpu": 2}}]}, "groups a and default need different"),
        (["--device", "cpu"], {}, "-n is missing"),
        (["--", "--hostfile", "others"], {}, "-n is missing"),
    ],
)
def test_gpus_that_give_no_size_are_refused_with_the_reason(launch, options, how, message):
    job, log = launch(*options, **how)
    assert job is None
    assert re.search(message, log), log
