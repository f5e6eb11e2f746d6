"""Dimuon's steps are those of its definition, on every device and layout, and at the extremes."""

import math

import numpy as np
import pytest
import tinker
import torch

from support.data import assert_close, datum, random_data, same_bits
from support.dimuon import POLAR_EXPRESS, Dimuon, Rule
from support.reference import Reference
from support.runs import Run
from support.servers import SMALL_MICRO_BATCHES, layout
from support.stand_in import needs_cuda_toolkit

MIB = 2**20
EPSILON = 2.0**-24  # the relative error of rounding to fp32
GAIN = math.prod(a / 1.01 for a, _, _ in POLAR_EXPRESS)  # of the five steps, for a small singular value: 968
RATE = 0.01

# The settings of five steps, and the lengths of their datums. The first step leaves each A, and most experts, without a
# gradient, and gives the other factors a momentum of rank one.
STEPS = [
    ({}, [1]),
    ({}, [3, 2]),
    ({"grad_clip_norm": 0.5}, [40, 40, 9]),
    ({"beta1": 0.5, "grad_clip_norm": -1.0}, [40, 40]),
    ({"beta1": 0.0, "grad_clip_norm": 1e6}, [2]),
]
SHORT_STEPS = [(settings, [min(length, 5) for length in lengths[:2]]) for settings, lengths in STEPS]


def new_run(server, **lora):
    return Run(server, optimizer=tinker.DimuonOptimizerConfig(), **lora)


def take_step(run, learning_rate=RATE, **settings):
    return run.client.optim_step(tinker.DimuonParams(learning_rate=learning_rate, **settings)).result()


def data_of(seed, lengths, scale=1.0):
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(0, 300, length + 1) for length in lengths]
    return [datum(each[:-1], each[1:], weights=scale * rng.uniform(0.5, 1, len(each) - 1)) for each in sequences]


def matrices_of(factors):
    """Returns each expert's copy of each factor by itself, in double precision."""
    return {
        f"{name} {copy}": matrix
        for name, factor in factors.items()
        for copy, matrix in enumerate(
            torch.tensor(np.asarray(factor), dtype=torch.float64).reshape(-1, *factor.shape[-2:])
        )
    }


def worst_share(actual, expected, tolerance):
    """Returns the largest share of its tolerance that any matrix's error takes in the Frobenius norm, and that matrix.

    A matrix that should be zero must be exactly that.
    """
    shares = {}
    for name, matrix in expected.items():
        error = (actual[name] - matrix).norm().nan_to_num(math.inf).item()
        shares[name] = error / tolerance(name, matrix) if matrix.any() else math.inf if error else 0
    return max((share, name) for name, share in shares.items())


def assert_within(actual, expected, tolerance, what):
    share, name = worst_share(actual, expected, tolerance)
    assert_close(share, 0, 1, f"{what} of {name}")


class Comparison:
    """Takes steps on the server and in PyTorch, both from the server's gradient.

    The rule multiplies any error in a gradient by up to GAIN, so PyTorch's own gradient would hide much. The server's
    is read from an AdamW run with the same weights.
    """

    def __init__(self, server, rank=5):
        self.run, self.optimizer = new_run(server, rank=rank), Dimuon()
        self.path, self.arrays = self.run.save()[0], self.run.checkpoint().arrays
        self.split = Reference(server.model, self.arrays[0], rank=rank).split

    def matrices(self, flat):
        return matrices_of(self.split(flat))

    def tolerance(self, name, change):
        """Rounding the momentum gives it up to r small singular values, whose norm is about EPSILON times its own. The
        steps multiply them by GAIN, and the scales weigh one row up to 10 times more than another. Rounding the new
        weights adds its own error.
        """
        return EPSILON * (10 * GAIN * change.norm().item() + self.weights[name].norm().item())

    def step(self, seed, lengths, scale=1.0, learning_rate=RATE, **settings):
        twin = Run.resume(self.run.server, self.path, optimizer=False)
        twin.backward(data_of(seed, lengths))
        gradients = self.matrices(twin.take_gradient().astype(np.float64) * scale)
        expected = self.optimizer.step(gradients, learning_rate, **settings)

        self.run.backward(data_of(seed, lengths, scale))
        take_step(self.run, learning_rate, **settings)
        before = self.arrays[0].astype(np.float64)
        self.path, self.arrays = self.run.save()[0], self.run.checkpoint().arrays
        self.weights, self.changes = self.matrices(self.arrays[0]), self.matrices(self.arrays[0] - before)
        momentum = self.matrices(self.arrays[1])
        assert_within(momentum, self.optimizer.momentum, lambda _, each: 16 * EPSILON * each.norm().item(), "momentum")
        assert_within(self.changes, expected, self.tolerance, "change")
        return expected


