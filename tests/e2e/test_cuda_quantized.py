"""Quantized weights on the stand-in, against the same weights widened by an independent library."""

import numpy as np
import pytest
import torch

from support.data import logprobs_of, random_data, random_tokens, same_bits, sequence_datum
from support.models import write_model
from support.quantized import FP8, INT4, MXFP4, PROJECTIONS, quantize, twin_of
from support.rounding import assert_matches_pytorch_within_rounding, sample_and_score
from support.runs import Run, sample
from support.stand_in import needs_cuda_toolkit

pytestmark = needs_cuda_toolkit

SCHEMES = {"fp8": FP8((24, 32)), "mxfp4": MXFP4(), "int4": INT4()}
LONG = pytest.mark.long("kernels", "model/files", "tests/cuda")


def write(folder, scheme, names=PROJECTIONS):
    """One layer has experts and one an MLP. A token takes every expert, so that rounding cannot change its choice."""
    sizes = {"hidden_size": 70, "intermediate_size": 101, "moe_intermediate_size": 37, "num_hidden_layers": 2}
    return quantize(write_model(folder / "model", "qwen3_moe", num_experts=3, **sizes), scheme, names)


@pytest.mark.parametrize("size", [pytest.param(1, marks=LONG), 2, pytest.param(3, marks=LONG)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_format_matches_pytorch_and_samples_as_it_trains(on_stand_in, tmp_path, scheme, size):
    """The slices of several ranks start and end inside groups."""
    folder = write(tmp_path, SCHEMES[scheme])
    with on_stand_in("--ranks-per-replica", size, model_folder=folder, ranks=1 + size) as server:
        run = Run(server).train(100)
        assert_matches_pytorch_within_rounding(run, random_data(1, [1, 35, 30]), folder=twin_of(folder))
        sample_and_score(run)


@LONG
@pytest.mark.parametrize(
    ("scheme", "names"),
    [
        (FP8((24, 64)), PROJECTIONS),
        (FP8((32, 32), torch.float8_e8m0fnu), r"(k|up|down)_proj\.weight$"),
        (MXFP4(), PROJECTIONS),
        (INT4(64), PROJECTIONS),
        (INT4(32, torch.float16), r"(q|v|gate)_proj\.weight$"),
    ],
)
def test_a_format_gives_the_bits_of_the_widened_weights(on_stand_in, tmp_path, scheme, names):
    """Without cuBLAS, the twin's sums have the same order. Two of the models have plain parts beside quantized ones."""
    folder, results = write(tmp_path, scheme, names), []
    for each in (folder, twin_of(folder)):
        with on_stand_in("--ranks-per-replica", 2, model_folder=each, env={"STAND_IN_CUBLAS": "none"}) as server:
            run = Run(server).train(1)
            results.append([*logprobs_of(run.backward(random_data(2, [60]))), run.take_gradient()])
    assert same_bits(*results)


@pytest.mark.parametrize("proposals", ["mma", pytest.param("admitted", marks=LONG)])
def test_cublas_takes_large_batches_only_if_it_gives_the_bits_of_decoding(on_stand_in, tmp_path, proposals):
    """Of the stand-in's algorithms, only one that `mma` proposes sums in the order of our own kernel."""
    sizes = {"head_dim": 16, "intermediate_size": 80}  # so that the backward pass, too, may use cuBLAS
    folder = quantize(write_model(tmp_path / "model", "llama", num_hidden_layers=1, **sizes), SCHEMES["fp8"])
    with on_stand_in(model_folder=folder, ranks=2, env={"STAND_IN_CUBLAS": proposals}) as server:
        assert (" 0 on our kernel" in server.log()) == (proposals == "mma")
        run, prompt = Run(server).train(1), random_tokens(1, 21)
        (drawn,) = sample(run.sampler(), prompt, max_tokens=4, seed=1, stop=[])
        data = [sequence_datum(prompt + drawn.tokens), *random_data(2, [50] * 10)]
        assert same_bits([run.forward(data)[0][len(prompt) - 1 :]], [drawn.logprobs])
        assert_matches_pytorch_within_rounding(run, data, folder=twin_of(folder))


@pytest.mark.parametrize("scheme", [pytest.param("fp8", marks=LONG), "mxfp4", pytest.param("int4", marks=LONG)])
def test_random_weights_are_those_of_the_cpu(private, on_stand_in, tmp_path, scheme):
    folder, data = write(tmp_path, SCHEMES[scheme]), random_data(1, [20])
    with private("--random-weights", model_folder=folder, starter="alone") as server:
        (expected,) = Run(server).forward(data)
    with on_stand_in("--random-weights", "--ranks-per-replica", 2, model_folder=folder) as server:
        (found,) = Run(server).forward(data)
    assert np.std(np.subtract(found, expected)) < 0.02 * np.std(expected)
