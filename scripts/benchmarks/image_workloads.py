"""The work with images. Each round has fresh images and tokens, so no cache can help from one round to the next.

Every image comes to the same number of tokens. PyTorch then needs no padding, and compiles for fixed shapes.
"""

from __future__ import annotations

import io
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from benchmarks.workloads import Example

GRID = (17, 12)  # an image's tokens along its long and its short side
TOKEN_PIXELS = 32  # the side of the square that becomes one token
IMAGE_TOKENS = GRID[0] * GRID[1]
IMAGE_START = 4  # the tokens before the image, which open the user's turn
IMAGE_END = IMAGE_START + IMAGE_TOKENS
PROMPT_TOKENS = IMAGE_END + 16
FIRST_TOKEN, LAST_TOKEN = 100, 40_000  # within the vocabulary of the smallest model


@dataclass(frozen=True, kw_only=True)
class ImageExample(Example):
    """Its tokens from IMAGE_START up to IMAGE_END are zeros, which stand for the image."""

    jpeg: bytes


def random_jpeg(rng: random.Random) -> bytes:
    """Like a photograph, it has detail at every scale, and less of the finer. Its sides are odd, so it is resized."""
    width, height = (tokens * TOKEN_PIXELS + rng.randrange(-15, 16, 2) for tokens in rng.sample(GRID, 2))
    noise = np.random.default_rng(rng.getrandbits(64))
    pixels = np.full((height, width, 3), 128.0)
    for octave in range(1, 10):
        detail = Image.fromarray(noise.integers(0, 256, (2**octave, 2**octave, 3), np.uint8))
        pixels += (np.asarray(detail.resize((width, height))) - 127.5) * 0.7**octave
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "jpeg", quality=90)
    return file.getvalue()


def random_text(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(FIRST_TOKEN, LAST_TOKEN) for _ in range(count)]


def random_prompt(rng: random.Random) -> list[int]:
    return random_text(rng, IMAGE_START) + [0] * IMAGE_TOKENS + random_text(rng, PROMPT_TOKENS - IMAGE_END)


def images(rng: random.Random) -> list[ImageExample]:
    return [
        ImageExample(random_prompt(rng) + random_text(rng, 33), PROMPT_TOKENS, jpeg=random_jpeg(rng)) for _ in range(8)
    ]


def image_group(rng: random.Random) -> list[ImageExample]:
    prompt, jpeg = random_prompt(rng), random_jpeg(rng)
    return [ImageExample(prompt + random_text(rng, 65), PROMPT_TOKENS, rng.gauss(0, 1), jpeg=jpeg) for _ in range(8)]


WORKLOADS: dict[str, Callable[[random.Random], list[ImageExample]]] = {"images": images, "image-group": image_group}


def make(name: str, seed: int) -> list[ImageExample]:
    return WORKLOADS[name](random.Random(seed))
