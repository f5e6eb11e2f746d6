"""Qwen4: gated residual streams, hashed n-gram embeddings, and attention over what an indexer selects."""

import json
import shutil

import pytest
import safetensors.torch
import tinker
import torch
import transformers
from tinker_cookbook import weights

from gpu.weights import random_model as mirror_of_random_weights
from support.data import random_data, random_tokens, same_bits, sequence_datum
from support.exports import assert_gives_the_logprobs_of, export, load, upload
from support.family import FamilyTests, assert_plans, plan
from support.models import DELTA, END_TOKEN, EXPERTS, VISION, random_model, shape, write_tokenizer
from support.reference import Reference, assert_matches, pair
from support.rounding import sample_and_score
from support.runs import Run, sample
from support.servers import assert_refuses
from support.stand_in import needs_cuda_toolkit

pytestmark = pytest.mark.filterwarnings("ignore::tinker.ExperimentalWarning")

# With few heads in the indexer, many groups would tie at a score of 0, and PyTorch breaks ties in no fixed way.
INDEXER = {"indexer_n_heads": 9, "indexer_kv_heads": 1, "indexer_head_dim": 10, "indexer_compress_ratio": 3}
DENSE = shape(42, 4, 2, 59, 337, 4, hc_count=3, hc_lowrank=13, indexer_budget=21, **DELTA, **INDEXER)
NGRAMS = {
    "ple_layer_ids": [2, 4],
    "ple_embed_dim": 30,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 200,
    "make_ngram_vocab_size_divisible_by": 7,
    "split_ngram_parts": 11,
}
MOE = DENSE | EXPERTS | NGRAMS | {"shared_expert_intermediate_size": 23, "output_gate_type": "sigmoid"}
GAIN = 0.9
TABLE = "ple.ple_embedding.ngram_embedding"


def data_with_end_tokens():
    """End tokens come first, twice in a row, and on both sides of the places where the datums diverge."""
    start = [END_TOKEN, *random_tokens(0, 30), END_TOKEN, END_TOKEN, *random_tokens(1, 5), END_TOKEN, 7]
    branches = [start[:cut] + random_tokens(cut, 12) for cut in (1, 32, 38, 39, 40)]
    return [sequence_datum(tokens) for tokens in [*branches, [*start[:20], END_TOKEN, 5, 6]]]


