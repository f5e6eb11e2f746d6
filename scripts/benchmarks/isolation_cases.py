"""What the heavy key of the isolation benchmark does. A case prepares its work, and returns the actions that are then
repeated side by side for as long as the quiet key is measured."""

from __future__ import annotations

import contextlib
import itertools
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import httpx
import tinker
import zstandard
from tinker.proto import request_conv

from benchmarks.client import as_datum
from benchmarks.workloads import LORA_RANK, NEW_TOKENS, PROMPT_TOKENS, Example
from lib.plain_http import PROTOBUF, begin_poll, begin_request, sample_body
from lib.server import Server

VOCABULARY = 4096
MIB = 2**20

Json = dict[str, Any]
Actions = list[Callable[[], object]]


class HeavyKey(httpx.Client):
    """Speaks plain HTTP, so that it takes little of the processor and can do what the SDK would not."""

    def __init__(self, server: Server) -> None:
        self.server, self.key = server, server.add_key("heavy")
        super().__init__(base_url=f"{server.url}/api/v1/", headers={"X-API-Key": self.key}, timeout=60, trust_env=False)
        self.done = threading.Event()
        self.random = random.Random(0)
        self.seq_ids = itertools.count(1)
        self.session = self.call("create_session")["session_id"]

    def call(self, route: str, **body: Any) -> Json:
        answer: Json = self.post(route, json=body).raise_for_status().json()
        return answer

    def read(self, future: Json, accept: str = PROTOBUF) -> httpx.Response:
        """Waits for a result. Only one in JSON is kept."""
        while True:
            body, headers = {"request_id": future["request_id"]}, {"Accept": accept}
            with self.stream("POST", "retrieve_future", json=body, headers=headers) as response:
                if response.status_code in (408, 429):
                    self.done.wait(0.1)
                    continue
                if response.raise_for_status().headers["content-type"] == accept:
                    for _ in response.iter_raw():
                        pass
                else:
                    response.read()
                return response

    def finish(self, *futures: Json) -> None:
        for future in futures:
            response = self.read(future)
            if response.headers["content-type"] != PROTOBUF and "error" in response.json():
                raise RuntimeError(response.json()["error"])

    def tokens(self, count: int) -> list[int]:
        return self.random.choices(range(VOCABULARY), k=count)

    def sample(self, prompt: list[int], max_tokens: int = 1, **fields: Any) -> Json:
        return self.call("asample", **sample_body(prompt, max_tokens, base_model=self.server.model, **fields))

    def top_k(self, prompt: list[int], **fields: Any) -> Json:
        return self.sample(prompt, prompt_logprobs=True, topk_prompt_logprobs=1024, **fields)

    def create_run(self, rank: int, session: str | None = None) -> str:
        lora = {"rank": rank, "train_unembed": False}
        where = {"session_id": session or self.session, "model_seq_id": next(self.seq_ids)}
        future = self.call("create_model", base_model=self.server.model, lora_config=lora, **where)
        return str(self.read(future).json()["model_id"])

    def ask_run(self, route: str, run: str, **body: Any) -> Json:
        return self.call(route, model_id=run, seq_id=next(self.seq_ids), **body)

    def train(self, body: bytes) -> Json:
        answer: Json = self.post("forward_backward", content=body, headers={"Content-Type": PROTOBUF}).json()
        return answer

    def samplers(self, rank: int, count: int) -> list[str]:
        """Returns samplers of one checkpoint, whose run has ended."""
        session = self.call("create_session")["session_id"]
        saved = self.ask_run("save_weights_for_sampler", self.create_run(rank, session), path="weights")
        new = {"session_id": self.session, "model_path": self.read(saved).json()["path"]}
        self.call(f"sessions/{session}/finish")
        return [
            self.call("create_sampling_session", sampling_session_seq_id=index, **new)["sampling_session_id"]
            for index in range(count)
        ]


def training_body(run: str, data: list[tinker.Datum]) -> bytes:
    """It has no seq_id, so it can be sent again and again."""
    batch = tinker.types.ForwardBackwardInput(data=data, loss_fn="cross_entropy", loss_fn_config=None)
    request = tinker.types.ForwardBackwardRequest(forward_backward_input=batch, model_id=run, seq_id=0)
    return bytes(request_conv.forward_backward_request_to_proto(request).SerializeToString())


def sparse(width: int, value: float, dtype: Any) -> tinker.TensorData:
    """A row with one entry, in its last column."""
    return tinker.TensorData(
        data=[value], dtype=dtype, shape=[1, width], sparse_crow_indices=[0, 1], sparse_col_indices=[width - 1]
    )


def expect_refusal(response: httpx.Response) -> None:
    if response.status_code != 400:
        raise RuntimeError(f"expected a refusal, and got {response.status_code}: {response.text[:200]}")


def ordinary(key: HeavyKey) -> Actions:
    """steps on 8 sequences of 256 tokens, and 16 samples at a time"""
    run, (sampler,) = key.create_run(LORA_RANK), key.samplers(LORA_RANK, 1)
    body = training_body(run, [as_datum(Example(key.tokens(257))) for _ in range(8)])

    def sample() -> Json:
        return key.sample(key.tokens(PROMPT_TOKENS), NEW_TOKENS, sampling_session_id=sampler)

    return [
        lambda: key.finish(key.train(body), key.ask_run("optim_step", run, adam_params={})),
        lambda: key.finish(*[sample() for _ in range(16)]),
    ]


