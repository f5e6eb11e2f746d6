"""The CUDA module without a GPU: as nvcc builds it, and as it runs on the stand-in of tests/cuda."""

import os
import re
import subprocess

import numpy as np
import pytest
import tinker
import torch

from lib.server import BINARY
from support.data import assert_close, logprobs_of, random_data, random_tokens, same_bits, sequence_datum
from support.models import write_model
from support.reference import Reference
from support.runs import Run, sample
from support.servers import SMALL_PIECES, assert_refuses, replica_states, selftest
from support.waiting import wait_for

ROOT = BINARY.parents[2]
STAND_IN = ROOT / "build/sanitized/stand-in/tinkerd"
ASAN = {"ASAN_OPTIONS": "detect_leaks=0"}  # Open MPI leaks
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}

pytestmark = pytest.mark.skipif(
    not (BINARY.with_name("tinkerd-cuda.so").exists() or os.environ.get("CI")), reason="the CUDA toolkit is missing"
)


def check_stand_in(*words, **how):
    return selftest("cuda", "--quick", *words, binary=STAND_IN, **ASAN, **how)


@pytest.fixture
def on_stand_in(private):
    def make(*options, folder=None, ranks=3, **env):
        options = ["--device", "cuda", *SMALL_PIECES, *options]
        return private(*options, model_folder=folder, ranks=ranks, binary=STAND_IN, env=ASAN | env)

    return make


def test_no_kernel_spills_registers():
    usage = "".join(path.read_text() for path in BINARY.parent.glob("kernels/cuda/*.usage"))
    spills = re.findall(r"properties for (\S+)\n.* (\d+) bytes spill stores", usage)
    assert len(spills) > 50
    assert [name for name, size in spills if size != "0"] == []
    assert "warning" not in usage


def test_without_a_gpu_auto_says_why_it_chose_the_cpu_and_cuda_is_refused(private):
    with private(env=NO_GPU) as server:
        assert re.search("--device auto chose cpu: .*GPU", server.log())
    assert_refuses(private("--device", "cuda", ranks=3, env=NO_GPU), "--device cuda: .*GPU")


def test_the_program_itself_needs_none_of_cudas_libraries():
    assert not re.search("lib(cuda|cublas|nccl)", subprocess.check_output(["ldd", BINARY], text=True))


def test_every_operation_agrees_with_the_reference():
    result = check_stand_in()
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" ok ") == 16


def test_so_do_the_collectives_of_three_ranks():
    result = check_stand_in("collectives", ranks=3)
    assert (result.returncode, result.stdout.count(" ok ")) == (0, 1), result.stdout + result.stderr


def barriers(file):
    lines = (ROOT / "kernels/cuda" / file).read_text().splitlines()
    return [f"{file}:{number}" for number, line in enumerate(lines, 1) if re.search(r"__sync(threads|warp)\(", line)]


@pytest.mark.parametrize(
    ("check", "skipped"),
    [
        *(
            ("attention", each)
            for file in ("attention.cu", "attention.cuh", "attention_backward.cu")
            for each in barriers(file)
        ),
        *(("experts", each) for each in barriers("product.cu")[:-1]),  # the last is for sums of no terms
        *(("draws", each) for each in barriers("softmax.cu")),
        ("norm", "cudaStreamSynchronize"),
        ("transfers", "cudaEventSynchronize"),
    ],
)
def test_leaving_out_a_barrier_or_a_wait_is_noticed(check, skipped):
    result = check_stand_in(check, STAND_IN_SKIP=skipped)
    assert result.returncode != 0
    assert re.search("FAILED|stand-in: |AddressSanitizer", result.stdout + result.stderr)


def gradient_error(truth, gradients):
    """Of the factor that is furthest off, as a share of its norm."""
    expected = {name: factor.grad.numpy() for name, factor in truth.factors.items()}
    return np.max([np.linalg.norm(gradients[name] - each) / np.linalg.norm(each) for name, each in expected.items()])


