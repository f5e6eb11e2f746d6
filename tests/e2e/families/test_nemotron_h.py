"""Nemotron-H: a layer has Mamba-2, attention without RoPE, an MLP with a squared ReLU, or experts."""

import json
import math
import shutil

import pytest
import tinker
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.data import random_data, random_tokens, same_bits
from support.deepseek import rewrite
from support.exports import assert_gives_the_logprobs_of, export, load, upload
from support.family import FamilyTests, assert_plans, plan
from support.models import END_TOKEN
from support.reference import Projection, assert_matches, pair, whole
from support.rounding import assert_matches_pytorch_within_rounding, sample_and_score
from support.runs import Run
from support.stand_in import needs_cuda_toolkit

DATA = random_data(1, [1, 70]) + random_data(2, [2, 9], prefix=random_tokens(0, 33))
PATTERN = "ME*M-"
LAYER_TYPES = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}  # the names in published files

# Many of the random steps lie beyond each limit.
LATENT_AND_BIASED = {
    "moe_latent_size": 13,
    "mlp_bias": True,
    "use_bias": True,
    "use_conv_bias": False,
    "time_step_limit": (0.4, 1.1),
}


def projections(config):
    values = config.mamba_num_heads * config.mamba_head_dim
    mamba = [Projection("mixer.in_proj.weight", slice(first, first + values)) for first in (values, 0)]
    mamba += whole("mixer.out_proj")
    dense = [f"{module}.{name}_proj" for module in ("mixer", "mixer.shared_experts") for name in ("up", "down")]
    experts = [Projection("mixer.experts.up_proj"), Projection("mixer.experts.down_proj")]
    experts += whole("mixer.fc1_latent_proj", "mixer.fc2_latent_proj")
    return mamba + whole(*(f"mixer.{name}_proj" for name in "qkvo")), whole(*dense) + experts


def in_older_words(config):
    """These files have a pattern, a bare Infinity, and other names for Mamba's settings."""
    older = {"hybrid_override_pattern": PATTERN, "mamba_n_groups": config["n_groups"], "mamba_dt_limit": [0, math.inf]}
    return {key: config[key] for key in config.keys() - {"layers_block_type", "n_groups", "time_step_limit"}} | older


def as_multimodal(text):
    return {"model_type": "nemotron_h_omni", "architectures": ["NemotronH_Omni_Reasoning_V3"], "llm_config": text}


def beside_other_towers(tensors):
    others = {name: torch.ones(3) for name in ("language_model.mtp.layers.0.norm.weight", "mlp1.0.weight")}
    return {f"language_model.{name}": each for name, each in tensors.items()} | others


