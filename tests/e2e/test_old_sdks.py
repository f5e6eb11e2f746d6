"""Older SDKs, each in the environment that scripts/test made for it, get the same answers as the newest."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tinker

from support.data import datum
from support.runs import Run


@pytest.mark.parametrize("release", ["0.16", "0.25"])
def test_an_older_sdk_trains_resumes_samples_and_downloads(shared, release):
    server = shared()
    env = os.environ | {"TINKER_BASE_URL": server.url, "TINKER_API_KEY": server.key, "no_proxy": "127.0.0.1"}
    command = [
        f"{sys.prefix}-sdk-{release}/bin/python",
        "-I",
        Path(__file__).parent / "support/old_sdk_script.py",
        server.model,
    ]
    answers = json.loads(subprocess.check_output(command, env=env, timeout=120))

    run, data = Run(server), [datum([3, 1, 4, 1], [1, 4, 1, 5], weights=[0, 1, 1, 0.5])]
    assert answers["loss"] == run.backward(data).metrics["loss:sum"]
    run.step(learning_rate=0.01, eps=1e-12)
    assert answers["logprobs"] == answers["resumed"] == run.forward(data)[0].tolist()
    assert "lacks logprobs" in answers["error"]
    result = run.sampler().sample(data[0].model_input, 2, tinker.SamplingParams(max_tokens=3, seed=1), True, 2).result()
    assert answers["samples"] == [[each.tokens, each.logprobs, each.stop_reason] for each in result.sequences]
    assert [answers["prompt"], answers["top"]] == json.loads(
        json.dumps([result.prompt_logprobs, result.topk_prompt_logprobs])
    )
    assert answers["listed"] == ["sampler_weights/old", "weights/old"]
    assert "adapter_model.safetensors" in answers["archive"]
