"""The shipped templates, on a real Slurm, through the gateway."""

import contextlib
import json
import re
import tempfile
from pathlib import Path

import pytest

from lib.server import BINARY
from support.data import assert_close, random_data, same_bits
from support.gateway import gateway
from support.network import Network
from support.runs import Run
from support.servers import hosts_of
from support.slurm import TEMPLATES, Slurm
from support.waiting import in_background, wait_for


@pytest.fixture
def cluster(model, new_server):
    """Yields Slurm, a Server that points at the login node's gateway, and its options. Sockets need a short path."""
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Network(Path(name) / "network", 2)) as network:
        slurm = Slurm(network, Path(name))
        server = new_server(model(), Path(name), starter="alone", prefix=slurm.login.prefix)
        with gateway(server.state, slurm.login.prefix) as (url, server.key):
            server.url = network.tunnel(slurm.login, url)
            yield slurm, server, server.command()[len(server.prefix) + 1 :]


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
