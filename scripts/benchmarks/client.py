"""tinkerd as a contender, driven through the SDK."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import tinker

from benchmarks import workloads
from benchmarks.measure import Round, timed
from lib.server import Server


def as_datum(example: workloads.Example) -> tinker.Datum:
    mask = [0.0] * example.unweighted + [1.0] * (example.length - example.unweighted)
    inputs = {"weights": mask}
    if example.advantage is not None:
        inputs = {
            "advantages": [example.advantage * each for each in mask],
            "logprobs": [workloads.OLD_LOGPROB] * len(mask),
        }
    tensors = {name: tinker.TensorData(data=values, dtype="float32") for name, values in inputs.items()}
    tensors["target_tokens"] = tinker.TensorData(data=example.tokens[1:], dtype="int64")
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(example.tokens[:-1]), loss_fn_inputs=tensors)


class Trainer:
    def __init__(self, server: Server, service: tinker.ServiceClient) -> None:
        self.server, self.service = server, service
        self.client = service.create_lora_training_client(
            server.model, rank=workloads.LORA_RANK, train_unembed=False
        ).result()

    def step(self, examples: list[workloads.Example]) -> None:
        data = [as_datum(example) for example in examples]
        backward = self.client.forward_backward(
            data, "cross_entropy" if examples[0].advantage is None else "importance_sampling"
        )
        self.client.optim_step(tinker.AdamParams()).result()
        backward.result()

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
