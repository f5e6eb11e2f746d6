"""An image is encoded once, and its encoding is kept for its key alone, within a budget."""

import re

import pytest
import tinker

from support.data import random_tokens, same_bits
from support.images import Images, encoded_count, image_datum, model_input, sample_and_score_images, write_vision_model
from support.runs import Run, sample
from support.servers import layout

DEBUG = ("--log-level", "debug")
PARAMETERS = tinker.SamplingParams(max_tokens=3, seed=1, stop=[])


def test_a_group_encodes_its_image_once_and_another_key_does_not_find_it(private, model):
    """The group takes several micro-batches, and the replica has two ranks."""
    with private(*DEBUG, "--token-budget", 64, *layout(1, 2), model_folder=model("vision"), ranks=3) as server:
        run, image = Run(server), Images(server.model).random(1, 200, 170)
        sampler = run.sampler()
        for future in [sampler.sample(model_input([1], image, [2]), 2, PARAMETERS) for _ in range(4)]:
            future.result()
        group = [image_datum(seed, [1], image, random_tokens(seed, 50)) for seed in range(8)]
        run.backward(group)
        logprobs = Run(server).forward(group)
        assert encoded_count(server) == 1
        other = server.client(server.add_key("other")).create_lora_training_client(server.model, rank=5).result()
        assert same_bits(Run(server, other).forward(group), logprobs)
        assert encoded_count(server) == 2


def test_the_least_recently_used_image_gives_way(private, model):
    """An image has 64 rows of 192 bytes, so two fit."""
    with private(*DEBUG, "--image-cache-memory", "30K", model_folder=model("vision"), starter="alone") as server:
        run, images, counts, results = Run(server), Images(server.model), [], {}
        for seed in (1, 2, 1, 3, 1, 2):
            logprobs = run.forward([image_datum(1, images.random(seed, 256, 256))])
            assert same_bits(logprobs, results.setdefault(seed, logprobs))
            counts.append(encoded_count(server))
        assert counts == [1, 2, 2, 3, 3, 4]
        assert max(map(int, re.findall(r"image cache holds (\d+) bytes", server.log()))) <= 30 * 1024


def test_without_room_in_the_cache_an_image_of_several_steps_is_still_encoded_once(private, model):
    with private(*DEBUG, "--image-cache-memory", "1K", model_folder=model("vision"), starter="alone") as server:
        run = Run(server)
        prompt = model_input(random_tokens(1, 480), Images(server.model).random(1, 256, 256), [7])
        run.sampler().sample(prompt, 2, PARAMETERS).result()
        assert encoded_count(server) == 1
        sample_and_score_images(run, prompt, count=1)
        assert encoded_count(server) == 3


@pytest.mark.long
def test_an_image_that_the_encoder_has_no_memory_for_fails_alone(private, tmp_path):
    size = {"size": {"shortest_edge": 1, "longest_edge": 2**20}}
    folder = write_vision_model(tmp_path / "model", vision={"intermediate_size": 60000}, processor=size)
    with private("--host-memory", "200M", "--token-budget", 64, model_folder=folder) as server:
        run, images = Run(server), Images(folder)
        sampler, large, small = run.sampler(), images.random(1, 512, 512), images.random(2, 40, 40)
        failed, good = (sampler.sample(model_input(image), 1, PARAMETERS) for image in (large, small))
        with pytest.raises(tinker.RequestFailedError, match="encoding an image of 256 tokens: out of memory"):
            failed.result()
        assert len(good.result().sequences[0].tokens) == len(sample(sampler, [1], max_tokens=3, stop=[])[0].tokens)
        with pytest.raises(tinker.RequestFailedError, match=r"of 256 tokens: out of memory.*scale the image down"):
            run.forward([image_datum(1, large)])
        run.forward([image_datum(seed, images.random(seed, 64, 64)) for seed in range(60)])
