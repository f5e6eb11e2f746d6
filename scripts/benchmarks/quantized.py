"""Sampling from a model in each quantized format, compared with its bf16 twin. The weights are random."""

from __future__ import annotations

import contextlib

import transformers

from benchmarks import workloads
from benchmarks.client import training_on
from benchmarks.families import VOCABULARY
from benchmarks.measure import Setting, medians, report
from benchmarks.sampling import sampling_round
from lib.server import Server

# Four layers of Qwen3-30B-A3B, with a quarter of its experts and a smaller vocabulary. A token reads 650 MB of weights
# in bf16, which is far more than the caches hold. Of that, the output head's 200 MB are not quantized.
SHAPE = {
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": VOCABULARY,
    "dtype": "bfloat16",
}
INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
FORMATS: dict[str, dict[str, object] | None] = {
    "bf16": None,
    "FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "MXFP4": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
    "INT4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4_WEIGHTS}},
        "ignore": ["lm_head"],
    },
}


def compare(setting: Setting) -> None:
    with contextlib.ExitStack() as stack:
        trainers = {}
        for name, quantization in FORMATS.items():
            folder = setting.new_folder()
            config = transformers.AutoConfig.for_model("qwen3_moe", **SHAPE)
            config.update({"quantization_config": quantization} if quantization else {})
            config.save_pretrained(folder)
            trainers[name] = stack.enter_context(training_on(Server(folder, setting.new_folder(), "--random-weights")))
        for count in (1, 16):
            seconds = medians({name: sampling_round(each, count) for name, each in trainers.items()}, setting.rounds)
            for name, each in seconds.items():
                speed = f"{count * workloads.NEW_TOKENS / each:6.1f} tokens/s   {seconds['bf16'] / each:.2f}x bf16"
                report(f"{name}, {count} at once", speed)
