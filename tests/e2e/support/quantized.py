"""Turns a model's folder into a quantized one, beside a twin whose weights an independent library has widened."""

import json
import re
import shutil
from dataclasses import dataclass

import safetensors.torch
import torch
from tinker_cookbook.weights import _mxfp4
from tinker_cookbook.weights._export import _quantized

from support.reference import Reference
from support.runs import Run

# Patterns for the names of the tensors to quantize.
PROJECTIONS = r"_proj(_with_mqa)?(\.weight)?$"
EXPERTS = r"\.experts\..*_proj(\.weight)?$"


def padded(matrix, multiple):
    return torch.nn.functional.pad(matrix, (0, -matrix.shape[-1] % multiple))


# In each scheme, `quantize` takes an fp32 matrix, and returns its stored tensors by their suffixes, and their values.
# `config` takes the modules that are left out, and returns the quantization_config.


@dataclass(frozen=True)
class FP8:
    block: tuple[int, int] = (128, 128)  # the second must be a multiple of 32
    scales: torch.dtype = torch.float32

    def quantize(self, matrix):
        codes, scales = _quantized.quantize_blockwise(matrix, self.block)
        if self.scales == torch.float8_e8m0fnu:
            scales = scales.log2().round().exp2()
        scales = scales.to(self.scales)
        values = _quantized.dequantize_blockwise(codes, scales.float(), self.block, torch.float32)
        return {"": codes, "_scale_inv": scales}, values

    def config(self, left_out):
        config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": self.block}
        scale_format = {"scale_fmt": "ue8m0"} if self.scales == torch.float8_e8m0fnu else {}
        return config | scale_format | {"modules_to_not_convert": left_out}


@dataclass(frozen=True)
class MXFP4:
    def quantize(self, matrix):
        whole = padded(matrix, 32)
        blocks, scales = _mxfp4.quantize_mxfp4(whole)
        values = _mxfp4.dequantize_mxfp4(blocks, scales, whole.shape)  # exact in bf16
        return {"_blocks": blocks, "_scales": scales}, values[:, : matrix.shape[1]].float()

    def config(self, left_out):
        return {"quant_method": "mxfp4", "modules_to_not_convert": left_out}


@dataclass(frozen=True)
class INT4:
    """The cookbook's INT4 functions are of no use here: they store two's complements, and the format adds 8."""

    group: int = 32
    scales: torch.dtype = torch.bfloat16

    def weights(self):
        return {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": self.group}

    def quantize(self, matrix):
        # The library takes seconds to import.
        from compressed_tensors.compressors import pack_to_int32, unpack_from_int32
        from compressed_tensors.quantization import QuantizationArgs, dequantize, quantize

        arguments, whole, inputs = QuantizationArgs(**self.weights()), padded(matrix, self.group), matrix.shape[1]
        scales = (whole.unflatten(1, (-1, self.group)).abs().amax(2) / 7.5).to(self.scales)
        packed = pack_to_int32(quantize(whole, scales.float(), None, arguments, torch.int8)[:, :inputs], 4)
        codes = padded(unpack_from_int32(packed, 4, matrix.shape), self.group)
        values = dequantize(codes, scales.float(), args=arguments)[:, :inputs]
        return {"_packed": packed, "_scale": scales, "_shape": torch.tensor(matrix.shape)}, values

    def config(self, left_out):
        group = {"targets": ["Linear"], "weights": self.weights(), "input_activations": None}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": left_out,
        }


def quantize_tensor(scheme, tensor, inputs_first):
    if tensor.ndim == 2:
        return scheme.quantize(tensor.float())
    stored, values = zip(*(scheme.quantize((each.T if inputs_first else each).float()) for each in tensor), strict=True)
    stacked = {suffix: torch.stack([each[suffix] for each in stored]) for suffix in stored[0]}
    return stacked, torch.stack(values).mT if inputs_first else torch.stack(values)


def save(tensors, path):
    safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})


def twin_of(folder):
    return folder.with_name(f"{folder.name}-widened")


def quantize(folder, scheme, names=PROJECTIONS):
    """Quantizes the matching tensors of model.safetensors in place, writes the twin, and returns the folder."""
    twin = shutil.copytree(folder, twin_of(folder))
    config = json.loads((folder / "config.json").read_text())
    stored, widened, left_out = {}, {}, []
    for name, tensor in safetensors.torch.load_file(twin / "model.safetensors").items():
        parts, widened[name] = {"": tensor}, tensor.clone()
        if re.search(names, name):
            parts, widened[name] = quantize_tensor(scheme, tensor, inputs_first=config["model_type"] == "gpt_oss")
        elif tensor.ndim >= 2:
            left_out.append(name.removesuffix(".weight"))
        stored |= {name + suffix: part for suffix, part in parts.items()}
    save(stored, folder / "model.safetensors")
    save(widened, twin / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme.config(left_out)}))
    return folder


def quantized_pair(server, folder, projections=None):
    """Like reference.pair, for a server of a quantized folder. The reference has the twin's weights."""
    run = Run(server).train(100)
    return run, Reference(twin_of(folder), run.checkpoint().weights, projections=projections)
