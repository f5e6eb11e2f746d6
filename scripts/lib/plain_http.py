"""Requests that the SDK would never make, for the tests and the benchmarks."""

from __future__ import annotations

import json
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

PROTOBUF = "application/x-protobuf"


def sample_body(prompt: Sequence[int], max_tokens: int = 1, **fields: Any) -> dict[str, Any]:
    """The body of an asample request. `fields` must name a base model or a sampler."""
    parameters = {"max_tokens": max_tokens, "stop": [], "seed": 1}
    return {"prompt": {"chunks": [{"tokens": list(prompt)}]}, "sampling_params": parameters, **fields}


def begin_request(url: str, key: str, route: str, length: int, start: bytes, **headers: str) -> socket.socket:
    """Sends the headers of a POST with a body of `length` bytes, and the start of that body. Nothing is read."""
    address = urlsplit(url)
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((address.hostname, address.port))
    lines = [f"POST /api/v1/{route} HTTP/1.1", "Host: tinkerd", f"X-API-Key: {key}", f"Content-Length: {length}"]
    lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    connection.sendall("\r\n".join([*lines, "", ""]).encode() + start)
    return connection


def begin_poll(url: str, key: str, future: dict[str, Any], accept: str = PROTOBUF) -> socket.socket:
    """Polls for a result without reading the response."""
    body = json.dumps({"request_id": future["request_id"]}).encode()
    return begin_request(url, key, "retrieve_future", len(body), body, Accept=accept, Content_Type="application/json")
