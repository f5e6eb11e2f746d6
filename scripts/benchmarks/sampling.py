"""Sampling with an adapter, compared with llama.cpp without one."""

from __future__ import annotations

import contextlib
from pathlib import Path

import gguf
import tinker
import torch
import transformers

from benchmarks import workloads
from benchmarks.client import Trainer, training_on
from benchmarks.measure import Peer, Round, Setting, environment_of, medians, report, timed
from lib.server import Server


def write_gguf(name: str, path: Path) -> Path:
    """Writes a Llama model in f16, without its tokenizer."""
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
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp's RoPE rotates adjacent pairs
            tensor = tensor.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).reshape(tensor.shape)
        writer.add_tensor(
            str(names.get_name(key, [".weight"])), (tensor.half() if tensor.ndim == 2 else tensor).numpy()
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def sampling_round(trainer: Trainer, count: int) -> Round:
    trainer.step(workloads.sequences(0, 1, 8))
    sampler = trainer.client.save_weights_and_get_sampling_client().result()
    settings = tinker.SamplingParams(max_tokens=workloads.NEW_TOKENS, stop=[])

    def sample(seed: int) -> None:
        answer = sampler.sample(tinker.ModelInput.from_ints(workloads.prompt(seed)), count, settings).result()
        if any(len(sequence.tokens) != workloads.NEW_TOKENS for sequence in answer.sequences):
            raise RuntimeError("a sample stopped early")

    return lambda seed: timed(lambda: sample(seed))


def compare(setting: Setting, count: int) -> None:
    converted = write_gguf(setting.model, setting.new_folder().with_suffix(".gguf"))
    with contextlib.ExitStack() as stack:
        trainer = stack.enter_context(training_on(Server(setting.model, setting.new_folder())))
        systems = {"tinkerd": sampling_round(trainer, count)}
        for attention in ("flash", "plain"):
            peer = Peer(environment_of("llama-cpp") / "python", "-m", "benchmarks.llama_cpp_peer", converted, attention)
            stack.callback(peer.close)
            systems[f"llama.cpp, {attention} attention"] = peer.round(str(count))
        seconds = medians(systems, setting.rounds)
    for name, each in seconds.items():
        ratio = f"   tinkerd: {each / seconds['tinkerd']:.2f}x the speed" * (name != "tinkerd")
        report(name, f"{count * workloads.NEW_TOKENS / each:6.1f} tokens/s{ratio}")
    ours = seconds.pop("tinkerd")
    setting.ratios[f"sample-{count}, against llama.cpp"] = min(seconds.values()) / ours
