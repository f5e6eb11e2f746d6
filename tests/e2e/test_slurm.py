"""The shipped templates, on a real Slurm, through the gateway."""

import contextlib
import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from lib.server import BINARY
from lib.topology import write_topology
from support.data import assert_close, random_data, same_bits
from support.gateway import gateway
from support.network import Network
from support.rounding import sample_and_score
from support.runs import Run
from support.servers import hosts_of
from support.slurm import GPU_NODES, MIXED_NODES, TEMPLATES, Slurm
from support.stand_in import ASAN, STAND_IN, needs_cuda_toolkit
from support.waiting import in_background, wait_for


@pytest.fixture
def cluster(request, model, new_server):
    """Yields Slurm, a Server that points at the login node's gateway, and its options. Sockets need a short path."""
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Network(Path(name) / "network", 2)) as network:
        slurm = Slurm(network, Path(name), getattr(request, "param", MIXED_NODES))
        server = new_server(model(), Path(name), starter="alone", prefix=slurm.login.prefix)
        with gateway(server.state, slurm.login.prefix) as (url, server.key):
            server.url = network.tunnel(slurm.login, url)
            yield slurm, server, server.command()[len(server.prefix) + 1 :]


on_gpu_nodes = pytest.mark.parametrize("cluster", [GPU_NODES], ids=["GPU nodes"], indirect=True)


def with_gpus(slurm, binary):
    """Returns the option of sbatch with which the program finds two GPUs on each node's bus."""
    topology = write_topology(slurm.folder / "node.xml", cores=1, threads=1, gpus=1)
    variables = ASAN | {"TINKERD": binary, "HWLOC_XMLFILE": topology, "STAND_IN_MEMORY": "4e9"}
    return ",".join(["--export=ALL", *(f"{name}={value}" for name, value in variables.items())])


def workers_of(server):
    """Returns each worker's host, the PCI domain of each of its GPUs, and its stage."""
    ranks = server.status()["ranks"][1:]
    return sorted((rank["host"], *(int(gpu[:4]) for gpu in rank["gpus"]), rank["stage"]) for rank in ranks)


def assert_completes(slurm, server, job):
    assert server.ask("stop").returncode == 0
    wait_for(lambda: slurm.describe(job, "%T") == "COMPLETED", "the job to end", pause=0.1)


def test_a_client_waits_for_a_queued_job_and_trains_across_a_requeue_onto_another_node(shared, cluster):
    slurm, server, options = cluster
    job = slurm.submit("--hold", TEMPLATES / "one-node.sbatch", *options)
    early = in_background(Run, server)
    slurm.run("scontrol", "release", job)
    run = early.result().train(1)
    first = hosts_of(server)[0]
    assert re.search(rf"ready at http://{first}:(\d+)", slurm.output(job))
    assert re.search(rf"ssh -N -L (\d+):{first}:\1 root@login", slurm.output(job))
    run.backward(random_data(2))

    slurm.run("scontrol", "update", f"NodeName={first}", "State=DRAIN", "Reason=test")
    slurm.run("scancel", "--batch", "--signal=USR1", job)  # as before the time limit
    wait_for(lambda: slurm.describe(job, "%T") == "PENDING", "the job to be requeued", pause=0.1)
    step = in_background(run.step)
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    step.result()
    assert first not in hosts_of(server)
    assert "restoring it from its snapshot" in slurm.output(job)
    assert same_bits(run.train(3).probe(), Run(shared()).train(1, 2, 3).probe())
    assert_completes(slurm, server, job)


def test_many_nodes_train_together_and_scaling_down_shrinks_the_allocation(shared, cluster):
    slurm, server, options = cluster
    job = slurm.submit(TEMPLATES / "many-nodes.sbatch", *options, "--token-budget", 64)
    slurm.await_output(job, "ready at")
    assert hosts_of(server) == ["n1", "n1", "n2"]
    run = Run(server).train(1)
    assert server.ask("scale", 1).returncode == 0, slurm.output(job)
    assert slurm.describe(job, "%N") == "n1"
    assert_close(run.train(2).probe(), Run(shared()).train(1, 2).probe(), 1e-4, "logprobs")
    assert_completes(slurm, server, job)


