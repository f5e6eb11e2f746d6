"""Supervised fine-tuning: turn a guest's message into a line for a restaurant's booking list.

The messages in bookings.jsonl are made up, from five templates.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import tinker

from examples.chat import connect, floats, next_token_datum, prompt_tokens

BATCH_SIZE = 8
HELD_OUT = 16


def make_datum(tokenizer: Any, example: dict[str, str]) -> tinker.Datum:
    prompt = prompt_tokens(tokenizer, example["message"])
    answer = [*tokenizer.encode(example["entry"], add_special_tokens=False), tokenizer.eos_token_id]
    return next_token_datum(prompt + answer, weights=floats([0.0] * (len(prompt) - 1) + [1.0] * len(answer)))


def evaluate(client: tinker.TrainingClient, tokenizer: Any, examples: list[dict[str, str]], title: str) -> float:
    """Prints a few answers, and returns the share that are exactly right."""
    sampler = client.save_weights_and_get_sampling_client().result()
    greedy = tinker.SamplingParams(max_tokens=24, temperature=0)
    prompts = [tinker.ModelInput.from_ints(prompt_tokens(tokenizer, example["message"])) for example in examples]
    futures = [sampler.sample(prompt, 1, greedy) for prompt in prompts]
    answers = [tokenizer.decode(future.result().sequences[0].tokens, skip_special_tokens=True) for future in futures]
    right = sum(answer == example["entry"] for answer, example in zip(answers, examples, strict=True))
    print(f"\n{title}: {right} of {len(examples)} held-out messages right")
    for example, answer in list(zip(examples, answers, strict=True))[:3]:
        print(f"  {example['message']}\n    -> {answer!r}")
    print(flush=True)
    return float(right / len(examples))


def fine_tune(service: tinker.ServiceClient, model: str) -> tuple[float, float]:
    """Returns the held-out accuracy before and after."""
    examples = [json.loads(line) for line in Path(__file__).with_name("bookings.jsonl").read_text().splitlines()]
    held_out, training = examples[:HELD_OUT], examples[HELD_OUT:]
    client = service.create_lora_training_client(model, rank=16, seed=0).result()
    tokenizer = client.get_tokenizer()
    before = evaluate(client, tokenizer, held_out, "Before")

    steps = len(training) // BATCH_SIZE
    for step in range(steps):
        data = [make_datum(tokenizer, example) for example in training[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]]
        result = client.forward_backward(data, "cross_entropy")
        client.optim_step(tinker.AdamParams(learning_rate=1e-3 * (1 - step / steps))).result()
        loss = result.result().metrics["loss:sum"] / sum(sum(datum.loss_fn_inputs["weights"].data) for datum in data)
        print(f"step {step + 1:2}/{steps}  loss {loss:6.3f}  {'#' * round(10 * loss)}", flush=True)

    return before, evaluate(client, tokenizer, held_out, "After")


if __name__ == "__main__":
    fine_tune(*connect())
