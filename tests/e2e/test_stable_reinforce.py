"""stable_reinforce is score centering, as PyTorch computes it from the formula."""

import shutil

import numpy as np
import pytest
import tinker
import torch

from support.data import assert_close, datum, logprobs_of, random_data, random_tokens, same_bits
from support.edits import tensors_with
from support.reference import assert_matches
from support.rollouts import TOP_TOKENS, CenteredReference, Policy, Rollout, failure_of, rl_data, roll_out, sampled_mask
from support.rounding import gradient_error
from support.runs import Run, draw
from support.servers import SMALL_MICRO_BATCHES, layout
from support.stand_in import needs_cuda_toolkit

LOSS = "stable_reinforce"
STALE = (1, 2, 3, 4)


def assert_is_stale(run, data):
    assert run.client.forward(data, LOSS).result().metrics["sampler_gap:mean"] > 0.1


def assert_equals_importance_sampling(run, data):
    gradients = []
    for loss, config in ((LOSS, {"kl_coeff": 0}), ("importance_sampling", None)):
        assert run.backward(data, loss, config).metrics["sampler_gap:max"] == 0
        gradients.append(run.take_gradient())
    assert_close(*gradients, 1e-5, "gradient", relative=True)


@pytest.mark.parametrize("steps", [(), STALE], ids=["fresh", "stale"])
@pytest.mark.parametrize(
    "config",
    [{}, {"kl_coeff": 0}, {"kl_coeff": 0.7, "kl_estimator": "k1"}, {"kl_coeff": 0.7, "kl_estimator": "k3"}],
    ids=str,
)
def test_loss_and_gradient_match(shared, steps, config):
    run = Policy(shared())
    data = rl_data(run.recording_sampler)
    reference = run.reference_after(*steps)
    if steps:
        assert_is_stale(run, data)
    assert_matches(run, reference, data, LOSS, config)


def test_fresh_samples_give_the_gradient_of_importance_sampling(shared):
    run = Policy(shared())
    assert_equals_importance_sampling(run, rl_data(run.recording_sampler))


def test_a_record_has_the_models_own_distribution_whatever_the_sampling_parameters(shared):
    run = Policy(shared())
    data = rl_data(run.recording_sampler, temperature=0.5, top_k=7, top_p=0.9)
    assert_matches(run, run.reference_after(*STALE), data, LOSS)


def test_score_centered_is_the_same_loss_and_forward_reports_it_too(shared):
    run = Policy(shared())
    data, config = rl_data(run.recording_sampler), {"kl_estimator": "k3"}
    run.reference_after(*STALE)
    first, gradient = run.backward(data, LOSS, config), run.take_gradient()
    assert run.backward(data, "score_centered", config).metrics == first.metrics
    assert np.array_equal(run.take_gradient(), gradient)
    forward = run.client.forward(data, LOSS, config).result()
    assert forward.metrics == first.metrics
    assert same_bits(logprobs_of(forward), logprobs_of(first))


def test_weights_multiply_the_whole_term(shared):
    run = Policy(shared())
    weights = np.random.default_rng(0).normal(size=19) * (np.arange(19) % 4 > 0)
    data = [each.datum(0.5, weights=weights) for each in roll_out(run.recording_sampler, random_tokens(0, 11), 2)]
    assert_matches(run, run.reference_after(*STALE), data, LOSS, {"kl_coeff": 0.7, "kl_estimator": "k3"})


