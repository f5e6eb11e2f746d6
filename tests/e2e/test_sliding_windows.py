"""Sliding windows in the Qwen families, which config.json can switch on."""

import pytest

from support.agreement import assert_sampler_agrees_with_trainer
from support.data import random_data, tree_of_turns
from support.edits import config_with
from support.family import plan
from support.models import write_model
from support.reference import assert_matches_pytorch

WINDOW = {"use_sliding_window": True, "sliding_window": 37}

# Each is a family and the changes to its config.json, where ... removes a key.
CASES = {
    "later layers": ("qwen2", WINDOW | {"max_window_layers": 1, "layer_types": ...}),
    "listed layers": ("qwen3", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "every layer": ("qwen3_moe", WINDOW | {"max_window_layers": 2}),
    "switched off": ("qwen2", {"sliding_window": 37, "max_window_layers": 0, "layer_types": ...}),
}


def write(folder, family, changes):
    config_with(**changes)(write_model(folder, family))
    return folder


@pytest.mark.parametrize("case", CASES)
def test_training_matches_pytorch(private, tmp_path, case):
    with private(model_folder=write(tmp_path / "model", *CASES[case]), starter="alone") as server:
        assert_matches_pytorch(server, random_data(1, [1, 37, 38, 150]) + tree_of_turns())


def test_sampled_logprobs_equal_the_trainers_exactly(private, tmp_path):
    folder = write(tmp_path / "model", *CASES["listed layers"])
    with private("--ranks-per-replica", 2, model_folder=folder, ranks=3) as server:
        assert_sampler_agrees_with_trainer(server)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "the model has no sliding_window"),
        ("qwen3", WINDOW | {"layer_types": ["chunked_attention"] * 2}, "chunked_attention is not supported"),
        ("qwen3_moe", WINDOW | {"layer_types": ["full_attention"] * 3}, "all layers have a sliding window or none"),
        ("qwen3_moe", WINDOW | {"sliding_window": 0}, "sliding_window must be a whole number"),
    ],
)
def test_a_window_that_makes_no_sense_is_refused(tmp_path, family, changes, message):
    refused = plan(write(tmp_path / "model", family, changes))
    assert refused.returncode != 0
    assert message in refused.stderr
