"""Supervised fine-tuning on a JSONL file of chats: python supervised.py [--optimizer dimuon] [FILE]

The default file turns a guest's message into a line for a restaurant's booking list. Its messages are made up, from
five templates.
"""

from __future__ import annotations

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import tinker

from chat import Chat, connect, prompt_tokens, read_chats, reply_datum

BOOKINGS = Path(__file__).with_name("bookings.jsonl")
BATCH_SIZE = 8
HELD_OUT = 16  # the most chats that are held out for evaluation

# Each optimizer's config, the class of its steps' parameters, and the learning rate from which it decays to zero.
OPTIMIZERS: dict[str, tuple[Any, Any, float]] = {
    "adamw": (tinker.AdamOptimizerConfig(), tinker.AdamParams, 1e-3),
    "dimuon": (tinker.DimuonOptimizerConfig(), tinker.DimuonParams, 1e-2),
}


def evaluate(client: tinker.TrainingClient, tokenizer: Any, chats: list[Chat], title: str) -> float:
    """Samples each chat's last reply, prints a few, and returns the fraction that are exactly right."""
    sampler = client.save_weights_and_get_sampling_client().result()
    longest = max(len(tokenizer.encode(chat[-1]["content"])) for chat in chats)
    greedy = tinker.SamplingParams(max_tokens=longest + 8, temperature=0)
    prompts = [tinker.ModelInput.from_ints(prompt_tokens(tokenizer, chat[:-1])) for chat in chats]
    futures = [sampler.sample(prompt, 1, greedy) for prompt in prompts]
    answers = [tokenizer.decode(future.result().sequences[0].tokens, skip_special_tokens=True) for future in futures]
    right = sum(answer == chat[-1]["content"] for answer, chat in zip(answers, chats, strict=True))
    print(f"\n{title}: {right} of {len(chats)} held-out replies right")
    for chat, answer in list(zip(chats, answers, strict=True))[:3]:
        print(f"  {chat[-2]['content'][:100]}\n    -> {answer[:100]!r}")
    print(flush=True)
    return float(right / len(chats))


def fine_tune(
    service: tinker.ServiceClient, model: str, path: Path = BOOKINGS, optimizer: str = "adamw"
) -> tuple[float, float]:
    """Trains for one epoch, and returns the accuracy on the held-out chats before and after."""
    chats = read_chats(path)
    if len(chats) < 2:
        sys.exit(f"{path} needs at least two chats: one is held out.")
    cut = min(HELD_OUT, math.ceil(len(chats) / 10))
    held_out, training = chats[:cut], chats[cut:]
    config, parameters, learning_rate = OPTIMIZERS[optimizer]
    client = service.create_lora_training_client(
        model, rank=16, seed=0, optimizer=config, user_metadata={"name": path.stem}
    ).result()
    tokenizer = client.get_tokenizer()
    before = evaluate(client, tokenizer, held_out, "Before")

    steps = math.ceil(len(training) / BATCH_SIZE)
    for step in range(steps):
        # Each of the assistant's turns is a datum. The server computes the prefix that they share only once.
        batch = training[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]
        turns = [chat[: i + 1] for chat in batch for i, message in enumerate(chat) if message["role"] == "assistant"]
        data = [reply_datum(tokenizer, turn) for turn in turns]
        result = client.forward_backward(data, "cross_entropy")
        client.optim_step(parameters(learning_rate=learning_rate * (1 - step / steps))).result()
        loss = result.result().metrics["loss:sum"] / sum(sum(datum.loss_fn_inputs["weights"].data) for datum in data)
        print(f"step {step + 1:2}/{steps}  loss {loss:6.3f}  {'#' * round(10 * loss)}", flush=True)
    print("Saved as", client.save_weights_external("final").result().path)
    return before, evaluate(client, tokenizer, held_out, "After")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Supervised fine-tuning on a JSONL file of chats.")
    parser.add_argument("file", nargs="?", type=Path, default=BOOKINGS)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    arguments = parser.parse_args()
    fine_tune(*connect(), arguments.file, arguments.optimizer)
