"""One run, over plain HTTP and JSON, for a node that has no SDK."""

from __future__ import annotations

import itertools
import json
import urllib.error
import urllib.request
from http import HTTPStatus
from pathlib import Path
from typing import Any

from benchmarks.workloads import LORA_RANK, Example

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def model_input(tokens: list[int]) -> dict[str, Any]:
    return {"chunks": [{"type": "encoded_text", "tokens": tokens}]}


def datum(example: Example) -> dict[str, Any]:
    inputs = {name: {"data": values, "dtype": "float32"} for name, values in example.loss_inputs().items()}
    inputs["target_tokens"] = {"data": example.tokens[1:], "dtype": "int64"}
    return {"model_input": model_input(example.tokens[:-1]), "loss_fn_inputs": inputs}


class Client:
    def __init__(self, url: str, key: str, model: str) -> None:
        self.url, self.key, self.numbers = url, key, itertools.count(1)
        session = self.call("create_session", tags=[])["session_id"]
        lora = {"rank": LORA_RANK, "seed": 1, "train_unembed": False}
        self.run = self.result("create_model", session_id=session, model_seq_id=0, base_model=model, lora_config=lora)[
            "model_id"
        ]

    def call(self, route: str, **body: object) -> Any:
        headers = {"X-API-Key": self.key, "Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{self.url}/api/v1/{route}", json.dumps(body).encode() if body else None, headers
        )
        while True:
            try:
                return json.load(DIRECT.open(request))
            except urllib.error.HTTPError as error:
                if error.code != HTTPStatus.REQUEST_TIMEOUT:
                    raise RuntimeError(f"{route}: {error.read().decode()}") from None

    def result(self, route: str, **body: object) -> Any:
        result = self.call("retrieve_future", **self.call(route, **body))
        if "error" in result:
            raise RuntimeError(f"{route}: {result['error']}")
        return result

    def ask_run(self, route: str, **body: object) -> Any:
        return self.result(route, model_id=self.run, seq_id=next(self.numbers), **body)

    def backward(self, examples: list[Example]) -> list[list[float]]:
        """Returns each example's logprobs."""
        batch = {"data": [*map(datum, examples)], "loss_fn": examples[0].loss}
        outputs = self.ask_run("forward_backward", forward_backward_input=batch)["loss_fn_outputs"]
        return [output["logprobs"]["data"] for output in outputs]

    def step(self, **adam: float) -> None:
        self.ask_run("optim_step", adam_params=adam)

    def sample(self, prompt: list[int], count: int, length: int) -> Any:
        sampler = self.ask_run("save_weights_for_sampler", sampling_session_seq_id=next(self.numbers))[
            "sampling_session_id"
        ]
        settings = {"max_tokens": length, "seed": 1, "stop": []}
        return self.result(
            "asample",
            sampling_session_id=sampler,
            prompt=model_input(prompt),
            num_samples=count,
            sampling_params=settings,
        )["sequences"]

    def export(self, folder: Path) -> Path:
        """As a PEFT adapter."""
        run, checkpoint = (
            self.ask_run("save_weights_external", path=folder.name)["path"].removeprefix("tinker://").split("/", 1)
        )
        folder.mkdir()
        for name, url in self.call(f"training_runs/{run}/checkpoints/{checkpoint}/external_weights_urls")[
            "urls"
        ].items():
            (folder / name).write_bytes(DIRECT.open(url).read())
        return folder
