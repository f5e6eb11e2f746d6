"""A training client that can read its weights from checkpoint files, whose format is in docs/formats.md."""

import hashlib
import itertools
import json
import struct
from dataclasses import dataclass

import httpx
import numpy as np
import tinker

from support.data import logprobs_of, random_data

HEADER = struct.Struct("<16sIIQQQI3?B32s")

# A large epsilon makes the step proportional to the gradient, so that a wrong scale shows.
PROPORTIONAL_ADAM = {"learning_rate": 0.05, "eps": 100.0}


@dataclass
class Checkpoint:
    steps: int
    arrays: np.ndarray  # weights, then the optimizer's state if it has that
    label: dict
    optimizer: str

    @property
    def weights(self):
        return self.arrays[0]


def hash_of(content):
    return hashlib.blake2b(content, digest_size=32).digest()


def read_checkpoint(path):
    content = path.read_bytes()
    magic, version, arrays, count, steps, *_, optimizer, header_hash = HEADER.unpack_from(content)
    assert (magic, version) == (b"tinkerd adapter\n", 2)
    assert header_hash == hash_of(content[: HEADER.size - 32])
    end = HEADER.size + 4 * arrays * count
    payload, (payload_hash, label_size) = content[HEADER.size : end], struct.unpack_from("<32sQ", content, end)
    label = content[end + 40 : -32]
    assert (payload_hash, label_size, content[-32:]) == (hash_of(payload), len(label), hash_of(label))
    values = np.frombuffer(payload, "<f4").reshape(arrays, count)
    return Checkpoint(steps, values, json.loads(label), ["adamw", "dimuon"][optimizer])


def adapter_files(server):
    return set((server.state / "adapters").iterdir())


class Run:
    names = itertools.count()

    def __init__(self, server, client=None, rank=5, seed=1, **switches):
        self.server = server
        self.client = (
            client
            or server.client().create_lora_training_client(server.model, rank=rank, seed=seed, **switches).result()
        )

    @classmethod
    def resume(cls, server, path, optimizer):
        service = server.client()
        create = (
            service.create_training_client_from_state_with_optimizer
            if optimizer
            else service.create_training_client_from_state
        )
        return cls(server, create(path).result())

    def forward(self, data, loss="cross_entropy"):
        return logprobs_of(self.client.forward(data, loss).result())

    def backward(self, data, loss="cross_entropy", config=None):
        return self.client.forward_backward(data, loss, config).result()

    def step(self, **adam):
        return self.client.optim_step(tinker.AdamParams(**{**PROPORTIONAL_ADAM, **adam})).result()

    def train(self, *seeds):
        for seed in seeds:
            self.backward(random_data(seed))
            self.step()
        return self

    def probe(self):
        """Returns the logprobs of a fixed datum, which differ whenever the weights do."""
        return self.forward(random_data(999, [40]))

    def save(self):
        """Returns the checkpoint's tinker path and its file. Nothing else may be saving a state meanwhile."""
        before = adapter_files(self.server)
        path = self.client.save_state(f"save-{next(self.names)}").result().path
        (file,) = adapter_files(self.server) - before
        return path, file

    def checkpoint(self):
        return read_checkpoint(self.save()[1])

    def take_gradient(self):
        """With beta1 = 0 the first moment is the gradient itself, and a rate of 0 leaves the weights alone."""
        self.step(learning_rate=0, beta1=0)
        return self.checkpoint().arrays[1]

    def sampler(self):
        return self.client.save_weights_and_get_sampling_client().result()


def sample(sampler, prompt, count=1, **parameters):
    return (
        sampler.sample(tinker.ModelInput.from_ints(prompt), count, tinker.SamplingParams(**parameters))
        .result()
        .sequences
    )


def draw(sampler, **parameters):
    """Returns the tokens and logprobs of two seeded samples."""
    sequences = sample(sampler, [5, 6, 7], 2, **{"seed": 1, "max_tokens": 6, "stop": [], **parameters})
    return [(each.tokens, each.logprobs) for each in sequences]


def download(rest, path, folder):
    """Downloads an external checkpoint's files into the folder, without an API key."""
    folder.mkdir()
    for name, url in rest.get_external_weights_urls(path).result().urls.items():
        (folder / name).write_bytes(httpx.get(url, trust_env=False).raise_for_status().content)
    return folder