def assert_five_steps_match(server, rank, steps=STEPS):
    comparison = Comparison(server, rank)
    moved = [
        sum(bool(change.any()) for change in comparison.step(seed, lengths, **settings).values())
        for seed, (settings, lengths) in enumerate(steps)
    ]
    assert 0 < moved[0] < moved[1] <= moved[3]

    # A loaded run has the first replica's weights on every replica, and the first rank's where ranks share a factor.
    data, loaded = data_of(9, steps[3][1]), Run.resume(server, comparison.path, optimizer=True)
    assert same_bits(comparison.run.forward(data), loaded.forward(data))
    for run in (comparison.run, loaded):
        run.backward(data)
        take_step(run)
    assert same_bits(comparison.run.checkpoint().arrays, loaded.checkpoint().arrays)


def server_of(shared, family, stages=1, stage_size=1, replicas=1):
    return shared(family, *layout(stages, stage_size), *SMALL_MICRO_BATCHES, ranks=1 + stages * stage_size * replicas)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


# A LoRA rank of 48 is above the width of every expert's factors, and of some that are split by columns or shared.
@pytest.mark.parametrize(
    ("family", "rank", "stages", "stage_size", "replicas"),
    [
        ("llama", 5, 1, 1, 1),
        ("qwen3_moe", 48, 2, 2, 2),
        long("qwen3_moe", 48, 1, 1, 1),
        long("llama", 1, 1, 3, 1),
        # At this LoRA rank, the three layers' copies of a split factor take a batch of two and a batch of one.
        pytest.param("llama", 140, 1, 3, 1, marks=pytest.mark.long("model/lora")),
        long("qwen3_5_moe", 5, 1, 4, 1),
        long("wide", 3, 1, 2, 1),  # so wide that a Gram matrix has several terms
    ],
)
def test_five_steps_are_those_of_the_rule(shared, family, rank, stages, stage_size, replicas):
    assert_five_steps_match(server_of(shared, family, stages, stage_size, replicas), rank)


@needs_cuda_toolkit
@pytest.mark.parametrize(
    ("family", "rank", "stages", "stage_size", "replicas"),
    [
        pytest.param("qwen3_moe", 20, 1, 2, 1, marks=pytest.mark.long("model/lora", "kernels/cuda/dimuon.cu")),
        long("qwen3", 5, 1, 1, 1),
        long("qwen3", 5, 2, 2, 2),
    ],
)
def test_so_are_five_steps_on_gpus(on_stand_in, model, family, rank, stages, stage_size, replicas):
    options = (*layout(stages, stage_size), "--token-budget", 8, "--snapshot-interval", "1h")
    with on_stand_in(*options, model_folder=model(family), ranks=1 + stages * stage_size * replicas) as server:
        assert_five_steps_match(server, rank, SHORT_STEPS)


@pytest.mark.parametrize(("family", "shape"), [("llama", (1, 1, 1)), ("qwen3_moe", (2, 2, 2))])
def test_five_steps_end_where_pytorch_does_with_its_own_gradients(shared, family, shape):
    """The gradients differ by about 1e-6 of their norms, which the rule may multiply by GAIN."""
    run, optimizer = new_run(server_of(shared, family, *shape)), Dimuon()
    start = run.checkpoint().weights
    reference = Reference(run.server.model, start)
    for seed in range(5):
        data, settings = random_data(seed), {"learning_rate": RATE / 10, "grad_clip_norm": 0.5 * (seed % 2)}
        run.backward(data)
        take_step(run, **settings)
        reference.backward(data)
        changes = optimizer.step(matrices_of({name: each.grad for name, each in reference.factors.items()}), **settings)
        reference.optimizer.zero_grad()
        for name, factor in reference.factors.items():
            for copy, matrix in enumerate(factor.detach().view(-1, *factor.shape[-2:])):
                matrix += changes[f"{name} {copy}"]
    start = reference.split(start)
    actual = {name: each - start[name] for name, each in reference.split(run.checkpoint().weights).items()}
    expected = {name: each.detach().numpy() - start[name] for name, each in reference.factors.items()}
    assert_within(
        matrices_of(actual), matrices_of(expected), lambda _, each: 1e-6 * GAIN * each.norm().item(), "change"
    )


