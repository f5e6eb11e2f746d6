"""Takes tiny steps with an SDK that both servers understand, and prints the median on the clock that is asked for."""

from __future__ import annotations

import random
import statistics
import sys
import time
from typing import Any

import tinker

STEPS = 30
CLOCKS = {"wall": time.perf_counter, "processor": time.process_time}


def step(client: Any, rng: random.Random) -> None:
    tokens = rng.choices(range(500), k=9)
    inputs = {
        "target_tokens": tinker.TensorData(data=tokens[1:], dtype="int64"),
        "weights": tinker.TensorData(data=[1.0] * 8, dtype="float32"),
    }
    datum = tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)
    backward = client.forward_backward([datum], "cross_entropy")
    client.optim_step(tinker.AdamParams()).result()
    backward.result()


def main() -> None:
    client = tinker.ServiceClient().create_lora_training_client(sys.argv[1], rank=32, train_unembed=False)
    for line in sys.stdin:
        name, seed = line.split()
        rng, seconds = random.Random(seed), []
        for _ in range(STEPS):
            start = CLOCKS[name]()
            step(client, rng)
            seconds.append(CLOCKS[name]() - start)
        print(statistics.median(seconds), flush=True)


if __name__ == "__main__":
    main()
