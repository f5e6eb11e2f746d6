"""What the tests of DeepSeek-V3 and of the families that follow it share."""

import json

import safetensors.torch

from support.models import shape
from support.reference import MLP, stacked_experts, whole

SHARED_EXPERTS = [name.replace("mlp.", "mlp.shared_experts.") for name in MLP]
LATENT = {"q_lora_rank": 27, "kv_lora_rank": 21, "qk_rope_head_dim": 10, "qk_nope_head_dim": 11, "v_head_dim": 13}
EXPERTS = {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 19}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 10.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.3,
    "mscale_all_dim": 0.8,
}

# The norms of the latents must not use this epsilon.
SETTINGS = shape(44, 5, 5, 53, 311, 2, first_k_dense_replace=1, n_shared_experts=2, rms_norm_eps=1e-2)
SETTINGS |= LATENT | EXPERTS | {"rope_parameters": YARN}
ALL_EXPERTS_CHOSEN = {"n_routed_experts": 3, "n_group": 1, "topk_group": 1}

# The settings that DeepSeek-V3.1 and the Kimi models have in common.
PUBLISHED = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "hidden_act": "silu",
    "attention_bias": False,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
PUBLISHED_YARN = {
    "type": "yarn",
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096,
}


def projections(config):
    attention = whole(*(f"self_attn.{name}" for name in ("q_proj", "q_a_proj", "kv_a_proj_with_mqa", "o_proj")))
    return attention, whole(*MLP, *SHARED_EXPERTS) + stacked_experts(config.moe_intermediate_size)


def published_names(config, suffixes, expert_suffixes):
    """Yields the names of a published model's tensors, given the suffixes of its projections and of its experts'."""
    yield from ("lm_head.weight", "model.embed_tokens.weight", "model.norm.weight")
    norms = ["input_layernorm", "post_attention_layernorm", "self_attn.q_a_layernorm", "self_attn.kv_a_layernorm"]
    attention = [f"self_attn.{name}" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")]
    experts = [name.replace("mlp.", f"mlp.experts.{i}.") for i in range(config["n_routed_experts"]) for name in MLP]
    for layer in range(config["num_hidden_layers"] + config["num_nextn_predict_layers"]):
        sparse = layer >= config["first_k_dense_replace"]
        names = [f"{name}.weight" for name in norms]
        names += [f"{name}.{suffix}" for name in attention + (SHARED_EXPERTS if sparse else MLP) for suffix in suffixes]
        if sparse:
            names += ["mlp.gate.weight", "mlp.gate.e_score_correction_bias"]
            names += [f"{name}.{suffix}" for name in experts for suffix in expert_suffixes]
        yield from (f"model.layers.{layer}.{name}" for name in names)


def write_without_weights(folder, config, names):
    (folder / "config.json").write_text(json.dumps(config))
    index = {"weight_map": dict.fromkeys(names, "model-00001-of-000002.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def rewrite(folder, config=dict, tensors=dict):
    """Passes a model's config and its tensors through these functions."""
    path = folder / "model.safetensors"
    safetensors.torch.save_file(tensors(safetensors.torch.load_file(path)), path, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config(json.loads((folder / "config.json").read_text()))))
    return folder
