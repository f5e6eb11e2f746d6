"""Optimizer steps that would overflow, and stored state that already has."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tinker

from support.data import assert_close, datum, logprobs_of, random_data, random_tokens, same_bits
from support.keep_state import DATA
from support.raw import Raw
from support.reference import pair
from support.runs import Run
from support.servers import SMALL_MICRO_BATCHES
from support.stand_in import needs_cuda_toolkit

MOMENTS, WEIGHTS = "would overflow Adam's moments", "would overflow the weights"


def weighted(weight, lengths=(40, 50, 60)):
    return [datum(random_tokens(n, n), random_tokens(n + 1, n), weights=[weight] * n) for n in lengths]


def assert_discarded(run, data, adam, message):
    before = run.checkpoint()
    run.backward(data)
    with pytest.raises(tinker.RequestFailedError, match=message):
        run.step(**adam)
    after = run.checkpoint()
    assert after.steps == before.steps
    assert same_bits(after.arrays, before.arrays)


@pytest.mark.parametrize(
    ("weight", "adam", "message"),
    [
        (1e25, {}, MOMENTS),
        (1e20, {"beta2": 0}, MOMENTS),
        (1e25, {"grad_clip_norm": 1e30}, MOMENTS),
        (1e25, {"learning_rate": 0, "beta2": 1 - 1e-16}, MOMENTS),  # only the first moment is too large
        (1, {"learning_rate": 1e38}, WEIGHTS),
        (1, {"learning_rate": 1e25, "eps": 1e-12}, WEIGHTS),  # finite, but no forward pass could use them
        (1, {"learning_rate": 1, "weight_decay": 1e38}, WEIGHTS),
        (1, {"learning_rate": 1e30, "beta1": 1 - 1e-16}, WEIGHTS),
        (0, {"eps": 1.2e-38, "beta2": 0}, WEIGHTS),  # the earlier step's first moment, over nothing but eps
        (0, {"eps": 1.2e-38, "beta2": 0, "learning_rate": 0}, WEIGHTS),  # zero times infinity
    ],
)
def test_a_step_that_would_overflow_fails_and_the_run_goes_on_as_if_without_it(shared, weight, adam, message):
    server = shared("llama", *SMALL_MICRO_BATCHES, ranks=3)
    run, undisturbed = Run(server), Run(server)
    for each in (run, undisturbed):
        each.backward(weighted(100))
        each.step()
    assert_discarded(run, weighted(weight), adam, message)
    assert same_bits(run.train(2).checkpoint().arrays, undisturbed.train(2).checkpoint().arrays)
    data = random_data(3, [60] * 4)  # both replicas compute these, and one of them each datum alone
    assert same_bits(run.forward(data), [undisturbed.forward([each])[0] for each in data])


@pytest.mark.parametrize(
    ("weight", "adam"),
    [
        (1e25, {"grad_clip_norm": 1, "eps": 1e-3}),
        (1e15, {"eps": 1e16}),
        (1, {"eps": 1.2e-38, "learning_rate": 1e-7}),  # the norm cannot show that this is safe
    ],
)
def test_an_extreme_step_that_stays_in_range_is_pytorchs(shared, weight, adam):
    run, reference = pair(shared("llama", *SMALL_MICRO_BATCHES, ranks=3))
    run = Run.resume(run.server, run.save()[0], optimizer=False)
    run.backward(weighted(weight))
    run.step(**adam)
    reference.backward(weighted(1 if "grad_clip_norm" in adam else weight))  # PyTorch's own norm would overflow
    reference.step(**adam)
    reference.assert_weights(run.checkpoint().weights)


def test_weights_that_grow_step_by_step_stop_short_of_the_limit_also_in_a_replay(private):
    server = private("--snapshot-interval", "1h").start()
    run, growth = Run(server), {"learning_rate": 1, "weight_decay": 1 + 1e6}
    for _ in range(3):
        run.backward(weighted(0))
        run.step(**growth)
    assert_discarded(run, weighted(0), growth, WEIGHTS)
    before = run.checkpoint()
    server.kill()
    server.start()
    assert_discarded(run, weighted(0), growth, WEIGHTS)
    after = run.checkpoint()
    assert after.steps == 3
    assert same_bits(after.arrays, before.arrays)
    assert 1e16 < np.abs(after.weights).max() < 1e19


@needs_cuda_toolkit
def test_a_gpu_discards_the_same_steps(on_stand_in):
    with on_stand_in(ranks=2) as server:
        run = Run(server, train_attn=False, train_mlp=False)
        assert_discarded(run, weighted(1e25, [4]), {}, MOMENTS)
        assert_discarded(run, weighted(1, [4]), {"learning_rate": 1e38}, WEIGHTS)
        run.backward(weighted(1e25, [4]))
        run.step(grad_clip_norm=1)
        assert np.isfinite(run.checkpoint().arrays).all()


@pytest.fixture(scope="module")
def overflowed(new_server, tmp_path_factory):
    """A server on the state that support/keep_overflowed_state.py made, and what that state holds."""
    folder = tmp_path_factory.mktemp("overflowed")
    with tarfile.open(Path(__file__).parent / "kept/overflowed.tar.xz") as kept:
        kept.extractall(folder)
    with new_server(folder / "model", folder, "--served-name", "kept", "--snapshot-interval", "1h") as server:
        yield server, json.loads((folder / "story.json").read_text())


@pytest.mark.parametrize("where", ["in the journal", "in a snapshot"])
def test_a_run_that_overflowed_under_format_1_comes_back_as_it_was_and_moves_again(overflowed, where):
    server, story = overflowed
    run = story[where]["run"]

    def train(raw, seq_id):
        return logprobs_of(raw.result(raw.train(run, seq_id, DATA)))[0]

    with Raw(server) as raw:
        before = train(raw, 10)
        assert_close(before, story[where]["logprobs"], 1e-5, "logprobs")
        raw.result(raw.call("optim_step", model_id=run, seq_id=11, adam_params={"learning_rate": 0.003}))
        after = train(raw, 12)
    assert after.sum() > before.sum() + 1
    assert "had overflowed under an earlier version" in server.log()
    server.kill()
    with Raw(server.start()) as raw:
        assert same_bits([train(raw, 13)], [after])


def test_a_checkpoint_that_is_not_finite_is_refused_and_its_finite_weights_still_load(overflowed):
    server, story = overflowed
    saved = story["in a snapshot"]
    with pytest.raises(tinker.RequestFailedError, match="its weights are not finite"):
        Run.resume(server, story["diverged"], optimizer=False)
    with pytest.raises(tinker.RequestFailedError, match="optimizer state is not finite: load it without"):
        Run.resume(server, saved["checkpoint"], optimizer=True)
    run = Run.resume(server, saved["checkpoint"], optimizer=False)
    assert_close(run.forward(DATA)[0], saved["logprobs"], 1e-5, "logprobs")
