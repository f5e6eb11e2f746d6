"""Quantized weights, against the same weights widened by an independent library."""

import json
import re
import shutil

import pytest
import safetensors.torch
import torch

from support.agreement import assert_sampler_agrees_with_trainer
from support.data import assert_close, random_data, same_bits
from support.edits import config_with, edit_json, tensors_with
from support.family import plan
from support.hub import NAME, Hub
from support.memory import size_in
from support.models import write_model
from support.quantized import EXPERTS, FP8, INT4, MXFP4, quantize, quantized_pair, twin_of
from support.reference import assert_matches
from support.runs import Run
from support.servers import assert_refuses

# The blocks are small, so that the matrices have several, and ranks' slices start and end inside them.
SCHEMES = {"fp8": FP8((24, 32)), "mxfp4": MXFP4(), "int4": INT4()}
SIZES = {"llama": {}, "qwen3_moe": {"moe_intermediate_size": 37}}
UP = "model.layers.1.mlp.up_proj.weight"


def write_quantized(tmp_path, scheme, name="llama", **changes):
    return quantize(write_model(tmp_path / "model", name, **SIZES[name] | changes), SCHEMES[scheme])


def assert_matches_twin(private, folder, size):
    with private("--ranks-per-replica", size, model_folder=folder, ranks=1 + size) as server:
        run, reference = quantized_pair(server, folder)
        assert_matches(run, reference, random_data(1, [1, 2, 33, 70]))


def each_size(quick):
    """Marks as long all sizes of a replica but one."""
    return [pytest.param(*quick[:-1], size, marks=[pytest.mark.long] * (size != quick[-1])) for size in (1, 2, 3)]


@pytest.mark.parametrize(
    ("scheme", "name", "size"),
    [case for scheme in SCHEMES for quick in (("llama", 3), ("qwen3_moe", 2)) for case in each_size((scheme, *quick))],
)
def test_training_matches_the_widened_weights(private, tmp_path, scheme, name, size):
    assert_matches_twin(private, write_quantized(tmp_path, scheme, name), size)


