"""Requests whose sizes lie at the edges of the limits in docs/api.md. Everything else about them is drawn at random.

Each function marked @edge sends one request of a given size and checks the answer, or raises RefusedError.
"""

import base64
import contextlib
import itertools
import json
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import zstandard
from tinker import types

from support.chat_api import events_of
from support.data import LOSSES, logprobs_of
from support.image_files import chunk, png_start
from support.raw import PROTOBUF, Raw, training_message

MIB = 2**20
VOCABULARY = 1100  # more than a table of logprobs is wide
SHORT_CONTEXT, LONG_CONTEXT = 300, 32_800  # the longer one lets num_samples times max_tokens reach its limit
SOON = list(range(256))  # as stop tokens, these end a completion after a few tokens


class RefusedError(Exception):
    pass


class Client(Raw):
    """One session with a run. `rng` is replaced before each request."""

    def __init__(self, server, key, context):
        super().__init__(server, key)
        self.server, self.timeout = server, 600
        self.context, self.rng, self.numbers = context, np.random.default_rng(0), itertools.count(1)
        self.session = self.ask("create_session", tags=[])["session_id"]
        self.run = self.new_run(3)
        self.sampler = self.new_sampler(self.run)

    def exchange(self, method, route, **how):
        while (response := self.request(method, route, **how)).status_code in (408, 429):
            time.sleep(0.05)
        if response.status_code in (400, 404):
            raise RefusedError(response.json().get("detail") or response.json()["error"]["message"])
        assert response.status_code == 200, response.text
        return response

    def ask(self, route, **body):
        return self.exchange("POST", route, json=body).json()

    def outcome(self, future, kind=types.ForwardBackwardOutput):
        result = self.result(future, kind)
        if isinstance(result, dict) and "error" in result:
            raise RefusedError(result["error"])
        return result

    def of_run(self, route, run=None, **body):
        return self.outcome(self.ask(route, model_id=run or self.run, seq_id=next(self.numbers), **body))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def tokens(self, *shape):
        return self.rng.integers(0, VOCABULARY, shape)

    def new_run(self, rank, **more):
        trained = self.pick(*[each for each in itertools.product([False, True], repeat=3) if any(each)])
        lora = {"rank": rank, **dict(zip(("train_attn", "train_mlp", "train_unembed"), trained, strict=True))}
        body = {"session_id": self.session, "model_seq_id": next(self.numbers), "base_model": self.model}
        return self.outcome(self.ask("create_model", **body, lora_config=lora | {"seed": 1}, **more))["model_id"]

    def new_sampler(self, run):
        saved = self.of_run("save_weights_for_sampler", run, sampling_session_seq_id=next(self.numbers))
        return saved["sampling_session_id"]

    def datum(self, length, loss="cross_entropy", width=None, tokens=None):
        shape = (length, width) if width is not None else (length,)
        names = ["weights"] if loss == "cross_entropy" else ["logprobs", "advantages", "sequence_ratio_mask"]
        values = {
            "weights": lambda: self.rng.normal(size=shape),
            "logprobs": lambda: self.rng.normal(-np.log(VOCABULARY), 0.5, shape),
            "advantages": lambda: self.rng.normal(size=shape) * (self.rng.random(shape) > 0.3),
            "sequence_ratio_mask": lambda: self.rng.random(shape) > 0.2,
        }
        inputs = {name: types.TensorData.from_numpy(values[name]().astype(np.float32)) for name in names}
        inputs["target_tokens"] = types.TensorData.from_numpy(self.tokens(*shape))
        tokens = self.tokens(length).tolist() if tokens is None else tokens
        return types.Datum(model_input=types.ModelInput.from_ints(tokens), loss_fn_inputs=inputs)

    def sparse_datum(self, length, width, entries):
        """Has that many entries at the start of its last row."""
        layout = {
            "shape": [length, width],
            "sparse_crow_indices": [0] * length + [entries],
            "sparse_col_indices": list(range(entries)),
        }
        inputs = {
            "target_tokens": types.TensorData(data=self.tokens(entries).tolist(), dtype="int64", **layout),
            "weights": types.TensorData(data=self.rng.normal(size=entries).tolist(), dtype="float32", **layout),
        }
        return types.Datum(model_input=types.ModelInput.from_ints(self.tokens(length).tolist()), loss_fn_inputs=inputs)

    def learn(self, data, loss="cross_entropy", copies=1, run=None, padded_to=0):
        """Trains on the data, repeated, or only runs it forward. Checks that every target gets a logprob."""
        message = training_message(run or self.run, next(self.numbers), data)
        message.data.extend(list(message.data) * (copies - 1))
        message.loss_fn, message.forward_only = loss, self.pick(False, False, True)
        body, headers = message.SerializeToString(), {"Content-Type": PROTOBUF}
        body += unknown_field(padded_to - len(body)) if padded_to else b""
        if self.pick(False, True) and padded_to:
            body, headers = zstandard.compress(body, 1), headers | {"Content-Encoding": "zstd"}
        logprobs = logprobs_of(
            self.outcome(self.exchange("POST", "forward_backward", content=body, headers=headers).json())
        )
        assert [list(each.shape) for each in logprobs] == [
            list(each.loss_fn_inputs["target_tokens"].shape) for each in data
        ] * copies
        assert np.all(np.concatenate(logprobs, None) <= 0)
        adam = {"learning_rate": self.pick(0, 1e-4), "grad_clip_norm": self.pick(0, 1e-3), "beta1": self.pick(0, 0.9)}
        assert np.isfinite(self.of_run("optim_step", run, adam_params=adam)["metrics"]["unclipped_grad_l2:mean"])

    def sample(self, prompt=3, count=1, max_tokens=2, stop=None, sampler=None, penalties=None, images=(), **more):
        """`prompt` is its tokens, or their number. The PNG files in `images` follow them."""
        prompt = self.tokens(prompt).tolist() if isinstance(prompt, int) else prompt
        parameters = {"max_tokens": max_tokens, "stop": stop, "seed": self.pick(0, 2**63, 2**64 - 1)}
        parameters |= penalties or {}
        if stop is not SOON:
            parameters |= {
                "temperature": self.pick(0, 1e-30, 1, 1e30),
                "top_k": self.pick(-1, 1, VOCABULARY, 2**31 - 1),
                "top_p": self.pick(1e-300, 0.5, 1),
            }
        source = self.pick({"sampling_session_id": self.sampler}, {"base_model": self.model})
        chunks = [{"tokens": prompt}, *({"data": base64.b64encode(each).decode(), "format": "png"} for each in images)]
        body = {"prompt": {"chunks": chunks}, "num_samples": count, "sampling_params": parameters}
        future = self.ask("asample", **({"sampling_session_id": sampler} if sampler else source), **body, **more)
        result = self.outcome({"request_id": future["request_id"]}, types.SampleResponse)
        assert len(result.sequences) == count
        assert all(1 <= len(each.tokens) <= max_tokens and max(each.logprobs) <= 0 for each in result.sequences)
        return result

    def complete(self, prompt, **fields):
        """Asks OpenAI's /completions, and checks that each choice ends."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": self.pick(0, 1, 2), "echo": self.pick(False, True)}
        body |= {"stream": self.pick(False, True), "logprobs": self.pick(None, 0, 2), "return_token_ids": True} | fields
        response = self.exchange("POST", f"{self.server.url}/v1/completions", json=body)
        parts = events_of(response) if body["stream"] else [response.json()]
        ended = sorted(choice["index"] for part in parts for choice in part["choices"] if choice["finish_reason"])
        assert ended == list(range(len(prompt) * body.get("n", 1)))

    def table(self, counts):
        """Returns a target_prompt_logprobs with that many tokens in each row, as a dense or a sparse tensor."""
        tensor = {"data": self.tokens(sum(counts)).tolist(), "dtype": "int64", "shape": [len(counts), max(counts)]}
        if self.pick(False, True) and len(set(counts)) == 1:
            return tensor
        return tensor | {
            "shape": [len(counts), self.pick(max(counts), 2**23, 2**31 - 1)],
            "sparse_crow_indices": [0, *itertools.accumulate(counts)],
            "sparse_col_indices": [column for count in counts for column in range(count)],
        }

    def list_everything(self):
        for route in ("sessions", f"sessions/{self.session}", "training_runs", "checkpoints"):
            self.exchange("GET", route).json()


def unknown_field(size):
    """Returns protobuf of exactly that many bytes, which a parser skips: field 15, with a length of four bytes."""
    length = size - 5
    return bytes([15 << 3 | 2, *((length >> shift) & 127 | 128 * (shift < 21) for shift in (0, 7, 14, 21))]) + bytes(
        length
    )


@dataclass
class Edge:
    send: Callable
    limit: int | Callable  # or a function of the context length
    refusal: str  # matches the error for a size above the limit
    empty: str | None  # matches the error for a size of 0, if that is refused
    smallest: int  # smaller sizes cannot be sent
    heavy: bool  # near the limit, an answer takes long or much memory
    only_long: bool  # it is sent only to the server with LONG_CONTEXT, which CI leaves out
    has_images: bool  # it is sent only to a server that takes them

    def sizes(self, context, with_heavy):
        """Yields each size with the error that it must get, or None."""
        limit = self.limit(context) if callable(self.limit) else self.limit
        near = [limit - 1, limit] if with_heavy or not self.heavy else []
        for size in [0, 1, *near, limit + 1] if context == LONG_CONTEXT or not self.only_long else []:
            if size >= self.smallest:
                yield size, self.refusal if size > limit else None if size else self.empty


EDGES = []


def edge(limit, refusal, empty=None, smallest=0, heavy=False, only_long=False, has_images=False):
    return lambda send: EDGES.append(Edge(send, limit, refusal, empty, smallest, heavy, only_long, has_images))


@edge(65_536, "65536 datums at most", empty="has no data", heavy=True)
def datums(client, size):
    loss = client.pick(*LOSSES)
    client.learn([client.datum(client.pick(1, 9), loss)][:size], loss, copies=max(size, 1))


@edge(lambda context: context, "more than the context length", empty="model_input is empty")
def sequence_length(client, size):
    """The second datum shares all but the last token, if there is more than one."""
    for loss in LOSSES if size <= SHORT_CONTEXT + 1 else [client.pick(*LOSSES)]:
        tokens = client.tokens(size).tolist()
        client.learn([client.datum(size, loss, tokens=each) for each in (tokens, [*tokens[:-1], 0][:size])], loss)


@edge(VOCABULARY - 1, "outside the vocabulary")
def token_in_training(client, size):
    client.learn([client.datum(2, tokens=[size, size])])


@edge(VOCABULARY - 1, "outside the vocabulary")
def token_in_sampling(client, size):
    client.sample([size, size], stop=[size], prompt_logprobs=True)


@edge(2**22, "4194304 targets at most", empty="its shape must be", heavy=True)
def targets_of_a_datum(client, size):
    client.learn(
        [client.datum(1, width=size)] if client.pick(True, False) else [client.sparse_datum(1, size, size // 64)]
    )


@edge(2**20 + 3 * 128, "too sparse for its shape", smallest=1, heavy=True)
def cells_of_a_sparse_datum(client, size):
    client.learn([client.sparse_datum(1, size, 1)])


@edge(2**25, "67108864 values at most", smallest=2, heavy=True)
def targets_of_a_request(client, size):
    """With their weights, they are twice as many values."""
    widths = [2**20] * (size // 2**20) + [size % 2**20] * (size % 2**20 > 0)
    client.learn([client.sparse_datum(1, width, -(-width // 128)) for width in widths])


@edge(64 * MIB, "larger than 64", smallest=2)
def large_body(client, size):
    client.learn([client.datum(2)], padded_to=size)


@edge(MIB, "larger than 1", smallest=2)
def small_body(client, size):
    body = json.dumps({"tags": [], "user_metadata": {"note": "é" * 1000}}, ensure_ascii=False).encode().ljust(size)
    client.exchange("POST", "create_session", content=body, headers={"Content-Type": "application/json"})
    client.list_everything()


@edge(900, "nested", smallest=2)
def nesting(client, size):
    metadata = {}
    for _ in range(size - 2):  # the body and the innermost object are levels too
        metadata = {"in": metadata}
    client.ask("create_session", tags=[], user_metadata=metadata)
    client.of_run("save_weights", client.new_run(1, user_metadata=metadata), path="deep", user_metadata=metadata)
    client.list_everything()


@edge(2**20 - 1024, "1.0 MiB", smallest=2)
def metadata_size(client, size):
    """The rest of the body counts towards the limit too. Here 1,024 more bytes stand for one."""
    metadata = {"m": "x" * (size + 1024 * (size > 2**20 - 1024))}
    client.of_run("save_weights", client.new_run(1, user_metadata=metadata), path="large", user_metadata=metadata)
    client.list_everything()


@edge(1024, "1024 bytes at most", smallest=1)
def project(client, size):
    client.exchange("PUT", f"sessions/{client.session}/project", json={"project_id": "p" * size})
    assert client.session in client.exchange("POST", "sessions/search", json={"project_ids": ["p" * size]}).text


@edge(256, "256 bytes at most", smallest=1)
def searched_name(client, size):
    client.ask("sessions/search", display_name=client.pick("a", "%", "_") * size)


@edge(5_590_000, "too many values", smallest=2, heavy=True)
def numbers_in_json(client, size):
    """The limit is on the memory of the whole body, and so only about this many. Here 10,000 more stand for one."""
    client.sample(ignored=[0] * (size + 10_000 * (size > 5_590_000)))


def fill(client, size, limit, held, add):
    """Has a new key, which starts with `held` things of some kind, add more until it has `size`."""
    key = client.server.add_key(f"filler-{client.session}-{next(client.numbers)}")
    with contextlib.closing(Client(client.server, key, client.context)) as filler:
        for count in range(held + 1, size + 1):
            try:
                add(filler)
            except RefusedError as error:
                assert count > limit, f"number {count} was refused: {error}"
                filler.ask(f"sessions/{filler.session}/finish")
                raise


def counted(name, limit, refusal, held, add, only_long=True):
    """Declares a limit on how many things a key has. On the way to one too many, it passes all smaller numbers."""

    def send(client, size):
        fill(client, size, limit, held, add)

    send.__name__ = name
    edge(limit, refusal, smallest=limit + 1, only_long=only_long)(send)


def start_upload(client):
    client.ask("external_weights_upload_start", base_model=client.model, lora_config={"rank": 1})


def add_sampler(client):
    body = {"session_id": client.session, "sampling_session_seq_id": next(client.numbers), "base_model": client.model}
    client.ask("create_sampling_session", **body)


counted("uploads", 64, "started 64 uploads", 0, start_upload, only_long=False)
counted("sessions", 16_384, "16384 open sessions at most", 1, lambda client: client.ask("create_session"))
counted("runs", 4096, "4096 runs at most", 1, lambda client: client.new_run(1))
counted("samplers", 32_768, "32768 samplers at most", 1, add_sampler)


@edge(1024, "rank must be .* 1 to 1024", empty="rank must be .* 1 to 1024")
def lora_rank(client, size):
    run = client.new_run(size)
    client.learn([client.datum(17)], run=run)
    path = client.of_run("save_weights", run, path="state")["path"]
    client.of_run("load_weights", run, path=path, optimizer=client.pick(False, True))
    client.sample(sampler=client.new_sampler(run))


def save(client, **body):
    route = client.pick("save_weights", "save_weights_for_sampler", "save_weights_external")
    path = client.of_run(route, client.new_run(1), **body)["path"]
    assert path.endswith(f"/{body['path']}")
    client.list_everything()


@edge(255, "name must have 1 to 255 bytes", empty="name must have 1 to 255 bytes")
def checkpoint_name(client, size):
    save(client, path=client.pick("n" * size, "é" * (size // 2) + "e" * (size % 2)))


@edge(100 * 365 * 24 * 3600, "ttl_seconds must be", empty="ttl_seconds must be")
def time_to_live(client, size):
    save(client, path="mortal", ttl_seconds=size)


@edge(32, "keeps the 32 that were used last", smallest=1, heavy=True)
def ephemeral_samplers(client, size):
    """One too many is dropped in the background."""
    run = client.new_run(1)
    first, *_ = [client.new_sampler(run) for _ in range(size)]
    for _ in range(1000 if size > 32 else 0):
        client.exchange("GET", f"samplers/{first}")
        time.sleep(0.02)
    client.sample(sampler=first)


@edge(lambda context: context, "more than the context length", empty="the prompt is empty")
def prompt_length(client, size):
    result = client.sample(size, client.pick(1, 3), 1, prompt_logprobs=True, topk_prompt_logprobs=client.pick(0, 2))
    assert len(result.prompt_logprobs) == size


@edge(lambda context: context - 250, "exceed the context length", empty="max_tokens must be")
def max_tokens(client, size):
    to_the_end = size < SHORT_CONTEXT
    (completion,) = client.sample(250, 1, size, stop=[] if to_the_end else SOON).sequences
    assert len(completion.tokens) == size or not to_the_end


@edge(4096, "num_samples must be", empty="num_samples must be")
def num_samples(client, size):
    client.sample(client.pick(1, 32, 33), size, client.pick(1, 2))


@edge(2**27, "num_samples times max_tokens", smallest=2, only_long=True)
def tokens_of_a_sample(client, size):
    """These are the nearest products to the limit with 4,096 completions."""
    client.sample(1, 4096, 2**15 + size - 2**27, stop=SOON)


@edge(VOCABULARY, "outside the vocabulary")
def logit_biases(client, size):
    penalties = {"repetition_penalty": client.pick(1e-300, 1, 1e300), "frequency_penalty": client.pick(-2, 0, 2)}
    biases = {token: client.pick(-100, 0.5, 100) for token in range(size)}
    client.sample(count=2, max_tokens=5, penalties=penalties | {"logit_bias": biases, "min_p": client.pick(0, 1)})


@edge(256, "up to 256 strings or token ids")
def stops(client, size):
    client.sample(max_tokens=5, stop=client.tokens(size).tolist())
    client.sample(max_tokens=5, stop=[f"e{index}" for index in range(size)])


@edge(1024, "longer than 1024 bytes", empty="is empty")
def stop_string(client, size):
    client.sample(max_tokens=5, stop=client.pick("e" * size, ["a", "e" * size]))


@edge(1024, "topk_prompt_logprobs must be")
def top_of_the_prompt(client, size):
    result = client.sample(34, topk_prompt_logprobs=size, prompt_logprobs=True)
    assert size == 0 or result.topk_prompt_logprobs_np.logprobs.shape == (34, size)


@edge(1024, "topk_sample_logprobs must be")
def top_of_the_completions(client, size):
    client.sample(count=3, topk_sample_logprobs=size)


@edge(1024, "prompt_alt_tokens_k must be")
def alternatives(client, size):
    client.sample(2, prompt_alt_tokens_k=size)


@edge(1024, "a row may name 1024 at most", smallest=1)
def targets_of_the_prompt(client, size):
    for counts in ([size] * 2, [0, size, 1]):
        assert client.sample(len(counts) + 1, target_prompt_logprobs=client.table(counts)).target_prompt_logprobs


@edge(2**24, "16777216 cells in all", smallest=2)
def cells_that_a_sample_may_fill(client, size):
    """The completions could fill 2^24 - 1024 cells, but stop early."""
    table = client.table([1000, size - (2**24 - 1024) - 1000])
    client.sample(3, 129, 127, stop=SOON, topk_sample_logprobs=1024, target_prompt_logprobs=table)


@edge(2**14, "16777216 cells in all", smallest=2, heavy=True, only_long=True)
def full_rows_of_the_prompt(client, size):
    result = client.sample(size, max_tokens=1, prompt_logprobs=True, topk_prompt_logprobs=1024)
    assert result.topk_prompt_logprobs_np.logprobs.shape == (size, 1024)


@edge(2048, "2048 prompts at most", empty="prompt is empty")
def prompts_of_a_completion(client, size):
    client.complete([client.pick("é", [1])] * size)


@edge(lambda context: context, "maximum context length", empty="prompt is empty")
def length_of_a_completions_prompt(client, size):
    client.complete([client.pick("#" * size, client.tokens(size).tolist())], n=2)


@edge(1024, "logprobs must be")
def logprobs_of_a_completion(client, size):
    client.complete([[1, 2, 3]], logprobs=size)


@edge(4096, "n must be", empty="n must be")
def choices_of_a_completion(client, size):
    client.complete([[1, 2]], n=size)


def black_png(width, height, suffix=b""):
    """Has one bit for each pixel. A suffix makes it another file."""
    rows = zlib.compress(bytes((1 + (width + 7) // 8) * height), 1)
    return png_start(height, width, color=0, depth=1) + chunk(b"IDAT", rows) + chunk(b"IEND") + suffix


@edge(2**26, "limit of 67108864 pixels", empty="corrupt|empty", heavy=True, has_images=True)
def pixels_of_an_image(client, size):
    width = {2**26 - 1: 8191, 2**26: 8192, 2**26 + 1: 8321}.get(size, 1)  # these divide their sizes
    client.sample(images=[black_png(width, size // width)])


@edge(2**20, "limit of 1048576 on a side", smallest=2, heavy=True, has_images=True)
def side_of_an_image(client, size):
    for sides in ((size, 1), (1, size)):
        client.sample(images=[black_png(*sides)])


@edge(lambda context: context, "more than the context length", smallest=1, has_images=True)
def images_of_a_prompt(client, size):
    """Each takes one token."""
    files = [black_png(1, 1, b"%d" % client.rng.integers(size)) for _ in range(size)]
    assert len(client.sample(0, 2, 1, images=files, prompt_logprobs=True).prompt_logprobs) == size


@edge(lambda context: context, "more than the context length", smallest=1, has_images=True)
def images_of_a_datum(client, size):
    image = types.ImageChunk(data=black_png(1, 1), format="png", expected_tokens=1)
    inputs = client.datum(size).loss_fn_inputs
    client.learn([types.Datum(model_input=types.ModelInput(chunks=[image] * size), loss_fn_inputs=inputs)], copies=2)
