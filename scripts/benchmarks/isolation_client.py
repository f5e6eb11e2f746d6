"""The quiet key of the isolation benchmark, as a Peer. Its workloads are "step" and "sample"."""

from __future__ import annotations

import os
import random
import sys
import time

import tinker

LORA_RANK = 8
TOKENS = 16


def main() -> None:
    url, model = sys.argv[1:]
    service = tinker.ServiceClient(base_url=url, api_key=os.environ["TINKER_API_KEY"])
    client = service.create_lora_training_client(model, rank=LORA_RANK, train_unembed=False).result()
    sampler = client.save_weights_and_get_sampling_client().result()
    for line in sys.stdin:
        workload, seed = line.split()
        tokens = random.Random(seed).sample(range(1000), TOKENS + 1)
        prompt = tinker.ModelInput.from_ints(tokens[:-1])
        inputs = {
            "target_tokens": tinker.TensorData(data=tokens[1:], dtype="int64"),
            "weights": tinker.TensorData(data=[1.0] * TOKENS, dtype="float32"),
        }
        start = time.perf_counter()
        if workload == "step":
            backward = client.forward_backward(
                [tinker.Datum(model_input=prompt, loss_fn_inputs=inputs)], "cross_entropy"
            )
            client.optim_step(tinker.AdamParams()).result()
            backward.result()
        else:
            sampler.sample(prompt, 1, tinker.SamplingParams(max_tokens=1)).result()
        print(time.perf_counter() - start, flush=True)
    service.close("success").result()


if __name__ == "__main__":
    main()