@pytest.mark.parametrize(
    ("family", "workers", "size"),
    [("llama", 2, 1), ("qwen2", 1, 1), ("qwen3", 3, 3), ("qwen3_moe", 2, 2), ("qwen3_5", 1, 1), ("qwen3_5_moe", 2, 2)],
)
def test_training_matches_pytorch_and_sampling_matches_training(on_stand_in, tmp_path, family, workers, size):
    """Against PyTorch in fp32, we may be twice as far off as PyTorch in bf16. Where a rounding that sends a token to
    another expert would make that a wide allowance, every expert is chosen."""
    changes = {"num_experts_per_tok": 7} if family == "qwen3_5_moe" else {}
    folder = write_model(tmp_path / "model", family, **changes)
    with on_stand_in("--ranks-per-replica", size, folder=folder, ranks=1 + workers) as server:
        assert "CUDA (stand-in) kernels" in server.log()
        run, data = (
            Run(server).train(100),
            random_data(1, [1, 35]) + random_data(2, [2, 9], prefix=random_tokens(0, 33)),
        )
        truth, peer = (Reference(server.model, run.checkpoint().weights) for _ in range(2))
        expected = np.concatenate(truth.backward(data)[0])
        with torch.autocast("cpu", torch.bfloat16):
            allowed = 2 * np.std(np.concatenate(peer.backward(data)[0]) - expected)
        assert_close(np.std(np.concatenate(logprobs_of(run.backward(data))) - expected), 0, allowed, "logprobs")
        allowed = 2 * gradient_error(truth, {name: factor.grad.numpy() for name, factor in peer.factors.items()})
        assert_close(gradient_error(truth, truth.split(run.take_gradient())), 0, allowed, "gradient")

        prompt = random_tokens(3, 29)
        samples = sample(run.sampler(), prompt, 3, max_tokens=6, seed=1, stop=[], top_p=0.9)
        scored = run.forward([sequence_datum(prompt + each.tokens) for each in samples])
        assert same_bits([row[len(prompt) - 1 :] for row in scored], [each.logprobs for each in samples])


def test_a_replica_that_wakes_gets_its_adapters_over_nccl(on_stand_in):
    with on_stand_in() as server:
        run = Run(server).train(1)
        server.ask("scale", 1).check_returncode()
        wait_for(lambda: replica_states(server) == ["active", "parked"], "a replica to park")
        data = random_data(3, [40, 40])  # one for each replica
        expected = run.train(2).forward(data)
        server.ask("scale", 2).check_returncode()
        wait_for(lambda: replica_states(server) == ["active", "active"], "it to wake")
        assert same_bits(run.forward(data), expected)


def test_running_out_of_memory_fails_a_request_and_not_the_job(on_stand_in):
    with on_stand_in("--adapter-memory", "1G") as server:
        run = Run(server)
        expected = run.probe()
        with pytest.raises(tinker.RequestFailedError, match="out of GPU memory"):
            for _ in range(100):
                Run(server, rank=512)
        assert same_bits(run.probe(), expected)


def test_an_error_that_nccl_reports_later_ends_the_job(on_stand_in, tmp_path):
    server = on_stand_in("--watchdog-timeout", "10s", STAND_IN_NCCL_FAULT=str(tmp_path / "fault")).start()
    (tmp_path / "fault").touch()
    assert server.process.wait(60) != 0
    assert re.search("rank 2 on .*NCCL has failed: remote process exited", server.log())


def test_the_check_for_gpu_nodes_fits_its_limit_and_passes_on_the_cpu(tmp_path):
    archive = tmp_path / "gpu-check.tar.gz"
    subprocess.run([ROOT / "scripts/gpu/pack.sh", BINARY.parent, archive], check=True)
    assert archive.stat().st_size < 50e6
    command = [ROOT / "scripts/gpu-check", "--device", "cpu", "--gpus", "2", "--toy"]
    output = subprocess.check_output(command, env=os.environ | {"GPU_CHECK_ARCHIVE": str(archive)}, text=True)
    assert output.endswith("All checks passed.\n")
