"""Pipeline stages, split ranks and replicas together. test_chaos.py kills such jobs."""

import pytest
import torch

from support.agreement import assert_sampler_agrees_with_trainer
from support.data import assert_close, random_data, random_tokens, same_bits, tree_of_turns
from support.family import assert_three_stages_match
from support.memory import size_in
from support.models import FAMILIES, NEWER_FAMILIES, write_model
from support.reference import pair
from support.rounding import assert_matches_pytorch_within_rounding, sample_and_score
from support.runs import Run, draw
from support.servers import SMALL_MICRO_BATCHES, layout, scale_to
from support.stand_in import needs_cuda_toolkit

long = pytest.mark.long

# Rounding to bf16 must not change a token's experts.
ALL_EXPERTS = {"num_experts_per_tok": 7}


def quick_for(quick):
    """Returns a dense, an expert and a recurrent family."""
    return [pytest.param(each, marks=[] if each == quick else long) for each in ("llama", "qwen3_moe", "qwen3_5")]


def with_one_stage(server, make):
    """Returns a server for the state of a stopped one, with one replica of two ranks."""
    return make(*layout(1, 2), model_folder=server.model, folder=server.state.parent, ranks=3)


@pytest.mark.parametrize("family", quick_for("qwen3_5"))
def test_two_replicas_of_two_split_stages_train_like_pytorch_and_sample_as_they_train(private, model, family):
    with private(*layout(2, 2), *SMALL_MICRO_BATCHES, model_folder=model(family), ranks=9) as server:
        assert "a replica has 2 pipeline stages of 2 rank(s)" in server.log()
        status = server.status()
        for replica in status["replicas"]:
            assert replica["stages"] == 2
            assert [status["ranks"][rank]["stage"] for rank in replica["ranks"]] == [0, 0, 1, 1]

        run, reference = pair(server, steps=())
        for step, clip in enumerate([0, 1, 0]):
            data = random_data(step, [1, 2, 33, 60, 50, 150]) + tree_of_turns()[: 3 * step]
            loss = run.backward(data).metrics["loss:sum"]
            assert_close(loss, total := reference.backward(data)[1], 1e-4 * max(abs(total), 10), "loss")
            norm = run.step(grad_clip_norm=clip).metrics["unclipped_grad_l2:mean"]
            assert_close(norm, reference.step(grad_clip_norm=clip), 1e-4, "the gradient's norm", relative=True)
        reference.assert_weights(run.checkpoint().weights)
        assert_sampler_agrees_with_trainer(server)
        path, logprobs, samples = run.save()[0], run.forward(data), draw(run.sampler())

    with with_one_stage(server, private) as server:
        run = Run.resume(server, path, optimizer=False)
        assert same_bits(run.forward(data), logprobs)
        assert draw(run.sampler()) == samples


@needs_cuda_toolkit
@pytest.mark.parametrize("family", quick_for("llama"))
def test_the_same_layout_does_so_on_the_stand_in(on_stand_in, tmp_path, family):
    """PyTorch's optimizer gets the server's gradients, so that rounding to bf16 does not blur the steps."""
    folder = write_model(tmp_path / "model", family, **ALL_EXPERTS if "moe" in family else {})
    with on_stand_in(*layout(2, 2), "--token-budget", 24, model_folder=folder, ranks=9) as server:
        run, reference = pair(server, steps=())
        for step in range(2):
            run.backward(random_data(step, [20, 9, 17]))
            run.step(beta1=0)
            weights, gradient, _ = run.checkpoint().arrays
            for name, values in reference.split(gradient).items():
                reference.factors[name].grad = torch.tensor(values)
            reference.step(beta1=0)
        reference.assert_weights(weights)
        data = random_data(1, [1, 35, 20]) + random_data(2, [2, 9], prefix=random_tokens(0, 13))
        assert_matches_pytorch_within_rounding(run, data)
        path, logprobs, samples = run.save()[0], run.forward(data), sample_and_score(run)

    with with_one_stage(server, on_stand_in) as server:
        run = Run.resume(server, path, optimizer=False)
        assert same_bits(run.forward(data), logprobs)
        assert sample_and_score(run) == samples


@long
@pytest.mark.parametrize("family", FAMILIES + NEWER_FAMILIES)
def test_three_uneven_stages_with_tied_embeddings_match_pytorch(private, tmp_path, family):
    """FamilyTests has this test for the other families."""
    assert_three_stages_match(
        private, write_model(tmp_path / "model", family, num_hidden_layers=4, tie_word_embeddings=True)
    )


@pytest.mark.parametrize(
    ("fixture", "stage_size"),
    [
        ("private", 1),
        pytest.param("private", 2, marks=long),
        pytest.param("on_stand_in", 2, marks=[long, needs_cuda_toolkit]),
    ],
)
def test_replicas_with_stages_park_and_wake_in_the_middle_of_a_step(request, fixture, stage_size):
    options = (*layout(2, stage_size), "--token-budget", 16, "--snapshot-interval", "1h", "--min-replicas", 0)
    server = request.getfixturevalue(fixture)(*options, ranks=1 + 4 * stage_size).start()
    halves = [random_data(seed, [12] * 4) for seed in range(2)]
    run, undisturbed = (Run(server).train(1) for _ in range(2))
    sampler = run.sampler()
    samples = draw(sampler)
    for half in halves:
        undisturbed.backward(half)
    gradient = undisturbed.take_gradient()

    for states in ([1], [2], [0, 2]):
        run.backward(halves[0])
        for active in states:
            scale_to(server, active)
        run.backward(halves[1])
        assert_close(run.take_gradient(), gradient, 1e-4, "gradient", relative=True)
        assert draw(sampler) == samples

    run.backward(halves[0])
    scale_to(server, 1)
    run.step()
    scale_to(server, 2)
    logprobs = run.forward(halves[1])  # on both replicas
    assert same_bits([run.forward([datum])[0] for datum in halves[1]], logprobs)
    arrays = run.checkpoint().arrays
    server.kill()
    server.start()
    assert same_bits(run.checkpoint().arrays, arrays)


@long
@needs_cuda_toolkit
def test_a_replica_on_two_hosts_has_one_stage_if_two_would_not_fit_on_its_gpus(on_stand_in, network, tmp_path):
    """With two stages, each holds the whole of a tied embedding. Each start takes away the memory that was to spare."""
    folder = write_model(tmp_path / "model", "llama", vocab_size=300_000)

    def start(memory):
        how = network.spread(2, 1)
        how["env"] |= {"STAND_IN_MEMORY": str(memory)}
        options = ("--ranks-per-replica", 2, "--lora-rank", 1, "--token-budget", 4)
        return network.start(on_stand_in(*options, model_folder=folder, **how))

    memory = 15 * 10**8
    while (server := start(memory)).status()["replicas"][0]["stages"] == 2:
        memory -= size_in(server.log(), "a worker has SIZE beside its weights")
        assert server.stop() == 0
    assert "2 pipeline stages do not fit on its GPUs, so it has 1" in server.log()
    assert len(Run(server, rank=1).forward(random_data(1, [2]))[0]) == 2
