"""The models and the amounts of work: real sizes, and tiny ones for testing the check itself."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]  # as in config.json

QWEN3: Config = {
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
    "num_attention_heads": 32,
    "head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}

# Qwen3-8B, Qwen3-30B-A3B and the text model of Qwen3.5-9B, by the names that their phases end in.
MODELS: dict[str, Config] = {
    "8b": QWEN3
    | {
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_key_value_heads": 8,
    },
    "30b": QWEN3
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "9b": QWEN3
    | {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    },
}
NAMES = {"8b": "Qwen3-8B", "30b": "Qwen3-30B-A3B", "9b": "Qwen3.5-9B"}

# The vision model of Qwen3.5-9B. Its other settings are the defaults.
VISION: Config = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}

# Every token uses every expert. With so few tokens, one that rounding sent to another expert would fail a comparison.
TOY_CONFIG: Config = {
    "vocab_size": 131,
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "depth": 2,
    "num_heads": 2,
}


@dataclass(frozen=True)
class Sizes:
    """Lengths are in tokens."""

    changes: Config  # replacements for keys of a model's config, where it has them
    checked_layers: int  # where values are compared: enough for each kind of layer, and few enough for fp32

    shared_start: int  # the prefix that two of the compared datums share
    datums: tuple[int, ...]  # the first two follow the shared start
    prompts: tuple[int, ...]  # each but the first ends just short of a place where pages or parts of attention are cut
    new_tokens: int

    rounds: int  # timed rounds, which follow one to warm up
    batch: int  # sequences in a training step
    sequence: int
    long_datum: int
    decode_batch: int  # sequences that are decoded together
    context: int  # the context length at which decoding is timed
    steps: int  # timed decoding steps

    # In pixels. The sides are multiples of 32, and the processor resizes none of these images.
    checked_images: tuple[tuple[int, int], ...]  # heights and widths
    timed_images: tuple[int, ...]  # the sides of squares

    def config(self, model: str, checked: bool = False) -> Config:
        config = {key: self.changes.get(key, value) for key, value in MODELS[model].items()}
        return config | ({"num_hidden_layers": self.checked_layers} if checked else {})

    def vision_config(self) -> Config:
        """The whole vision model, with the checked layers of the text model."""
        text = self.config("9b", checked=True)
        vision = {key: self.changes.get(key, value) for key, value in VISION.items()}
        return {
            "model_type": "qwen3_5",
            "dtype": "bfloat16",
            "tie_word_embeddings": False,
            "text_config": text,
            "vision_config": vision | {"out_hidden_size": text["hidden_size"]},
        }


REAL = Sizes(
    changes={},
    checked_layers=4,
    shared_start=300,
    datums=(3, 700, 2, 1100, 2500),
    prompts=(1, 30, 250, 500, 1010, 2040, 4090, 8185),
    new_tokens=24,
    rounds=3,
    batch=8,
    sequence=2048,
    long_datum=32_768,
    decode_batch=256,
    context=1024,
    steps=64,
    checked_images=((288, 480), (1056, 992)),
    timed_images=(512, 1024, 4096),
)
TOY = Sizes(
    changes=TOY_CONFIG,
    checked_layers=2,
    shared_start=17,
    datums=(3, 12, 2, 35),
    prompts=(1, 30),
    new_tokens=4,
    rounds=1,
    batch=2,
    sequence=16,
    long_datum=40,
    decode_batch=3,
    context=44,
    steps=8,
    checked_images=((224, 320),),
    timed_images=(256,),
)


def random_tokens(rng: random.Random, config: Config, count: int) -> list[int]:
    return rng.choices(range(config["vocab_size"]), k=count)
