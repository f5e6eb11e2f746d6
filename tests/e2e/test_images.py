"""Training and sampling with images match transformers, and each other to the bit, in every layout."""

import random

import numpy as np
import pytest
import tinker

from support.data import random_data, random_tokens, same_bits
from support.images import (
    IMAGE_TOKEN,
    Images,
    completion_datum,
    image_datum,
    image_pair,
    model_input,
    sample_and_score_images,
    tokens_of,
    with_input,
    write_vision_model,
)
from support.reference import assert_matches
from support.runs import Run
from support.servers import layout

PROMPT = random_tokens(0, 11)


def mixed_data(images):
    """Returns datums with no image, one and several. Some share a prefix that ends before, at or after an image."""
    small, wide, tall = images.random(1, 37, 50), images.random(2, 45, 701, "jpeg"), images.random(3, 413, 211, "jpeg")
    other = images.random(4, 37, 50)
    return [
        *random_data(1, [3, 20], prefix=PROMPT),
        image_datum(1, small),
        image_datum(2, PROMPT, small, [5, 6, 7]),
        image_datum(3, PROMPT, small, [5, 9], wide, random_tokens(3, 30)),
        image_datum(4, PROMPT, other, [5, 6, 7]),
        image_datum(5, [8], tall, images.random(5, 1, 1), [3], small, [4], tall, [2, 2]),
    ]


def unmarked(*chunks):
    """Returns an input without the tokens that usually surround an image."""
    return tinker.ModelInput(
        chunks=[tinker.types.EncodedTextChunk(tokens=each) if isinstance(each, list) else each for each in chunks]
    )


@pytest.mark.parametrize("name", ["vision", "vision_moe"])
def test_logprobs_and_gradients_match_transformers(shared, model, name):
    assert_matches(*image_pair(shared(name)), mixed_data(Images(model(name))))


def test_an_image_of_several_chunks_of_rows_matches_transformers(private, tmp_path):
    """It has 2,208 patches, and is stretched in one direction and shrunk in the other."""
    folder = write_vision_model(tmp_path / "model", processor={"size": {"shortest_edge": 1, "longest_edge": 2**20}})
    images = Images(folder)
    with private(model_folder=folder, starter="alone") as server:
        data = [image_datum(1, [1], images.random(1, 745, 761), [2, 3]), image_datum(2, images.random(2, 99, 70), [2])]
        assert_matches(*image_pair(server), data)


def test_the_sampler_gives_the_trainers_bits_alone_and_among_others(shared, model):
    server, images = shared("vision"), Images(model("vision"))
    run = Run(server).train(1)
    sampler, large = run.sampler(), images.random(1, 300, 280)
    prompts = [each.model_input for each in mixed_data(images)[1:]]
    prompts += [unmarked(large), unmarked([1], large, large), model_input(random_tokens(1, 480), large, [7])]
    alone = [sample_and_score_images(run, prompt, sampler) for prompt in prompts]
    parameters, fresh = tinker.SamplingParams(max_tokens=7, seed=1, stop=[]), run.sampler()
    together = [fresh.sample(prompt, 3, parameters) for prompt in prompts]
    for expected, future in zip(alone, together, strict=True):
        assert [each.logprobs for each in future.result().sequences] == [each.logprobs for each in expected.sequences]


def test_datums_that_differ_only_in_an_image_share_only_what_comes_before_it(shared, model):
    """The last has the same tokens as the others, all as text."""
    run, images = Run(shared("vision")).train(1), Images(model("vision"))
    data = [image_datum(1, PROMPT, images.random(seed, 90, 90), [5, 6, 7]) for seed in (1, 2)]
    text = tinker.ModelInput.from_ints(tokens_of(data[0].model_input))
    data.append(tinker.Datum(model_input=text, loss_fn_inputs=data[0].loss_fn_inputs))
    together, start = run.forward(data), text.to_ints().index(IMAGE_TOKEN)
    assert same_bits(together, [run.forward([each])[0] for each in data])
    for one, other in ((0, 1), (0, 2), (1, 2)):
        assert np.array_equal(together[one][:start], together[other][:start])
        assert (together[one][start:] != together[other][start:]).all()


