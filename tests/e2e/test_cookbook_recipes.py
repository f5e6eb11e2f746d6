"""The recipes that test_cookbook.py leaves out, unmodified, for two steps with tiny models and local data."""

import json

import pytest

from support.cookbook import steps_with
from support.cookbook_inputs import BASE_MODEL, CHAT_MODEL, IMAGES, LARGE_MODEL, VISION_MODEL, start_with_tiny_inputs

pytestmark = pytest.mark.long

GRADIENT_NORM = "unclipped_grad_l2:mean"
BASE, CHAT = {"model_name": BASE_MODEL}, {"model_name": CHAT_MODEL}
GROUPS = {"groups_per_batch": 2, "group_size": 12}
MARKETS = CHAT | {"renderer_name": "qwen3_5_disable_thinking", "data_path": "markets.csv"}
# This renderer keeps earlier turns as they were sampled, so a datum can have the spans of several sequences.
TURNS = CHAT | {"renderer_name": "qwen3_instruct", "eval_every": 0}

# Each recipe's options, and the metric that is its loss. Every batch of these data sets is the same.
SUPERVISED = {
    "sl_basic": (BASE, "train_mean_nll"),
    "sl_loop": (BASE | {"batch_size": 2}, "train_mean_nll"),
    "chat_sl.train": (BASE | {"batch_size": 2}, "train_mean_nll"),
    "distillation.off_policy_reasoning": (BASE | {"batch_size": 2, "buffer_size": 8}, "train_mean_nll"),
    "preference.dpo.train": (BASE | {"batch_size": 2}, "dpo_loss"),
    "decisions.forecasting": (MARKETS | {"batch_size": 2}, "train/loss"),
}
RL = {
    "rl_basic": {
        **BASE,
        "dataset_builder": "tinker_cookbook.recipes.math_rl.math_env:Gsm8kDatasetBuilder",
        "dataset_builder.batch_size": 2,
        "dataset_builder.group_size": 12,
        "dataset_builder.model_name_for_tokenizer": BASE_MODEL,
        "dataset_builder.renderer_name": "role_colon",
    },
    "rubric.prometheus_experimental": {
        **CHAT,
        "grader_llm_name": LARGE_MODEL,
        "groups_per_batch": 1,
        "train_group_size": 12,
    },
    "preference.shorter.train": CHAT | {"batch_size": 2, "group_size": 8},
    "distillation.on_policy_distillation": BASE | GROUPS | {"teacher_model": CHAT_MODEL},
    "distillation.on_policy_multi_teacher": {
        **BASE,
        "deepmath_teacher_model": CHAT_MODEL,
        "deepmath_groups_per_batch": 1,
        "tulu3_teacher_model": LARGE_MODEL,
        "tulu3_groups_per_batch": 1,
    },
    "forecasting.train": MARKETS | GROUPS | {"validation_group_size": 1},
    "multiplayer_rl.guess_number.train": TURNS | {"batch_size": 1, "group_size": 10},
    "multiplayer_rl.twenty_questions.train": TURNS | {"batch_size": 1, "group_size": 2},
    "rl_numerics_check.train": TURNS
    | GROUPS
    | {"task.num_pages_min": 1, "task.num_pages_max": 2, "task.page_chars": 50},
}
RARELY_REWARDED = {"forecasting.train", "multiplayer_rl.twenty_questions.train"}


@pytest.fixture(scope="module")
def cookbook(new_server, tmp_path_factory):
    with start_with_tiny_inputs(new_server, tmp_path_factory.mktemp("cookbook")) as running:
        yield running


@pytest.fixture
def train(cookbook, tmp_path):
    """A function that runs a recipe for two steps, and returns the folder of its logs."""

    def run(recipe, options):
        cookbook.run_recipe(recipe, options | {"max_steps": 2, "log_path": tmp_path / "log"})
        return tmp_path / "log"

    return run


def assert_falls(loss, log):
    first, second = steps_with(loss, log)
    assert second[loss] < first[loss]


def assert_trains_on_policy(log, rewarded=True):
    steps = steps_with(GRADIENT_NORM, log)
    assert [row["optim/kl_sample_train_v2"] for row in steps] == [0, 0]
    assert any(row[GRADIENT_NORM] > 0 for row in steps) or not rewarded


@pytest.mark.parametrize("recipe", SUPERVISED)
def test_a_supervised_recipe_lowers_its_loss(train, recipe):
    options, loss = SUPERVISED[recipe]
    assert_falls(loss, train(recipe, options))


@pytest.mark.parametrize("recipe", RL)
def test_an_rl_recipe_trains_and_sees_no_gap_between_sampler_and_trainer(train, recipe):
    assert_trains_on_policy(train(recipe, RL[recipe] | {"max_tokens": 3}), rewarded=recipe not in RARELY_REWARDED)


def test_rl_trains_on_episodes_whose_observations_are_images(cookbook, tmp_path):
    cookbook.run("support.cookbook_image_rl", VISION_MODEL, f"{IMAGES}/train", tmp_path)
    assert_trains_on_policy(tmp_path)
    assert [row["env/all/turns_per_episode"] for row in steps_with(GRADIENT_NORM, tmp_path)] == [2, 2]


@pytest.mark.parametrize("reverse", [False, True], ids=["forward KL", "reverse KL"])
def test_self_distillation_trains_on_the_teachers_likeliest_tokens(train, reverse):
    # The recipe's own evaluation raises an AttributeError before it sends a request.
    log = train("sdft.train", CHAT | GROUPS | {"max_tokens": 8, "eval_every": 0, "reverse": reverse})
    assert [row[GRADIENT_NORM] > 0 for row in steps_with(GRADIENT_NORM, log)] == [True, True]


def test_prompt_distillation_trains_on_the_answers_that_it_has_sampled(cookbook, train, tmp_path):
    data = tmp_path / "data.jsonl"
    cookbook.run_recipe("prompt_distillation.create_data", {"output_file": data})
    assert_falls("train_mean_nll", train("prompt_distillation.train", CHAT | {"file_path": data, "batch_size": 1}))


def test_the_rlhf_pipeline_runs_its_three_stages(cookbook):
    options = {"base_model": BASE_MODEL, "short_name": "tiny", "batch_size": 4, "rl_max_tokens": 6, "max_steps": 2}
    cookbook.run_recipe("preference.rlhf.rlhf_pipeline", options)
    logs = cookbook.folder / "runs/rlhf-tiny"
    assert_falls("train_mean_nll", logs / "sft")
    assert_falls("train_mean_nll", logs / "rm")
    assert_trains_on_policy(logs / "rl")


def test_the_true_thinking_score_is_computed_for_each_problem(cookbook, tmp_path):
    options = CHAT | {"dataset": "gsm8k", "n_problems": 2, "max_tokens": 8, "log_path": tmp_path}
    cookbook.run_recipe("true_thinking_score.analyze", options)
    summary = json.loads((tmp_path / "tts_summary.json").read_text())
    assert summary["n_problems_succeeded"] == 2
    assert summary["n_steps_total"] >= 2