VARIANTS = {
    "E8M0 scales, and parts of a fused set in different formats": (
        "llama",
        FP8((1, 64), torch.float8_e8m0fnu),
        r"(k|up|o)_proj\.weight$",
    ),
    "a tied embedding, and fp16 scales": ("llama", INT4(64, torch.float16), r"(embed_tokens|down_proj)\.weight$"),
    "a router, and the output head": ("qwen3_moe", FP8((5, 32), torch.bfloat16), r"(\.gate|lm_head)\.weight$"),
    "stacked experts": ("qwen3_5_moe", FP8((8, 32)), EXPERTS),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_files_decide_which_tensors_are_quantized(private, tmp_path, variant):
    name, scheme, names = VARIANTS[variant]
    folder = write_model(tmp_path / "model", name, multimodal=name == "qwen3_5_moe")
    assert_matches_twin(private, quantize(folder, scheme, names), 2)


@pytest.mark.parametrize(
    ("scheme", "name", "size"),
    [
        pytest.param("fp8", "llama", 3, marks=pytest.mark.long),
        pytest.param("mxfp4", "qwen3_moe", 1, marks=pytest.mark.long),
        ("int4", "qwen3_moe", 2),
    ],
)
def test_sampled_logprobs_equal_the_trainers_exactly(private, tmp_path, scheme, name, size):
    folder = write_quantized(tmp_path, scheme, name)
    with private("--ranks-per-replica", size, model_folder=folder, ranks=1 + size) as server:
        assert_sampler_agrees_with_trainer(server)


def test_the_widened_weights_are_the_same_model_to_the_bit(private, tmp_path):
    folder, options = write_quantized(tmp_path, "fp8"), ("--served-name", "model")
    with private(*options, model_folder=folder, folder=tmp_path / "server", starter="alone") as server:
        server.model = "model"
        run = Run(server).train(1)
        path, expected = run.save()[0], run.probe()
    with private(*options, model_folder=twin_of(folder), folder=tmp_path / "server", starter="alone") as server:
        assert same_bits(Run.resume(server, path, optimizer=False).probe(), expected)


def loaded_bytes(server):
    """Returns the sum over the workers of what the log says that their weights take."""
    sizes = re.findall(r"([\d.]+) ([KM])iB of weights", server.log())
    return sum(float(number) * {"K": 2**10, "M": 2**20}[unit] for number, unit in sizes)


@pytest.mark.parametrize("scheme", [FP8(), pytest.param(MXFP4(), marks=pytest.mark.long), INT4()], ids=SCHEMES)
def test_weights_take_about_their_files_size_in_memory(private, tmp_path, scheme):
    shape = {"hidden_size": 768, "intermediate_size": 2816, "num_hidden_layers": 1, "num_key_value_heads": 6}
    folder = quantize(write_model(tmp_path / "model", "llama", **shape), scheme)
    size = (folder / "model.safetensors").stat().st_size
    for options in ((), ("--random-weights",)):
        with private("--ranks-per-replica", 3, *options, model_folder=folder, ranks=4) as server:
            assert 0.95 * size < loaded_bytes(server) < 1.1 * size


@pytest.mark.parametrize("scheme", SCHEMES)
def test_random_weights_are_the_same_however_they_are_split(private, tmp_path, scheme):
    folder, logprobs = write_quantized(tmp_path, scheme), []
    for size in (1, 3):
        with private("--random-weights", "--ranks-per-replica", size, model_folder=folder, ranks=1 + size) as server:
            logprobs.append(Run(server).probe()[0])
    assert_close(*logprobs, 1e-4, "logprobs")
    assert 0.5 < logprobs[0].std() < 2  # as with plain weights


def int4_with(group=None, **weights):
    config = INT4().config([])
    config["config_groups"]["group_0"]["weights"] |= weights
    config["config_groups"]["group_0"] |= group or {}
    return config


REFUSALS = {
    "quantized weights (awq)": {"quant_method": "awq", "bits": 4},
    "quantized weights (gptq)": {"quant_method": "gptq", "bits": 4},
    "quantized weights (bitsandbytes)": {"quant_method": "bitsandbytes", "load_in_4bit": True},
    "quantized weights (modelopt)": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "quantized weights (unnamed method)": {"bits": 4},
    "FP8 without a weight_block_size": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "weight_block_size [128, 100]": FP8((128, 100)).config([]),
    'activation_scheme "static"': FP8().config([]) | {"activation_scheme": "static"},
    'fmt "e5m2"': FP8().config([]) | {"fmt": "e5m2"},
    'expert_dtype "fp4"': FP8().config([]) | {"expert_dtype": "fp4"},
    'format "float-quantized"': int4_with() | {"format": "float-quantized"},
    "kv_cache_scheme": int4_with() | {"kv_cache_scheme": {"num_bits": 8}},
    "transform_config": int4_with() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    'sparsity_config: format "sparse-24-bitmask"': int4_with() | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "exactly one group": int4_with() | {"config_groups": {}},
    "input_activations": int4_with({"input_activations": {"num_bits": 8}}),
    "symmetric false": int4_with(symmetric=False),
    'actorder "group"': int4_with(actorder="group"),
    "num_bits 8": int4_with(num_bits=8),
    'strategy "channel"': int4_with(strategy="channel"),
    "group_size 16": int4_with(group_size=16),
}


def test_every_other_method_and_variant_is_refused_by_name(model, tmp_path):
    shutil.copy(model() / "config.json", tmp_path)
    for message, quantization in REFUSALS.items():
        edit_json(tmp_path / "config.json", quantization_config=quantization)
        refused = plan(tmp_path)
        assert refused.returncode != 0, message
        assert message in refused.stderr


def test_other_tools_spellings_are_understood(model, tmp_path):
    def planned(**settings):
        shutil.copy(model() / "config.json", tmp_path)
        edit_json(tmp_path / "config.json", **settings)
        result = plan(tmp_path)
        return json.loads(result.stdout)["ranks"][1]["memory"] if result.returncode == 0 else result.stderr

    plain, quantized = planned(), planned(quantization_config=int4_with())
    assert quantized < plain
    pruned = {"sparsity_config": {"format": "dense", "global_sparsity": 0.14, "sparsity_structure": "unstructured"}}
    for settings in (int4_with() | pruned, int4_with(actorder=False), int4_with(type="INT", strategy="GROUP")):
        assert planned(quantization_config=settings) == quantized
    assert planned(compression_config=int4_with()) == quantized
    assert planned(compression_config=pruned) == plain
    assert "num_bits 8" in planned(compression_config=int4_with(num_bits=8))
    assert "quantized weights (MLX)" in planned(quantization={"group_size": 64, "bits": 4})
    only_cache = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(only_cache))
    assert planned() == plain