def test_a_datum_of_two_turns_matches(shared):
    run = Policy(shared())
    (first,) = roll_out(run.recording_sampler, random_tokens(0, 10), max_tokens=5)
    (second,) = roll_out(run.recording_sampler, first.prompt + first.tokens + [7, 8, 9], max_tokens=6)
    whole, turns = second.prompt + second.tokens, [first.sampled_span(5), second.prompt_span(3, 15)]
    both = datum(
        whole[:-1],
        whole[1:],
        advantages=[0] * 9 + [1] * 5 + [0] * 3 + [-2] * 6,
        logprobs=[0] * 9 + first.logprobs + [0] * 3 + second.logprobs,
    ).with_provenance(
        [first.prompt_span(10), *turns, second.sampled_span(5)],
        [first.prompt_span(9, 1), *turns, second.sampled_span(6)],
    )
    assert_matches(run, run.reference_after(*STALE), [both], LOSS, {"kl_coeff": 0.3})


@pytest.mark.parametrize("sharpness", [15, 200])
def test_the_likeliest_tokens_may_have_all_the_probability_to_within_rounding(private, model, tmp_path, sharpness):
    folder = shutil.copytree(model(), tmp_path / "model")
    tensors_with(lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] * sharpness})(folder)
    with private(model_folder=folder, starter="alone") as server:
        run = Policy(server, learning_rate=1e-3)
        data = rl_data(run.recording_sampler, temperature=sharpness)
        assert_equals_importance_sampling(run, data)
        if sharpness > 15:  # the logits are too large to agree with PyTorch's within our tolerances
            return
        reference = run.reference_after(1, 2, learning_rate=3e-3)
        rest = reference.distribution(data[1].model_input.to_ints()).sort().values[:, :-TOP_TOKENS].logsumexp(-1)
        assert rest.min() < np.log(1e-9)
        assert_is_stale(run, data)
        assert_matches(run, reference, data, LOSS)


@pytest.mark.parametrize(
    ("family", "stages", "stage_size", "replicas"),
    [
        ("llama", 2, 2, 2),
        pytest.param("llama", 1, 3, 1, marks=pytest.mark.long),
        pytest.param("qwen3_moe", 2, 1, 1, marks=pytest.mark.long),
        pytest.param("qwen3_5", 1, 2, 1, marks=pytest.mark.long),
    ],
)
def test_every_layout_matches_with_completions_of_several_parts_and_row_chunks(
    private, model, family, stages, stage_size, replicas
):
    options = *layout(stages, stage_size), *SMALL_MICRO_BATCHES
    with private(*options, model_folder=model(family), ranks=1 + stages * stage_size * replicas) as server:
        run = Policy(server)
        data = rl_data(run.recording_sampler, lengths=(1, 131))
        assert_equals_importance_sampling(run, data)
        assert_matches(run, run.reference_after(*STALE), data, LOSS, {"kl_estimator": "k3"})


def loss_from_the_servers_logprobs(run, each, kl_coeff):
    """Evaluates the formula, with k3, on logprobs that other requests give. Rounding to bf16 then cancels out."""
    tokens, inputs = each.model_input.to_ints(), {name: value.to_numpy() for name, value in each.loss_fn_inputs.items()}
    prompt = tinker.ModelInput.from_ints([*tokens, 0])
    top = run.recording_sampler.sample(
        prompt, 1, tinker.SamplingParams(max_tokens=1), True, topk_prompt_logprobs=TOP_TOKENS
    ).result()
    head, log_q = np.array(top.topk_prompt_logprobs[1:]).transpose(2, 0, 1)
    targets = np.column_stack([inputs["target_tokens"], head])
    logprobs = run.forward([datum(tokens, targets, weights=np.ones(targets.shape))])[0].astype(np.float64)
    q, log_p, log_r = np.exp(log_q), logprobs[:, 1:], logprobs[:, 0] - inputs["logprobs"]
    rho = (1 - q.sum(1, keepdims=True)) / (1 - np.exp(log_p).sum(1, keepdims=True))
    main = -inputs["advantages"] * (logprobs[:, 0] - ((q - rho * np.exp(log_p)) * log_p).sum(1))
    return (main + kl_coeff * (np.expm1(log_r) - log_r) * sampled_mask(each).numpy()).sum()


