"""The dense workload on a mixture of experts and on Qwen3.5, with random weights."""

from __future__ import annotations

import dataclasses

import transformers

from benchmarks import training
from benchmarks.measure import Setting
from benchmarks.models import write_random

VOCABULARY = 49152
SHAPES = {
    # Gemma 3 1B, scaled down, with a window that the workload's sequences outgrow.
    "gemma3": transformers.Gemma3TextConfig(
        num_hidden_layers=12,
        hidden_size=640,
        intermediate_size=3840,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=128,
        query_pre_attn_scalar=128,
        sliding_window=128,
        vocab_size=VOCABULARY,
    ),
    # Mistral 7B, scaled down in the same way.
    "mistral": transformers.MistralConfig(
        num_hidden_layers=12,
        hidden_size=768,
        intermediate_size=2688,
        num_attention_heads=12,
        num_key_value_heads=3,
        sliding_window=128,
        vocab_size=VOCABULARY,
    ),
    # Qwen3-30B-A3B, scaled down.
    "moe": transformers.Qwen3MoeConfig(
        num_hidden_layers=12,
        hidden_size=512,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=128,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=384,
        norm_topk_prob=True,
        vocab_size=VOCABULARY,
    ),
    # GLM-5.3 at an eighth of its width. The budget is half of a datum, so that the indexer has to choose.
    "glm": transformers.GlmMoeDsaConfig(
        num_hidden_layers=5,
        first_k_dense_replace=1,
        indexer_types=["full", "full", "shared", "shared", "shared"],
        hidden_size=768,
        intermediate_size=1536,
        num_attention_heads=8,
        num_key_value_heads=8,
        q_lora_rank=256,
        kv_lora_rank=512,
        index_n_heads=4,
        index_topk=128,
        n_routed_experts=32,
        moe_intermediate_size=256,
        vocab_size=VOCABULARY,
    ),
    # gpt-oss-20b, scaled down.
    "gpt-oss": transformers.GptOssConfig(
        num_hidden_layers=6,
        hidden_size=480,
        intermediate_size=480,
        num_attention_heads=12,
        num_key_value_heads=2,
        num_local_experts=32,
        vocab_size=VOCABULARY,
    ),
    # Nemotron-3-Nano at a quarter of its width, with its first layers and a quarter of its experts.
    "nemotron": transformers.NemotronHConfig(
        layers_block_type=["mamba", "moe", "mamba", "moe", "mamba", "attention", "moe", "mamba", "moe", "mamba", "moe"],
        hidden_size=672,
        mamba_num_heads=16,
        n_groups=2,
        num_attention_heads=8,
        num_key_value_heads=1,
        n_routed_experts=32,
        num_experts_per_tok=6,
        moe_intermediate_size=464,
        moe_shared_expert_intermediate_size=928,
        routed_scaling_factor=2.5,
        vocab_size=VOCABULARY,
    ),
    # DeepSeek-V3, scaled down. Its heads and its latent of keys and values keep their sizes.
    "deepseek-v3": transformers.DeepseekV3Config(
        num_hidden_layers=6,
        first_k_dense_replace=1,
        hidden_size=672,
        intermediate_size=1728,
        num_attention_heads=8,
        num_key_value_heads=8,
        q_lora_rank=144,
        n_routed_experts=48,
        moe_intermediate_size=192,
        vocab_size=VOCABULARY,
    ),
    # Three recurrent layers and one of attention, about as wide as those of the smallest published model.
    "qwen3.5": transformers.Qwen3_5TextConfig(
        num_hidden_layers=4,
        hidden_size=1024,
        intermediate_size=3584,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        vocab_size=VOCABULARY,
        tie_word_embeddings=True,
    ),
    # Qwen3.8-Flash-Next, the preview of Qwen4, scaled down.
    "qwen4": transformers.Qwen4MoeTextConfig(
        num_hidden_layers=8,
        hidden_size=512,
        num_attention_heads=4,
        num_key_value_heads=1,
        linear_num_key_heads=4,
        linear_num_value_heads=8,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=128,
        shared_expert_intermediate_size=128,
        hc_lowrank=64,
        indexer_head_dim=128,
        ple_layer_ids=[2],
        ngram_vocab_size_base=100_000,
        split_ngram_parts=16,
        output_gate_type="sigmoid",
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        eos_token_id=0,
        vocab_size=VOCABULARY,
    ),
    # Eight layers as wide as SmolLM2-135M's, on which the other benchmarks run.
    "qwen3.5-narrow": transformers.Qwen3_5TextConfig(
        num_hidden_layers=8,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=4,
        num_key_value_heads=1,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        vocab_size=VOCABULARY,
        tie_word_embeddings=True,
    ),
}


def compare(setting: Setting, family: str) -> None:
    model = write_random(SHAPES[family], setting.new_folder())
    training.compare(dataclasses.replace(setting, model=str(model)), "dense", f"dense on {family}")
