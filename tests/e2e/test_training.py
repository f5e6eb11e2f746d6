"""Training gives what PyTorch gives."""

import numpy as np
import pytest
import tinker
import torch

from support.data import LOSSES, assert_close, datum, random_data, random_tokens, same_bits
from support.models import FAMILIES
from support.reference import Reference, assert_matches, pair
from support.runs import Run


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_loss_and_gradient_match(shared, family, loss):
    assert_matches(*pair(shared(family)), random_data(1, loss=loss), loss)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("family", FAMILIES)
def test_trained_adapter_matches(shared, family, loss):
    run, reference = pair(shared(family), steps=())
    for seed in range(3):
        for part in (0, 10):  # gradients add up until the step
            run.backward(random_data(seed + part, loss=loss), loss)
            reference.backward(random_data(seed + part, loss=loss), loss)
        norm = run.step().metrics["unclipped_grad_l2:mean"]
        assert_close(norm, reference.step(), 1e-4, "norm", relative=True)
    reference.assert_weights(run.checkpoint().weights)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_shape_that_crosses_every_boundary_matches(shared, loss):
    lengths = [1, 15, 16, 17, 31, 33, 47, 49, 129, 530]
    assert_matches(*pair(shared("wide"), rank=37), random_data(2, lengths, loss, vocabulary=50021), loss)


@pytest.mark.parametrize(
    ("loss", "config"),
    [
        ("ppo", {"clip_low_threshold": 0.5, "clip_high_threshold": 1.05}),
        ("cispo", {"clip_low_threshold": 0.7, "clip_high_threshold": 1.5}),
        ("dro", {"beta": 0.7}),
        ("gspo", {"clip_low_threshold": 0.5, "clip_high_threshold": 0.9}),
    ],
)
def test_loss_settings_match(shared, loss, config):
    assert_matches(*pair(shared()), random_data(3, loss=loss), loss, config)


@pytest.mark.parametrize(
    "adam",
    [
        {"learning_rate": 0.02},
        {"beta1": 0.3},
        {"beta2": 0.2},
        {"eps": 300.0},
        {"weight_decay": 0.5},
        {"grad_clip_norm": 2.0},
    ],
    ids=lambda adam: next(iter(adam)),
)
def test_each_adam_setting_acts_as_in_pytorch(shared, adam):
    run, reference = pair(shared(), steps=())
    plain = Run(shared())
    for seed in range(3):
        for trainer, settings in ((run, adam), (reference, adam), (plain, {})):
            trainer.backward(random_data(seed))
            trainer.step(**settings)
    weights = run.checkpoint().weights
    reference.assert_weights(weights)
    assert np.abs(weights - plain.checkpoint().weights).max() > 1e-4


@pytest.mark.parametrize(
    "trained", [{"attn"}, {"mlp"}, {"unembed"}, {"attn", "mlp"}], ids=lambda parts: "+".join(sorted(parts))
)
def test_train_switches_choose_the_projections(shared, trained):
    switches = {f"train_{part}": part in trained for part in ("attn", "mlp", "unembed")}
    assert_matches(*pair(shared(), **switches), random_data(4))


def test_shared_prefixes_match(shared):
    """A tree of turns, a datum that is another's prefix, and a duplicate."""
    system = random_tokens(0, 37)
    data = random_data(5, [9, 20, 60], prefix=system) + random_data(6, [3, 40], prefix=system + random_tokens(1, 50))
    data += [*random_data(7, [0], prefix=system[:20]), data[0], *random_data(8)]
    assert_matches(*pair(shared("qwen3")), data)


def test_rows_of_targets_match_dense_or_sparse(shared):
    rng = np.random.default_rng(0)
    data = [
        datum(random_tokens(1, 9), rng.integers(0, 300, (9, 4)), weights=rng.normal(size=(9, 4))),
        *random_data(1, [5]),
    ]
    weights = torch.zeros(30, 6)
    weights[3, 1], weights[29, 5] = 2, -1
    inputs = {"target_tokens": (weights != 0) * 17, "weights": weights}
    data.append(tinker.Datum(model_input=tinker.ModelInput.from_ints(random_tokens(2, 30)), loss_fn_inputs=inputs))
    assert data[-1].loss_fn_inputs["weights"].sparse_crow_indices is not None
    assert_matches(*pair(shared()), data)


