"""Makes the weights of `tinkerd --random-weights` in PyTorch.

The formula is that of kernels/random_matrix.h and of load_plan.c and vision_weights.c in model/files.
"""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
import transformers

from gpu.client import CheckError
from gpu.node import Node
from gpu.shapes import Config

MASK = 2**32 - 1
ITEMS_AT_A_TIME = 2**24
VECTOR_AMPLITUDE = 0.25


def hashed(bits: Any) -> Any:
    """Takes an int, or a tensor of int64."""
    bits = bits & MASK
    bits = (bits ^ bits >> 16) * 0x21F0AAAD & MASK
    bits = (bits ^ bits >> 15) * 0x735A2D97 & MASK
    return bits ^ bits >> 15


def vision_distribution(name: str, shape: torch.Size, layers: int) -> tuple[float, float]:
    if len(shape) == 1 or "pos_embed" in name:
        return float("norm" in name and name.endswith("weight")), VECTOR_AMPLITUDE
    ends_block = ".blocks." in name and name.endswith(("attn.proj.weight", "linear_fc2.weight"))
    return 0, math.sqrt(3 / (shape[1:].numel() * (layers if ends_block else 1)))


def distribution(name: str, shape: torch.Size, config: transformers.PreTrainedConfig) -> tuple[float, float]:
    """Returns the centre and the amplitude of a tensor's items."""
    if ".visual." in name:
        return vision_distribution(name, shape, config.vision_config.depth)
    config = config.get_text_config()
    if "A_log" in name:
        return -1.5, 2.5
    if len(shape) == 1:
        centred = config.model_type.startswith(("qwen3_5", "qwen4")) and "linear_attn" not in name
        return float("norm" in name and not centred), VECTOR_AMPLITUDE
    terms = shape[-1]
    if any(part in name for part in ("o_proj", "out_proj", "down_proj")):
        terms *= config.num_hidden_layers
    if ("embed_tokens" in name and not config.tie_word_embeddings) or "ngram_embedding" in name:
        terms = 1
    return 0, math.sqrt(3 / terms)


def fill(name: str, tensor: torch.Tensor, config: transformers.PreTrainedConfig) -> None:
    seed = 0
    for letter in name.encode():
        seed = hashed(seed + letter)
    centre, amplitude = distribution(name, tensor.shape, config)
    matrix = tensor.detach().view((len(tensor), -1) if "patch_embed.proj.weight" in name else (-1, tensor.shape[-1]))
    rows, columns = (torch.arange(size, device=tensor.device) for size in matrix.shape)
    step = max(ITEMS_AT_A_TIME // len(columns), 1)
    for part, row_seeds in zip(torch.split(matrix, step), torch.split(hashed(seed + rows), step), strict=True):
        unit = (hashed(row_seeds[:, None] + columns) >> 8).float() * 2**-23 - 1
        part.copy_((unit * amplitude + centre).bfloat16())


def random_model(config: transformers.PreTrainedConfig, dtype: torch.dtype, device: str, **options: object) -> Any:
    """The options go to transformers. Nothing passes through the host's memory or the disk."""
    has_vision = hasattr(config, "vision_config")
    auto_model = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    with torch.device(device):
        model = auto_model.from_config(config, dtype=dtype, **options)
    for name, parameter in model.named_parameters():
        fill(name.replace(".language_model.", "."), parameter, config)
    return model


def transformers_config(config: Config) -> transformers.PreTrainedConfig:
    return transformers.AutoConfig.for_model(**copy.deepcopy(config))


def torch_device(node: Node) -> str:
    """With --toy, tinkerd may be running on the stand-in for a GPU, which PyTorch cannot use."""
    if node.device == "cuda" and torch.cuda.is_available():
        return "cuda"
    if node.device == "cuda" and not node.toy:
        raise CheckError(f"PyTorch {torch.__version__} finds no GPU")
    return "cpu"
