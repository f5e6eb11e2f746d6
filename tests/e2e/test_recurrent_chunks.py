"""Recurrent layers carry their states between the row chunks of a micro-batch that exceeds the token budget."""

import functools
import re

import pytest
import tinker
import torch
import transformers

from families import test_nemotron_h as nemotron_h
from families import test_qwen4 as qwen4
from support.data import random_data, random_tokens, same_bits, sequence_datum
from support.models import RECIPES, random_model, write_tokenizer
from support.reference import assert_matches, pair
from support.rounding import assert_matches_pytorch_within_rounding, sample_and_score
from support.runs import Run
from support.servers import layout
from support.stand_in import needs_cuda_toolkit

pytestmark = pytest.mark.filterwarnings("ignore::tinker.ExperimentalWarning")

# Rounding to bf16 changes no discrete choice in these: every token uses all experts, and attends to all positions.
# Qwen4's epsilon is large, because only through it does a gradient go back through the convolution of its n-grams.
MODELS = {
    "qwen3_5": RECIPES["qwen3_5"][:2],
    "nemotron_h": (
        transformers.NemotronHConfig,
        nemotron_h.TestNemotronH.settings | {"hybrid_override_pattern": "M*-M"},
    ),
    "qwen4": (transformers.Qwen4MoeTextConfig, qwen4.MOE | qwen4.TestQwen4Moe.smooth_settings | {"rms_norm_eps": 0.05}),
}
PROJECTIONS = {"nemotron_h": nemotron_h.projections}

# One micro-batch, since each datum is mostly a shared prefix. It forks three times in one place, a row before that,
# further up, and within a branch.
PROMPT = random_tokens(0, 44)
TREE = [
    *random_data(1, [1, 9], prefix=PROMPT),
    *random_data(2, [3, 5], prefix=PROMPT + random_tokens(1, 4)),
    *random_data(3, [2], prefix=PROMPT[:43]),
    *random_data(4, [6], prefix=PROMPT[:39]),
]
TREE_ROWS = 74
DATA = TREE + random_data(5, [2, 85])


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A function from a family to a model whose states decay so slowly that they still matter many chunks later."""

    @functools.cache
    def write(family):
        config_class, settings = MODELS[family]
        torch.manual_seed(0)
        model, path = random_model(config_class(**settings), gain=0.9), tmp_path_factory.mktemp(family)
        for name, parameter in model.named_parameters():
            if "A_log" in name:
                parameter.data.uniform_(-6, -2)
        model.to(torch.bfloat16).save_pretrained(path)
        write_tokenizer(path)
        return path

    return write


def with_budget(budget):
    return "--token-budget", budget, "--log-level", "debug"


def assert_tree_was_chunked(server, budget):
    chunks = re.findall(rf"a pass over {TREE_ROWS} tokens in (\d+) chunk", server.log())
    assert set(chunks) == {str(-(-TREE_ROWS // budget))}


def assert_sampler_scores_the_tree_alike(run):
    sampler, sequences = run.sampler(), [[*datum.model_input.to_ints(), 7] for datum in TREE]
    futures = [sampler.compute_logprobs(tinker.ModelInput.from_ints(tokens)) for tokens in sequences]
    assert same_bits(run.forward([sequence_datum(each) for each in sequences]), [each.result()[1:] for each in futures])


# With a stage for each layer, some stages have no recurrent layer, some have no attention, and only the second and the
# last have n-gram tables.
@pytest.mark.parametrize(
    ("family", "budget", "stages", "stage_size"),
    [
        ("qwen3_5", 19, 1, 2),
        ("nemotron_h", 2, 1, 1),
        ("qwen4", 5, 2, 1),
        *(long(family, budget, 1, 1) for family in MODELS for budget in (1, 3, 40)),
        *(long(family, 11, 4, 1) for family in MODELS),
        *(long(family, 25, 2, 2) for family in MODELS),
    ],
)
def test_chunks_match_transformers_and_the_sampler(private, folder, family, budget, stages, stage_size):
    options = (*with_budget(budget), *layout(stages, stage_size))
    with private(*options, model_folder=folder(family), ranks=1 + stages * stage_size) as server:
        run, reference = pair(server, projections=PROJECTIONS.get(family))
        assert_matches(run, reference, DATA)
        assert_tree_was_chunked(server, budget)
        assert_sampler_scores_the_tree_alike(run)
        sample_and_score(run)


@pytest.mark.parametrize("family", [long("qwen3_5"), long("nemotron_h"), "qwen4"])
def test_chunks_change_no_logprob_and_recomputation_and_threads_no_gradient(private, folder, family):
    logprobs, gradients = [], []
    for options in ((7, "--threads", 1), (7, "--threads", 3, "--activation-memory", "1K"), (512,)):
        with private("--token-budget", *options, model_folder=folder(family), starter="alone") as server:
            run = Run(server)
            logprobs.append(run.forward(DATA))
            run.train(1).backward(DATA)
            gradients.append(run.take_gradient())
    assert same_bits(logprobs[0], logprobs[2])
    assert same_bits(gradients[:1], gradients[1:2])


@needs_cuda_toolkit
@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "budget", "stages", "stage_size"),
    [("qwen3_5", 19, 1, 2), ("nemotron_h", 3, 1, 1), ("qwen4", 8, 2, 1)],
)
def test_chunks_match_transformers_and_the_sampler_on_the_stand_in(
    on_stand_in, folder, family, budget, stages, stage_size
):
    options = (*with_budget(budget), *layout(stages, stage_size))
    with on_stand_in(*options, model_folder=folder(family), ranks=1 + stages * stage_size) as server:
        run = Run(server)
        run.backward(random_data(100, [9]))
        run.step()
        assert_matches_pytorch_within_rounding(run, TREE, PROJECTIONS.get(family))
        assert_tree_was_chunked(server, budget)
        assert_sampler_scores_the_tree_alike(run)