def test_a_config_that_wrongly_calls_the_weights_quantized_leaves_the_pool_what_there_is(private, tmp_path):
    folder = write_model(tmp_path / "model", "llama", hidden_size=384, intermediate_size=1024)
    pools = []
    for quantization in (None, int4_with() | {"ignore": ["lm_head"]}):
        edit_json(folder / "config.json", quantization_config=quantization)
        with private("--host-memory", "64M", model_folder=folder, starter="alone") as server:
            pools.append(size_in(server.log(), "a worker has SIZE beside its weights"))
            assert ("remove the quantization_config" in server.log()) == bool(quantization)
    assert pools[1] == pytest.approx(pools[0], abs=2**19)


def test_a_refusal_comes_before_the_download(private, model, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "model")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with Hub(folder) as hub:
        assert_refuses(private(model_folder=NAME, env=hub.environment(tmp_path / "hf")), r"\(ModelOpt NVFP4\)")
        assert hub.downloads() == []


def with_tensor(suffix, change):
    """`change` takes one of UP's tensors, and returns its replacement or None."""

    def edit(tensors):
        changed = change(tensors.pop(UP + suffix))
        return tensors if changed is None else tensors | {UP + suffix: changed.contiguous()}

    return tensors_with(edit)


def with_byte(suffix, byte):
    def change(tensor):
        tensor.view(torch.uint8).view(-1)[-1] = byte
        return tensor

    return with_tensor(suffix, change)


DAMAGE = {
    "fp8": {
        f"{UP}_scale_inv is missing": with_tensor("_scale_inv", lambda _: None),
        f"{UP}_scale_inv is not 5 x 3": with_tensor("_scale_inv", lambda scales: scales.T),
        f"{UP}_scale_inv is not floats": with_tensor("_scale_inv", lambda scales: scales.int()),
        f"{UP} is not FP8": with_tensor("", lambda codes: codes.view(torch.float8_e5m2)),
        f"{UP} or its scales hold a NaN": with_byte("", 0x7F),
        f"{UP} or its scales hold a NaN or a huge": with_tensor("_scale_inv", lambda scales: scales + 256),
        "stored as FP8, but config.json has no quantization_config": config_with(quantization_config=...),
    },
    "mxfp4": {
        f"{UP}_blocks is missing": with_tensor("_blocks", lambda _: None),
        f"{UP}_blocks is not 101 x 3 x 16": with_tensor("_blocks", lambda blocks: blocks.mT),
        f"{UP}_scales is not bytes": with_tensor("_scales", lambda scales: scales.float()),
        f"{UP}_blocks or its scales hold a NaN": with_byte("_scales", 0xFF),
    },
    "int4": {
        f"{UP}_scale is missing": with_tensor("_scale", lambda _: None),
        f"{UP}_packed is not int32": with_tensor("_packed", lambda packed: packed.view(torch.uint8)),
        f"{UP}_shape does not hold 101 and 72": with_tensor("_shape", lambda shape: shape - 1),
        "model.safetensors is cut short": lambda folder: (folder / "model.safetensors").write_bytes(
            (folder / "model.safetensors").read_bytes()[:-1]
        ),
    },
}


