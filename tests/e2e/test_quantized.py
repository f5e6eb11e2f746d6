"""Quantized weights, against the same weights widened by an independent library."""

import pytest

from support.data import random_data
from support.models import write_model
from support.quantized import FP8, INT4, MXFP4, quantize, quantized_pair
from support.reference import assert_matches

SCHEMES = {"fp8": FP8((24, 32)), "mxfp4": MXFP4(), "int4": INT4()}


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_training_matches_the_widened_weights(private, tmp_path, scheme, name):
    size = 3 if name == "llama" else 2
    folder = quantize(write_model(tmp_path / "model", name), SCHEMES[scheme])
    with private("--ranks-per-replica", size, model_folder=folder, ranks=1 + size) as server:
        run, reference = quantized_pair(server, folder)
        assert_matches(run, reference, random_data(1, [1, 2, 33, 150]))
        assert_matches(run, reference, random_data(1, [3]))
