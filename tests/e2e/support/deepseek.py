"""What the tests of DeepSeek-V3 and of the families that follow it share."""

import json

import safetensors.torch

from support.models import shape
from support.reference import MLP, stacked_experts, whole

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
    shared = [name.replace("mlp.", "mlp.shared_experts.") for name in MLP]
    return attention, whole(*MLP, *shared) + stacked_experts(config.moe_intermediate_size)


def rewrite(folder, config=dict, tensors=dict):
    """Passes a model's config and its tensors through these functions."""
    path = folder / "model.safetensors"
    safetensors.torch.save_file(tensors(safetensors.torch.load_file(path)), path, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config(json.loads((folder / "config.json").read_text()))))
    return folder
