"""A user's script, which knows nothing of failures. It prints each step's losses and samples as a line of JSON, and
saves the state "final" after STEPS steps or once the file STOP exists. With RL, each step also trains on the samples of
the step before.

usage: chaos_script.py MODEL STEPS STOP [RL]
"""

import itertools
import json
import random
import sys
from pathlib import Path

import tinker
from tinker.types import PromptProvenanceSpan, SampledProvenanceSpan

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


def rollout(sequence):
    """Returns a datum for stable_reinforce, of a sample whose prompt is 1, 2, 3."""
    name, tokens = sequence.sequence_id, [1, 2, 3, *sequence.tokens]
    inputs = {"target_tokens": tokens[1:], "logprobs": [0.0, 0.0, *sequence.logprobs]}
    inputs["advantages"] = [0.0, 0.0, *(rng.gauss() for _ in sequence.tokens)]
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs).with_provenance(
        [PromptProvenanceSpan(sequence_id=name, length=3), SampledProvenanceSpan(sequence_id=name, length=3)],
        [PromptProvenanceSpan(sequence_id=name, offset=1, length=2), SampledProvenanceSpan(sequence_id=name, length=4)],
    )


service = tinker.ServiceClient()
training = service.create_lora_training_client(model, rank=8, seed=1).result()
samplers, sequences = [], []
for step in itertools.takewhile(lambda _: not stop.exists(), range(steps)):
    parts = [training.forward_backward(batch(), "cross_entropy") for _ in range(2)]
    if sequences and "RL" in sys.argv[4:]:
        parts.append(training.forward_backward([rollout(each) for each in sequences], "stable_reinforce"))
    training.optim_step(tinker.AdamParams(learning_rate=0.01, eps=100.0)).result()
    if step % 2 == 0:
        saved = training.save_state("rolling", overwrite=True).result().path
    elif step % 10 == 5:
        training = service.create_training_client_from_state_with_optimizer(saved).result()
    samplers = [*samplers[-6:], training.save_weights_and_get_sampling_client(record_stability_info=True).result()]
    prompt, parameters = tinker.ModelInput.from_ints([1, 2, 3]), tinker.SamplingParams(max_tokens=4, seed=step, stop=[])
    answers = [sampler.sample(prompt, 2, parameters) for sampler in (samplers[0], samplers[-1])]
    sequences = [each for answer in answers for each in answer.result().sequences]
    samples = [[each.tokens, each.logprobs] for each in sequences]
    print(json.dumps({"losses": [part.result().metrics["loss:sum"] for part in parts], "samples": samples}), flush=True)
training.save_state("final").result()
