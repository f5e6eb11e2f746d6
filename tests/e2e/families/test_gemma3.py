"""Gemma 3's text model, alone and inside the multimodal checkpoints."""

import json

import pytest
import safetensors
import torch
import transformers

from support.data import random_data
from support.edits import edit_json
from support.exports import assert_gives_the_logprobs_of
from support.family import FamilyTests, assert_plans, write_index
from support.models import random_model, shape, write_tokenizer
from support.reference import ATTENTION, MLP, assert_matches_pytorch
from support.runs import Run

LINEAR = {"rope_type": "linear", "factor": 8.0}
VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}

# As the published files have it, in place of layer_types and rope_parameters.
OLDER_SPELLING = {
    "layer_types": ...,
    "rope_parameters": ...,
    "sliding_window_pattern": 2,
    "rope_theta": 900.0,
    "rope_local_base_freq": 70.0,
    "rope_scaling": LINEAR,
}


class TestGemma3(FamilyTests):
    config_class = transformers.Gemma3TextConfig
    settings = shape(42, 6, 2, 59, 313, 3, head_dim=22, rms_norm_eps=1e-3, pad_token_id=None) | {
        "query_pre_attn_scalar": 13,
        "sliding_window": 21,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_parameters": {
            "full_attention": LINEAR | {"rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    }
    staged_settings = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    refusals = (
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is not supported"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping is not supported"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention is not supported"),
        ({"hidden_activation": "relu"}, "hidden_activation relu is not supported"),
        ({"rope_parameters": LINEAR}, "rope_parameters must be given for each type of layer"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "RoPE type dynamic is not supported"),
        ({"sliding_window": None}, "sliding_window may not be null"),
    )

    def test_the_older_spelling_of_the_config_matches_transformers(self, private, tmp_path):
        folder = self.write(tmp_path / "model", attention_bias=True)
        edit_json(folder / "config.json", **OLDER_SPELLING)
        with private(model_folder=folder, starter="alone") as server:
            assert_matches_pytorch(server, random_data(1, [2, 70]))

    @pytest.mark.parametrize(
        ("original_format", "prefix"), [(True, "language_model.model."), (False, "model.language_model.")]
    )
    def test_a_multimodal_checkpoint_whose_text_config_leaves_out_the_defaults(
        self, private, tmp_path, original_format, prefix
    ):
        text = {"hidden_size": 24, "intermediate_size": 31, "num_hidden_layers": 6, "vocab_size": 313}
        text |= {"model_type": "gemma3_text", "sliding_window": 21, "rope_scaling": LINEAR}
        torch.manual_seed(0)
        model = random_model(transformers.Gemma3Config(text_config=dict(text), vision_config=VISION), multimodal=True)
        folder = tmp_path / "model"
        model.save_pretrained(folder, save_original_format=original_format)
        write_tokenizer(folder)
        edit_json(folder / "config.json", text_config=text, tie_word_embeddings=...)
        with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
            assert f"{prefix}norm.weight" in set(file.keys())
        with private(model_folder=folder, starter="alone") as server:
            assert_gives_the_logprobs_of(model, Run(server))


def test_gemma_3_27b_is_planned(tmp_path):
    text = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62, "num_attention_heads": 32}
    text |= {"num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168, "sliding_window": 1024}
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "eos_token_id": [1, 106],
        "torch_dtype": "bfloat16",
        "text_config": text | {"model_type": "gemma3_text", "rope_scaling": LINEAR},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    norms = [f"{place}_layernorm" for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")]
    parts = [*ATTENTION, *MLP, *norms, "self_attn.q_norm", "self_attn.k_norm"]
    modules = ["embed_tokens", "norm", *(f"layers.{layer}.{part}" for layer in range(62) for part in parts)]
    vision = "vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight"
    write_index(tmp_path, [vision, *(f"language_model.model.{module}.weight" for module in modules)])
    assert_plans(tmp_path)
