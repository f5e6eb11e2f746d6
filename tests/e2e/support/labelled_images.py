"""A task that can be learnt only from images, and a tiny Qwen3.5 with the published chat template to learn it."""

import numpy as np
import transformers
from PIL import Image

from support.chat_models import published_template
from support.images import write_vision_model
from support.models import write_tokenizer

COLORS = {"red": (200, 60, 60), "blue": (60, 60, 200)}
VISION_MARKERS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


def write_labelled_images(folder, count, seed=0):
    """Writes a subfolder for each color, with so many noisy images of odd sizes. They are PNG and JPEG in turn."""
    rng = np.random.default_rng(seed)
    for label, color in COLORS.items():
        (folder / label).mkdir(parents=True)
        for index in range(count):
            pixels = rng.normal(color, 30, (*rng.integers(41, 110, 2), 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / label / f"{index}.{'jpg' if index % 2 else 'png'}")
    return folder


def write_vision_chat_model(folder, phrases=()):
    """Each color is one token, and so is each of the phrases, so that there is little else to learn."""
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="<|im_end|>")
    tokenizer.add_tokens(["<|im_start|>", *VISION_MARKERS.values()], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", *COLORS, *phrases])
    tokenizer.chat_template = published_template("qwen3_5_think")
    tokens = {key: tokenizer.convert_tokens_to_ids(marker) for key, marker in VISION_MARKERS.items()}
    text = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "tie_word_embeddings": False}
    write_vision_model(folder, tokens=tokens, **text)
    tokenizer.save_pretrained(folder)
    return folder
