"""Mistral, with a sliding window in all layers, in some or in none."""

import json

import pytest
import transformers

from support.data import random_data
from support.edits import edit_json
from support.family import FamilyTests, assert_plans, write_index
from support.models import shape
from support.reference import ATTENTION, MLP, assert_matches_pytorch


class TestMistral(FamilyTests):
    config_class = transformers.MistralConfig
    settings = shape(46, 6, 2, 61, 317, 2, head_dim=14, sliding_window=21, rms_norm_eps=1e-3)
    staged_settings = {"num_hidden_layers": 4}
    refusals = (
        ({"hidden_act": "relu"}, "hidden_act relu is not supported"),
        ({"layer_types": ["chunked_attention"] * 2}, "chunked_attention is not supported"),
    )

    @pytest.mark.parametrize(
        "change", [{"sliding_window": None}, {"layer_types": ["full_attention", "sliding_attention"]}]
    )
    def test_layers_without_the_window_match_transformers(self, private, tmp_path, change):
        folder = self.write(tmp_path / "model")
        edit_json(folder / "config.json", **change)
        with private(model_folder=folder, starter="alone") as server:
            assert_matches_pytorch(server, random_data(1, [2, 70]))


MISTRAL_7B = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    **shape(4096, 32, 8, 14336, 32000, 32, max_position_embeddings=32768, bos_token_id=1, eos_token_id=2),
    "rope_theta": 10000.0,
    "sliding_window": 4096,
}


def test_mistral_7b_is_planned(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MISTRAL_7B))
    parts = [*ATTENTION, *MLP, "input_layernorm", "post_attention_layernorm"]
    modules = ["embed_tokens", "norm", *(f"layers.{layer}.{part}" for layer in range(32) for part in parts)]
    write_index(tmp_path, ["lm_head.weight", *(f"model.{module}.weight" for module in modules)])
    assert_plans(tmp_path)