def test_a_head_sits_alone_beside_gpu_workers_whose_gres_and_features_runs_can_ask_for(cluster):
    slurm, server, options = cluster
    job = slurm.submit(TEMPLATES / "cpu-head-gpu-workers.sbatch", *options, "--ranks-per-replica", 2)
    slurm.await_output(job, "ready at")
    assert hosts_of(server) == ["n1", "n2", "n2"]
    assert "each replica offers h100 2, fast 1000000, roomy 1000000" in slurm.output(job)
    metadata = {"resources": json.dumps({"h100": 2, "fast": 1})}
    Run(server, server.client().create_lora_training_client(server.model, user_metadata=metadata).result()).train(1)
    slurm.run("scancel", "--batch", "--signal=USR1", f"{job}+0")
    wait_for(lambda: slurm.describe(job, "%T") == "PENDING", "the job to be requeued", pause=0.1)


@needs_cuda_toolkit
@on_gpu_nodes
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param("one-gpu-node", [("n1", 0, 0), ("n1", 1, 0)], marks=pytest.mark.long),
        ("many-gpu-nodes", [("n1", 0, 0), ("n1", 1, 0), ("n2", 0, 1), ("n2", 1, 1)]),
    ],
    ids=["one node", "many nodes"],
)
def test_a_gpu_template_uses_every_gpu_and_trains_across_a_requeue(cluster, template, expected):
    slurm, server, options = cluster
    del options[(cache := options.index("--cache-dir")) : cache + 2]
    script = [TEMPLATES / f"{template}.sbatch", *options, "--ranks-per-replica", len(expected)]
    job = slurm.submit("--gpus-per-node=2", with_gpus(slurm, STAND_IN), *script)
    slurm.await_output(job, "ready at")
    assert workers_of(server) == expected
    assert "CUDA (stand-in) kernels" in slurm.output(job)
    assert list((slurm.folder / "cache/tinkerd").glob("*.fingerprint"))
    runs, data = [Run(server) for _ in range(2)], random_data(1, [9, 20])
    for run in runs:
        run.backward(data)
    runs[0].step()
    samples = sample_and_score(runs[0])

    slurm.run("scancel", "--batch", "--signal=USR1", job)
    wait_for(lambda: slurm.describe(job, "%T") == "PENDING", "the job to be requeued", pause=0.1)
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    slurm.await_output(job, "ready at", 2)
    runs[1].step()
    assert sample_and_score(runs[1]) == samples
    assert_completes(slurm, server, job)


@pytest.mark.long
@on_gpu_nodes
@pytest.mark.parametrize(
    ("request_of_slurm", "flags"),
    [
        ("--gres=gpu:2", ""),
        ("--gres=gpu:h100:2 --ntasks-per-node=1", "--all-gpus"),
        ("--gpus-per-node=2 --ntasks-per-node=2", ""),
        ("--gpus-per-task=1 --ntasks-per-node=2", ""),
        ("--gpus-per-task=1 --ntasks=4", "--all-gpus"),
        ("--gpus-per-task=2 --ntasks=2", "--all-gpus"),
        ("--gpus=4", ""),
        ("--gpus=4 --ntasks-per-gpu=1", ""),
    ],
)
def test_launch_uses_every_gpu_however_slurm_was_asked_for_them(cluster, tmp_path, request_of_slurm, flags):
    slurm, server, options = cluster
    without_module = shutil.copy(BINARY, tmp_path)  # the CUDA module would refuse these fake GPUs
    line = f"--wrap=exec $TINKERD launch {' '.join(options)} --host 0.0.0.0 --max-restarts 0 {flags}"
    job = slurm.submit("--nodes=2", *request_of_slurm.split(), with_gpus(slurm, without_module), line)
    slurm.await_output(job, "ready at")
    assert workers_of(server) == [(host, gpu, 0) for host in ("n1", "n2") for gpu in (0, 1)]
    assert_completes(slurm, server, job)


@pytest.mark.parametrize("starter", ["mpirun", "srun --mpi=pmix"])
def test_a_plain_line_in_a_batch_script_serves_within_the_cpus_that_were_granted(cluster, starter):
    slurm, server, options = cluster
    job = slurm.submit("--nodes=2", "--ntasks=2", f"--wrap=exec {starter} {BINARY} {' '.join(options)} --host 0.0.0.0")
    slurm.await_output(job, "ready at")
    assert [(rank["host"], len(rank["cpus"])) for rank in server.status()["ranks"]] == [("n1", 1), ("n2", 1)]
    Run(server).train(1)
    assert_completes(slurm, server, job)


def test_srun_without_pmix_gives_the_fix_and_no_server(cluster):
    slurm, _, options = cluster
    job = slurm.submit("--nodes=2", "--ntasks=2", f"--wrap=exec srun --mpi=none {BINARY} {' '.join(options)}")
    wait_for(lambda: slurm.describe(job, "%T") == "FAILED", "the job to fail", pause=0.1)
    assert slurm.output(job).count("use srun --mpi=pmix") == 1
    assert "ready at" not in slurm.output(job)
