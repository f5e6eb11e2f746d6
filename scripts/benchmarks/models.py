"""Models that the benchmarks make for themselves."""

from __future__ import annotations

from pathlib import Path

import torch
import transformers

transformers.logging.disable_progress_bar()


def write_random(config: transformers.PreTrainedConfig, folder: Path) -> Path:
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def write_reshaped(model: str, folder: Path, **shape: int) -> Path:
    """Writes a model with the same tokenizer, random weights, and the given changes to its shape."""
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return write_random(transformers.AutoConfig.from_pretrained(model, **shape), folder)
