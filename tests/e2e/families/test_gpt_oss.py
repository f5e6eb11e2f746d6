"""gpt-oss: sinks, windows, YaRN, and experts with biases and a clamped SwiGLU, in bf16 and in MXFP4."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from tinker_cookbook import weights

from support.agreement import assert_sampler_agrees_with_trainer
from support.data import random_data, tree_of_turns
from support.exports import assert_gives_the_logprobs_of, export, load
from support.family import FamilyTests, assert_plans
from support.models import shape
from support.quantized import EXPERTS, MXFP4, quantize, quantize_tensor, quantized_pair, twin_of
from support.reference import ATTENTION, Projection, assert_matches, pair, whole
from support.rounding import assert_matches_pytorch_within_rounding, sample_and_score
from support.runs import Run
from support.stand_in import needs_cuda_toolkit

YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 96}  # MXFP4 has a scale for each 32 inputs


def projections(_):
    gate_up = [Projection("mlp.experts.gate_up_proj", slice(first, None, 2), transposed=True) for first in (0, 1)]
    return whole(*ATTENTION), [*gate_up, Projection("mlp.experts.down_proj", transposed=True)]


def merge(base, adapter, output):
    weights.build_hf_model(base_model=str(base), adapter_path=str(adapter), output_path=str(output))
    return output


def read_tensors(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


class TestGptOss(FamilyTests):
    config_class = transformers.GptOssConfig
    settings = shape(
        *(42, 6, 2, 19, 311, 3),
        head_dim=14,
        sliding_window=21,
        num_local_experts=7,
        num_experts_per_tok=3,
        swiglu_alpha=1.3,
        swiglu_limit=1.7,  # which a quarter of the inputs exceed
        rope_parameters=YARN | {"rope_theta": 500.0, "factor": 10.0, "original_max_position_embeddings": 64},
    )
    gain = 1.1
    projections = staticmethod(projections)
    smooth_settings = {"num_local_experts": 3, "swiglu_limit": 7.0}
    staged_settings = {"num_hidden_layers": 4}
    refusals = (
        ({"hidden_act": "gelu_pytorch_tanh"}, "hidden_act"),
        ({"swiglu_limit": -1}, "swiglu_limit"),
        ({"num_experts_per_tok": 8}, "num_experts_per_tok"),
        ({"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
    )

    def test_absent_settings_have_the_defaults_of_transformers(self, private, tmp_path):
        folder = self.write(tmp_path / "model", head_dim=64, num_attention_heads=8, num_key_value_heads=8)
        absent = ["head_dim", "num_key_value_heads", "attention_bias", "sliding_window", "layer_types", "rms_norm_eps"]
        absent += ["rope_parameters", "max_position_embeddings", "swiglu_alpha", "swiglu_limit", "num_experts_per_tok"]
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in absent}))
        with private(model_folder=folder, starter="alone") as server:
            assert_matches(*pair(server, projections=projections), random_data(1, [150]))

    @pytest.fixture(scope="class")
    @classmethod
    def quantized(cls, tmp_path_factory):
        folder = cls().write(tmp_path_factory.mktemp("mxfp4") / "model", torch.float32, **WHOLE_BLOCKS)
        return quantize(folder, MXFP4(), EXPERTS)

    @pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.long), 2])
    def test_mxfp4_experts_match_transformers(self, private, quantized, size):
        with private("--ranks-per-replica", size, model_folder=quantized, ranks=1 + size) as server:
            data = random_data(1, [1, 33, 150]) + tree_of_turns()
            assert_matches(*quantized_pair(server, quantized, projections), data)

    @pytest.mark.long
    def test_mxfp4_experts_sample_as_they_train(self, private, quantized):
        with private(model_folder=quantized, starter="alone") as server:
            assert_sampler_agrees_with_trainer(server)

    @needs_cuda_toolkit
    def test_mxfp4_experts_on_the_stand_in(self, on_stand_in, tmp_path):
        folder = quantize(self.write(tmp_path / "model", **WHOLE_BLOCKS, **self.smooth_settings), MXFP4(), EXPERTS)
        with on_stand_in("--ranks-per-replica", 2, model_folder=folder, ranks=3) as server:
            run = Run(server).train(100)
            assert_matches_pytorch_within_rounding(run, random_data(1, [1, 35, 40]), projections, twin_of(folder))
            sample_and_score(run)

    def test_the_cookbook_merges_an_export_into_mxfp4_experts(self, private, quantized, tmp_path):
        with private(model_folder=quantized, starter="alone") as server:
            run = Run(server).train(1, 2)
            adapter = export(run, tmp_path / "adapter")
            widened = merge(twin_of(quantized), adapter, tmp_path / "widened")
            assert_gives_the_logprobs_of(load(widened), run)
        assert "base_model.model.model.layers.0.attn.q_proj.lora_A.weight" in safetensors.torch.load_file(
            adapter / "adapter_model.safetensors"
        )

        # The cookbook rounds the merged experts to bf16, and quantizes them again.
        before, after = read_tensors(quantized), read_tensors(merge(quantized, adapter, tmp_path / "merged"))
        for name in ("model.layers.1.mlp.experts.gate_up_proj", "model.layers.1.mlp.experts.down_proj"):
            expected, _ = quantize_tensor(MXFP4(), read_tensors(widened)[name].bfloat16(), inputs_first=True)
            assert all(torch.equal(after[name + suffix], tensor) for suffix, tensor in expected.items())
            assert not torch.equal(after[f"{name}_blocks"], before[f"{name}_blocks"])


def published_tensors(layers):
    parts = [f"self_attn.{each}_proj.{part}" for each in "qkvo" for part in ("weight", "bias")]
    parts += [
        f"mlp.experts.{each}_proj_{part}" for each in ("gate_up", "down") for part in ("blocks", "scales", "bias")
    ]
    parts += ["self_attn.sinks", "mlp.router.weight", "mlp.router.bias"]
    parts += ["input_layernorm.weight", "post_attention_layernorm.weight"]
    names = [f"model.layers.{layer}.{part}" for layer in range(layers) for part in parts]
    return [*names, "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"]


@pytest.mark.parametrize(("name", "layers", "experts"), [("gpt-oss-20b", 24, 32), ("gpt-oss-120b", 36, 128)])
def test_published_models_are_accepted_with_hosted_tinkers_adapters(tmp_path, name, layers, experts):
    unquantized = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = shape(2880, 64, 8, 2880, 201088, layers) | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "attention_bias": True,
        "eos_token_id": 200002,
        "experts_per_token": 4,
        "head_dim": 64,
        "hidden_act": "silu",
        "initial_context_length": 4096,
        "layer_types": ["sliding_attention", "full_attention"] * (layers // 2),
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 4,
        "num_local_experts": experts,
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": unquantized},
        "rms_norm_eps": 1e-5,
        "rope_scaling": YARN | {"factor": 32.0, "original_max_position_embeddings": 4096},
        "rope_theta": 150000,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
        "tie_word_embeddings": False,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    index = {"weight_map": dict.fromkeys(published_tensors(layers), "model-00000-of-00002.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_plans(tmp_path, f"openai/{name}")