def test_the_prefix_cache_matches_only_the_same_image(shared, model):
    """The image starts in the second page, and ends in the fourth."""
    sampler, images = Run(shared("vision")).train(1).sampler(), Images(model("vision"))

    def sample(seed, sampler=sampler):
        prompt = model_input(random_tokens(1, 40), images.random(seed, 256, 256), random_tokens(2, 30))
        result = sampler.sample(prompt, 1, tinker.SamplingParams(max_tokens=5, seed=1, stop=[])).result()
        return result.prompt_cache_hit_tokens, result.sequences[0].logprobs

    first, other, again = sample(1), sample(2), sample(1)
    assert (first[0], again) == (0, (128, first[1]))
    assert other[0] <= 32
    assert other[1] != first[1]
    assert other[1] == sample(2, Run(shared("vision")).train(1).sampler())[1]


def test_text_has_the_same_bits_beside_images_and_without_the_vision_model(shared, private, model):
    run, text = Run(shared("vision")).train(1), random_data(1, [3, 20], prefix=PROMPT)
    with private("--text-only", model_folder=model("vision"), starter="alone") as server:
        assert same_bits(run.forward(mixed_data(Images(model("vision"))))[:2], Run(server).train(1).forward(text))


@pytest.mark.parametrize(
    ("stages", "size", "replicas"),
    [(2, 2, 1), pytest.param(1, 3, 1, marks=pytest.mark.long), pytest.param(3, 1, 2, marks=pytest.mark.long)],
)
def test_every_layout_matches_transformers_and_samples_as_it_trains(private, model, stages, size, replicas):
    """The token budget cuts images between row chunks, and the stages cut them between steps."""
    options = (*layout(stages, size), "--token-budget", 29)
    with private(*options, model_folder=model("vision"), ranks=1 + stages * size * replicas) as server:
        (run, reference), data = image_pair(server), mixed_data(Images(server.model))
        assert_matches(run, reference, data)
        sample_and_score_images(run, data[-1].model_input)


@pytest.mark.long
@pytest.mark.parametrize(("stages", "size", "cache"), [(1, 1, "0"), (2, 2, "20K")])
def test_keys_that_crowd_a_small_kv_cache_with_images_get_the_trainers_bits(private, model, stages, size, cache):
    """The prompts begin, end and diverge anywhere: at an image, between two, and in text that looks like one."""
    images, rng = Images(model("vision")), random.Random(1)
    parts = [images.random(seed, *sides) for seed, sides in enumerate([(256, 256), (64, 64), (100, 400)] * 2)]
    parts += [[], [IMAGE_TOKEN] * 4, [1] * 31, [1] * 32]
    prompts = [unmarked(*rng.choices(parts, k=rng.randrange(4)), rng.choice([[1], parts[0]])) for _ in range(30)]
    options = (*layout(stages, size), "--kv-cache-memory", "400K", "--image-cache-memory", cache)
    with private(*options, model_folder=model("vision"), ranks=1 + stages * size) as server:
        other = server.client(server.add_key("other")).create_lora_training_client(server.model, rank=5).result()
        runs, parameters = [Run(server).train(1), Run(server, other)], tinker.SamplingParams(max_tokens=9, stop=[])
        samplers = [run.sampler() for run in runs]
        futures = [
            samplers[index % 2].sample(prompt, 3, parameters.model_copy(update={"seed": index}))
            for index, prompt in enumerate(prompts)
        ]
        for index, (prompt, future) in enumerate(zip(prompts, futures, strict=True)):
            drawn = future.result().sequences
            scored = runs[index % 2].forward([completion_datum(prompt, each.tokens) for each in drawn])
            assert same_bits([each[prompt.length - 1 :] for each in scored], [each.logprobs for each in drawn])


@pytest.mark.long
def test_a_wrong_rope_section_would_be_noticed(shared, model):
    """The reference is sensitive enough: with the sections of rows and columns swapped, it is far off."""
    (run, reference), images = image_pair(shared("vision")), Images(model("vision"))
    input = model_input([1], images.random(1, 100, 200), [2, 3])
    datum = with_input(input, random_tokens(1, input.length), weights=np.ones(input.length))
    reference.base.model.language_model.rotary_emb.mrope_section = [4, 2, 3]
    assert np.abs(run.forward([datum])[0] - reference.logprobs(datum).detach().numpy()).max() > 1e-3
