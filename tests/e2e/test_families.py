"""Mixtures of experts, and Qwen3.5 with its recurrent layers."""

import json
import shutil
import subprocess

import pytest
import safetensors.torch
import tinker
import transformers
from tinker_cookbook import hyperparam_utils

from lib.server import BINARY
from support.agreement import assert_sampler_agrees_with_trainer
from support.data import LOSSES, random_data, random_tokens, same_bits, tree_of_turns
from support.exports import assert_merges_and_uploads
from support.models import NEWER_FAMILIES, write_model
from support.reference import assert_matches_pytorch
from support.runs import Run
from support.servers import assert_refuses

pytestmark = pytest.mark.filterwarnings("ignore::tinker.ExperimentalWarning")


def of_size(shared, family, size):
    return shared(family, "--ranks-per-replica", size, ranks=1 + size)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_logprobs_and_gradients_match_pytorch(shared, family, size):
    assert_matches_pytorch(of_size(shared, family, size), random_data(1, [1, 2, 33, 150]) + tree_of_turns())


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_sampled_logprobs_equal_the_trainers_exactly(shared, family, size):
    assert_sampler_agrees_with_trainer(of_size(shared, family, size))


@pytest.mark.parametrize("memory", ["400K", "2M"], ids=["two states", "few states"])
def test_sampled_logprobs_equal_the_trainers_when_states_are_evicted(private, model, memory):
    with private("--kv-cache-memory", memory, model_folder=model("qwen3_5_moe")) as server:
        assert_sampler_agrees_with_trainer(server)


@pytest.mark.parametrize("trained", ["attn", "mlp"])
def test_train_switches_choose_the_projections(shared, trained):
    switches = {f"train_{part}": part == trained for part in ("attn", "mlp", "unembed")}
    assert_matches_pytorch(of_size(shared, "qwen3_5_moe", 1), random_data(4, loss="ppo"), "ppo", **switches)


def test_recomputed_layers_threads_and_other_tenants_change_no_bit(shared, private, model):
    batches = [random_data(seed, [30, 9 + 20 * seed], loss) for seed, loss in enumerate(LOSSES[:3])]
    expected = []
    for seed, data in enumerate(batches):
        run = Run(of_size(shared, "qwen3_5_moe", 1), rank=2 + seed, seed=seed).train(1)
        run.backward(data, LOSSES[seed])
        expected.append(run.take_gradient())
    with private("--activation-memory", "1K", "--threads", 3, model_folder=model("qwen3_5_moe")) as server:
        runs = [Run(server, rank=2 + seed, seed=seed).train(1) for seed in range(3)]
        Run(server).client.forward_backward(random_data(1, [600] * 8), "cross_entropy")  # later requests must queue
        for future in [run.client.forward_backward(batches[i], LOSSES[i]) for i, run in enumerate(runs)]:
            future.result()
        assert same_bits([run.take_gradient() for run in runs], expected)


def test_the_prefix_cache_keeps_states_at_a_prompts_end_and_where_prompts_diverge(shared):
    run, system = Run(of_size(shared, "qwen3_5", 1)).train(1), random_tokens(0, 70)
    sampler, hits = run.sampler(), []
    for seed in (1, 1, 2, 3):
        prompt, parameters = (
            tinker.ModelInput.from_ints(system + random_tokens(seed, 70)),
            tinker.SamplingParams(max_tokens=9, seed=1),
        )
        cached, fresh = (each.sample(prompt, 2, parameters).result() for each in (sampler, run.sampler()))
        assert [each.logprobs for each in cached.sequences] == [each.logprobs for each in fresh.sequences]
        hits.append(cached.prompt_cache_hit_tokens)
    assert hits == [0, 128, 0, 64]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("qwen3_5", {"multimodal": True, "tie_word_embeddings": False}),
        ("qwen3_5_moe", {"multimodal": True}),
    ],
)
def test_the_cookbook_merges_an_export_of_a_model_as_it_is_published(private, tmp_path, family, changes):
    base = write_model(tmp_path / "base", family, **changes)
    tensors = safetensors.torch.load_file(base / "model.safetensors")  # in fp32, so that merging does not round
    safetensors.torch.save_file({name: each.float() for name, each in tensors.items()}, base / "model.safetensors")
    assert any(name.endswith("gate_up_proj") for name in tensors) == (family == "qwen3_5_moe")
    with private(model_folder=base) as server:
        assert_merges_and_uploads(server, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim 3 is not supported"),
        ({"num_experts_per_tok": 8}, "num_experts_per_tok may be 7 at most"),
        ({"quantization_config": {"quant_method": "gptq"}}, r"quantized weights \(gptq\)"),
    ],
)
def test_a_variation_that_we_lack_is_refused_by_name(private, model, tmp_path, change, message):
    config = shutil.copytree(model("qwen3_5_moe"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert_refuses(private(model_folder=config.parent, starter="alone"), message)


def qwen3(layers, hidden, heads, key_heads, mlp, experts=0):
    shape = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": 128,
    }
    if experts:
        return transformers.Qwen3MoeConfig(**shape, moe_intermediate_size=mlp, num_experts=experts)
    return transformers.Qwen3Config(**shape, intermediate_size=mlp)


def qwen3_5(layers, hidden, heads, key_heads, value_heads, mlp, experts=0):
    shape = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }
    if experts:
        sizes = {"moe_intermediate_size": mlp, "shared_expert_intermediate_size": mlp, "num_experts": experts}
        return transformers.Qwen3_5MoeConfig(text_config=shape | sizes)
    return transformers.Qwen3_5Config(text_config=shape | {"intermediate_size": mlp})


PUBLISHED = {
    "Qwen3-4B-Instruct-2507": qwen3(36, 2560, 32, 8, 9728),
    "Qwen3-8B": qwen3(36, 4096, 32, 8, 12288),
    "Qwen3-32B": qwen3(64, 5120, 64, 8, 25600),
    "Qwen3-30B-A3B": qwen3(48, 2048, 32, 4, 768, 128),
    "Qwen3-235B-A22B-Instruct-2507": qwen3(94, 4096, 64, 4, 1536, 128),
    "Qwen3.5-4B": qwen3_5(32, 2560, 16, 4, 32, 9216),
    "Qwen3.5-9B": qwen3_5(32, 4096, 16, 4, 32, 12288),
    "Qwen3.5-27B": qwen3_5(64, 5120, 24, 4, 48, 17408),
    "Qwen3.5-35B-A3B": qwen3_5(40, 2048, 16, 2, 32, 512, 256),
    "Qwen3.5-397B-A17B": qwen3_5(60, 4096, 32, 2, 64, 1024, 512),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_adapters_have_as_many_parameters_as_the_cookbook_lists(tmp_path, name):
    PUBLISHED[name].save_pretrained(tmp_path)
    options = ["-n", "2", "--model", tmp_path, "--device", "cpu", "--host-memory", "4T", "--json"]
    plan = subprocess.check_output([BINARY, "plan", *options])
    parts = ("attn", "mlp", "unembed")
    assert json.loads(plan)["replicas"][0]["lora_parameters_per_rank"] == {
        part: hyperparam_utils.get_lora_param_count(
            f"Qwen/{name}", 1, **{f"train_{each}": each == part for each in parts}
        )
        for part in parts
    }
