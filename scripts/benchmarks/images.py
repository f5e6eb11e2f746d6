"""Training steps with images, compared with PyTorch + PEFT, on random weights in the shape of Qwen3.5-0.8B."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import tinker
import torch
import transformers

from benchmarks import image_workloads
from benchmarks.client import as_datum, training_on
from benchmarks.image_workloads import IMAGE_END, IMAGE_START, IMAGE_TOKENS, ImageExample
from benchmarks.measure import Setting, medians, report
from benchmarks.training import has_bf16, start_pytorch
from lib.server import Server

LAYERS, VISION_LAYERS, VOCABULARY = 24, 12, 248_320  # of the published model
LOSS_TOLERANCE = 1e-5  # for each token that has a loss

# What the peer computes only once for a group, and what the report calls that.
PEERS = {"nothing": "PyTorch + PEFT", "image": "PyTorch + PEFT, image once", "prompt": "PyTorch + PEFT, prompt once"}

Step = Callable[[int], list[float]]  # takes a seed, and returns the step's seconds and loss


def shape(layers: int) -> transformers.Qwen3_5Config:
    """The vision model's depth and the vocabulary shrink with the layers, so each keeps its share of the work."""
    text = transformers.Qwen3_5TextConfig(
        num_hidden_layers=layers,
        vocab_size=VOCABULARY * layers // LAYERS // 128 * 128,
        hidden_size=1024,
        intermediate_size=3584,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
        },
        tie_word_embeddings=True,
    )
    vision = transformers.Qwen3_5VisionConfig(
        depth=VISION_LAYERS * layers // LAYERS,
        hidden_size=768,
        intermediate_size=3072,
        num_heads=12,
        out_hidden_size=text.hidden_size,
    )
    tokens = {"image_token_id": 1, "video_token_id": 2, "vision_start_token_id": 3, "vision_end_token_id": 4}
    return transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True, **tokens)


def write_model(config: transformers.Qwen3_5Config, folder: Path) -> Path:
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.Qwen2VLImageProcessor(
        patch_size=config.vision_config.patch_size,
        size={"shortest_edge": 256**2, "longest_edge": 4096**2},
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    ).save_pretrained(folder)
    return folder


def as_image_datum(example: ImageExample) -> tinker.Datum:
    model_input = tinker.ModelInput(
        chunks=[
            tinker.types.EncodedTextChunk(tokens=example.tokens[:IMAGE_START]),
            tinker.types.ImageChunk(data=example.jpeg, format="jpeg", expected_tokens=IMAGE_TOKENS),
            tinker.types.EncodedTextChunk(tokens=example.tokens[IMAGE_END:-1]),
        ]
    )
    return tinker.Datum(model_input=model_input, loss_fn_inputs=as_datum(example).loss_fn_inputs)


def step(client: tinker.TrainingClient, workload: str, seed: int) -> list[float]:
    examples = image_workloads.make(workload, seed)
    start = time.perf_counter()
    result = client.forward_backward([as_image_datum(example) for example in examples], examples[0].loss)
    client.optim_step(tinker.AdamParams()).result()
    loss = result.result().metrics["loss:sum"]
    return [time.perf_counter() - start, loss]


def variants_for(workload: str) -> list[tuple[str, str]]:
    """Returns pairs of a key of PEERS and the way in which that peer computes."""
    variants = [("nothing", "eager"), ("nothing", "compiled")]
    if workload == "image-group":
        return [*variants, ("image", "eager"), ("image", "compiled"), ("prompt", "eager")]
    return variants + [("nothing", "bf16")] * has_bf16()


def measure(steps: Mapping[str, Step], rounds: int, targets: int) -> dict[str, float]:
    """Returns each system's median seconds, and checks that all in fp32 have computed the same first loss.

    A new adapter changes nothing, so that is the base model's. Later ones depend on each system's random LoRA factors.
    """
    losses: dict[str, float] = {}

    def run(name: str, seed: int) -> float:
        seconds, loss = steps[name](seed)
        if not name.endswith("bf16"):
            losses.setdefault(name, loss)
        if not all(abs(each - min(losses.values())) <= LOSS_TOLERANCE * targets for each in losses.values()):
            raise RuntimeError(f"the first step's losses differ: {losses}")
        return seconds

    seconds = medians({name: functools.partial(run, name) for name in steps}, rounds)
    spread = max(losses.values()) - min(losses.values())
    report("the first step's loss", f"{losses['tinkerd']:.4f}, and the peers' within {spread:.1e}")
    return seconds


def compare(setting: Setting, workload: str) -> None:
    config = shape(setting.layers)
    model = write_model(config, setting.new_folder())
    sizes = f"{setting.layers} and {config.vision_config.depth}, {config.text_config.vocab_size:,}"
    report("text and vision layers, vocabulary", sizes)
    examples = image_workloads.make(workload, 0)
    with contextlib.ExitStack() as stack:
        trainer = stack.enter_context(training_on(Server(model, setting.new_folder())))
        steps: dict[str, Step] = {"tinkerd": functools.partial(step, trainer.client, workload)}
        for shared, variant in variants_for(workload):
            peer = stack.enter_context(contextlib.closing(start_pytorch("pytorch_image_peer", model, variant, shared)))
            steps[f"{PEERS[shared]}, {variant}"] = functools.partial(peer.run, workload)
        seconds = measure(steps, setting.rounds, sum(each.length - each.unweighted for each in examples))

    tokens = sum(example.length for example in examples)
    for name, each in seconds.items():
        ratio = f"   tinkerd: {each / seconds['tinkerd']:.2f}x the speed"
        report(name, f"{tokens / each:6.0f} tokens/s{ratio * (name != 'tinkerd')}")
