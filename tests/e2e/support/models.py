"""Small random models with awkward sizes, written by transformers itself."""

import tokenizers
import torch
import transformers

END_TOKEN = 0
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def shape(hidden, heads, key_heads, mlp, vocabulary, layers, **rest):
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "max_position_embeddings": 640,
        "eos_token_id": END_TOKEN,
        "bos_token_id": None,
        **rest,
    }


DELTA = {
    "rms_norm_eps": 1e-3,
    "head_dim": 24,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 21,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [1, 1, 1],
    },
}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}

# Together these models cover tied and untied heads, every bias, every stored precision, one file and shards,
# and key heads that do not divide among ranks.
RECIPES = {
    "llama": (
        transformers.LlamaConfig,
        shape(
            72,
            6,
            2,
            101,
            317,
            3,
            tie_word_embeddings=True,
            rope_parameters=LLAMA3_ROPE,
            attention_bias=True,
            mlp_bias=True,
        ),
        torch.bfloat16,
    ),
    "qwen2": (transformers.Qwen2Config, shape(50, 5, 1, 77, 331, 2, rms_norm_eps=1e-3), torch.float16),
    "qwen3": (transformers.Qwen3Config, shape(40, 9, 3, 67, 307, 2, head_dim=22), torch.float32),
    "qwen3_moe": (
        transformers.Qwen3MoeConfig,
        shape(44, 6, 2, 53, 311, 3, head_dim=14, mlp_only_layers=[1], **EXPERTS),
        torch.bfloat16,
    ),
    "qwen3_5": (
        transformers.Qwen3_5TextConfig,
        shape(46, 4, 2, 59, 313, 4, tie_word_embeddings=True, **DELTA),
        torch.bfloat16,
    ),
    "qwen3_5_moe": (
        transformers.Qwen3_5MoeTextConfig,
        shape(42, 4, 1, 1, 337, 4, shared_expert_intermediate_size=23, **DELTA, **EXPERTS),
        torch.float32,
    ),
    # Deeper and wider than a block of the matrix product, with so many tokens that logits come in several chunks.
    "wide": (transformers.LlamaConfig, shape(408, 6, 2, 1030, 50021, 2), torch.bfloat16),
}
FAMILIES = ["llama", "qwen2", "qwen3"]  # the families whose adapters PEFT can hold
NEWER_FAMILIES = ["qwen3_moe", "qwen3_5", "qwen3_5_moe"]
MULTIMODAL = {"qwen3_5": transformers.Qwen3_5Config, "qwen3_5_moe": transformers.Qwen3_5MoeConfig}


def write_tokenizer(folder):
    """Writes a byte-level tokenizer, with so few merges that most characters of other scripts take several tokens."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = ["the quick brown fox jumps over the lazy dog\n\nUser: é and then another one"] * 4
    tokenizer.train_from_iterator(text, vocab_size=300, special_tokens=["<|end|>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}'
    )


def random_model(config, gain=1.5, multimodal=False):
    """Returns a model in which every parameter matters, unlike one that transformers has initialized."""
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim >= 2:
                parameter.normal_(0, gain * parameter.shape[-1] ** -0.5)
            elif "A_log" in key:
                parameter.uniform_(-4, 1)  # from a long memory to hardly any
            else:
                parameter.normal_(float(parameter.mean()) if "norm" in key else 0, 0.2)
        for key, buffer in model.named_buffers():
            if "e_score_correction_bias" in key:
                buffer.normal_(0, 0.2)
    return model


def write_model(folder, name, seed=0, multimodal=False, **changes):
    config_class, settings, dtype = RECIPES[name]
    torch.manual_seed(seed)
    config = config_class(**{**settings, **changes})
    if multimodal:
        config = MULTIMODAL[name](
            text_config=config.to_dict(), vision_config=VISION, tie_word_embeddings=config.tie_word_embeddings
        )
    # With larger weights, Qwen3.5 magnifies rounding: transformers in fp32 is then 1e-4 away from itself in fp64.
    model = random_model(config, 0.9 if name in MULTIMODAL else 1.5, multimodal)
    # Qwen3.5 is published with its experts stacked, and Qwen3 with a tensor for each.
    layout = {"save_original_format": False} if multimodal else {}
    model.to(dtype).save_pretrained(folder, max_shard_size="40KB" if name == "qwen2" else "1GB", **layout)
    write_tokenizer(folder)
    return folder