@pytest.mark.parametrize("scheme", DAMAGE)
def test_a_damaged_tensor_is_named(private, tmp_path, scheme):
    folder = write_quantized(tmp_path, scheme)
    for message, damage in DAMAGE[scheme].items():
        damage(damaged := shutil.copytree(folder, tmp_path / "damaged", dirs_exist_ok=True))
        assert_refuses(private(model_folder=damaged, starter="alone"), message)


def write_index(folder, without=()):
    """Replaces the weights with an index of them."""
    names = safetensors.torch.load_file(folder / "model.safetensors")
    files = {name: "model-00001-of-00001.safetensors" for name in names if name not in without}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize(("scheme", "suffix"), [("fp8", ""), ("mxfp4", "_scales"), ("int4", "_packed")])
def test_plan_checks_the_index_of_tensors_without_the_weights(tmp_path, monkeypatch, scheme, suffix):
    folder = write_quantized(tmp_path, scheme, "qwen3_moe")
    missing = "model.layers.2.mlp.experts.6.down_proj.weight" + suffix
    assert plan(write_index(shutil.copytree(folder, tmp_path / "whole"))).returncode == 0
    assert f"index.json: the tensor {missing} is missing" in plan(write_index(folder, [missing])).stderr
    with Hub(folder) as hub:
        for variable, value in hub.environment(tmp_path / "hf").items():
            monkeypatch.setenv(variable, value)
        assert f"{missing} is missing" in plan(NAME).stderr


def test_the_server_checks_the_index_before_the_download(private, model, tmp_path):
    folder = write_index(shutil.copytree(model(), tmp_path / "model"), [UP])
    with Hub(folder) as hub:
        assert_refuses(private(model_folder=NAME, env=hub.environment(tmp_path / "hf")), f"{UP} is missing")


def test_the_files_overrule_a_stale_index(model, tmp_path):
    folder = write_index(shutil.copytree(model(), tmp_path / "model"), [UP])
    shutil.copy(model() / "model.safetensors", folder / "model-00001-of-00001.safetensors")
    assert plan(folder).returncode == 0


def test_plan_estimates_memory_from_the_modules_that_the_config_leaves_out(model, tmp_path):
    shutil.copy(model("qwen3_moe") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", hidden_size=4096, intermediate_size=8192, moe_intermediate_size=2048)

    def memory(quantization):
        edit_json(tmp_path / "config.json", quantization_config=quantization)
        return json.loads(plan(tmp_path).stdout)["ranks"][1]["memory"]

    plain, dense, experts = memory(None), 3 * 4096 * 8192, 2 * 7 * 3 * 4096 * 2048
    saved_by_int4 = 2 - 1 / 2 - 2 / 32  # bytes for each weight
    others = ["lm_head", "re:.*self_attn.*"]
    assert memory(INT4().config(others)) == plain - (dense + experts) * saved_by_int4
    for pattern in (r"re:.*mlp\.(gate|up|gate_up|down)_proj.*", r"re:^model[.]layers\.(?:0|[1-9]\d*)\.mlp\.\w+_proj$"):
        assert memory(INT4().config([*others, pattern])) == plain - experts * saved_by_int4
    saved_by_mxfp4 = 2 - 1 / 2 - 1 / 32
    assert memory({"quant_method": "mxfp4"}) == plain - experts * saved_by_mxfp4
    left_out = ["model.layers.*.self_attn", "model.layers.1.mlp.gate", "model.layers.2"]
    assert memory(MXFP4().config(left_out)) == plain - (dense + experts / 2) * saved_by_mxfp4
