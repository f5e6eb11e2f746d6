"""A micro-batch beyond the token budget is computed in row chunks, which attend to the keys of earlier ones."""

import re

import pytest
import tinker
import torch
import transformers

from families import test_glm_moe_dsa as glm
from families import test_gpt_oss as gpt_oss
from families import test_qwen4 as qwen4
from support import deepseek
from support.data import datum, logprobs_of, random_data, random_tokens, same_bits, sequence_datum
from support.models import RECIPES, random_model, shape, write_tokenizer
from support.reference import assert_matches, pair
from support.rounding import assert_matches_pytorch_within_rounding
from support.runs import Run
from support.servers import WORKER, layout, peak_memory
from support.stand_in import needs_cuda_toolkit

pytestmark = pytest.mark.filterwarnings("ignore::tinker.ExperimentalWarning")
selection_without_chance = glm.selection_without_chance  # a fixture that every test then uses

# Between them, these have head norms, windows and sinks, latent attention with shared selections, and gates with
# selections of groups of positions.
MODELS = {
    "qwen3": (*RECIPES["qwen3"][:2], None),
    "gpt_oss": (transformers.GptOssConfig, gpt_oss.TestGptOss.settings, gpt_oss.projections),
    "deepseek": (transformers.DeepseekV3Config, deepseek.SETTINGS, deepseek.projections),
    "glm": (glm.TestGlmMoeDsa.config_class, glm.TestGlmMoeDsa.settings, deepseek.projections),
    "qwen4": (qwen4.TestQwen4Moe.config_class, qwen4.TestQwen4Moe.settings, None),
}
PROMPT, TURN = random_tokens(0, 150), random_tokens(1, 11)
GROUP_ROWS = 227


def group(loss="cross_entropy"):
    """Returns one micro-batch, which forks at the prompt's end, within a branch, and twice further up."""
    forks = [([1, 23], PROMPT), ([3, 17], PROMPT + TURN), ([2], PROMPT[:149]), ([20], PROMPT[:131])]
    return [
        each for seed, (lengths, prefix) in enumerate(forks) for each in random_data(seed, lengths, loss, prefix=prefix)
    ]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def write(folder, family, **changes):
    config_class, settings, _ = MODELS[family]
    torch.manual_seed(0)
    random_model(config_class(**settings | changes), gain=0.9).to(torch.bfloat16).save_pretrained(folder / "model")
    write_tokenizer(folder / "model")
    return folder / "model"


def with_budget(budget):
    return "--token-budget", budget, "--log-level", "debug"


def chunks_of(server, rows):
    return {int(count) for count in re.findall(rf"a pass over {rows} tokens in (\d+) chunk", server.log())}


@pytest.mark.parametrize(
    ("family", "budget", "stages", "stage_size"),
    [
        ("qwen3", 17, 1, 2),
        *(long(family, budget, 1, 1) for family in MODELS for budget in (1, 60)),
        *(long(family, 25, 2, 2) for family in ("qwen3", "gpt_oss", "deepseek")),
    ],
)
def test_a_group_in_chunks_matches_transformers(private, tmp_path, family, budget, stages, stage_size):
    """In the last datum, whole chunks before and after the only rows with a loss have none."""
    options = (*with_budget(budget), *layout(stages, stage_size))
    with private(*options, model_folder=write(tmp_path, family), ranks=1 + stages * stage_size) as server:
        run, reference = pair(server, projections=MODELS[family][2])
        assert_matches(run, reference, group("gspo"), "gspo", {"clip_low_threshold": 0.1, "clip_high_threshold": 9})
        assert chunks_of(server, GROUP_ROWS) == {-(-GROUP_ROWS // budget)}
        assert_matches(run, reference, [datum(PROMPT[:-1], PROMPT[1:], weights=[0] * 70 + [1] * 9 + [0] * 70)])


@pytest.mark.parametrize("family", ["glm", *(long(family) for family in MODELS if family != "glm")])
def test_chunks_change_no_logprob_with_or_without_a_backward_pass(private, tmp_path, family):
    folder, logprobs = write(tmp_path, family), []
    for budget, chunks in ((13, 18), (GROUP_ROWS, 1)):
        with private(*with_budget(budget), model_folder=folder, starter="alone") as server:
            run = Run(server)
            logprobs += [run.forward(group()), logprobs_of(run.backward(group()))]
            assert chunks_of(server, GROUP_ROWS) == {chunks}
    assert all(same_bits(each, logprobs[-1]) for each in logprobs[:-1])


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt_oss", {"sliding_window": 2100}), long("qwen4", {}), long("deepseek", {})],
)
def test_a_context_that_is_longer_than_the_workspace_holds_has_the_samplers_logprobs(
    private, tmp_path, family, changes
):
    """A CPU takes 2,048 positions of a chunk's context at a time, and a sampler all of them."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2 if family == "deepseek" else 1}
    tokens, folder = random_tokens(0, 4300), write(tmp_path, family, max_position_embeddings=4400, **heads, **changes)
    with private("--threads", 3, model_folder=folder, starter="alone") as server:
        run = Run(server)
        sampled = run.sampler().compute_logprobs(tinker.ModelInput.from_ints(tokens)).result()
        assert same_bits(run.forward([sequence_datum(tokens)]), [sampled[1:]])


@needs_cuda_toolkit
@pytest.mark.long
@pytest.mark.parametrize(("family", "changes"), [("qwen3", {}), ("deepseek", deepseek.ALL_EXPERTS_CHOSEN)])
def test_a_group_in_chunks_matches_transformers_on_the_stand_in(on_stand_in, tmp_path, family, changes):
    with on_stand_in(*with_budget(47), model_folder=write(tmp_path, family, **changes), ranks=2) as server:
        assert_matches_pytorch_within_rounding(Run(server).train(100), group(), MODELS[family][2])
        assert chunks_of(server, GROUP_ROWS) == {5}


HIDDEN, LAYERS = 384, 2
WIDE = shape(HIDDEN, 2, 2, 384, 307, LAYERS, max_position_embeddings=6000)


@pytest.mark.parametrize(
    ("family", "changes", "keys_and_values"),
    [
        ("qwen3", {"head_dim": 16}, 2 * 2 * 16),
        long("deepseek", {"kv_lora_rank": 22, "qk_nope_head_dim": 54, "v_head_dim": 64}, 22 + 10),
    ],
)
def test_ten_times_the_length_adds_only_the_saved_inputs_and_the_keys_and_values(
    private, tmp_path, family, changes, keys_and_values
):
    """Each layer has its input and its keys and values, and one more of both is for their gradients."""
    folder, peaks = write(tmp_path, family, **WIDE | changes), []
    options = ("--token-budget", 300, "--activation-memory", "1K", "--threads", 2)
    with private(*options, model_folder=folder, ranks=2) as server:
        run = Run(server)
        for length in (600, 6000):
            run.backward(random_data(1, [length]))
            peaks.append(peak_memory(server.rank_processes()[WORKER]))
    expected = (6000 - 600) * (LAYERS + 1) * (HIDDEN + keys_and_values) * 4
    print(f"the worker grew by {(peaks[1] - peaks[0]) / expected:.0%} of that")
    assert 0.8 * expected < peaks[1] - peaks[0] < 1.15 * expected
