"""Whether a checkpoint's vision model is served, what identifies it, and how much memory it gets."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.torch
import tinker
import torch
import transformers

from lib.server import BINARY
from support.data import assert_close, same_bits
from support.edits import config_with, edit_json, flip_bit, tensors_with
from support.hub import COMMIT, NAME, Hub
from support.images import Images, image_datum, image_pair, write_vision_model
from support.quantized import FP8, INT4, quantize, twin_of
from support.raw import Raw
from support.reference import assert_matches
from support.runs import Run
from support.servers import layout, scale_to
from support.stand_in import ROOT

PROCESSOR = "preprocessor_config.json"
VISUAL = "model.visual."
PATCHES = VISUAL + "patch_embed.proj.weight"
QWEN_9B = ROOT / "tests/cuda/trace/models/Qwen3.5-9B"
GIB = 2**30


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model("vision"), tmp_path / "model")


@pytest.fixture
def serve(private, folder, tmp_path):
    """Makes servers that share one state directory, and a cache that no other test uses."""

    def make(*options, model_folder=folder, starter="alone", **how):
        options = ("--cache-dir", tmp_path / "cache", *options)
        return private(*options, model_folder=model_folder, folder=tmp_path, starter=starter, **how)

    return make


def plan(model, *options, env=None):
    command = [BINARY, "plan", "--model", model, *map(str, options)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False, env=env)


def planned(model, *options, device=("--gpu-memory", "80G"), env=None):
    result = plan(model, *device, "--json", *options, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["memory"][0]


def refusal_in(server):
    (line,) = re.findall(r"takes (?:no )?images.*", server.log())
    return line.removeprefix("takes no images: ") if "no images" in line else None


def vision_with(**changes):
    def edit(folder):
        vision = json.loads((folder / "config.json").read_text())["vision_config"]
        edit_json(folder / "config.json", vision_config=vision | changes)

    return edit


def rope_with(**changes):
    def edit(folder):
        text = json.loads((folder / "config.json").read_text())["text_config"]
        edit_json(folder / "config.json", text_config=text | {"rope_parameters": text["rope_parameters"] | changes})

    return edit


def processor_with(**changes):
    return lambda folder: edit_json(folder / PROCESSOR, **changes)


def nest_processor(folder, **changes):
    settings = json.loads((folder / PROCESSOR).read_text()) | changes
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))


FAULTS = {
    "no preprocessor_config.json": lambda folder: (folder / PROCESSOR).unlink(),
    "^preprocessor_config.json, line 1": lambda folder: (folder / PROCESSOR).write_text("{]"),
    "^processor_config.json does not hold": lambda folder: (folder / "processor_config.json").write_text("[]"),
    "^processor_config.json: resample must be 3": lambda folder: nest_processor(folder, resample=2),
    "must have a vision_config": config_with(vision_config=...),
    "image_token_id must be a token id below": config_with(image_token_id=...),
    "^config.json: vision_config: out_hidden_size is 7": vision_with(out_hidden_size=7),
    "depth may be 128 at most": vision_with(depth=129),
    "num_heads must be a multiple of 4": vision_with(num_heads=4),
    "head_dim is 8": vision_with(head_dim=8),
    "spatial_merge_size may be 65536 at most": vision_with(hidden_size=16384, num_heads=64, spatial_merge_size=3),
    "patch_size must be a whole number": vision_with(patch_size=[16, 16]),
    "patch_size must be 4 at least": vision_with(patch_size=2),
    "in_channels is 1": vision_with(in_channels=1),
    "hidden_act silu": vision_with(hidden_act="silu"),
    "deepstack_visual_indexes": vision_with(deepstack_visual_indexes=[1]),
    "must be a square number": vision_with(num_position_embeddings=50),
    "RoPE type yarn": vision_with(rope_parameters={"rope_type": "yarn"}),
    "mrope_interleaved": rope_with(mrope_interleaved=False),
    "mrope_section must be 3": rope_with(mrope_section=[4, 5]),
    "SiglipImageProcessor is not supported": processor_with(image_processor_type="SiglipImageProcessor"),
    "patch_size is 14, but must be 16": processor_with(patch_size=...),
    "temporal_patch_size is 1": processor_with(temporal_patch_size=1),
    "merge_size is 4": processor_with(merge_size=4),
    "do_resize: false": processor_with(do_resize=False),
    "do_convert_rgb: false": processor_with(do_convert_rgb=False),
    "size.longest_edge must be": processor_with(size={"shortest_edge": 9}),
    "must not exceed size.longest_edge": processor_with(min_pixels=2**20),
    "image_mean must be one number or 3": processor_with(image_mean=[0.5, 0.5]),
    "image_std must not be 0": processor_with(image_std=[1, 0, 1]),
    "blocks.2.norm1.weight is missing": vision_with(depth=3),
    "linear_fc1.weight is not 38 x 24": vision_with(intermediate_size=38),
    "is not 24 x 3 x 2 x 16 x 16": tensors_with(lambda all: all | {PATCHES: all[PATCHES].movedim(1, -1).contiguous()}),
}


def test_each_fault_of_the_vision_side_is_named_without_the_servers_paths(model, folder):
    for message, edit in FAULTS.items():
        edit(folder)
        refusal = planned(folder)["images"].get("refusal", "")
        assert re.search(message, refusal), message
        assert "/model" not in refusal
        shutil.rmtree(folder)
        shutil.copytree(model("vision"), folder)


def test_the_processors_settings_are_found_as_transformers_finds_them(folder):
    published = vision_with(deepstack_visual_indexes=[], model_type="qwen3_5", rope_parameters=None)
    seen = set()
    for edit in (
        published,
        rope_with(mrope_interleaved=True),
        processor_with(image_processor_type="Qwen2VLImageProcessorFast", size=...),
        processor_with(size={"shortest_edge": 4096, "longest_edge": 100 * 1024}),
        processor_with(max_pixels=200 * 1024, min_pixels=None),
        lambda folder: (folder / "processor_config.json").write_text('{"processor_class": "Qwen3VLProcessor"}'),
        lambda folder: nest_processor(folder, max_pixels=300 * 1024),
        lambda folder: (folder / PROCESSOR).unlink(),
    ):
        edit(folder)
        tokens = transformers.Qwen2VLImageProcessor.from_pretrained(folder).size.longest_edge // 1024
        assert planned(folder)["images"]["tokens"] == tokens
        seen.add(tokens)
    assert len(seen) == 5


def test_only_a_multimodal_checkpoint_has_a_reason_to_refuse_images(model, folder):
    assert "images" not in planned(model())
    assert "images" not in planned(model("qwen3_5"), "--text-only")
    assert "--text-only" in planned(folder, "--text-only")["images"]["refusal"]
    kimi = planned(QWEN_9B.with_name("Kimi-K2.6"))
    assert "only the text model of kimi_k25 is implemented" in kimi["images"]["refusal"]


def test_a_run_goes_on_with_the_same_bits_whether_or_not_images_are_served(serve, folder, tmp_path):
    with serve("--text-only") as server:
        run = Run(server).train(1)
        expected = run.probe()
        assert "--text-only" in refusal_in(server)
        assert "vision" not in server.log()
    with serve() as server:
        assert same_bits(run.probe(), expected)
        assert "takes images, of about 4 to 64 tokens each" in server.log()
        assert re.findall("hashing the (.*) in", server.log()) == ["vision model's weights"]
    tensors_with(lambda all: {name: all[name] for name in all if not name.startswith(VISUAL)})(folder)
    with server:
        assert same_bits(run.probe(), expected)
        assert "norm1.weight is missing" in refusal_in(server)
        with pytest.raises(tinker.RequestFailedError, match=r"takes no images: model\.safetensors: the tensor .* mend"):
            probe_image(server, folder)


def rename(prefix):
    return tensors_with(lambda all: {name.replace(VISUAL, prefix): tensor for name, tensor in all.items()})


def probe_image(server, folder):
    return Run(server).forward([image_datum(1, [3], Images(folder).random(1, 70, 50), [5, 6])])


@pytest.mark.long("model/files")
@pytest.mark.parametrize(
    "settings",
    [
        {"do_rescale": False, "image_mean": [100, 120, 140], "image_std": 60, "min_pixels": 20000},
        {"do_normalize": False, "rescale_factor": 0.01, "max_pixels": 5000},
        {"rescale_factor": 0.003, "image_mean": 0.3, "image_std": ...},
    ],
    ids=["not rescaled", "not normalized", "both"],
)
def test_the_processors_settings_give_what_they_do_in_transformers(serve, folder, settings):
    edit_json(folder / PROCESSOR, **settings)
    with serve() as server:
        assert_matches(*image_pair(server), [image_datum(1, [3], Images(folder).random(1, 90, 130), [5, 6])])


@pytest.mark.long("model/files")
def test_packed_weights_follow_the_vision_tensors_values_and_not_their_names(serve, folder, tmp_path):
    with serve() as server:
        before = probe_image(server, folder)
    tensors_with(lambda all: all | {PATCHES: 2 * all[PATCHES]})(folder)
    with server:
        after = probe_image(server, folder)
    assert not same_bits(before, after)
    rename("visual.")(folder)
    shutil.rmtree(tmp_path / "cache")
    with server:
        assert same_bits(probe_image(server, folder), after)


@pytest.mark.long("model/files")
@pytest.mark.parametrize("scheme", [FP8((24, 32)), INT4()], ids=["FP8", "INT4"])
def test_quantized_vision_weights_give_what_their_values_do(serve, tmp_path, scheme):
    folder = write_vision_model(tmp_path / "wide", vision={"hidden_size": 64, "intermediate_size": 96})
    quantize(folder, scheme, r"visual.*(qkv|attn\.proj|fc\d)\.weight")
    results = []
    for each in (folder, twin_of(folder)):
        with serve(model_folder=each) as server:
            results.append(probe_image(server, folder)[0])
    assert_close(*results, 1e-4, "logprobs")


@pytest.mark.long("model/files")
def test_random_weights_take_images_with_nothing_but_a_config(serve, folder, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(folder / "config.json", tmp_path / "bare")
    images = [Images(folder).random(seed, 256, 256) for seed in (1, 2)]
    with serve("--random-weights", model_folder=tmp_path / "bare") as server:
        assert "of about 64 to 16384 tokens" in server.log()
        first, second = Run(server).forward([image_datum(1, image, [5]) for image in images])
    assert np.isfinite([first, second]).all()
    assert not same_bits([first], [second])


def vision_fingerprint(server, tmp_path):
    """Starts and stops the server, and returns the fingerprint from its cache that has none of format 1."""
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    server.start().stop()
    records = [path.read_text().split() for path in (tmp_path / "cache").glob("*.fingerprint")]
    (fingerprint,) = [value for value, format_1, _ in records if int(format_1, 16) == 0]
    return fingerprint


def test_the_vision_fingerprint_stays_as_it_was_released(serve, folder, tmp_path):
    """Journals hold this number, so it may never change. It depends on values, and not on names, types or ranks."""

    def counted(tensors, prefix, dtype):
        result = {name: tensor for name, tensor in tensors.items() if not name.startswith(VISUAL)}
        for name in tensors.keys() - result.keys():
            values = (torch.arange(tensors[name].numel()) + len(name)) % 61 / 64
            result[name.replace(VISUAL, prefix)] = values.reshape(tensors[name].shape).to(dtype)
        return result

    tensors_with(lambda all: counted(all, VISUAL, torch.bfloat16))(folder)
    assert vision_fingerprint(serve(), tmp_path) == "186f05ecb0fd1191"
    tensors_with(lambda all: counted(all, "model.language_model.visual.", torch.float32))(folder)
    nest_processor(folder, image_mean=0.5)
    assert vision_fingerprint(serve(*layout(2, 1), starter="mpirun", ranks=3), tmp_path) == "186f05ecb0fd1191"


@pytest.mark.long
def test_every_vision_tensor_and_setting_counts(serve, folder, tmp_path):
    names = [name for name in safetensors.torch.load_file(folder / "model.safetensors") if name.startswith(VISUAL)]
    seen = [vision_fingerprint(serve(), tmp_path)]
    for edit in (
        *(lambda folder, name=name: flip_bit(folder, name, 0.9) for name in names if "blocks.0" not in name),
        *(vision_with(num_heads=3), vision_with(hidden_act="gelu"), vision_with(rope_parameters={"rope_theta": 9})),
        *(config_with(image_token_id=9), rope_with(mrope_section=[4, 2, 2]), rope_with(mrope_section=[4, 2, 3])),
        *(processor_with(min_pixels=9), processor_with(max_pixels=9999), processor_with(rescale_factor=0.01)),
        *(processor_with(image_mean=[0.5, 0.5, 0.4]), processor_with(image_std=[0.5, 0.4, 0.5])),
    ):
        edit(folder)
        seen.append(vision_fingerprint(serve(), tmp_path))
    assert len(set(seen)) == len(seen)


@pytest.mark.long
def test_a_quantized_vision_weight_that_is_not_a_number_costs_only_the_images(serve, folder):
    name = VISUAL + "merger.linear_fc2.weight"
    quantize(folder, FP8((24, 32)), re.escape(name))
    tensors_with(lambda all: all | {name + "_scale_inv": all[name + "_scale_inv"] * torch.nan})(folder)
    with serve("--ranks-per-replica", 2, starter="mpirun", ranks=3) as server:
        assert refusal_in(server).startswith(f"model.safetensors: {name} or its scales hold a NaN")
        Run(server).probe()


@pytest.mark.long("model/files")
def test_a_parked_replica_wakes_only_with_the_vision_model_that_it_began_with(serve, model, folder):
    with serve("--min-replicas", 0) as server, Raw(server) as raw:
        scale_to(server, 0)
        flip_bit(folder, PATCHES)
        server.ask("scale", 1)
        server.await_log(f"the vision model or the image processor in {folder} has changed", timeout=20)
        flip_bit(folder, PATCHES)
        raw.create_run()
    (folder / PROCESSOR).unlink()
    with server, Raw(server) as raw:
        scale_to(server, 0)
        shutil.copy(model("vision") / PROCESSOR, folder)
        raw.create_run()
        assert "vision model's weights" not in server.log()


@pytest.mark.long("model/files")
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda folder: flip_bit(folder, PATCHES), "hosts have different vision weights"),
        (lambda folder: (folder / PROCESSOR).unlink(), "no preprocessor_config.json"),
    ],
)
def test_hosts_that_differ_in_the_vision_model_all_go_without_it(private, folder, network, tmp_path, edit, message):
    edit(shutil.copytree(folder, tmp_path / "other"))
    network.hosts[2].run(f"mount --bind {tmp_path / 'other'} {folder}")
    with private("--ranks-per-replica", 2, model_folder=folder, **network.spread(2, 1)) as server:
        assert message in refusal_in(server)


def test_groups_that_share_a_name_take_images_only_if_all_do(serve, model, tmp_path):
    groups = [
        {"name": "first"},
        {"name": "second", "text_only": True},
        {"name": "third", "model": str(model("vision")), "image_cache_memory": "3M"},
    ]
    (tmp_path / "groups.json").write_text(json.dumps({"groups": groups}))
    with serve("--config", tmp_path / "groups.json", starter="mpirun", ranks=4) as server:
        first, second, third = re.findall(r"takes (?:no )?images.*", server.log())
    assert "groups first and second serve it under one name" in first
    assert "--text-only" in second
    assert "may cache 3.0 MiB" in third


def test_the_processor_is_fetched_for_a_commit_that_was_pinned_without_it(serve, folder, tmp_path):
    with Hub(folder) as hub:
        env = hub.environment(tmp_path / "hf")
        serve("--text-only", model_folder=NAME, env=env).start().stop()
        assert not any("processor" in path for _, path, _ in hub.requests)
        with serve(model_folder=NAME, env=env | {"HF_HUB_OFFLINE": "1"}) as server:
            assert "could not be downloaded" in refusal_in(server)
        hub.references.clear()
        with serve(model_folder=NAME, env=env) as server:
            assert refusal_in(server) is None
        shutil.rmtree(tmp_path / "hf/hub/models--lab--model/.no_exist" / COMMIT)  # `hf download` does not write it
        hub.requests.clear()
        assert planned(NAME, env=env)["images"]["tokens"] == 64
        assert hub.requests == []


def test_a_plan_for_a_name_counts_the_vision_model_if_the_hub_has_its_processor(folder, tmp_path):
    nest_processor(folder)
    (folder / PROCESSOR).unlink()
    with Hub(folder) as hub:
        assert planned(NAME, env=hub.environment(tmp_path / "first"))["images"]["tokens"] == 64
        assert hub.downloads() == []
        (folder / "processor_config.json").unlink()
        assert f"no {PROCESSOR}" in planned(NAME, env=hub.environment(tmp_path / "second"))["images"]["refusal"]
    unreachable = planned(NAME, env=hub.environment(tmp_path / "first"))
    assert unreachable["images"]["tokens"] == 64


def test_the_plan_counts_the_parameters_that_transformers_has():
    config = transformers.AutoConfig.from_pretrained(QWEN_9B).vision_config
    with torch.device("meta"):
        parameters = transformers.Qwen3_5VisionModel(config).num_parameters()
    whole, text = planned(QWEN_9B), planned(QWEN_9B, "--text-only")
    assert whole["images"]["weights"] == pytest.approx(2 * parameters, rel=0.01)
    assert (whole["images"]["tokens"], whole["images"]["cache"]) == (8192, GIB)
    assert whole["parts"]["weights"] - text["parts"]["weights"] == whole["images"]["weights"]
    assert sum(whole["parts"].values()) == whole["needed"]
    assert planned(QWEN_9B, "--sequence-length", 32768)["images"]["tokens"] == 16384
    assert "workspace for an image of 8192 tokens" in plan(QWEN_9B, "--gpu-memory", "80G").stdout


@pytest.mark.long("model/vision", "model/transformer/memory_plan.c")
def test_the_largest_image_is_encoded_in_the_memory_that_is_planned(serve, tmp_path):
    sizes = {"size": {"shortest_edge": 1, "longest_edge": 512 * 512}}
    folder = write_vision_model(tmp_path / "wide", vision={"intermediate_size": 8192}, processor=sizes)
    options = ("--device", "cpu", "--threads", 1, "--lora-rank", 5)
    worker = planned(folder, device=("-n", 1, *options))
    parts = worker["parts"]
    assert parts["workspace"] + parts["saved_inputs"] + parts["keys_and_values"] == worker["images"]["workspace"]
    memory = worker["needed"] + 2**14  # the pool rounds sizes up
    with serve(*options, "--host-memory", memory, "--adapter-memory", "1G", model_folder=folder) as server:
        Run(server).backward([image_datum(1, Images(folder).random(1, 512, 512), [5])])


def test_on_a_cpu_the_image_cache_comes_out_of_the_workers_memory(folder):
    def memory(*options):
        worker = planned(folder, *options, device=("-n", 1, "--device", "cpu", "--host-memory", "1G"))
        cache = worker["images"].get("cache", 0)
        assert worker["available"] + cache == GIB
        return cache, GIB - worker["needed"]

    cache, surplus = memory()
    assert cache == surplus // 16
    given = [memory("--image-cache-memory", size)[0] for size in ("0", "100M", "1T")]
    assert given == [0, 100 << 20, surplus // 2]
    assert memory("--text-only", "--image-cache-memory", "100M")[0] == 0
    assert "it must be 0, or a size" in plan(folder, "--image-cache-memory", "-1").stderr


def test_a_model_that_fits_only_without_its_vision_model_is_served_without_it(serve, folder):
    cpu = ("--device", "cpu", "--threads", 1)
    memory = ("--host-memory", planned(folder, "--text-only", device=("-n", 1, *cpu))["needed"] + 1000)
    assert "or else give --text-only" in plan(folder, "-n", 1, *cpu, *memory).stderr
    with serve(*cpu, *memory) as server:
        assert "no memory for its vision model" in refusal_in(server)


@pytest.mark.long("launcher/serve")
def test_a_gpu_that_fits_only_the_text_model_serves_that(on_stand_in, tmp_path):
    folder = write_vision_model(tmp_path / "wide", vision={"intermediate_size": 65536})
    options = ("--token-budget", 64, "--lora-rank", 5)
    needed = planned(folder, *options)["images"]["workspace"]
    for memory, refusal in ((10**9, None), (needed, "the workers have no memory for its vision model")):
        with on_stand_in(*options, model_folder=folder, ranks=2, env={"STAND_IN_MEMORY": str(memory)}) as server:
            assert (refusal_in(server) and refusal_in(server).split(".")[0]) == refusal
            Run(server).probe()
