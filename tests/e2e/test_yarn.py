"""YaRN, which stretches RoPE to a longer context."""

import pytest

from support.data import random_data
from support.edits import config_with
from support.family import plan
from support.models import DELTA, write_model
from support.reference import assert_matches_pytorch

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 160}

# Each is a family, the changes to its config.json, and the context length that follows. The models' own is 640.
CASES = {
    "as Qwen's model cards switch it on": (
        "qwen3",
        {
            "rope_parameters": ...,
            "rope_theta": 500.0,
            "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        },
        2048,
    ),
    "without the original length": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 1.5}}, 960),
    "without a factor or truncation": (
        "llama",
        {"rope_parameters": YARN | {"factor": None, "truncate": False, "beta_fast": 8, "beta_slow": 2}},
        640,
    ),
    "beside an empty rope_scaling": ("qwen2", {"rope_parameters": YARN | {"factor": 8.0}, "rope_scaling": {}}, 1280),
    "with mscales": ("qwen3_moe", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}, 640),
    "on part of a head": (
        "qwen3_5",
        {"rope_parameters": DELTA["rope_parameters"] | YARN | {"attention_factor": 0.7}},
        640,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_training_matches_pytorch_and_the_context_is_stretched(private, tmp_path, case):
    family, changes, context_length = CASES[case]
    folder = write_model(tmp_path / "model", family)
    config_with(**changes)(folder)
    with private(model_folder=folder, starter="alone") as server:
        assert_matches_pytorch(server, random_data(1, [2, 200]))
        assert server.client().get_server_capabilities().supported_models[0].max_context_length == context_length


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"rope_parameters": {"full_attention": YARN}}, "a RoPE of its own for full_attention is not supported"),
    ],
)
def test_scaling_in_a_form_that_is_not_read_is_refused(tmp_path, changes, message):
    config_with(**changes)(write_model(tmp_path, "qwen3"))
    assert message in plan(tmp_path).stderr