class TestNemotronH(FamilyTests):
    config_class = transformers.NemotronHConfig
    settings = {
        "hybrid_override_pattern": PATTERN,
        "hidden_size": 46,
        "vocab_size": 313,
        "max_position_embeddings": 640,
        "eos_token_id": END_TOKEN,
        "bos_token_id": None,
        "pad_token_id": None,
        "layer_norm_epsilon": 1e-2,
        "mamba_num_heads": 12,
        "mamba_head_dim": 19,
        "n_groups": 4,
        "ssm_state_size": 21,
        "chunk_size": 32,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 14,
        "intermediate_size": 59,
        "n_routed_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 19,
        "moe_shared_expert_intermediate_size": 23,
        "routed_scaling_factor": 2.5,
    }
    gain = 0.9
    smooth_settings = {"num_experts_per_tok": 7}
    projections = staticmethod(projections)
    refusals = (
        ({"layers_block_type": ["mamba", "hyena"]}, "layers_block_type: hyena"),
        ({"layers_block_type": []}, "must give the types"),
        ({"layers_block_type": None, "hybrid_override_pattern": "MX"}, "hybrid_override_pattern: layer 1"),
        ({"conv_kernel": 3}, "conv_kernel 3"),
        ({"mamba_d_conv": 5}, "mamba_d_conv 5"),
        ({"n_groups": 5}, "not a multiple of n_groups"),
        ({"ssm_state_size": 1 << 20}, "ssm_state_size"),
        ({"time_step_limit": [2, 1]}, "time_step_limit"),
        ({"mamba_hidden_act": "gelu"}, "mamba_hidden_act gelu"),
        ({"mlp_hidden_act": "silu"}, "mlp_hidden_act silu"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"attention_bias": True}, "attention_bias"),
    )

    def test_latent_experts_biases_and_limits_on_the_step(self, private, tmp_path):
        folder = self.write(tmp_path, **LATENT_AND_BIASED)
        with private("--ranks-per-replica", 2, model_folder=folder, ranks=3) as server:
            run, reference = pair(server, projections=projections)
            assert_matches(run, reference, DATA)
            sample_and_score(run)

    @pytest.mark.parametrize(("pattern", "absent"), [("MM", "train_mlp"), ("E-E", "train_attn")])
    def test_a_model_may_have_no_attention_and_nothing_for_a_switch_to_train(self, private, tmp_path, pattern, absent):
        folder = self.write(tmp_path / "model", hybrid_override_pattern=pattern, moe_latent_size=13, use_cache=False)
        with private("--activation-memory", "1K", model_folder=folder, starter="alone") as server:
            run, reference = pair(server, projections=projections)
            assert_matches(run, reference, DATA)
            sample_and_score(run)
            with pytest.raises(tinker.BadRequestError, match=f"no layers that {absent} would train"):
                Run(server, **{"train_attn": False, "train_mlp": False, "train_unembed": False, absent: True})

    @needs_cuda_toolkit
    @pytest.mark.long
    def test_those_on_the_stand_in(self, on_stand_in, tmp_path):
        with on_stand_in(model_folder=self.write(tmp_path, **LATENT_AND_BIASED | self.smooth_settings)) as server:
            run = Run(server).train(100)
            assert_matches_pytorch_within_rounding(run, DATA[2:], projections)
            sample_and_score(run)

    @pytest.mark.parametrize("layout", ["older", "multimodal", "stacked"])
    def test_other_layouts_of_the_files_load(self, private, folder, tmp_path, layout):
        other = shutil.copytree(folder, tmp_path / "model")
        if layout == "older":
            rewrite(other, in_older_words)
        elif layout == "multimodal":
            rewrite(other, as_multimodal, beside_other_towers)
        else:
            load(folder).save_pretrained(other, save_original_format=False)
        with private(model_folder=other, starter="alone") as server:
            assert_gives_the_logprobs_of(load(folder), Run(server))

    def test_an_upload_may_be_laid_out_as_hosted_tinker_does(self, private, folder, tmp_path):
        """That has another name for the output head, and empty factors for the gate that these experts lack."""
        with private(model_folder=folder, starter="alone") as server:
            run = Run(server).train(1)
            path = export(run, tmp_path / "adapter") / "adapter_model.safetensors"
            tensors = {name.replace("lm_head", "model.lm_head"): each.clone() for name, each in load_file(path).items()}
            tensors |= {name.replace(".w1.", ".w3."): torch.empty(0) for name in tensors if ".w1." in name}
            path.unlink()
            save_file(tensors, path)
            uploaded = Run.resume(server, upload(server, path.parent, rank=5), optimizer=False)
            assert same_bits(uploaded.probe(), run.probe())