def long_prompt(key: HeavyKey) -> Actions:
    """scores 32,768 tokens, beside sparse targets of shape [1, 2^23]"""
    targets = {"data": [1], "dtype": "int64", "shape": [1, 2**23]}
    targets |= {"sparse_crow_indices": [0, 1], "sparse_col_indices": [2**23 - 1]}
    return [
        lambda: key.finish(key.sample(key.tokens(32768), prompt_logprobs=True)),
        lambda: key.finish(key.sample(key.tokens(2), target_prompt_logprobs=targets)),
    ]


def large_results(key: HeavyKey) -> Actions:
    """17 cached prompts of 16,384 tokens with the top 1,024"""
    prompt = key.tokens(16384)
    key.finish(key.sample(prompt))
    return [lambda: key.finish(*[key.top_k(prompt, prompt_logprobs_last_n=1) for _ in range(17)])]


def stalled_uploads(key: HeavyKey) -> Actions:
    """two uploads that send a byte a second, and 60 that hang up"""

    def begin(size: int, start: bytes) -> Any:
        return begin_request(key.server.url, key.key, "forward_backward", size, start)

    def trickle() -> None:
        with begin(64 * MIB, b"x") as connection, contextlib.suppress(ConnectionError):  # the server may close it
            while not key.done.wait(1):
                connection.send(b"x")

    def hang_up() -> None:
        for connection in [begin(5_000_000, bytes(20_000)) for _ in range(60)]:
            connection.close()
        key.done.wait(0.5)

    return [trickle, trickle, hang_up]


def json_bomb(key: HeavyKey) -> Actions:
    """zstd that expands to 20 MiB of {},"""
    body = zstandard.compress(b'{"a": [' + b"{}," * (20 * MIB // 3) + b"0]}")
    return [lambda: expect_refusal(key.post("forward_backward", content=body, headers={"Content-Encoding": "zstd"}))]


def sparse_datum(key: HeavyKey) -> Actions:
    """a datum of shape [1, 20,000,000] with one entry"""
    inputs = {"target_tokens": sparse(20_000_000, 7, "int64"), "weights": sparse(20_000_000, 1.0, "float32")}
    body = training_body(
        key.create_run(1), [tinker.Datum(model_input=tinker.ModelInput.from_ints([1]), loss_fn_inputs=inputs)]
    )
    return [lambda: key.read(key.train(body))]


def unread_results(key: HeavyKey) -> Actions:
    """80 samples with top-k tables of 8 MiB, read only after 5 s"""

    def submit_and_wait() -> None:
        futures = [key.top_k(key.tokens(1024)) for _ in range(80)]
        key.done.wait(5)
        key.finish(*reversed(futures))

    return [submit_and_wait]


def repeated_polls(key: HeavyKey) -> Actions:
    """100 stalled polls of one large result, and two that read it"""
    future = key.top_k(key.tokens(1024))
    key.finish(future)

    def stall() -> None:
        with contextlib.ExitStack() as connections:
            for _ in range(100):
                connections.enter_context(begin_poll(key.server.url, key.key, future))
            key.done.wait(2)

    return [stall, lambda: key.read(future), lambda: key.read(future, "application/json")]


def many_samplers(key: HeavyKey) -> Actions:
    """24 samplers of 6 MiB at once"""
    samplers = key.samplers(80, 24)
    return [
        lambda: key.finish(*[key.sample(key.tokens(16), NEW_TOKENS, sampling_session_id=each) for each in samplers])
    ]


def prefill(key: HeavyKey) -> Actions:
    """60 prompts of 4,000 tokens"""
    return [lambda: key.finish(*[key.sample(key.tokens(4000)) for _ in range(60)])]


def abandoned_samples(key: HeavyKey) -> Actions:
    """queues 288,000 tokens of samples, and is revoked after 3 s"""

    def queue_and_die() -> None:
        for _ in range(60):
            key.sample(key.tokens(16), 300, num_samples=16)
        key.done.wait(3)
        key.server.ask("key", "revoke", "heavy")
        key.headers["X-API-Key"] = key.server.add_key("heavy")

    return [queue_and_die]


def checkpoints(key: HeavyKey) -> Actions:
    """saves named checkpoints, after the first 3,000"""
    run, names = key.create_run(1), map(str, itertools.count())

    def save(count: int) -> Iterator[Json]:
        return (key.ask_run("save_weights_for_sampler", run, path=next(names)) for _ in range(count))

    key.finish(list(save(3000))[-1])
    return [lambda: key.finish(*save(100))]


def deep_metadata(key: HeavyKey) -> Actions:
    """sessions with metadata nested 2,040 deep, and their list"""
    body = b'{"user_metadata": ' + b'{"a":' * 2040 + b"1" + b"}" * 2041
    return [lambda: (key.post("create_session", content=body), key.get("sessions").raise_for_status())]


CASES: dict[str, Callable[[HeavyKey], Actions]] = {
    case.__name__.replace("_", "-"): case
    for case in (
        long_prompt,
        large_results,
        stalled_uploads,
        json_bomb,
        sparse_datum,
        unread_results,
        repeated_polls,
        many_samplers,
        prefill,
        abandoned_samples,
        checkpoints,
        deep_metadata,
    )
}
