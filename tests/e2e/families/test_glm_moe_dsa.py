"""GLM-5.3: latent attention over the positions that an indexer selects, and layers that share a selection."""

import json

import pytest
import tinker
import torch
import transformers
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa

from support import deepseek
from support.data import random_data, random_tokens, same_bits, sequence_datum
from support.family import FamilyTests, assert_plans, plan
from support.memory import OPTIONS, last_recomputation, with_pool
from support.models import shape
from support.quantized import FP8, PROJECTIONS, quantize, quantized_pair
from support.reference import assert_matches
from support.rounding import sample_and_score
from support.runs import Run
from support.stand_in import needs_cuda_toolkit

# With little memory, layer 2 is recomputed after layer 3, and apart from layer 0, whose selection it uses. The keys
# take two planes of a page. With so few heads, many scores are exactly 0.
INDEXER = {"index_n_heads": 3, "index_head_dim": 67, "index_topk": 23}
LAYERS = {
    "indexer_types": ["full", "shared", "shared", "full", "shared"],
    "mlp_layer_types": ["dense", "sparse", "dense", "sparse", "dense"],
}

# Ranks split a quantized matrix between its blocks.
IN_BLOCKS = {"hidden_size": 72, "intermediate_size": 72, "moe_intermediate_size": 32, "v_head_dim": 32}

# Rounding moves a score by about a millionth of the row's largest.
MIN_SCORE_GAP = 1e-5


@pytest.fixture(autouse=True)
def selection_without_chance(monkeypatch):
    """Has transformers break ties by position, and checks that rounding decides none of its selections."""
    select = modeling_glm_moe_dsa.select_topk_indices

    def select_stably(scores, budget):
        if scores.shape[-1] > budget:
            last, following = scores.topk(budget + 1).values[..., -2:].unbind(-1)
            largest = scores.nan_to_num(neginf=0).abs().amax(-1)
            is_close = (last - following < MIN_SCORE_GAP * largest) & ((last != 0) | (following != 0))
            assert not is_close.any(), "two scores nearly tie: the test needs another model or other data"
        return select(scores, budget, deterministic=True)

    monkeypatch.setattr(modeling_glm_moe_dsa, "select_topk_indices", select_stably)


