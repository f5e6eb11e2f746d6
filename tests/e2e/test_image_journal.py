"""The journal keeps each image of a request once, and replays it exactly."""

import json
import shutil

import pytest
import tinker

from support.data import random_data, same_bits
from support.images import Images, image_datum, model_input
from support.runs import Run
from support.servers import WORKER
from support.state import query
from support.waiting import wait_for

NO_SNAPSHOTS = ("--snapshot-interval", "1h")


def batch(images, seed):
    shared, own = images.random(seed, 90, 131, "jpeg"), images.random(seed + 100, 57, 40)
    return [
        image_datum(seed, [1], shared, [2, 3]),
        image_datum(seed + 1, own, [4], shared, [5]),
        *random_data(seed, [9]),
    ]


def kill_with_a_request_pending(server, send):
    server.rank_processes()[WORKER].suspend()
    future = send()
    wait_for(lambda: server.status()["runs"][0]["queued_requests"] == 1, "the request to be in the journal")
    server.kill()
    server.start()
    return future


def test_a_run_with_images_survives_a_kill_with_the_same_bits(shared, private, model):
    images = Images(model("vision"))

    def scenario(server, interrupt):
        run = Run(server)
        run.backward(batch(images, 1))
        run.step()
        sampler = run.sampler()
        run.backward(batch(images, 2))
        interrupt(server, lambda: run.client.forward_backward(batch(images, 3), "cross_entropy")).result()
        run.step()
        parameters = tinker.SamplingParams(max_tokens=5, seed=1, stop=[])
        drawn = sampler.sample(model_input(images.random(1, 50, 50)), 1, parameters).result().sequences[0]
        return [*run.checkpoint().arrays, drawn.logprobs]

    killed = scenario(private(*NO_SNAPSHOTS, model_folder=model("vision")).start(), kill_with_a_request_pending)
    assert same_bits(killed, scenario(shared("vision"), lambda server, send: send()))


def test_a_request_stores_an_image_once_however_many_datums_have_it(private, model):
    image = Images(model("vision")).random(1, 100, 100)
    with private(*NO_SNAPSHOTS, model_folder=model("vision"), starter="alone") as server:
        Run(server).backward([image_datum(seed, [seed], image, image) for seed in range(8)])
        server.kill()
    requests = b"".join(row[0] for row in query(server, "SELECT bytes FROM requests"))
    assert requests.count(image.data) == 1


def test_a_journal_with_images_waits_for_the_vision_model_that_it_was_made_for(private, model, tmp_path):
    folder = shutil.copytree(model("vision"), tmp_path / "model")
    file, data = folder / "preprocessor_config.json", batch(Images(folder), 1)
    server, original = private(*NO_SNAPSHOTS, model_folder=folder, starter="alone").start(), file.read_text()
    run = Run(server)
    run.backward(data)
    run.step()
    expected = run.probe()

    server.kill()
    file.write_text(json.dumps(json.loads(original) | {"image_mean": [0.4] * 3}))
    server.start()
    with pytest.raises(tinker.RequestFailedError, match="accepted for another vision model"):
        run.probe()
    server.kill()
    file.write_text(original)
    server.start()
    assert same_bits(run.probe(), expected)
