"""Kimi K2, and the text model of K2.5 and K2.6. They compute as DeepSeek-V3 does, so these tests are about files."""

import shutil

import pytest
import torch
import transformers
from tinker_cookbook import weights

from support import deepseek
from support.data import random_data
from support.exports import assert_gives_the_logprobs_of, export, load
from support.family import FamilyTests, assert_plans
from support.models import write_tokenizer
from support.quantized import EXPERTS, INT4, quantize, quantized_pair, twin_of
from support.reference import assert_matches
from support.rounding import assert_matches_pytorch_within_rounding, sample_and_score
from support.runs import Run
from support.stand_in import needs_cuda_toolkit

pytestmark = pytest.mark.filterwarnings("ignore::tinker.ExperimentalWarning")

PREFIX = "language_model."
INT4_EXPERTS = INT4().config(
    ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
)
K2_THINKING = deepseek.PUBLISHED | {
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "max_position_embeddings": 262144,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "num_nextn_predict_layers": 0,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "rope_scaling": deepseek.PUBLISHED_YARN | {"factor": 64.0},
    "eos_token_id": 163585,
    "quantization_config": INT4_EXPERTS,
}


class Kimi(FamilyTests):
    config_class = transformers.DeepseekV3Config
    settings = deepseek.SETTINGS | {"n_group": 1, "topk_group": 1, "hidden_size": 72, "moe_intermediate_size": 40}


def as_k2(config):
    return config | {"model_type": "kimi_k2"}


def as_k2_5(config):
    return {
        "model_type": "kimi_k25",
        "architectures": ["KimiK25ForConditionalGeneration"],
        "tie_word_embeddings": False,
        "text_config": as_k2(config),
        "vision_config": {},
    }


def with_a_vision_tower(tensors):
    vision = {
        name: torch.ones(3, 3) for name in ("vision_tower.encoder.blocks.0.wo.weight", "mm_projector.proj.0.weight")
    }
    return {PREFIX + name: each for name, each in tensors.items()} | vision


def without_it(tensors):
    return {name.removeprefix(PREFIX): each for name, each in tensors.items() if name.startswith(PREFIX)}


LAYOUTS = {"k2": (as_k2, dict), "k2.5": (as_k2_5, with_a_vision_tower)}


@pytest.mark.parametrize(("layout", "size"), [pytest.param("k2", 1, marks=pytest.mark.long), ("k2.5", 3)])
def test_int4_experts_as_published(private, tmp_path, layout, size):
    folder = deepseek.rewrite(quantize(Kimi().write(tmp_path / "model"), INT4(), EXPERTS), *LAYOUTS[layout])
    with private("--ranks-per-replica", size, model_folder=folder, ranks=1 + size) as server:
        run, reference = quantized_pair(server, folder, deepseek.projections)
        assert_matches(run, reference, random_data(1, [1, 70]))
        sample_and_score(run)


@needs_cuda_toolkit
@pytest.mark.long
def test_int4_experts_on_the_stand_in(on_stand_in, tmp_path):
    folder = quantize(Kimi().write(tmp_path / "model", **deepseek.ALL_EXPERTS_CHOSEN), INT4(), EXPERTS)
    with on_stand_in(model_folder=deepseek.rewrite(folder, *LAYOUTS["k2.5"]), ranks=2) as server:
        run = Run(server).train(100)
        assert_matches_pytorch_within_rounding(run, random_data(1, [1, 35]), deepseek.projections, twin_of(folder))
        sample_and_score(run)


@pytest.mark.parametrize("layout", [pytest.param("k2", marks=pytest.mark.long), "k2.5"])
def test_the_cookbook_merges_an_export(private, tmp_path, layout):
    plain = Kimi().write(tmp_path / "plain", torch.float32)
    base, merged = deepseek.rewrite(shutil.copytree(plain, tmp_path / "base"), *LAYOUTS[layout]), tmp_path / "merged"
    with private(model_folder=base, starter="alone") as server:
        run = Run(server).train(1, 2)
        adapter = export(run, tmp_path / "adapter")
        weights.build_hf_model(base_model=str(base), adapter_path=str(adapter), output_path=str(merged))
        shutil.copy(merged / "model.safetensors", plain)
        deepseek.rewrite(plain, tensors=without_it if layout == "k2.5" else dict)
        assert_gives_the_logprobs_of(load(plain), run)


@pytest.mark.parametrize("original_format", [pytest.param(True, marks=pytest.mark.long), False])
def test_a_multimodal_model_as_transformers_saves_it(private, tmp_path, original_format):
    text = load(Kimi().write(tmp_path / "text"))
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Kimi_K25Config(
        text_config=text.config.to_dict(), vision_config=vision, projection_hidden_size=16, tie_word_embeddings=False
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(tmp_path / "model", save_original_format=original_format)
    write_tokenizer(tmp_path / "model")
    with private(model_folder=tmp_path / "model", starter="alone") as server:
        assert_gives_the_logprobs_of(text, Run(server))


@pytest.mark.parametrize(
    ("name", "layout", "prefix"),
    [pytest.param("Kimi-K2-Thinking", as_k2, "", marks=pytest.mark.long), ("Kimi-K2.6", as_k2_5, PREFIX)],
)
def test_the_published_models_are_planned_with_the_cookbooks_adapter(tmp_path, name, layout, prefix):
    names = deepseek.published_names(K2_THINKING, ["weight"], ["weight_packed", "weight_scale", "weight_shape"])
    deepseek.write_without_weights(tmp_path, layout(K2_THINKING), [prefix + each for each in names])
    assert_plans(tmp_path, f"moonshotai/{name}")
