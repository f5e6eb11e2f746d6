"""Teaches a model that takes images, such as Qwen3.5, to name what they show: python images.py FOLDER

FOLDER has a subfolder of images for each label, as in pets/cat/1.jpg. It needs pillow.
"""

from __future__ import annotations

import argparse
import io
import math
import random
import sys
from pathlib import Path
from typing import Any

import tinker
from PIL import Image, ImageOps
from transformers import AutoImageProcessor

from chat import connect, floats

QUESTION = "What does this image show?"
IMAGE_TOKEN = "<|image_pad|>"  # Qwen's chat template writes it where the image goes
SUFFIXES = (".jpg", ".jpeg", ".png")
LONGEST_SIDE = 512  # a token stands for 32 x 32 pixels, so a photo at full size would be thousands of them
BATCH_SIZE = 8
HELD_OUT = 16  # the most images that are held out for evaluation
LEARNING_RATE = 5e-4


def image_chunk(processor: Any, path: Path) -> tinker.types.ImageChunk:
    """The server resizes the image as the model's processor does, so the processor knows how many tokens it becomes."""
    try:
        with Image.open(path) as original:
            image = ImageOps.exif_transpose(original).convert("RGB")
    except OSError as error:
        sys.exit(f"{path}: {error}")
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    file = io.BytesIO()
    image.save(file, "jpeg", quality=90)
    tokens = processor.get_number_of_image_patches(image.height, image.width, {}) // processor.merge_size**2
    return tinker.types.ImageChunk(data=file.getvalue(), format="jpeg", expected_tokens=tokens)


def prompt_for(tokenizer: Any, image: tinker.types.ImageChunk) -> tinker.ModelInput:
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=False, tokenize=False)
    before, after = (
        tinker.types.EncodedTextChunk(tokens=tokenizer.encode(part, add_special_tokens=False))
        for part in text.split(IMAGE_TOKEN)
    )
    return tinker.ModelInput(chunks=[before, image, after])


def label_datum(tokenizer: Any, prompt: tinker.ModelInput, label: str) -> tinker.Datum:
    """Every position needs a target and a weight, the image's too. Only the label counts, so the others are zeros."""
    reply = [*tokenizer.encode(label, add_special_tokens=False), tokenizer.eos_token_id]
    unweighted = prompt.length - 1
    return tinker.Datum(
        model_input=prompt.append(tinker.types.EncodedTextChunk(tokens=reply[:-1])),
        loss_fn_inputs={
            "target_tokens": tinker.TensorData(data=[0] * unweighted + reply, dtype="int64"),
            "weights": floats([0.0] * unweighted + [1.0] * len(reply)),
        },
    )


def evaluate(
    client: tinker.TrainingClient, tokenizer: Any, prompts: dict[Path, tinker.ModelInput], title: str
) -> float:
    """Samples each image's label, prints a few, and returns the fraction that are exactly right."""
    sampler = client.save_weights_and_get_sampling_client().result()
    greedy = tinker.SamplingParams(max_tokens=16, temperature=0, stop=[tokenizer.eos_token_id])
    futures = {path: sampler.sample(prompt, 1, greedy) for path, prompt in prompts.items()}
    answers = {
        path: tokenizer.decode(future.result().sequences[0].tokens, skip_special_tokens=True)
        for path, future in futures.items()
    }
    right = sum(answer == path.parent.name for path, answer in answers.items())
    print(f"\n{title}: {right} of {len(answers)} held-out images right")
    for path, answer in list(answers.items())[:3]:
        print(f"  {path} -> {answer!r}")
    print(flush=True)
    return float(right / len(answers))


def fine_tune(service: tinker.ServiceClient, model: str, folder: Path, epochs: int = 1) -> tuple[float, float]:
    """Returns the accuracy on the held-out images before and after."""
    paths = sorted(path for path in folder.glob("*/*") if path.suffix.lower() in SUFFIXES)
    if len(paths) < 2:
        sys.exit(f"{folder} needs at least two images, in subfolders that are named for their labels: one is held out.")
    client = service.create_lora_training_client(model, rank=16, seed=0, user_metadata={"name": folder.name}).result()
    tokenizer = client.get_tokenizer()
    if IMAGE_TOKEN not in tokenizer.get_vocab():
        sys.exit(f"{model} takes no images. Serve one that does, such as Qwen/Qwen3.5-0.8B.")
    processor = AutoImageProcessor.from_pretrained(tokenizer.name_or_path)
    prompts = {path: prompt_for(tokenizer, image_chunk(processor, path)) for path in paths}

    rng = random.Random(0)
    held_out = {path: prompts.pop(path) for path in rng.sample(paths, min(HELD_OUT, math.ceil(len(paths) / 10)))}
    before = evaluate(client, tokenizer, held_out, "Before")

    data = [label_datum(tokenizer, prompt, path.parent.name) for path, prompt in prompts.items()]
    shuffled = [datum for _ in range(epochs) for datum in rng.sample(data, len(data))]
    steps = math.ceil(len(shuffled) / BATCH_SIZE)
    for step in range(steps):
        batch = shuffled[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]
        result = client.forward_backward(batch, "cross_entropy")
        client.optim_step(tinker.AdamParams(learning_rate=LEARNING_RATE * (1 - step / steps))).result()
        loss = result.result().metrics["loss:sum"] / sum(sum(datum.loss_fn_inputs["weights"].data) for datum in batch)
        print(f"step {step + 1:2}/{steps}  loss {loss:6.3f}", flush=True)
    print("Saved as", client.save_weights_external("final").result().path)
    return before, evaluate(client, tokenizer, held_out, "After")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Teaches a model to name what images show.")
    parser.add_argument("folder", type=Path, help="with a subfolder of images for each label")
    parser.add_argument("--epochs", type=int, default=1)
    arguments = parser.parse_args()
    fine_tune(*connect(), arguments.folder, arguments.epochs)
