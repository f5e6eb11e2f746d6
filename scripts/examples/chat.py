"""Helpers for the examples: connecting to the server, reading chats from a file, and turning chats into datums."""

from __future__ import annotations

import codecs
import json
import os
import sys
from pathlib import Path
from typing import Any

import tinker

Chat = list[dict[str, str]]
ROLES = ("system", "user", "assistant")


def require_server() -> None:
    if "TINKER_BASE_URL" not in os.environ:  # without it, the SDK would connect to hosted Tinker
        sys.exit("First run: source tinkerd-state/env")


def connect() -> tuple[tinker.ServiceClient, str]:
    """Connects to the server that TINKER_BASE_URL names. Returns the client and the name of the first served model."""
    require_server()
    models = tinker.RestClient().get_server_capabilities().result().supported_models
    return tinker.ServiceClient(), str(models[0].model_name)


def check_chat(record: Any) -> Chat:
    chat = record.get("messages") if isinstance(record, dict) else None
    if not isinstance(chat, list) or len(chat) < 2:
        raise ValueError('it needs "messages", a list of at least two')
    for number, message in enumerate(chat, 1):
        if not (isinstance(message, dict) and message.get("role") in ROLES and isinstance(message.get("content"), str)):
            raise ValueError(f'message {number} needs a "role" ({", ".join(ROLES)}) and text as its "content"')
    if chat[0]["role"] == "assistant" or chat[-1]["role"] != "assistant":
        raise ValueError("the assistant must have the last message, and not the first")
    return chat


def read_chats(path: Path) -> list[Chat]:
    """Reads lines of the form {"messages": [{"role": ..., "content": ...}, ...]}, and exits at an invalid line."""
    try:
        content = path.read_bytes()
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            content = content.decode("utf-16").encode()
    except (OSError, UnicodeError) as error:
        sys.exit(f"{path}: {error}")
    chats = []
    for number, line in enumerate(content.splitlines(), 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                chats.append(check_chat(json.loads(text)))
        except json.JSONDecodeError as error:
            sys.exit(f"{path}, line {number}, column {error.colno}: {error.msg}")
        except ValueError as error:
            sys.exit(f"{path}, line {number}: {error}")
    return chats


def prompt_tokens(tokenizer: Any, prompt: Chat | str) -> list[int]:
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False))


def floats(values: list[float]) -> tinker.TensorData:
    return tinker.TensorData(data=values, dtype="float32")


def next_token_datum(tokens: list[int], **inputs: tinker.TensorData) -> tinker.Datum:
    """Returns a datum whose input is all but the last token, and whose target at each position is the next token."""
    targets = tinker.TensorData(data=tokens[1:], dtype="int64")
    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs={"target_tokens": targets, **inputs}
    )


def reply_datum(tokenizer: Any, chat: Chat) -> tinker.Datum:
    """Returns the chat as a datum in which only the last message counts towards the loss."""
    prompt = prompt_tokens(tokenizer, chat[:-1])
    reply = [*tokenizer.encode(chat[-1]["content"], add_special_tokens=False), tokenizer.eos_token_id]
    return next_token_datum(prompt + reply, weights=floats([0.0] * (len(prompt) - 1) + [1.0] * len(reply)))
