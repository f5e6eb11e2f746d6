"""tinker-cookbook's own training loops, unmodified, with local data. Each is resumed half-way."""

import asyncio
import json

import pytest
from tinker_cookbook.distillation import train_on_policy
from tinker_cookbook.distillation.datasets import DistillationDatasetConfig, TeacherConfig
from tinker_cookbook.preference import train_dpo
from tinker_cookbook.preference.dpo_datasets import DPODatasetBuilderFromComparisons
from tinker_cookbook.preference.preference_datasets import ComparisonBuilderFromJsonl
from tinker_cookbook.recipes.math_rl.arithmetic_env import ArithmeticDatasetBuilder
from tinker_cookbook.rl import train as train_rl
from tinker_cookbook.supervised import train as train_supervised
from tinker_cookbook.supervised.data import FromConversationFileBuilder
from tinker_cookbook.supervised.types import ChatDatasetBuilderCommonConfig

from support.models import write_model

RENDERER = "role_colon"


def say(role, text):
    return [{"role": role, "content": text}]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def chats(model):
    return ChatDatasetBuilderCommonConfig(
        model_name_for_tokenizer=model, renderer_name=RENDERER, max_length=200, batch_size=2
    )


def sums(model):
    return ArithmeticDatasetBuilder(
        batch_size=2, model_name_for_tokenizer=model, renderer_name=RENDERER, n_batches=4, group_size=3
    )


def supervised(folder, model, teacher, **common):
    file = write_lines(folder / "chats.jsonl", [{"messages": say("user", "the fox") + say("assistant", "the dog")}] * 8)
    builder = FromConversationFileBuilder(common_config=chats(model), file_path=file)
    asyncio.run(train_supervised.main(train_supervised.Config(dataset_builder=builder, **common)))


def reinforcement(folder, model, teacher, **common):
    asyncio.run(train_rl.main(train_rl.Config(dataset_builder=sums(model), max_tokens=5, **common)))


def preference(folder, model, teacher, **common):
    pair = {
        "prompt_conversation": say("user", "the fox"),
        "completion_A": say("assistant", "quick"),
        "completion_B": say("assistant", "lazy"),
    }
    file = write_lines(folder / "pairs.jsonl", [{"comparison": pair, "label": "A"}] * 8)
    builder = DPODatasetBuilderFromComparisons(
        common_config=chats(model), comparison_builder=ComparisonBuilderFromJsonl(train_path=file)
    )
    train_dpo.main(train_dpo.Config(dataset_builder=builder, **common))


def distillation(folder, model, teacher, **common):
    datasets = [
        DistillationDatasetConfig(
            dataset_builder=sums(model), teacher_config=TeacherConfig(base_model=teacher), groups_per_batch=2
        )
    ]
    asyncio.run(train_on_policy.main(train_on_policy.Config(dataset_configs=datasets, max_tokens=5, **common)))


@pytest.fixture(scope="module")
def server(shared, model, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "tinkerd.json"
    teacher = write_model(tmp_path_factory.mktemp("teacher"), "llama", seed=1)
    config.write_text(
        json.dumps(
            {"groups": [{"name": "student"}, {"name": "teacher", "model": str(teacher), "served_name": "teacher"}]}
        )
    )
    return shared("llama", "--config", config, ranks=3)


@pytest.mark.parametrize(
    ("loop", "falling"),
    [(supervised, "train_mean_nll"), (reinforcement, None), (preference, "dpo_loss"), (distillation, None)],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_loop_trains_and_resumes(server, tmp_path, monkeypatch, loop, falling):
    monkeypatch.setenv("TINKER_API_KEY", server.key)
    common = {"model_name": server.model, "recipe_name": "test", "renderer_name": RENDERER, "base_url": server.url}
    common |= {
        "log_path": str(tmp_path / "log"),
        "learning_rate": 0.003,
        "lora_rank": 4,
        "save_every": 1,
        "eval_every": 0,
    }
    runs = []
    for steps in (2, 4):
        loop(tmp_path, server.model, "teacher", max_steps=steps, **common)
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
