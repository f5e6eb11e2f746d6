"""Runs the benchmarks' workloads on tinkerd, through the SDK."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import tinker

from benchmarks import workloads
from benchmarks.measure import Round, timed
from lib.server import Server


def as_datum(example: workloads.Example) -> tinker.Datum:
    tensors = {name: tinker.TensorData(data=values, dtype="float32") for name, values in example.loss_inputs().items()}
    tensors["target_tokens"] = tinker.TensorData(data=example.tokens[1:], dtype="int64")
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(example.tokens[:-1]), loss_fn_inputs=tensors)


def new_client(service: tinker.ServiceClient, model: str) -> tinker.TrainingClient:
    return service.create_lora_training_client(model, rank=workloads.LORA_RANK, train_unembed=False).result()


def step_together(work: list[tuple[tinker.TrainingClient, list[workloads.Example]]]) -> None:
    futures: list[tinker.APIFuture[Any]] = []
    for client, examples in work:
        data = [as_datum(example) for example in examples]
        futures.append(client.forward_backward(data, examples[0].loss))
        futures.append(client.optim_step(tinker.AdamParams()))
    for future in futures:
        future.result()


class Trainer:
    def __init__(self, server: Server, service: tinker.ServiceClient) -> None:
        self.server, self.service = server, service
        self.client = new_client(service, server.model)

    def step(self, examples: list[workloads.Example]) -> None:
        step_together([(self.client, examples)])

    def round(self, workload: str) -> Round:
        def run(seed: int) -> float:
            examples = workloads.make(workload, seed)
            return timed(lambda: self.step(examples))

        return run


@contextlib.contextmanager
def training_on(server: Server) -> Iterator[Trainer]:
    server.start(timeout=3600)  # it may have to download the model
    try:
        with server.client() as service:
            yield Trainer(server, service)
    finally:
        server.kill()
