"""tinker-cookbook's own training loops and RL recipes, unmodified, with tiny models and local data.

The recipes have no option to seed their samples. So their groups are large enough that a step without any advantage
has a chance below one in a million.
"""

import pytest

from support.cookbook import read_lines, steps_with, write_lines
from support.cookbook_inputs import BASE_MODEL, CHAT_MODEL, LARGE_MODEL, start_with_tiny_inputs


@pytest.fixture(scope="module")
def cookbook(new_server, tmp_path_factory):
    with start_with_tiny_inputs(new_server, tmp_path_factory.mktemp("cookbook")) as running:
        yield running


def test_the_cookbook_has_no_network_but_loopback(cookbook):
    (cookbook.folder / "interfaces.py").write_text("import socket\nassert socket.if_nameindex() == [(1, 'lo')]")
    cookbook.run("interfaces")


@pytest.mark.parametrize(
    ("loop", "falling"),
    [("supervised", "train_mean_nll"), ("reinforcement", None), ("preference", "dpo_loss"), ("distillation", None)],
)
def test_a_loop_trains_and_resumes(cookbook, tmp_path, loop, falling):
    runs = []
    for steps in (2, 4):
        cookbook.run("support.cookbook_loops", loop, tmp_path, steps, BASE_MODEL, CHAT_MODEL)
        checkpoints = read_lines(tmp_path / "log/checkpoints.jsonl")
        runs.append(checkpoints[-1]["state_path"].split("/")[2])
        # As if it had been interrupted: a final checkpoint would say that there is nothing left to do.
        write_lines(tmp_path / "log/checkpoints.jsonl", [each for each in checkpoints if each["name"] != "final"])
    metrics = read_lines(tmp_path / "log/metrics.jsonl")
    steps = [row["step"] for row in metrics]
    assert runs[0] != runs[1]
    assert [steps.count(0), steps.count(3)] == [1, 1]
    if falling:
        assert metrics[-1][falling] < metrics[0][falling]


def test_the_image_classifier_lowers_its_loss_and_then_samples_the_labels_of_other_images(cookbook, tmp_path):
    """The recipe has no seed. With each of 25 seeds, this training gave every right token a probability above 0.8."""
    options = {"num_epochs": 21, "learning_rate": 0.005, "max_tokens": 6}  # an epoch is one step
    cookbook.run_recipe("vlm_classifier.train", options | {"experiment_dir": tmp_path})
    (log,) = tmp_path.iterdir()
    before, after = steps_with("accuracy", log)
    for loss in ("train_mean_nll", "test/nll"):
        assert after[loss] < before[loss] / 10
    assert (before["accuracy"], after["accuracy"]) == (0, 1)


SIZES = {"max_steps": 3, "max_tokens": 3, "lora_rank": 4}
MATH = {"model_name": CHAT_MODEL, "groups_per_batch": 2, "group_size": 12}
RUBRIC = {"model_name": CHAT_MODEL, "grader_llm_name": LARGE_MODEL, "groups_per_batch": 1, "train_group_size": 16}
RL_RECIPES = {
    "rl_loop": ("rl_loop", {"model_name": BASE_MODEL, "batch_size": 2, "group_size": 32}),
    "math_rl": ("math_rl.train", MATH),
    "asynchronous": ("math_rl.train", MATH | {"max_steps_off_policy": 1}),
    "rubric": ("rubric.train", RUBRIC),
}


@pytest.mark.parametrize(("recipe", "options"), RL_RECIPES.values(), ids=RL_RECIPES)
def test_rl_with_its_default_loss_trains_on_samples_from_before_a_kill_of_the_head(cookbook, tmp_path, recipe, options):
    log, server = tmp_path / "log", cookbook.server
    earlier = len(server.log())
    with cookbook.head_killed_at_training_request(2) as url:
        cookbook.run_recipe(recipe, SIZES | options | {"log_path": log}, url)
    steps = steps_with("unclipped_grad_l2:mean", log)
    assert [row["step"] for row in steps] == [0, 1, 2]
    assert all(row["unclipped_grad_l2:mean"] > 0 for row in steps)
    if recipe != "rl_loop":  # which sends only the groups that have advantages
        assert all(row["env/all/by_group/frac_mixed"] > 0 for row in steps)
    if "max_steps_off_policy" in options:
        assert steps[1]["async/staleness_max"] == 1
    elif recipe != "rl_loop":  # The replayed step gives the trainer the very weights that the sampler had.
        assert steps[1]["optim/kl_sample_train_v2"] == 0
    assert read_lines(log / "checkpoints.jsonl")[-1]["name"] == "final"
    assert "the main term of stable_reinforce" in server.log()[earlier:]
    assert [tenant["failed_requests"] for tenant in server.status()["tenants"]] == [0]
