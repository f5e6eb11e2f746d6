"""A client over plain HTTP and JSON, for a node that has no SDK."""

from __future__ import annotations

import itertools
import json
import urllib.error
import urllib.request
from http import HTTPStatus
from typing import Any

from benchmarks.workloads import LORA_RANK, Example

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
LEAST_LOGPROB = -1000  # the server's JSON has the lowest float in place of a NaN

Future = dict[str, str]


class CheckError(Exception):
    """The phase has failed, and the message says all that there is to say."""


def encode(**body: object) -> bytes:
    return json.dumps(body).encode()


def model_input(tokens: list[int]) -> dict[str, Any]:
    return {"chunks": [{"type": "encoded_text", "tokens": tokens}]}


def batch_input(examples: list[Example]) -> dict[str, Any]:
    data = []
    for example in examples:
        inputs = {name: {"data": values, "dtype": "float32"} for name, values in example.loss_inputs().items()}
        inputs["target_tokens"] = {"data": example.tokens[1:], "dtype": "int64"}
        data.append({"model_input": model_input(example.tokens[:-1]), "loss_fn_inputs": inputs})
    return {"data": data, "loss_fn": examples[0].loss}


def logprobs_of(result: Any) -> list[list[float]]:
    rows = [output["logprobs"]["data"] for output in result["loss_fn_outputs"]]
    if not all(LEAST_LOGPROB < each < 1 for row in rows for each in row):
        raise CheckError("the trainer gave logprobs that are not finite, or absurd")
    return rows


def sample_request(
    sampler: str,
    prompt: list[int],
    count: int,
    length: int,
    scores_prompt: bool = False,
    records: bool = False,
    **settings: float,
) -> bytes:
    return encode(
        sampling_session_id=sampler,
        prompt=model_input(prompt),
        num_samples=count,
        sampling_params={"max_tokens": length, "seed": 1, "stop": [], **settings},
        prompt_logprobs=scores_prompt,
        record_stability_info=records,
    )


class Session:
    def __init__(self, url: str, key: str, model: str) -> None:
        self.url, self.key, self.model, self.numbers = url, key, model, itertools.count(1)
        self.id = self.call("create_session", encode(tags=[]))["session_id"]

    def call(self, route: str, body: bytes | None = None) -> Any:
        headers = {"X-API-Key": self.key, "Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/api/v1/{route}", body, headers)
        while True:
            try:
                with DIRECT.open(request) as response:
                    return json.load(response)
            except urllib.error.HTTPError as error:
                if error.code != HTTPStatus.REQUEST_TIMEOUT:
                    raise CheckError(f"{route}: {error.read().decode()}") from None
            except OSError as error:
                raise CheckError(f"tinkerd does not answer: {error}") from None

    def wait(self, future: Future) -> Any:
        result = self.call("retrieve_future", encode(**future))
        if "error" in result:
            raise CheckError(f"a request has failed: {result['error']}")
        return result

    def base_sampler(self) -> str:
        body = encode(session_id=self.id, sampling_session_seq_id=next(self.numbers), base_model=self.model)
        return str(self.call("create_sampling_session", body)["sampling_session_id"])

    def finish(self) -> None:
        """A server that stops writes the runs of unfinished sessions to disk."""
        self.call(f"sessions/{self.id}/finish", encode())


class Run:
    def __init__(self, session: Session, rank: int = LORA_RANK, train_unembed: bool = True) -> None:
        self.session, self.numbers = session, itertools.count(1)
        lora = {"rank": rank, "seed": 1, "train_unembed": train_unembed}
        body = encode(
            session_id=session.id, model_seq_id=next(session.numbers), base_model=session.model, lora_config=lora
        )
        self.id = session.wait(session.call("create_model", body))["model_id"]

    def request(self, **body: object) -> bytes:
        """Requests must be sent in the order in which they were made."""
        return encode(model_id=self.id, seq_id=next(self.numbers), **body)

    def submit(self, route: str, **body: object) -> Future:
        return dict(self.session.call(route, self.request(**body)))

    def ask(self, route: str, **body: object) -> Any:
        return self.session.wait(self.submit(route, **body))

    def forward(self, examples: list[Example]) -> list[list[float]]:
        return logprobs_of(self.ask("forward", forward_input=batch_input(examples)))

    def backward(self, examples: list[Example]) -> list[list[float]]:
        return logprobs_of(self.ask("forward_backward", forward_backward_input=batch_input(examples)))

    def step(self, **adam: float) -> None:
        self.ask("optim_step", adam_params=adam)

    def train(self, examples: list[Example]) -> Run:
        """Takes one large step. Until B has moved, an adapter changes nothing and A has no gradient."""
        self.backward(examples)
        self.step(learning_rate=0.01)
        return self

    def sampler(self) -> str:
        result = self.ask("save_weights_for_sampler", sampling_session_seq_id=next(self.session.numbers))
        return str(result["sampling_session_id"])

    def export(self) -> bytes:
        """Returns the adapter as safetensors, under PEFT's names."""
        path = self.ask("save_weights_external", path=f"export-{next(self.session.numbers)}")["path"]
        run, checkpoint = path.removeprefix("tinker://").split("/", 1)
        urls = self.session.call(f"training_runs/{run}/checkpoints/{checkpoint}/external_weights_urls")["urls"]
        with DIRECT.open(urls["adapter_model.safetensors"]) as response:
            return bytes(response.read())
