"""A user's script for the cookbook's asynchronous RL, with that trainer's default loss. A completion earns 1 for naming
the right color, and loses 0.5 unless it ends within MAX_TOKENS.

usage: cookbook_colors.py MODEL STEPS STEPS_OFF_POLICY LOG_FOLDER
"""

import asyncio
import functools
import sys

import chz
from tinker_cookbook import renderers
from tinker_cookbook.rl import train
from tinker_cookbook.rl.problem_env import ProblemEnv, ProblemGroupBuilder
from tinker_cookbook.rl.types import RLDataset, RLDatasetBuilder
from tinker_cookbook.tokenizer_utils import get_tokenizer

MODEL, STEPS, STEPS_OFF_POLICY, LOG_FOLDER = sys.argv[1:]
RENDERER = "qwen3_instruct"  # SmolLM2 has the same chat format
COLORS = {"grass": "green", "a banana": "yellow", "snow": "white", "blood": "red"}
GROUP_SIZE = 6
MAX_TOKENS = 10


class ColorEnv(ProblemEnv):
    def __init__(self, thing, renderer):
        super().__init__(renderer, format_coef=0.5)
        self.thing = thing

    def get_question(self):
        return f"What color is {self.thing}?"

    def get_reference_answer(self):
        return COLORS[self.thing]

    def check_answer(self, sample_str):
        return self.get_reference_answer() in sample_str.lower()

    def check_format(self, sample_str):
        return True


class Colors(RLDataset):
    def get_batch(self, index):
        renderer = renderers.get_renderer(RENDERER, get_tokenizer(MODEL))
        return [ProblemGroupBuilder(functools.partial(ColorEnv, thing, renderer), GROUP_SIZE) for thing in COLORS]

    def __len__(self):
        return int(STEPS)


@chz.chz
class ColorsBuilder(RLDatasetBuilder):
    async def __call__(self):
        return Colors(), None


config = train.Config(
    model_name=MODEL,
    recipe_name="test",
    renderer_name=RENDERER,
    dataset_builder=ColorsBuilder(),
    async_config=train.AsyncConfig(max_steps_off_policy=int(STEPS_OFF_POLICY), groups_per_batch=len(COLORS)),
    max_tokens=MAX_TOKENS,
    lora_rank=8,
    learning_rate=4e-4,
    log_path=LOG_FOLDER,
)
asyncio.run(train.main(config))
