"""Whole models on the CUDA module, as it runs on the stand-in of tests/cuda."""

import re
import subprocess

import pytest
import tinker

from lib.server import BINARY
from support.data import random_data, random_tokens, same_bits
from support.models import FAMILIES, NEWER_FAMILIES, write_model
from support.rounding import assert_matches_pytorch_within_rounding, sample_and_score
from support.runs import Run, draw
from support.servers import SMALL_MICRO_BATCHES, assert_refuses, replica_states
from support.stand_in import needs_cuda_toolkit
from support.waiting import wait_for

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
DEBUG = ("--log-level", "debug")

pytestmark = needs_cuda_toolkit


def test_without_a_gpu_auto_says_why_it_chose_the_cpu_and_cuda_is_refused(private):
    with private(env=NO_GPU) as server:
        assert re.search("--device auto chose cpu: .*GPU", server.log())
    assert_refuses(private("--device", "cuda", ranks=3, env=NO_GPU), "--device cuda: .*GPU")


def test_the_program_itself_needs_none_of_cudas_libraries():
    assert not re.search("lib(cuda|cublas|nccl)", subprocess.check_output(["ldd", BINARY], text=True))


@pytest.mark.parametrize(
    ("family", "workers", "size"),
    [
        *((family, size, size) for family in FAMILIES + NEWER_FAMILIES for size in (1, 2)),
        ("llama", 2, 1),
        ("qwen3", 3, 3),
    ],
)
def test_training_matches_pytorch_and_sampling_matches_training(on_stand_in, tmp_path, family, workers, size):
    """qwen3_5_moe uses all its experts, since a token that rounding sent to another would widen the tolerance."""
    changes = {"num_experts_per_tok": 7} if family == "qwen3_5_moe" else {}
    options = ("--ranks-per-replica", size, *SMALL_MICRO_BATCHES, *DEBUG)
    how = {"model_folder": write_model(tmp_path / "model", family, **changes), "ranks": 1 + workers}
    with on_stand_in(*options, **how) as server:
        assert "CUDA (stand-in) kernels" in server.log()
        run = Run(server).train(100)
        data = random_data(1, [1, 35]) + random_data(2, [2, 9], prefix=random_tokens(0, 33))
        assert_matches_pytorch_within_rounding(run, data)
        samples, path = sample_and_score(run), run.save()[0]
        assert "recorded a graph for steps of 4 rows" in server.log()
    with on_stand_in(*options, "--no-graphs", folder=server.state.parent, **how) as server:
        assert sample_and_score(Run.resume(server, path, optimizer=False)) == samples
        assert "a graph" not in server.log()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_tenants_that_share_passes_and_graphs_get_the_bits_that_they_would_alone(on_stand_in, model, family):
    """The samples end one after another, so that each graph is launched for several mixes of adapters."""

    def ask(sampler, index):
        parameters = tinker.SamplingParams(max_tokens=8 + 3 * index, seed=index, stop=[])
        return sampler.sample(tinker.ModelInput.from_ints(random_tokens(index, 2 + 9 * index)), 2, parameters)

    def samples_of(future):
        return [(each.tokens, each.logprobs) for each in future.result().sequences]

    with on_stand_in(*DEBUG, model_folder=model(family), ranks=2) as server:
        runs = [Run(server, rank=rank, seed=rank).train(rank) for rank in (3, 20)]
        base = server.client().create_sampling_client(base_model=server.model).result()
        samplers = [runs[0].sampler(), base, runs[1].sampler(), runs[0].sampler()]
        alone = [samples_of(ask(sampler, index)) for index, sampler in enumerate(samplers)]
        batches = [random_data(5, [9, 12]), random_data(6, [21])]
        for run, data in zip(runs, batches, strict=True):
            run.backward(data)
        gradients = [run.take_gradient() for run in runs]

        Run(server).client.forward_backward(random_data(1, [64] * 4), "cross_entropy")  # the rest queue up behind it
        futures = [ask(sampler, index) for index, sampler in enumerate(samplers)]
        for run, data in zip(runs, batches, strict=True):
            run.client.forward_backward(data, "cross_entropy")
        assert [samples_of(future) for future in futures] == alone
        assert same_bits([run.take_gradient() for run in runs], gradients)
        assert "recorded a graph for steps of 8 rows" in server.log()


def test_decoding_goes_on_when_there_is_no_memory_for_a_graph(on_stand_in):
    with on_stand_in(*DEBUG, ranks=2, env={"STAND_IN_NO_GRAPH_MEMORY": "1"}) as server:
        sample_and_score(Run(server))
        assert "there is no memory for a graph" in server.log()


def test_a_loaded_checkpoint_samples_as_its_run_did(on_stand_in):
    """Each way of changing an adapter must also round it to bf16 again."""
    with on_stand_in(ranks=2) as server:
        run = Run(server).train(1)
        expected = draw(run.sampler())
        path = run.client.save_weights_for_sampler("kept").result().path
        assert draw(server.client().create_sampling_client(model_path=path).result()) == expected
        assert draw(run.train(2).sampler()) != expected


def test_a_replica_that_wakes_gets_its_adapters_over_nccl(on_stand_in):
    with on_stand_in(*SMALL_MICRO_BATCHES) as server:
        run = Run(server).train(1)
        server.ask("scale", 1).check_returncode()
        wait_for(lambda: replica_states(server) == ["active", "parked"], "a replica to park")
        data = random_data(3, [40, 40])  # one for each replica
        expected = run.train(2).forward(data)
        server.ask("scale", 2).check_returncode()
        wait_for(lambda: replica_states(server) == ["active", "active"], "it to wake")
        assert same_bits(run.forward(data), expected)


def test_an_error_that_nccl_reports_later_ends_the_job(on_stand_in, tmp_path):
    server = on_stand_in("--watchdog-timeout", "10s", env={"STAND_IN_NCCL_FAULT": str(tmp_path / "fault")}).start()
    (tmp_path / "fault").touch()
    assert server.process.wait(60) != 0
    assert re.search("rank 2 on .*NCCL has failed: remote process exited", server.log())


def test_a_gpu_leaves_no_copy_of_the_weights_on_disk(on_stand_in, tmp_path):
    with on_stand_in("--cache-dir", tmp_path / "cache", ranks=2) as server:
        Run(server).probe()
    assert [file.suffix for file in (tmp_path / "cache").iterdir()] == [".fingerprint"]