@needs_cuda_toolkit
@pytest.mark.parametrize("stage_size", [2, pytest.param(1, marks=pytest.mark.long)])
def test_the_stand_in_matches_within_rounding(on_stand_in, stage_size):
    """Against PyTorch in fp32, we may be twice as far off as PyTorch in bf16."""
    with on_stand_in(*layout(1, stage_size), ranks=1 + stage_size) as server:
        run, config = Policy(server), {"kl_coeff": 0.3, "kl_estimator": "k3"}
        data = rl_data(run.recording_sampler, lengths=(5,))
        fresh = run.client.forward(data, LOSS, {"kl_coeff": 0}).result().metrics
        truth = run.reference_after(1, 2)
        peer = CenteredReference(server.model, run.checkpoint().weights, truth.sampler)
        truth.backward(data, config=config)
        with torch.autocast("cpu", torch.bfloat16):
            peer.backward(data, config=config)
        allowed = 2 * gradient_error(truth, {name: factor.grad.numpy() for name, factor in peer.factors.items()})
        total = sum(loss_from_the_servers_logprobs(run, each, config["kl_coeff"]) for each in data)
        assert_close(run.backward(data, LOSS, config).metrics["loss:sum"], total, 1e-4 * max(abs(total), 10), "loss")
        assert_close(gradient_error(truth, truth.split(run.take_gradient())), 0, allowed, "gradient")

    # The sampler's summaries have the trainer's bits, so a fresh sample's baseline is exactly zero.
    inputs = [
        {name: tensor.to_numpy().astype(np.float64) for name, tensor in each.loss_fn_inputs.items()} for each in data
    ]
    assert fresh["loss:sum"] == pytest.approx(-sum(each["advantages"] @ each["logprobs"] for each in inputs), rel=1e-12)


def test_recording_changes_no_sample(shared):
    run = Policy(shared())
    assert draw(run.recording_sampler) == draw(run.sampler())
    parameters = tinker.SamplingParams(max_tokens=5, seed=1, stop=[])
    results = [
        each.sample(tinker.ModelInput.from_ints([5, 6, 7]), 2, parameters, True, topk_sample_logprobs=3).result()
        for each in (run.recording_sampler, run.sampler())
    ]
    assert results[0].prompt_logprobs == results[1].prompt_logprobs
    assert [each.topk_logprobs for each in results[0].sequences] == [
        each.topk_logprobs for each in results[1].sequences
    ]
    (sequence, _), reference = results[0].sequences, run.reference_after(*STALE)
    data = [Rollout([5, 6, 7], sequence.tokens, sequence.logprobs, sequence.sequence_id).datum()]
    assert_matches(run, reference, data, LOSS)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"kl_coeff": -0.1}, "kl_coeff must be finite and not negative"),
        ({"kl_coeff": float("inf")}, "kl_coeff must be finite and not negative"),
        ({"kl_coeff": float("nan")}, "kl_coeff must be a number"),
        ({"kl_coeff": "0.1"}, "kl_coeff must be a number"),
        ({"kl_estimator": "k2"}, 'kl_estimator must be "k1" or "k3"'),
        ({"kl_estimator": 1}, 'kl_estimator must be "k1" or "k3"'),
        ({"beta": 1}, 'no setting "beta"; it has: kl_coeff, kl_estimator'),
    ],
)
def test_bad_settings_are_refused_by_name(shared, config, message):
    assert message in failure_of(Run(shared()).client.forward_backward(random_data(0, loss=LOSS), LOSS, config))


def test_the_log_says_once_for_each_run_that_the_main_term_is_ours(shared):
    for loss, count in ((LOSS, 1), (LOSS, 1), ("score_centered", 0)):
        run = Policy(shared())
        for _ in range(2):
            run.backward(rl_data(run.recording_sampler), loss)
        lines = [
            line for line in shared().log().splitlines() if run.client.model_id in line and "not published" in line
        ]
        assert len(lines) == count
        assert all("score centering" in line for line in lines)