NANO = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "torch_dtype": "bfloat16",
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "hidden_size": 2688,
    "vocab_size": 131072,
    "max_position_embeddings": 262144,
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "conv_kernel": 4,
    "mamba_hidden_act": "silu",
    "use_bias": False,
    "use_conv_bias": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "attention_bias": False,
    "sliding_window": None,
    "rope_theta": 10000,
    "partial_rotary_factor": 1.0,
    "intermediate_size": 1856,
    "mlp_hidden_act": "relu2",
    "mlp_bias": False,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 1856,
    "n_shared_experts": 1,
    "moe_shared_expert_intermediate_size": 3712,
}
SUPER = NANO | {
    "hybrid_override_pattern": "MEMEMEM*" + "EMEMEMEM*" * 2 + "EMEMEMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME",
    "hidden_size": 4096,
    "mamba_num_heads": 128,
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "routed_scaling_factor": 5.0,
    "moe_intermediate_size": 2688,
    "moe_latent_size": 1024,
    "moe_shared_expert_intermediate_size": 5376,
    "num_nextn_predict_layers": 1,
}
ULTRA = SUPER | {
    "hybrid_override_pattern": "MEMEMEM*" + "EMEMEM*EMEMEMEM*EMEMEMEM*" * 3 + "EMEMEM*EMEMEMEM*EMEMEMEME",
    "hidden_size": 8192,
    "mamba_num_heads": 256,
    "num_attention_heads": 64,
    "moe_intermediate_size": 5120,
    "moe_latent_size": 2048,
    "moe_shared_expert_intermediate_size": 10240,
}


def with_a_list_of_layers(config):
    listed = {key: value for key, value in config.items() if key != "hybrid_override_pattern"}
    listed["layers_block_type"] = [LAYER_TYPES[letter] for letter in config["hybrid_override_pattern"]]
    return listed | {"time_step_limit": [0.0, {"__float__": "Infinity"}], "num_nextn_predict_layers": 1}


def published_names(config):
    experts = ["shared_experts", *(f"experts.{index}" for index in range(config["n_routed_experts"]))]
    latent = ["fc1_latent_proj", "fc2_latent_proj"] if "moe_latent_size" in config else []
    feed_forward = ["gate", *latent, *(f"{expert}.{name}_proj" for expert in experts for name in ("up", "down"))]
    mixers = {
        "M": ["A_log", "D", "dt_bias", "conv1d.bias"]
        + [f"{module}.weight" for module in ("conv1d", "in_proj", "norm", "out_proj")],
        "*": [f"{name}_proj.weight" for name in "qkvo"],
        "E": ["gate.e_score_correction_bias", *(f"{module}.weight" for module in feed_forward)],
    }
    yield from ("backbone.embeddings.weight", "backbone.norm_f.weight", "lm_head.weight", "mtp.layers.0.norm.weight")
    for layer, letter in enumerate(config["hybrid_override_pattern"]):
        yield f"backbone.layers.{layer}.norm.weight"
        yield from (f"backbone.layers.{layer}.mixer.{name}" for name in mixers[letter])


def write_description(folder, text, config):
    prefix = "language_model." if "llm_config" in config else ""
    index = {prefix + each: "model-00001-of-00002.safetensors" for each in published_names(text)}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


@pytest.mark.parametrize(
    ("name", "text", "config"),
    [
        ("3-Nano-30B-A3B", NANO, NANO),
        ("3.5-Lightning-30B-A3B", NANO, with_a_list_of_layers(NANO)),
        ("3-Super-120B-A12B", SUPER, SUPER),
        ("3.5-Super-VL-120B-A12B", SUPER, as_multimodal(with_a_list_of_layers(SUPER))),
    ],
)
def test_the_published_models_are_planned_with_the_cookbooks_adapters(tmp_path, name, text, config):
    assert_plans(write_description(tmp_path, text, config), f"nvidia/NVIDIA-Nemotron-{name}-BF16")


def test_so_is_ultra_but_for_the_count_of_its_experts_factors(tmp_path):
    """The cookbook's figure for those cannot come from 48 like layers, as 48 does not divide it. Ours is 0.03% more."""
    planned = plan(write_description(tmp_path, ULTRA, ULTRA))
    assert planned.returncode == 0, planned.stderr
    experts, shared, latent = 2048 + 512 * 5120, 8192 + 10240, 8192 + 2048
    counts = {"attn": 4_134_912, "unembed": 139_264, "mlp": 48 * 2 * (experts + shared + latent)}
    assert json.loads(planned.stdout)["replicas"][0]["lora_parameters_per_rank"] == counts