def test_the_tolerance_would_catch_a_slightly_different_rule(shared):
    comparison = Comparison(server_of(shared, "llama"))
    comparison.step(0, [1])
    comparison.step(1, [3, 2])
    wrong = [Rule(scales_from_new_momentum=True), Rule(safety=1), Rule(floor=1.1e-4), Rule(exponent=0.176)]
    for index in np.ndindex(5, 3):
        table = np.array(POLAR_EXPRESS)
        table[index] *= 1.005
        wrong.append(Rule(table))
    shares = [
        worst_share(comparison.changes, comparison.optimizer.changes(rule, RATE), comparison.tolerance)[0]
        for rule in wrong
    ]
    print("the wrong rules are off by these multiples of the tolerance:", np.round(shares, 1))
    assert min(shares) > 1


@pytest.mark.long
def test_the_number_of_stages_changes_no_bit(shared):
    outcomes = []
    for stages in (1, 3):
        run = new_run(server_of(shared, "qwen3_moe", stages, 2), rank=48)
        for seed, (settings, lengths) in enumerate(STEPS):
            run.backward(data_of(seed, lengths[:1]))
            take_step(run, **settings)
        outcomes.append(run.checkpoint().arrays)
    assert same_bits(*outcomes)


@pytest.mark.parametrize("scales", [(-100, -100, -100), (100, 100, 100), (100, -100, 100)], ids=str)
def test_tiny_and_huge_gradients_take_the_rules_steps(shared, scales):
    """The gradients are about 1e-30 and 1e30. With beta1 at 0, the scales come from a momentum of the other size."""
    comparison = Comparison(server_of(shared, "qwen3_moe", 2, 2, 2))
    for seed, power in enumerate(scales):
        changes = comparison.step(seed, [30], 2.0**power, beta1=0.0 if len(set(scales)) > 1 else 0.9)
        assert any(change.any() for change in changes.values())


def test_a_learning_rate_of_zero_changes_only_the_momentum(shared):
    comparison = Comparison(server_of(shared, "llama"))
    start = comparison.arrays[0]
    comparison.step(0, [9], learning_rate=0)
    assert comparison.arrays[0].tobytes() == start.tobytes()
    assert comparison.arrays[1].any()
    comparison.step(1, [9])


def test_a_step_that_would_overflow_on_one_rank_changes_nothing(shared):
    """Only the last stage has parameters, and only one of its ranks has those of the target."""
    server = server_of(shared, "qwen3_moe", 2, 2, 2)
    run, twin = (new_run(server, train_attn=False, train_mlp=False) for _ in range(2))

    def train(each, seed):
        each.backward(data_of(seed, [9]))
        take_step(each)
        return each.checkpoint().arrays

    train(twin, 0)
    before = train(run, 0)
    run.backward(data_of(1, [9]))
    with pytest.raises(tinker.RequestFailedError, match=r"would overflow the weights.*check learning_rate"):
        take_step(run, 1e20)

    # The gradient is linear in the datum's weight, and its largest element is to be finite, but above 1e38.
    probe = Run.resume(server, run.save()[0], optimizer=False)
    probe.backward([datum([5], [310], weights=[1])])
    weight = 1.2e38 / np.abs(probe.take_gradient()).max().item()
    for _ in range(100):
        run.client.forward_backward([datum([5], [310], weights=[weight / 100])], "cross_entropy")
    with pytest.raises(tinker.RequestFailedError, match="would overflow Dimuon's momentum"):
        take_step(run, beta1=0)
    assert same_bits(run.checkpoint().arrays, before)
    assert same_bits(train(run, 2), train(twin, 2))


@needs_cuda_toolkit
@pytest.mark.long
def test_an_offloaded_run_takes_the_same_steps(on_stand_in):
    """The run would take more than half of what the smaller GPU has free."""
    outcomes = []
    for memory in (9 * MIB, 4e9):
        with on_stand_in("--token-budget", 8, ranks=2, env={"STAND_IN_MEMORY": str(memory)}) as server:
            run = new_run(server, rank=64)
            for seed in range(2):
                run.backward(data_of(seed, [5]))
                take_step(run)
            outcomes.append(run.checkpoint().arrays)
            assert ("kept in host memory" in server.log()) == (memory < 4e9)
    assert same_bits(*outcomes)
