"""A user's script around one of the cookbook's training loops. It resumes if FOLDER/log has a checkpoint.

usage: cookbook_loops.py LOOP FOLDER STEPS MODEL TEACHER
"""

import asyncio
import sys
from pathlib import Path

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

from support.cookbook import say, write_lines

LOOP, FOLDER, STEPS, MODEL, TEACHER = sys.argv[1:]
RENDERER = "role_colon"


def chats():
    return ChatDatasetBuilderCommonConfig(
        model_name_for_tokenizer=MODEL, renderer_name=RENDERER, max_length=200, batch_size=2
    )


def sums():
    return ArithmeticDatasetBuilder(
        batch_size=2, model_name_for_tokenizer=MODEL, renderer_name=RENDERER, n_batches=4, group_size=3
    )


def supervised(folder, **common):
    file = write_lines(folder / "chats.jsonl", [{"messages": say("user", "the fox") + say("assistant", "the dog")}] * 8)
    builder = FromConversationFileBuilder(common_config=chats(), file_path=file)
    asyncio.run(train_supervised.main(train_supervised.Config(dataset_builder=builder, **common)))


def reinforcement(folder, **common):
    asyncio.run(train_rl.main(train_rl.Config(dataset_builder=sums(), max_tokens=5, **common)))


def preference(folder, **common):
    pair = {
        "prompt_conversation": say("user", "the fox"),
        "completion_A": say("assistant", "quick"),
        "completion_B": say("assistant", "lazy"),
    }
    file = write_lines(folder / "pairs.jsonl", [{"comparison": pair, "label": "A"}] * 8)
    builder = DPODatasetBuilderFromComparisons(
        common_config=chats(), comparison_builder=ComparisonBuilderFromJsonl(train_path=file)
    )
    train_dpo.main(train_dpo.Config(dataset_builder=builder, **common))


def distillation(folder, **common):
    datasets = [
        DistillationDatasetConfig(
            dataset_builder=sums(), teacher_config=TeacherConfig(base_model=TEACHER), groups_per_batch=2
        )
    ]
    asyncio.run(train_on_policy.main(train_on_policy.Config(dataset_configs=datasets, max_tokens=5, **common)))


loops = {loop.__name__: loop for loop in (supervised, reinforcement, preference, distillation)}
loops[LOOP](
    Path(FOLDER),
    model_name=MODEL,
    recipe_name="test",
    renderer_name=RENDERER,
    log_path=f"{FOLDER}/log",
    max_steps=int(STEPS),
    learning_rate=0.003,
    lora_rank=4,
    save_every=1,
    eval_every=0,
)
