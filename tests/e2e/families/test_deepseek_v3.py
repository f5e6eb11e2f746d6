"""DeepSeek-V3: latent attention, YaRN with its own softmax scale, and a sigmoid router over groups of experts."""

import pytest
import torch
import transformers

from support import deepseek
from support.data import random_data, random_tokens
from support.family import FamilyTests, assert_plans
from support.quantized import FP8, quantize, quantized_pair, twin_of
from support.reference import assert_matches, pair
from support.rounding import assert_matches_pytorch_within_rounding, sample_and_score
from support.runs import Run
from support.stand_in import needs_cuda_toolkit

DATA = random_data(1, [1, 70]) + random_data(2, [2, 9], prefix=random_tokens(0, 33))

# The latent and the rotary key each take two planes of a page, and the values are wider than the keys.
WITHOUT_QUERY_LATENT = {
    "q_lora_rank": None,
    "rope_interleave": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    "kv_lora_rank": 67,
    "qk_rope_head_dim": 66,
    "v_head_dim": 79,
    "norm_topk_prob": False,
}

V3_1 = deepseek.PUBLISHED | {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "rope_scaling": deepseek.PUBLISHED_YARN | {"factor": 40},
    "eos_token_id": 1,
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "scale_fmt": "ue8m0",
    },
}


def with_a_layer_for_multi_token_prediction(tensors):
    extra = {name.replace("layers.1.", "layers.2."): each.clone() for name, each in tensors.items() if "s.1." in name}
    return tensors | extra | {"model.layers.2.eh_proj.weight": torch.ones(3, 6)}


class TestDeepseekV3(FamilyTests):
    config_class = transformers.DeepseekV3Config
    settings = deepseek.SETTINGS | {"attention_bias": True}
    smooth_settings = deepseek.ALL_EXPERTS_CHOSEN
    projections = staticmethod(deepseek.projections)
    staged_settings = {"num_hidden_layers": 4}
    refusals = (
        ({"num_key_value_heads": 1}, "num_key_value_heads (1) must equal"),
        ({"qk_rope_head_dim": 7}, "qk_rope_head_dim (7) must be even"),
        ({"kv_lora_rank": 1 << 20}, "kv_lora_rank"),
        ({"rope_interleave": "yes"}, "rope_interleave"),
        ({"scoring_func": "softmax"}, "scoring_func softmax"),
        ({"topk_method": "greedy"}, "topk_method greedy"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
    )

    def write_in_fp8(self, folder, **changes):
        quantize(self.write(folder, **changes), FP8((16, 32)))
        return deepseek.rewrite(folder, tensors=with_a_layer_for_multi_token_prediction)

    def test_queries_without_a_latent_and_rope_without_interleaving(self, private, tmp_path):
        folder = self.write(tmp_path, **WITHOUT_QUERY_LATENT)
        with private("--ranks-per-replica", 2, model_folder=folder, ranks=3) as server:
            run, reference = pair(server, projections=self.projections)
            assert_matches(run, reference, DATA)
            sample_and_score(run)

    @pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.long), 2])
    def test_fp8_blocks_with_an_extra_layer_as_published(self, private, tmp_path, size):
        folder = self.write_in_fp8(tmp_path / "model")
        with private("--ranks-per-replica", size, model_folder=folder, ranks=1 + size) as server:
            run, reference = quantized_pair(server, folder, self.projections)
            assert_matches(run, reference, DATA)
            sample_and_score(run)

    @needs_cuda_toolkit
    @pytest.mark.long
    def test_queries_without_a_latent_on_the_stand_in(self, on_stand_in, tmp_path):
        folder = self.write(tmp_path, **WITHOUT_QUERY_LATENT | self.smooth_settings | {"qk_rope_head_dim": 6})
        with on_stand_in(model_folder=folder) as server:
            run = Run(server).train(100)
            assert_matches_pytorch_within_rounding(run, DATA[2:], self.projections)
            sample_and_score(run)

    @needs_cuda_toolkit
    @pytest.mark.long
    def test_fp8_blocks_on_the_stand_in(self, on_stand_in, tmp_path):
        folder = self.write_in_fp8(tmp_path / "model", **self.smooth_settings)
        with on_stand_in("--ranks-per-replica", 2, model_folder=folder) as server:
            run = Run(server).train(100)
            assert_matches_pytorch_within_rounding(run, DATA[2:], self.projections, twin_of(folder))
            sample_and_score(run)


def test_the_published_model_is_planned_with_the_cookbooks_adapter(tmp_path):
    names = deepseek.published_names(V3_1, *[("weight", "weight_scale_inv")] * 2)
    assert_plans(deepseek.write_without_weights(tmp_path, V3_1, names), "deepseek-ai/DeepSeek-V3.1")
