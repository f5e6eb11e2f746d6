"""DPO as a custom loss: teaches the model to prefer the booking with the right number of guests. It needs torch."""

from __future__ import annotations

import functools
import re
from pathlib import Path

import tinker
import torch

from chat import Chat, connect, read_chats, reply_datum

BETA = 0.1
PAIRS_PER_STEP = 4


def miscount(chat: Chat) -> Chat:
    wrong = re.sub(r"\d+(?= guests)", lambda count: str(int(count[0]) % 8 + 2), chat[-1]["content"])
    return [*chat[:-1], {"role": "assistant", "content": wrong}]


def scores(data: list[tinker.Datum], logprobs: list[torch.Tensor]) -> torch.Tensor:
    """Returns each reply's logprob, summed over its tokens."""
    return torch.stack(
        [row @ datum.loss_fn_inputs["weights"].to_torch() for datum, row in zip(data, logprobs, strict=True)]
    )


def dpo_loss(
    reference: torch.Tensor, data: list[tinker.Datum], logprobs: list[torch.Tensor]
) -> tuple[torch.Tensor, dict[str, float]]:
    """Returns the DPO loss and its metrics. In data, each chosen reply is followed by its rejected one."""
    rewards = BETA * (scores(data, logprobs) - reference)
    loss = -torch.nn.functional.logsigmoid(rewards[0::2] - rewards[1::2]).mean()
    return loss, {"dpo_loss": loss.item()}


def align(service: tinker.ServiceClient, model: str, steps: int = 10) -> list[float]:
    """Trains with DPO, and returns each step's loss."""
    chats = read_chats(Path(__file__).with_name("bookings.jsonl"))
    client = service.create_lora_training_client(model, rank=16, seed=0, user_metadata={"name": "dpo"}).result()
    tokenizer = client.get_tokenizer()
    data = [reply_datum(tokenizer, each) for chat in chats[: steps * PAIRS_PER_STEP] for each in (chat, miscount(chat))]

    # A new adapter changes nothing, so before its first step this client gives the reference logprobs.
    outputs = client.forward(data, "cross_entropy").result().loss_fn_outputs
    reference = scores(data, [output["logprobs"].to_torch() for output in outputs])
    history = []
    for step in range(steps):
        batch = slice(2 * PAIRS_PER_STEP * step, 2 * PAIRS_PER_STEP * (step + 1))
        result = client.forward_backward_custom(data[batch], functools.partial(dpo_loss, reference[batch])).result()
        client.optim_step(tinker.AdamParams(learning_rate=5e-4)).result()
        history.append(result.metrics["dpo_loss"])
        print(f"step {step + 1:2}  loss {history[-1]:.3f}", flush=True)
    return history


if __name__ == "__main__":
    align(*connect())
