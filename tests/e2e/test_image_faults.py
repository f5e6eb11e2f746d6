"""An image that there is no memory for fails its own request at most, and changes no other result.

TINKERD_FAULTS says how many allocations are tried, as in test_fault_sweep.py.
"""

import contextlib
import errno
import itertools
import os
import random
import re

import httpx
import pytest
import tinker
from PIL import Image

from support import faults, rank_faults
from support.data import logprobs_of, random_data, same_bits
from support.images import Images, file_of, image_datum, model_input
from support.keys import numbers_of
from support.raw import PROTOBUF, Raw, training_message
from support.runs import Run
from support.servers import WORKER, layout, paused, samples_in_progress
from support.waiting import wait_for

pytestmark = pytest.mark.long

FAULTS = os.environ.get("TINKERD_FAULTS", "20")
PARAMETERS = tinker.SamplingParams(max_tokens=3, seed=1, stop=[])
SHORT_OF_MEMORY = "encoding an image of 55 tokens: out of memory"


@pytest.fixture(scope="module")
def troubled(model, new_server, tmp_path_factory):
    """A server whose worker gets no allocation of a MiB, once the control that comes with it says so."""
    options = ("--log-level", "debug", "--image-cache-memory", 0, "--snapshot-interval", "1h")
    server = new_server(model("vision"), tmp_path_factory.mktemp("server"), *options)
    control = rank_faults.inject(server)
    with server:
        yield server, control
        control.clear()


def run_of_key(server, name):
    return Run(server, server.client(server.add_key(name)).create_lora_training_client(server.model, rank=5).result())


def costly_image(images):
    """Its pixels take 6 MiB until they are resized."""
    return images.chunk(file_of(Image.new("RGB", (2048, 1024))))


def test_it_fails_no_other_request_in_its_pass(troubled):
    server, control = troubled
    images, first, other, costly = Images(server.model), Run(server), run_of_key(server, "trains"), Run(server)
    data = [image_datum(1, images.random(1, 64, 64))]
    expected = [*logprobs_of(other.backward(data)), other.take_gradient()]

    def submit(line, run, data):
        before, future = server.log().count(line), run.client.forward_backward(data, "cross_entropy")
        wait_for(lambda: server.log().count(line) > before, line)
        return future

    control.stall(WORKER, "calloc")
    with paused(server, WORKER):
        submit("replica 0 gets", first, random_data(1, [3]))
        failed = submit("is sent a spare command", costly, [image_datum(1, costly_image(images))])
        computed = submit("is asked to decline its spare", other, data)
    with pytest.raises(tinker.RequestFailedError, match=SHORT_OF_MEMORY):
        failed.result()
    logprobs = logprobs_of(computed.result())
    control.clear()
    assert "2 micro-batch(es) in 1 pass" in server.log()
    assert same_bits([*logprobs, other.take_gradient()], expected)


def test_it_fails_no_other_sample_in_its_step(troubled):
    """The other sample's image has more tokens."""
    server, control = troubled
    images, sampler, other = Images(server.model), Run(server).sampler(), run_of_key(server, "samples").sampler()
    text, prompt, futures = model_input([1]), model_input(images.random(1, 256, 256)), []
    expected = numbers_of(other.sample(prompt, 1, PARAMETERS).result())
    sampler.sample(text, 1, PARAMETERS).result()
    control.stall(WORKER, "calloc")
    with paused(server, WORKER):  # the first two fill a command and its spare, so the others begin together
        for client, input in [(sampler, text)] * 2 + [(other, prompt), (sampler, model_input(costly_image(images)))]:
            futures.append(client.sample(input, 1, PARAMETERS))
            wait_for(lambda: samples_in_progress(server) == len(futures), "the sample to be queued")
    assert numbers_of(futures[2].result()) == expected
    with pytest.raises(tinker.RequestFailedError, match=SHORT_OF_MEMORY):
        futures[3].result()
    control.clear()


def outcome(server, raw, kind, route, **how):
    """Returns a request's result, or None if memory ran out. It retries what the SDK would."""

    def post(route, **how):
        while True:
            assert server.process.poll() is None, server.log()
            with contextlib.suppress(httpx.TransportError):
                if (response := raw.post(route, **how)).status_code not in (408, 429, 500, 503):
                    return response

    if (response := post(route, **how)).status_code == 200:
        future = {"request_id": response.json()["request_id"]}
        response = post("retrieve_future", json=future, headers={"Accept": f"{PROTOBUF}, application/json"})
    if response.status_code == 410 or b"out of memory" in response.content:
        return None
    assert response.headers["content-type"] == PROTOBUF, response.text
    return raw.parse(response, kind)


@pytest.mark.timeout(300 if FAULTS == "20" else 0)
@pytest.mark.parametrize("stage_size", [1, 2])
def test_a_failed_allocation_fails_one_request_at_most(private, model, stage_size):
    """The cache keeps nothing here, so its size in the log would show an encoding that was never released."""
    options = ("--log-level", "debug", "--image-cache-memory", 0, *layout(1, stage_size))
    server, images = private(*options, model_folder=model("vision"), ranks=1 + stage_size), Images(model("vision"))
    control, png, jpeg = faults.inject(server), images.random(1, 37, 50), images.random(2, 90, 70, "jpeg")
    data, seq_ids = [image_datum(1, png, [2], jpeg), image_datum(2, [3], png)], itertools.count(1)
    body = {"prompt": data[0].model_input.model_dump(mode="json"), "sampling_params": {"max_tokens": 2, "seed": 1}}

    def ask(raw, run):
        message = training_message(run, next(seq_ids), data)
        message.forward_only = True
        how = {"content": message.SerializeToString(), "headers": {"Content-Type": PROTOBUF}}
        trained = outcome(server, raw, tinker.ForwardBackwardOutput, "forward_backward", **how)
        sampled = outcome(server, raw, tinker.SampleResponse, "asample", json=body | {"base_model": raw.model})
        return [trained and [each.tolist() for each in logprobs_of(trained)], sampled and numbers_of(sampled)]

    def cache_size():
        return sorted(re.findall(r"image cache holds (\d+)", server.log())[-stage_size:])

    with server, Raw(server) as raw:
        run = raw.create_run()
        expected, held = ask(raw, run), cache_size()
        assert None not in expected
        count = control.count("allocate tinkerd", lambda: ask(raw, run))
        tries = count if FAULTS == "all" else min(int(FAULTS), count)
        for countdown in random.Random(1).sample(range(1, count + 1), tries):
            control.arm(errno.ENOMEM, countdown, only="allocate tinkerd")
            results = ask(raw, run)
            control.clear()
            assert results.count(None) <= 1
            assert all(each in (None, right) for each, right in zip(results, expected, strict=True)), countdown
        print(f"of {count} allocations")
        assert (ask(raw, run), cache_size()) == (expected, held)
