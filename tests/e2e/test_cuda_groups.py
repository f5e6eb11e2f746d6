"""Groups of workers on GPUs, which here are the stand-in of tests/cuda."""

import json
import re
import shutil
import subprocess

import pytest

from lib.server import BINARY
from lib.topology import write_topology
from support.data import random_data, same_bits
from support.runs import Run
from support.servers import assert_refuses, scale_to
from support.stand_in import needs_cuda_toolkit

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}

pytestmark = needs_cuda_toolkit


def test_ranks_end_their_communicators_together_as_replicas_park_wake_and_stop(on_stand_in):
    """The stand-in's NCCL lets no rank end a communicator alone. The replicas that park hold part of a gradient."""
    server = on_stand_in("--token-budget", 8, "--min-replicas", 0, ranks=4).start()
    run, data = Run(server), random_data(1, [8, 8, 8])
    run.backward(data)
    scale_to(server, 2)
    scale_to(server, 1)
    run.step()
    expected = run.forward(data[:1])
    scale_to(server, 0)
    scale_to(server, 2)
    assert same_bits(run.forward(data[:1]), expected)
    assert server.stop() == 0, server.log()


@pytest.mark.parametrize("ranks_per_replica", [1, 2])
def test_workers_on_different_gpus_are_refused(on_stand_in, ranks_per_replica):
    wrapper = ["sh", "-c", 'STAND_IN_GPU="H${OMPI_COMM_WORLD_RANK}00" exec "$@"', "sh"]
    server = on_stand_in("--ranks-per-replica", ranks_per_replica, mpirun_arguments=wrapper)
    assert_refuses(server, r"rank 2 on \S+ has H200 where rank 1 on \S+ has H100, so their results would differ")


def test_a_replica_whose_arithmetic_has_changed_does_not_wake(on_stand_in, tmp_path):
    upgrade = tmp_path / "upgrade"
    with on_stand_in(env={"STAND_IN_CUBLAS_UPGRADE": str(upgrade)}) as server:
        assert re.search(r"computes on stand-in; compute capability .*; \d+ multiprocessors; cuBLAS", server.log())
        scale_to(server, 1)
        upgrade.touch()
        server.ask("scale", 2).check_returncode()
        server.await_log("cannot wake")
        assert re.search(r"rank \d on \S+ now has cuBLAS.* where its group has cuBLAS", server.log())
        upgrade.unlink()
        scale_to(server, 2)


def test_each_group_has_the_token_budget_of_its_own_device(on_stand_in, model, tmp_path):
    groups = [
        {"name": device, "model": str(model()), "served_name": f"on-{device}", "device": device, "replicas": 1}
        for device in ("cpu", "cuda")
    ]
    (tmp_path / "job.yaml").write_text(json.dumps({"groups": groups}))
    with on_stand_in("--config", tmp_path / "job.yaml", device=None) as server:
        for device, budget in (("cpu", 512), ("cuda", 8192)):
            server.client().create_lora_training_client(f"on-{device}", rank=1).result()
            assert f"in group {device}, with a token budget of {budget}\n" in server.log()


def gpus_on_the_bus(tmp_path):
    return {"HWLOC_XMLFILE": str(write_topology(tmp_path / "host.xml", cores=1, threads=1, gpus=1))}


def gpu_that_only_the_driver_sees(tmp_path):
    source = "int cuInit(unsigned flags) { return 0; } int cuDeviceGetCount(int *count) { *count = 1; return 0; }"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", tmp_path / "libcuda.so.1", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    topology = write_topology(tmp_path / "host.xml", cores=1, threads=1, gpus=0)
    return {"LD_LIBRARY_PATH": str(tmp_path), "HWLOC_XMLFILE": str(topology)}


@pytest.mark.parametrize("machine", [gpus_on_the_bus, gpu_that_only_the_driver_sees])
def test_auto_takes_a_gpu_that_works_and_refuses_one_that_does_not(private, on_stand_in, tmp_path, machine):
    env, options = machine(tmp_path), ("--host-memory", "1G")
    with on_stand_in(*options, device=None, ranks=2, env=env) as server:
        assert "--device auto chose cuda" in server.log()
    assert_refuses(private(*options, env=env), "there is a GPU, but it cannot be used: CUDA .*give --device cpu")

    (tmp_path / "tinkerd-cuda.so").write_text("broken")
    server = private(*options, env=env, binary=shutil.copy(BINARY, tmp_path))
    assert_refuses(server, "the CUDA module does not load: .*give --device cpu")
    with private(*options, "--device", "cpu", env=env):
        pass


@pytest.mark.parametrize(
    ("machine", "workers", "hiding"),
    [(gpus_on_the_bus, 1, NO_GPU), (gpus_on_the_bus, 3, {}), (gpu_that_only_the_driver_sees, 2, {})],
    ids=["hidden", "too few on the bus", "too few by the driver"],
)
def test_auto_takes_the_cpu_unless_there_is_a_gpu_for_each_worker(private, tmp_path, machine, workers, hiding):
    with private("--host-memory", "1G", ranks=1 + workers, env=machine(tmp_path) | hiding) as server:
        assert "--device auto chose cpu: there is not a GPU for each worker" in server.log()