def test_custom_loss_matches(shared):
    def preference(data, logprobs):
        return -torch.nn.functional.logsigmoid(0.1 * (logprobs[0].sum() - logprobs[1].sum())), {}

    run, reference = pair(shared())
    data = random_data(9, [20, 21])
    result = run.client.forward_backward_custom(data, preference).result()
    loss, _ = preference(data, [reference.logprobs(datum) for datum in data])
    loss.backward()
    assert_close(result.metrics["loss:sum"], loss.item(), 1e-4, "loss")
    reference.assert_gradient(run.take_gradient())


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("loss", LOSSES[1:])
def test_rl_losses_are_plain_sums_of_their_formulas(shared, loss, ranks):
    run = Run(shared(ranks=ranks))
    tokens = [[4, 5, 6, 7], [9, 8, 7, 6]]
    p = np.array(run.forward([datum(t[:-1], t[1:], weights=[0, 0, 0]) for t in tokens]), np.float64)
    ratios = np.array([0.5, 1, 2])
    mask = {"sequence_ratio_mask": [1, 1, 0]} if loss == "gspo" else {}
    data = [
        datum(t[:-1], t[1:], logprobs=row - np.log(ratios), advantages=[1, 1, 1], **mask)
        for t, row in zip(tokens, p, strict=True)
    ]
    expected = {
        "importance_sampling": -2 * 3.5,
        "ppo": -2 * (0.5 + 1 + 1.2),
        "cispo": -(ratios * p).sum(),
        "gspo": -2 * 3 * 0.5**0.5,
        "dro": -p.sum() + 2 * 0.05 * np.log(2) ** 2,
    }
    metrics = run.backward(data, loss).metrics
    assert_close(metrics["loss:sum"], expected[loss], 1e-4, "loss")
    assert_close(
        [metrics["sampler_gap:max"], metrics["sampler_gap:mean"]], np.log(2) * np.array([1, 2 / 3]), 1e-5, "gap"
    )


def test_forward_adds_no_gradient_and_a_step_without_one_changes_nothing(shared):
    run = Run(shared()).train(1)
    before = run.checkpoint()
    run.forward(random_data(2))
    run.step(weight_decay=0.5)
    after = run.checkpoint()
    assert after.steps == before.steps == 1
    assert same_bits(after.arrays, before.arrays)


def test_a_gradient_that_is_not_finite_fails_its_step_and_is_discarded(shared):
    run = Run(shared()).train(1)
    run.backward([datum([1, 2], [2, 3], logprobs=[-1e4, -1e4], advantages=[1, 1])], "importance_sampling")
    with pytest.raises(tinker.RequestFailedError, match="not finite"):
        run.step()
    assert same_bits(run.train(2).checkpoint().arrays, Run(shared()).train(1, 2).checkpoint().arrays)


def test_the_seed_decides_the_initial_adapter(shared):
    first, again, other, unseeded, unseeded_too = (
        Run(shared(), seed=seed).checkpoint().weights for seed in (2**63 + 5, 2**63 + 5, 6, None, None)
    )
    assert same_bits([first], [again])
    assert not same_bits([first], [other])
    assert not same_bits([unseeded], [unseeded_too])
    for name, factor in Reference(shared().model, first).split(first).items():
        bound = factor.shape[1] ** -0.5 if name.endswith("A") else 0
        assert 0.9 * bound <= np.abs(factor).max() <= bound


def test_a_batch_that_the_sdk_cuts_in_two_keeps_its_order_and_gradient(shared):
    data = random_data(0, [2, 3] * 512 + [4])
    whole, parts = Run(shared()), Run(shared())
    holder = whole.client.holder  # the server's own limit would take a batch 64 times as large
    holder._client_config = holder._client_config.model_copy(update={"fwdbwd_max_chunk_len": 1024})
    logprobs = [output["logprobs"].to_numpy() for output in whole.backward(data).loss_fn_outputs]
    assert same_bits(logprobs[::100] + logprobs[-1:], parts.forward(data[::100] + data[-1:]))
    parts.backward(data[:1024])
    parts.backward(data[1024:])
    assert same_bits([whole.take_gradient()], [parts.take_gradient()])
