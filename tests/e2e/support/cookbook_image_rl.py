"""A user's script for the cookbook's RL, with that trainer's default loss. Each of an episode's two turns shows a new
image, and earns 1 if the reply starts with an even token, which a random model's does half of the time.

usage: cookbook_image_rl.py MODEL IMAGE_FOLDER LOG_FOLDER
"""

import asyncio
import functools
import sys
from pathlib import Path

import chz
import tinker
from PIL import Image
from tinker_cookbook import renderers
from tinker_cookbook.image_processing_utils import get_image_processor
from tinker_cookbook.rl import train
from tinker_cookbook.rl.problem_env import ProblemGroupBuilder
from tinker_cookbook.rl.types import Env, RLDataset, RLDatasetBuilder, StepResult
from tinker_cookbook.tokenizer_utils import get_tokenizer

MODEL, IMAGE_FOLDER, LOG_FOLDER = sys.argv[1:]
RENDERER = "qwen3_5_disable_thinking"
STEPS, GROUP_SIZE = 2, 12


class ImageEnv(Env):
    """Each observation continues the one before it, so an episode becomes one datum with both images."""

    def __init__(self, paths, renderer):
        self.paths, self.renderer, self.chunks = list(paths), renderer, []

    def show_next_image(self):
        content = [{"type": "image", "image": Image.open(self.paths.pop())}, {"type": "text", "text": "the fox"}]
        self.chunks += self.renderer.build_generation_prompt([{"role": "user", "content": content}]).chunks
        return tinker.ModelInput(chunks=list(self.chunks))

    async def initial_observation(self):
        return self.show_next_image(), self.renderer.get_stop_sequences()

    async def step(self, action, *, extra=None):
        self.chunks.append(tinker.EncodedTextChunk(tokens=action))
        done = not self.paths
        return StepResult(
            reward=float(action[0] % 2 == 0),
            episode_done=done,
            next_observation=tinker.ModelInput.empty() if done else self.show_next_image(),
            next_stop_condition=self.renderer.get_stop_sequences(),
        )


class Episodes(RLDataset):
    def get_batch(self, index):
        renderer = renderers.get_renderer(RENDERER, get_tokenizer(MODEL), get_image_processor(MODEL))
        pairs = [sorted(label.iterdir())[:2] for label in Path(IMAGE_FOLDER).iterdir()]
        return [ProblemGroupBuilder(functools.partial(ImageEnv, pair, renderer), GROUP_SIZE) for pair in pairs]

    def __len__(self):
        return STEPS


@chz.chz
class EpisodesBuilder(RLDatasetBuilder):
    async def __call__(self):
        return Episodes(), None


config = train.Config(
    model_name=MODEL,
    recipe_name="test",
    renderer_name=RENDERER,
    dataset_builder=EpisodesBuilder(),
    max_tokens=3,
    lora_rank=4,
    learning_rate=1e-3,
    log_path=LOG_FOLDER,
)
asyncio.run(train.main(config))