def edit_tensors(folder, edit):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    edit(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def write_as_published(folder, config_class, settings, dtype=torch.bfloat16):
    """Writes a model with a vision tower, stacked experts, tables in parts and a layer for multi-token prediction."""

    def edit(tensors):
        for name in [name for name in tensors if TABLE in name]:
            for index, part in enumerate(tensors.pop(name).chunk(settings["split_ngram_parts"])):
                tensors[name.replace(".weight", f".shard_{index}.weight")] = part.clone()
        tensors["mtp.fc_hidden.weight"] = torch.ones(3, 3)

    torch.manual_seed(0)
    model = random_model(config_class(text_config=dict(settings), vision_config=VISION), GAIN, multimodal=True)
    model.to(dtype).save_pretrained(folder, save_original_format=False)
    edit_tensors(folder, edit)
    write_tokenizer(folder)
    return folder


class TestQwen4Moe(FamilyTests):
    config_class = transformers.Qwen4MoeTextConfig
    settings = MOE
    gain = GAIN
    smooth_settings = {"num_experts_per_tok": 7, "indexer_budget": 639}
    refusals = (
        ({"hc_count": 1}, "hc_count must be at least 2"),
        ({"hc_count": 9}, "hc_count may be 8 at most"),
        ({"ple_conv_kernel_size": 3}, "ple_conv_kernel_size 3 is not supported"),
        ({"ple_layer_ids": [5]}, "ple_layer_ids must be"),
        ({"ple_embed_dim": 32}, "ple_embed_dim (32) is not a multiple"),
        ({"ngram_size": 9}, "ngram_size must be"),
        ({"ngram_vocab_size_base": 2**30}, "ngram_vocab_size_base must be"),
        ({"eos_token_id": None}, "eos_token_id must be"),
        ({"output_gate_type": "tanh"}, "output_gate_type"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "hidden_act"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
    )

    def test_the_cookbook_merges_an_export(self, private, tmp_path):
        """The cookbook picks its rules by model_type and has none for Qwen4, so it is told to use Qwen3.5's."""
        base = write_as_published(tmp_path / "base", transformers.Qwen4MoeConfig, MOE, torch.float32)
        renamed, merged = shutil.copytree(base, tmp_path / "renamed"), tmp_path / "merged"
        edit_config(renamed, model_type="qwen3_5_moe")
        with private(model_folder=base, starter="alone") as server:
            run = Run(server).train(1, 2)
            adapter = export(run, tmp_path / "adapter")
            weights.build_hf_model(
                base_model=str(renamed), adapter_path=str(adapter), output_path=str(merged), dtype="float32"
            )
            shutil.copy(base / "config.json", merged)
            assert_gives_the_logprobs_of(load(merged), run)
            assert same_bits(Run.resume(server, upload(server, adapter, rank=5), optimizer=False).probe(), run.probe())

    def test_the_older_name_of_the_layers_with_an_indexer_is_accepted(self, folder, tmp_path):
        model = shutil.copytree(folder, tmp_path / "model")
        edit_config(model, layer_types=[each.replace("full", "qwen_sparse") for each in DELTA["layer_types"]])
        assert_plans(model)

    def test_an_end_token_cuts_ngrams_in_training_and_in_sampling(self, private, folder):
        with private(model_folder=folder, starter="alone") as server:
            run, reference = pair(server)
            assert_matches(run, reference, data_with_end_tokens())
            sampler = run.sampler()
            for after in range(3):  # the first step of decoding has the end token as its row, or among those before
                prompt = [*random_tokens(0, 30), END_TOKEN, *random_tokens(1, after)]
                (drawn,) = sample(sampler, prompt, 1, max_tokens=5, seed=1, stop=[])
                assert same_bits([run.forward([sequence_datum(prompt + drawn.tokens)])[0][-5:]], [drawn.logprobs])

    @needs_cuda_toolkit
    @pytest.mark.long
    def test_the_stand_in_samples_as_it_trains_when_the_indexer_has_to_choose(self, on_stand_in, folder):
        with on_stand_in(model_folder=folder, ranks=2) as server:
            sample_and_score(Run(server).train(1))

    @pytest.mark.long("model/files")
    def test_every_row_of_a_table_is_part_of_the_model_but_not_how_it_is_cut(self, private, folder, tmp_path):
        def join_parts(tensors):
            for prefix in {name.split("shard_")[0] for name in tensors if TABLE in name}:
                tensors[f"{prefix}weight"] = torch.cat([tensors.pop(f"{prefix}shard_{i}.weight") for i in range(11)])

        model = shutil.copytree(folder, tmp_path / "model")
        how = {"model_folder": model, "folder": tmp_path / "server", "starter": "alone"}
        with private(**how) as server:
            run = Run(server).train(1)
            path, expected = run.save()[0], run.probe()
        edit_tensors(model, join_parts)
        edit_config(model, split_ngram_parts=4)
        with private(**how) as server:
            assert same_bits(Run.resume(server, path, optimizer=False).probe(), expected)
        edit_tensors(model, lambda tensors: tensors[f"model.layers.3.{TABLE}.weight"][777, 2].add_(1))
        with private(**how) as server, pytest.raises(tinker.BadRequestError, match="other weights"):
            Run.resume(server, path, optimizer=False)

    @pytest.mark.long("model/files")
    def test_files_that_were_made_for_another_hash_are_refused(self, private, folder, tmp_path):
        edit_config(shutil.copytree(folder, tmp_path / "model"), seed=5)
        server = private(model_folder=tmp_path / "model", starter="alone")
        assert_refuses(server, r"layers\.1\.ple\.ple_embedding\.layer_multipliers is not what follows from the seed")

    @pytest.mark.long("model/files")
    def test_a_tables_file_may_be_deleted_but_a_write_to_it_ends_the_job(self, private, folder, tmp_path):
        model = shutil.copytree(folder, tmp_path / "model")
        server = private(model_folder=model, starter="alone")
        server.start()
        run = Run(server)
        expected = run.probe()
        with (model / "model.safetensors").open("r+b") as file:
            (model / "model.safetensors").unlink()
            assert same_bits(run.probe(), expected)
            file.truncate(1000)
        run.client.forward(random_data(1), "cross_entropy")
        assert server.process.wait(timeout=60) != 0
        assert "model.safetensors has changed" in server.log()


VARIANTS = {
    "dense": (transformers.Qwen4Config, DENSE | {"hc_count": 2}),
    "preview": (
        transformers.Qwen4ExpConfig,
        MOE
        | {"ple_layer_ids": [1], "ngram_size": 4, "heads_per_ngram": 2, "seed": 77, "eos_token_id": [7, END_TOKEN]}
        | {"norm_topk_prob": False, "output_gate_type": None, "split_ngram_parts": 512},
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_matches_transformers(private, tmp_path, variant):
    with private(model_folder=write_as_published(tmp_path / "model", *VARIANTS[variant]), starter="alone") as server:
        run, reference = pair(server)
        assert_matches(run, reference, data_with_end_tokens())
        sample_and_score(run)


@pytest.mark.long("model/files")
def test_a_table_in_fp8_is_the_same_model_as_its_widened_twin(private, tmp_path):
    def quantize(tensors):
        tensors |= {name: (4 * part).to(torch.float8_e4m3fn) for name, part in tensors.items() if TABLE in name}
        tensors |= {f"model.language_model.layers.{i}.{TABLE}.weight_scale": torch.tensor([0.3]) for i in (1, 3)}

    def widen(tensors):
        scale, _ = (tensors.pop(name) for name in list(tensors) if name.endswith("weight_scale"))
        tensors |= {name: part.float() * scale for name, part in tensors.items() if TABLE in name}

    model, results = write_as_published(tmp_path / "model", transformers.Qwen4MoeConfig, MOE), []
    for edit in (quantize, widen):
        edit_tensors(model, edit)
        with private(model_folder=model, starter="alone") as server:
            results.append(Run(server).probe())
    assert same_bits(*results)


@pytest.mark.long("model/files")
def test_random_weights_are_those_that_pytorch_makes(private, tmp_path):
    config = transformers.Qwen4MoeTextConfig(**MOE)
    config.save_pretrained(tmp_path / "config")
    mirror_of_random_weights(config, torch.bfloat16, "cpu").save_pretrained(tmp_path / "mirror")
    with private("--random-weights", model_folder=tmp_path / "config", starter="alone") as server:
        run = Run(server).train(1)
        assert_matches(run, Reference(tmp_path / "mirror", run.checkpoint().weights), random_data(2, [40, 7]))


PUBLISHED = {
    "eos_token_id": 248044,
    "max_position_embeddings": 262144,
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [2],
    "split_ngram_parts": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "mtp_num_hidden_layers": 1,
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128},
    **{"indexer_budget": 2048, "indexer_compress_ratio": 4},
}
FLASH_NEXT = PUBLISHED | {
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 12,
}


def test_the_published_preview_is_planned_with_its_index(tmp_path):
    config = transformers.Qwen4ExpConfig(text_config=dict(FLASH_NEXT))
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        names = list(transformers.AutoModelForImageTextToText.from_config(config).state_dict())
    (table,) = (name for name in names if TABLE in name)
    names += [table.replace(".weight", f".shard_{index}.weight") for index in range(128)]
    names.remove(table)

    def write_index():
        weight_map = dict.fromkeys(names, "model-00001.safetensors")
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    write_index()
    assert_plans(tmp_path)
    missing = names.pop()
    write_index()
    assert f"{missing} is missing" in plan(tmp_path).stderr


def test_adapters_have_the_cookbooks_size_and_tables_take_no_planned_memory(tmp_path):
    """The sizes are those that cookbook 0.8.1 lists for Qwen4-35B-A3B, which has the shape of Qwen3.5-35B-A3B."""
    replicas = []
    for rows in (8_000_000, 100):
        settings = PUBLISHED | {"num_experts": 256, "num_experts_per_tok": 8, "ngram_vocab_size_base": rows}
        transformers.Qwen4MoeConfig(text_config=settings).save_pretrained(tmp_path)
        replicas += json.loads(plan(tmp_path).stdout)["replicas"]
    assert replicas[0]["lora_parameters_per_rank"] == {"mlp": 16_281_600, "attn": 1_013_760, "unembed": 250_368}
    assert replicas[0] == replicas[1]
