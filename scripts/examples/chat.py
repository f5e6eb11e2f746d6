"""What the examples share: a connection, and a chat's prompt as tokens."""

from __future__ import annotations

import os
import sys
from typing import Any

import tinker


def connect() -> tuple[tinker.ServiceClient, str]:
    """To the server whose env file has been sourced. Returns the client and the name of the served model."""
    if "TINKER_BASE_URL" not in os.environ:  # the SDK would go to the hosted service
        sys.exit("First run: source tinkerd-state/env")
    service = tinker.ServiceClient()
    return service, str(service.get_server_capabilities().supported_models[0].model_name)


def prompt_tokens(tokenizer: Any, message: str) -> list[int]:
    chat = [{"role": "user", "content": message}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False))


def floats(values: list[float]) -> tinker.TensorData:
    return tinker.TensorData(data=values, dtype="float32")


def next_token_datum(tokens: list[int], **inputs: tinker.TensorData) -> tinker.Datum:
    """The model reads all but the last token, and at each position its target is the next one."""
    targets = tinker.TensorData(data=tokens[1:], dtype="int64")
    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs={"target_tokens": targets, **inputs}
    )
