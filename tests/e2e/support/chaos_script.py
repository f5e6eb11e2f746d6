"""A user's script, which knows nothing of failures. It prints each step's losses and samples as a line of JSON, and
saves the state "final" after STEPS steps or once the file STOP exists.

usage: chaos_script.py MODEL STEPS STOP
"""

import itertools
import json
import random
import sys
from pathlib import Path

import tinker

model, steps, stop = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
rng = random.Random(0)


def batch():
    sequences = [[rng.randrange(1, 300) for _ in range(rng.randrange(5, 40))] for _ in range(4)]
    return [
        tinker.Datum(
            model_input=tinker.ModelInput.from_ints(tokens[:-1]),
            loss_fn_inputs={"target_tokens": tokens[1:], "weights": [1.0] * (len(tokens) - 1)},
        )
        for tokens in sequences
    ]


service = tinker.ServiceClient()
training = service.create_lora_training_client(model, rank=8, seed=1).result()
samplers = []
for step in itertools.takewhile(lambda _: not stop.exists(), range(steps)):
    halves = [training.forward_backward(batch(), "cross_entropy") for _ in range(2)]
    training.optim_step(tinker.AdamParams(learning_rate=0.01, eps=100.0)).result()
    if step % 2 == 0:
        saved = training.save_state("rolling", overwrite=True).result().path
    elif step % 10 == 5:
        training = service.create_training_client_from_state_with_optimizer(saved).result()
    samplers = [*samplers[-6:], training.save_weights_and_get_sampling_client().result()]
    prompt, parameters = tinker.ModelInput.from_ints([1, 2, 3]), tinker.SamplingParams(max_tokens=4, seed=step, stop=[])
    answers = [sampler.sample(prompt, 2, parameters) for sampler in (samplers[0], samplers[-1])]
    samples = [[each.tokens, each.logprobs] for answer in answers for each in answer.result().sequences]
    print(
        json.dumps({"losses": [half.result().metrics["loss:sum"] for half in halves], "samples": samples}), flush=True
    )
training.save_state("final").result()
