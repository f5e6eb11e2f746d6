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


# Between them: tied and untied heads, every bias, every stored precision, one file and shards, and key heads that
# do not divide among ranks.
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
    # Deeper and wider than a block of the matrix product, with so many tokens that logits come in several chunks.
    "wide": (transformers.LlamaConfig, shape(408, 6, 2, 1030, 50021, 2), torch.bfloat16),
}
FAMILIES = ["llama", "qwen2", "qwen3"]


def write_tokenizer(folder):
    """Byte-level, with few enough merges that most characters of other scripts take several tokens."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = ["the quick brown fox jumps over the lazy dog\n\nUser: é and then another one"] * 4
    tokenizer.train_from_iterator(text, vocab_size=300, special_tokens=["<|end|>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}'
    )


def write_model(folder, name, seed=0, **changes):
    config_class, settings, dtype = RECIPES[name]
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config_class(**{**settings, **changes}))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim == 2:
                parameter.normal_(0, 1.5 * parameter.shape[1] ** -0.5)
            else:
                parameter.normal_(1 if "norm" in key else 0, 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size="40KB" if name == "qwen2" else "1GB")
    write_tokenizer(folder)
    return folder
