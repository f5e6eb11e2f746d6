"""Seeded training data."""

import numpy as np
import tinker

LOSSES = ["cross_entropy", "importance_sampling", "ppo", "cispo", "dro", "gspo"]
VOCABULARY = 300  # no test model has fewer tokens


def datum(tokens, targets, **inputs):
    tensors = {name: tinker.TensorData.from_numpy(np.asarray(value, np.float32)) for name, value in inputs.items()}
    tensors["target_tokens"] = tinker.TensorData.from_numpy(np.asarray(targets, np.int64))
    return tinker.Datum(model_input=tinker.ModelInput.from_ints([int(t) for t in tokens]), loss_fn_inputs=tensors)


def sequence_datum(tokens):
    """Scores every token of a sequence but its first."""
    return datum(tokens[:-1], tokens[1:], weights=np.ones(len(tokens) - 1))


def random_tokens(seed, length, vocabulary=VOCABULARY):
    return np.random.default_rng(seed).integers(1, vocabulary, length).tolist()


def random_data(seed, lengths=(1, 7, 33, 50), loss="cross_entropy", vocabulary=VOCABULARY, prefix=()):
    """About a third of the positions are masked. Ratios spread widely enough to be clipped on both sides."""
    rng = np.random.default_rng(seed)
    data = []
    for length in lengths:
        tokens = [*prefix, *rng.integers(0, vocabulary, length + 1)]
        count = len(tokens) - 1
        signal = rng.normal(size=count) * (rng.random(count) > 0.3)
        if loss == "cross_entropy":
            data.append(datum(tokens[:-1], tokens[1:], weights=signal))
        else:
            logprobs = rng.normal(-np.log(vocabulary) - 0.5, 0.5, count)
            mask = {"sequence_ratio_mask": rng.random(count) > 0.2} if loss == "gspo" else {}
            data.append(datum(tokens[:-1], tokens[1:], logprobs=logprobs, advantages=signal, **mask))
    return data


def logprobs_of(result):
    return [output["logprobs"].to_numpy() for output in result.loss_fn_outputs]


def same_bits(left, right):
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(left, right, strict=True))


def assert_close(actual, expected, tolerance, what, relative=False):
    """With `relative`, the tolerance is a share of the largest expected value. Prints how much of it was used."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    allowed = tolerance * (np.abs(expected).max() if relative else 1)
    error = np.abs(actual - expected).max()
    print(f"{what}: used {error / allowed if allowed else 0:.1%} of the tolerance")
    assert error <= allowed, f"{what}: off by {error:.3g}, and {allowed:.3g} is allowed"


def tree_of_turns():
    """Returns datums that diverge in the middle of a segment, at its end, one token apart, and twice in one place."""
    system, turn = random_tokens(0, 37), random_tokens(1, 50)
    data = random_data(5, [9, 1, 60], prefix=system) + random_data(6, [3, 40], prefix=system + turn)
    return data + random_data(7, [2], prefix=system + turn[:1]) + random_data(8, [5], prefix=system[:20])
