"""Fails one allocation of a chat request at a time. The reply must be the undisturbed one, or say that memory ran out.

TINKERD_FAULTS says how many allocations are tried, as in test_fault_sweep.py.
"""

import errno
import os
import random

import httpx
import pytest

from support import faults
from support.chat_api import (
    ANTHROPIC_TOOLS,
    OPENAI_TOOLS,
    events_of,
    http_client,
    image_block,
    image_url,
    text_part,
    user,
    write_qwen_like_model,
    write_vision_chat_model,
)
from support.images import file_of, random_picture
from support.runs import Run
from support.waiting import wait_for

FAULTS = os.environ.get("TINKERD_FAULTS", "10")
CALL = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Rome"}'}}
HISTORY = [
    *user("Rain?"),
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "No"},
]
REQUESTS = {
    "chat/completions": {"messages": HISTORY, "tools": OPENAI_TOOLS, "n": 2, "logprobs": True, "stop": "ab"},
    "completions": {"prompt": ["é a", [5]], "echo": True, "logprobs": 1, "frequency_penalty": 1},
    "messages": {"messages": user("Rain?"), "tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "any"}, "stream": True},
}
PNG, JPEG = (file_of(random_picture(1, 20, 30), format) for format in ("png", "jpeg"))
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [text_part("No"), image_block(JPEG, "image/jpeg")]}
REQUESTS_WITH_IMAGES = {
    "chat/completions": {"messages": user([text_part("Rain?"), image_url(PNG), text_part("!")]), "logprobs": True},
    "messages": {"messages": user([image_block(PNG), RESULT]), "thinking": {"type": "disabled"}, "stream": True},
}


def ask_everything(server, model, requests):
    """Returns what each reply says, or None where it has failed for lack of memory."""
    said = []
    with http_client(server) as client:
        for route, fields in requests.items():
            try:
                response = client.post(route, json={"model": model, "max_tokens": 3, "seed": 1} | fields)
            except httpx.TransportError:  # a whole response that has begun can only be cut short
                said.append(None)
                continue
            if "out of memory" in response.text:
                said.append(None)
            elif route == "messages":
                said.append(
                    "".join(event["delta"].get("text", "") for event in events_of(response) if "delta" in event)
                )
                assert response.text.endswith('{"type":"message_stop"}\n\n')
            else:
                said.append(response.json()["choices"])
    return said


@pytest.mark.timeout(300 if FAULTS == "10" else 0)
@pytest.mark.parametrize("reads_files", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("has_images", [False, pytest.param(True, marks=pytest.mark.long)], ids=["text", "images"])
def test_a_failed_allocation_fails_one_request_at_most(private, tmp_path, reads_files, has_images):
    (write_vision_chat_model if has_images else write_qwen_like_model)(tmp_path / "model")
    requests = REQUESTS_WITH_IMAGES if has_images else REQUESTS
    server = private(model_folder=tmp_path / "model", starter="alone")
    control = faults.inject(server)
    model = Run(server.start()).train(1).client.save_weights_for_sampler("named").result().path
    expected = ask_everything(server, model, requests)
    assert None not in expected

    def prepare():
        if reads_files:
            server.kill()
            server.start()

    prepare()
    count = control.count("allocate tinkerd", lambda: ask_everything(server, model, requests))
    for countdown in random.Random(1).sample(
        range(1, count + 1), count if FAULTS == "all" else min(int(FAULTS), count)
    ):
        prepare()
        control.arm(errno.ENOMEM, countdown, only="allocate tinkerd")
        said = ask_everything(server, model, requests)
        control.clear()
        assert said.count(None) <= 1
        assert all(each in (None, right) for each, right in zip(said, expected, strict=True)), countdown
    print(f"of {count} allocations")
    assert ask_everything(server, model, requests) == expected
    wait_for(lambda: server.status()["tenants"][0]["queued_samples"] == 0, "the samples to end")
    assert server.stop() == 0
