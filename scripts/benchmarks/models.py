"""Models that the benchmarks make for themselves."""

from __future__ import annotations

from pathlib import Path

import gguf
import torch
import transformers

transformers.logging.disable_progress_bar()


def write_random(config: transformers.PreTrainedConfig, folder: Path) -> Path:
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def write_reshaped(model: str, folder: Path, **shape: int) -> Path:
    """The model's tokenizer, and random weights of its shape but for what is given."""
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return write_random(transformers.AutoConfig.from_pretrained(model, **shape), folder)


def write_gguf(name: str, path: Path) -> Path:
    """A Llama model in f16, without its tokenizer."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        tensor = parameter.detach()
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE turns neighbours
            tensor = tensor.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).reshape(tensor.shape)
        writer.add_tensor(
            str(names.get_name(key, [".weight"])), (tensor.half() if tensor.ndim == 2 else tensor).numpy()
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