class TestGlmMoeDsa(FamilyTests):
    config_class = transformers.GlmMoeDsaConfig
    settings = shape(44, 5, 5, 53, 311, 5, rms_norm_eps=1e-2, rope_parameters=deepseek.YARN, n_shared_experts=2)
    settings |= deepseek.LATENT | deepseek.EXPERTS | INDEXER | LAYERS
    smooth_settings = deepseek.ALL_EXPERTS_CHOSEN | {"index_topk": 640, "num_hidden_layers": 2}
    smooth_settings |= {key: types[:2] for key, types in LAYERS.items()}
    projections = staticmethod(deepseek.projections)
    staged_settings = {"indexer_types": ["full", "full", "shared", "full", "shared"], "index_topk": 101}
    refusals = (
        ({"indexer_types": ["shared"] * 5}, "the first layer must be full"),
        ({"indexer_types": ["full"] * 4}, "indexer_types must name"),
        ({"indexer_types": None, "index_topk_pattern": "FSXFS"}, "index_topk_pattern"),
        ({"indexer_types": None, "index_topk_freq": 1.5}, "index_topk_freq"),
        ({"index_head_dim": 8}, "index_head_dim (8) is less than the rotary dimension (10)"),
        ({"index_head_dim": 257}, "index_head_dim"),
        ({"index_n_heads": 129}, "index_n_heads"),
        ({"index_topk": 0}, "index_topk"),
        ({"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ({"rope_interleave": False}, "rope_interleave"),
        ({"q_lora_rank": None}, "q_lora_rank"),
        ({"layer_types": ["linear_attention"] * 5}, "linear_attention"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"num_experts": 3}, "num_experts"),
    )

    def test_older_keys_for_the_indexer_types_give_the_same_model(self, private, tmp_path):
        spellings = [
            {"index_topk_freq": 2, "index_skip_topk_offset": 2},
            {"index_topk_pattern": "FFSFS", "index_topk_freq": 3},
            {"index_topk_pattern": ["full", "full", "shared", "full", "shared"]},
        ]
        [types] = {tuple(self.config_class(num_hidden_layers=5, **each).indexer_types) for each in spellings}
        folder = self.write(tmp_path, indexer_types=list(types))
        config, prompt = json.loads((folder / "config.json").read_text()), random_tokens(0, 40)
        logprobs = []
        for change in [{}, *({"indexer_types": None} | each for each in spellings)]:
            (folder / "config.json").write_text(json.dumps(config | change))
            with private(model_folder=folder, starter="alone") as server:
                logprobs.append(Run(server).forward([sequence_datum(prompt)]))
        assert all(same_bits(each, logprobs[0]) for each in logprobs)

    def test_fp8_blocks_with_an_extra_layer_as_published(self, private, tmp_path):
        """As in GLM-5, every layer has an indexer."""
        layers = {"num_hidden_layers": 2, "indexer_types": None, "mlp_layer_types": None, "first_k_dense_replace": 1}
        folder = self.write(tmp_path / "model", **IN_BLOCKS | layers)
        quantize(folder, FP8((16, 32)), rf"(?<!weights){PROJECTIONS}|indexer\.(wk|wq_b)\.")
        deepseek.rewrite(folder, tensors=lambda tensors: tensors | {"model.layers.2.eh_proj.weight": torch.ones(3, 6)})
        with private("--ranks-per-replica", 2, model_folder=folder, ranks=3) as server:
            run, reference = quantized_pair(server, folder, self.projections)
            assert_matches(run, reference, random_data(1, [1, 70]))
            sample_and_score(run)

    @pytest.mark.long("kernels", "model/blocks")
    def test_a_datum_that_is_scored_in_chunks_has_the_samplers_logprobs(self, private, tmp_path):
        """Within its budget, the trainer scores these rows in two chunks, and a step of the sampler in only one."""
        tokens = random_tokens(0, 4300)
        folder = self.write(tmp_path, max_position_embeddings=4400)
        with private("--token-budget", 4400, model_folder=folder, starter="alone") as server:
            run = Run(server)
            sampled = run.sampler().compute_logprobs(tinker.ModelInput.from_ints(tokens)).result()
            assert same_bits(run.forward([sequence_datum(tokens)]), [sampled[1:]])

    @pytest.mark.long("model/pass", "model/transformer")
    def test_shared_selections_are_right_when_only_some_layers_keep_their_input(self, private, tmp_path):
        """Most runs of layers that are recomputed together then start with a shared layer."""
        layers = {"indexer_types": None, "index_topk_freq": 5, "mlp_layer_types": ["dense"] * 27}
        folder = self.write(tmp_path, num_hidden_layers=27, max_position_embeddings=2000, **layers)

        def gradient(run, length):
            run.backward(random_data(length, [length]))
            return run.take_gradient()

        with with_pool(private, 10 * 2**20, "--token-budget", 128, model_folder=folder) as server:
            run = Run(server, rank=1).train(1)
            for length in range(400, 2000, 100):
                recomputed = gradient(run, length)
                if last_recomputation(server)[1] > 1:
                    break
            assert last_recomputation(server)[1] > 1
        with private(*OPTIONS, "--token-budget", 128, model_folder=folder, ranks=2) as server:
            assert same_bits([gradient(Run(server, rank=1).train(1), length)], [recomputed])
            assert last_recomputation(server) == (27, 1)

    @needs_cuda_toolkit
    @pytest.mark.parametrize(("size", "budget"), [(1, 30), pytest.param(2, 7, marks=pytest.mark.long)])
    def test_the_stand_in_samples_as_it_trains_when_the_indexer_has_to_choose(
        self, on_stand_in, tmp_path, size, budget
    ):
        """A budget of 30 covers the prompt, which is then computed without a mask, but not the completions. The
        trainer has two row chunks, and the first of them has no mask either."""
        folder = self.write(tmp_path, index_topk=budget)
        with on_stand_in(
            "--ranks-per-replica", size, "--token-budget", 25, model_folder=folder, ranks=1 + size
        ) as server:
            sample_and_score(Run(server))


FULL_LAYERS = [0, 1, *range(2, 78, 4)]
PUBLISHED = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "num_hidden_layers": 78,
    "num_nextn_predict_layers": 1,
    "hidden_size": 6144,
    "vocab_size": 154880,
    "max_position_embeddings": 1048576,
    "eos_token_id": [154820, 154827, 154829],
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-5,
    **{"num_attention_heads": 64, "num_key_value_heads": 64, "head_dim": 192, "attention_bias": False},
    **{"q_lora_rank": 2048, "kv_lora_rank": 512, "v_head_dim": 256},
    **{"qk_head_dim": 256, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "rope_interleave": True},
    "rope_parameters": {"rope_type": "default", "rope_theta": 8000000},
    **{"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "indexer_rope_interleave": True},
    **{"index_topk_freq": 4, "index_skip_topk_offset": 3, "index_topk_pattern": None},
    "indexer_types": ["full" if layer in FULL_LAYERS else "shared" for layer in range(78)],
    "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 75,
    **{"hidden_act": "silu", "intermediate_size": 12288, "first_k_dense_replace": 3, "moe_layer_freq": 1},
    **{"n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1, "moe_intermediate_size": 2048},
    **{"scoring_func": "sigmoid", "topk_method": "noaux_tc", "n_group": 1, "topk_group": 1},
    **{"norm_topk_prob": True, "routed_scaling_factor": 2.5, "moe_router_dtype": "float32"},
    "quantization_config": FP8().config(
        ["lm_head", "model.embed_tokens"]
        + [f"model.layers.{layer}.mlp.gate" for layer in range(3, 79)]
        + [f"model.layers.{layer}.self_attn.indexers_proj" for layer in FULL_LAYERS]
    ),
}


def published_names(layer):
    """Layer 78 is for multi-token prediction."""
    quantized = [f"self_attn.{name}" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")]
    plain = ["input_layernorm", "post_attention_layernorm", "self_attn.q_a_layernorm", "self_attn.kv_a_layernorm"]
    networks, names = ["mlp"], []
    if layer in [*FULL_LAYERS, 78]:
        quantized += ["self_attn.indexer.wq_b", "self_attn.indexer.wk"]
        plain += ["self_attn.indexer.weights_proj", "self_attn.indexer.k_norm"]
        names += ["self_attn.indexer.k_norm.bias"]
    if layer >= 3:
        networks = ["mlp.shared_experts", *(f"mlp.experts.{expert}" for expert in range(256))]
        names += ["mlp.gate.weight", "mlp.gate.e_score_correction_bias"]
    if layer == 78:
        plain += ["eh_proj", "enorm", "hnorm", "shared_head.norm"]
    quantized += [f"{network}.{name}_proj" for network in networks for name in ("gate", "up", "down")]
    names += [f"{module}.weight" for module in plain + quantized] + [f"{each}.weight_scale_inv" for each in quantized]
    return [f"model.layers.{layer}.{name}" for name in names]


def test_the_published_model_is_planned_with_its_index_and_the_cookbooks_adapter(tmp_path):
    names = ["model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"]
    names += [name for layer in range(79) for name in published_names(layer)]
    assert len(names) == 118629
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED))

    def write_index(names):
        weight_map = dict.fromkeys(names, "model-00001-of-00141.safetensors")
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    write_index(names)
    assert_plans(tmp_path, "zai-org/GLM-5.3")
    missing = "model.layers.74.self_attn.indexer.k_norm.bias"
    write_index(name for name in names if name != missing)
    assert missing in plan(tmp_path).stderr
