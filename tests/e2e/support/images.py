"""Small random models that take images, inputs with images, and the same training in transformers."""

import io
import re

import numpy as np
import tinker
import torch
import transformers
from PIL import Image, ImageOps

from support.data import datum, random_tokens, same_bits
from support.models import MULTIMODAL, RECIPES, random_model, write_tokenizer
from support.reference import Reference, qwen_projections, through_merging
from support.runs import Run

IMAGE_TOKEN, VISION_START, VISION_END, VIDEO_TOKEN = 305, 306, 307, 308  # random_tokens never gives these
ROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.75, "mrope_section": [4, 3, 2]}

# The text model's recipe, and the settings of the vision model and of its processor. The first has the patches of the
# published models, and takes 4 to 64 tokens for an image. The second differs from it in every setting.
VISION_MODELS = {
    "vision": (
        "qwen3_5",
        {"depth": 2, "hidden_size": 24, "num_heads": 2, "intermediate_size": 37, "num_position_embeddings": 49},
        {
            "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        },
    ),
    "vision_moe": (
        "qwen3_5_moe",
        {
            "depth": 3,
            "hidden_size": 20,
            "num_heads": 5,
            "intermediate_size": 19,
            "num_position_embeddings": 16,
            "patch_size": 5,
            "spatial_merge_size": 3,
            "temporal_patch_size": 1,
            "hidden_act": "gelu",
            "rope_parameters": {"rope_type": "axial", "rope_theta": 30.0},
        },
        {"size": {"shortest_edge": 1, "longest_edge": 120 * 120}},
    ),
}


def write_vision_model(folder, name="vision", seed=0, vision=None, processor=None, tokens=None, **changes):
    """`changes` are to the text model's settings, and `tokens` to the ids of the image token and its fellows."""
    recipe, vision_settings, processor_settings = VISION_MODELS[name]
    config_class, settings, dtype = RECIPES[recipe]
    text = config_class(**settings | {"rope_parameters": dict(ROPE)} | changes)
    ids = {
        "image_token_id": IMAGE_TOKEN,
        "vision_start_token_id": VISION_START,
        "vision_end_token_id": VISION_END,
        "video_token_id": VIDEO_TOKEN,
    }
    config = MULTIMODAL[recipe](
        text_config=text.to_dict(),
        vision_config=vision_settings | {"out_hidden_size": text.hidden_size} | (vision or {}),
        tie_word_embeddings=text.tie_word_embeddings,
        **ids | (tokens or {}),
    )
    torch.manual_seed(seed)
    model = random_model(config, 0.9, multimodal=True)
    with torch.no_grad():
        weight = model.model.visual.patch_embed.proj.weight
        weight.normal_(0, weight[0].numel() ** -0.5)
    model.to(dtype).save_pretrained(folder, save_original_format=False)
    patches = config.vision_config
    transformers.Qwen2VLImageProcessor(
        patch_size=patches.patch_size,
        merge_size=patches.spatial_merge_size,
        temporal_patch_size=patches.temporal_patch_size,
        **processor_settings | (processor or {}),
    ).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def random_picture(seed, height, width):
    """Returns blotches of colour with some noise."""
    rng = np.random.default_rng(seed)
    blotches = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8)).resize((width, height))
    return Image.fromarray((np.asarray(blotches) + rng.normal(0, 20, (height, width, 3))).clip(0, 255).astype(np.uint8))


def file_of(picture, format="png", **options):
    buffer = io.BytesIO()
    picture.save(buffer, format, **options)
    return buffer.getvalue()


class Images:
    """Makes chunks with the `expected_tokens` that a model's own processor gives."""

    def __init__(self, folder):
        self.processor = transformers.AutoImageProcessor.from_pretrained(folder)

    def chunk(self, content, format="png"):
        width, height = Image.open(io.BytesIO(content)).size
        tokens = self.processor.get_number_of_image_patches(height, width) // self.processor.merge_size**2
        return tinker.types.ImageChunk(data=content, format=format, expected_tokens=tokens)

    def random(self, seed, height, width, format="png"):
        return self.chunk(file_of(random_picture(seed, height, width), format), format)


def model_input(*parts):
    """Each part is a list of tokens or an image chunk, which gets the tokens that mark an image's start and end."""
    chunks = []
    for part in parts:
        if isinstance(part, list):
            chunks.append(tinker.types.EncodedTextChunk(tokens=part))
        else:
            start, end = (tinker.types.EncodedTextChunk(tokens=[token]) for token in (VISION_START, VISION_END))
            chunks += [start, part, end]
    return tinker.ModelInput(chunks=chunks)


def tokens_of(input, image_token=IMAGE_TOKEN):
    return [token for chunk in input.chunks for token in getattr(chunk, "tokens", [image_token] * chunk.length)]


def image_datum(seed, *parts):
    """Returns a datum with random targets, and random weights on its text."""
    input = model_input(*parts)
    weights = np.random.default_rng(seed).normal(size=input.length) * (np.array(tokens_of(input)) != IMAGE_TOKEN)
    return with_input(input, random_tokens(seed, input.length), weights=weights)


def with_input(input, targets, **inputs):
    return tinker.Datum(model_input=input, loss_fn_inputs=datum([], targets, **inputs).loss_fn_inputs)


def completion_datum(prompt, tokens):
    """Scores every position of a prompt and of the tokens that follow it."""
    input = tinker.ModelInput(chunks=[*prompt.chunks, tinker.types.EncodedTextChunk(tokens=tokens[:-1])])
    return with_input(input, tokens_of(prompt)[1:] + tokens, weights=np.ones(input.length))


def sample_and_score_images(run, prompt, sampler=None, count=3):
    """Checks that the sampler gives the trainer's bits, in the prompt and after it. Returns the sampler's result."""
    parameters = tinker.SamplingParams(max_tokens=7, seed=1, stop=[])
    result = (sampler or run.sampler()).sample(prompt, count, parameters, include_prompt_logprobs=True).result()
    scored = run.forward([completion_datum(prompt, each.tokens) for each in result.sequences])
    assert same_bits(scored, [result.prompt_logprobs[1:] + each.logprobs for each in result.sequences])
    return result


def encoded_count(server):
    """Returns how many images the workers have encoded, if the server has --log-level debug."""
    return sum(map(int, re.findall(r"encoded (\d+) image", server.log())))


class ImageReference(Reference):
    def load(self, folder, lora, projections):
        self.processor = transformers.AutoImageProcessor.from_pretrained(folder)
        self.base = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
        return through_merging(self.base, qwen_projections, *lora, layers="model.language_model.layers")

    def distribution_of(self, input):
        image_token = self.base.config.image_token_id
        tokens = torch.tensor([tokens_of(input, image_token)])
        files = [chunk.data for chunk in input.chunks if chunk.type == "image"]
        pictures = [ImageOps.exif_transpose(Image.open(io.BytesIO(each))) for each in files]
        images = self.processor(pictures, return_tensors="pt") if pictures else {}
        self.base.model.rope_deltas = None
        logits = self.logits(tokens, mm_token_type_ids=(tokens == image_token).int(), **images)
        return torch.log_softmax(logits[0].float(), -1)


def image_pair(server, **lora):
    """Like support.reference.pair."""
    run = Run(server, **lora).train(100)
    return run, ImageReference(server.model, run.checkpoint().weights, **lora)
