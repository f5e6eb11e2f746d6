"""What one client's bodies and connections can make the server hold, and that other keys do not wait for them."""

import contextlib
import json
import socket
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
import tinker
import zstandard

from support.data import datum, random_data, same_bits
from support.gateway import gateway
from support.raw import PROTOBUF, Raw, training_message
from support.runs import Run
from support.servers import peak_memory
from support.waiting import wait_for

MIB = 2**20
FEW_FILES = ("prlimit", "--nofile=512")  # leaves 256 descriptors for connections
GOOD = datum([1, 2], [2, 3], weights=[1, 1])


@pytest.fixture
def connect():
    """A function that opens a connection and sends the given bytes on it."""
    with contextlib.ExitStack() as connections:

        def open_and_send(url, start=b""):
            address = urlsplit(url)
            connection = connections.enter_context(socket.create_connection((address.hostname, address.port)))
            connection.sendall(start)
            return connection

        yield open_and_send


def headers_of(route, key, size):
    length = f"Content-Length: {size}" if size else "Transfer-Encoding: chunked"
    return f"POST /api/v1/{route} HTTP/1.1\r\nHost: test\r\nX-API-Key: {key}\r\n{length}\r\n\r\n".encode()


def send_a_large_body(url, key, seconds=20):
    body = b"{}" + b" " * (5 * MIB)
    response = httpx.post(
        f"{url}/api/v1/asample", content=body, headers={"X-API-Key": key}, timeout=seconds, trust_env=False
    )
    assert "give base_model" in response.json()["detail"]


@contextlib.contextmanager
def memory_stays_within(process, peak, kept=16 * MIB):
    """Checks by how much a process grows while the block runs, and how much of that it keeps."""
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
    before = process.memory_info().rss
    yield
    assert peak_memory(process) - before < peak
    wait_for(lambda: process.memory_info().rss - before < kept, "the memory to go back to the system")


def post_compressed(raw, route, body, **headers):
    return raw.post(route, content=zstandard.compress(body), headers={"Content-Encoding": "zstd", **headers})


@pytest.mark.parametrize("size", [64 * MIB, None], ids=["declared", "chunked"])
def test_stalled_uploads_hold_up_no_other_key(shared, connect, size):
    server = shared()
    key = server.add_key(f"staller-{size}")
    for _ in range(3):
        connect(server.url, headers_of("forward_backward", key, size) + b"1\r\nx")
    send_a_large_body(server.url, server.key)


def test_clients_that_hang_up_in_the_middle_of_a_body_give_their_room_back(shared, connect):
    server = shared()
    for connection in [connect(server.url) for _ in range(60)]:
        connection.setblocking(False)
        connection.send(headers_of("forward_backward", server.key, 5_000_000) + bytes(20_000))
        connection.close()
    send_a_large_body(server.url, server.key, seconds=4.5)  # less than a stalled body is given


def test_connections_that_never_finish_their_headers_lock_nobody_out(private, connect):
    with private(prefix=FEW_FILES) as server, gateway(server.state, prefix=FEW_FILES) as (relayed, _):
        for url in (server.url, relayed):
            for _ in range(400):
                connect(url, b"POST /api/v1/asample HTTP/1.1\r\n")
            send_a_large_body(url, server.key)
            key = server.add_key(f"hoarder-{urlsplit(url).port}")
            for _ in range(400):
                connect(url, headers_of("asample", key, 10))
            send_a_large_body(url, server.key)


def test_one_key_cannot_use_up_the_open_uploads(shared):
    server = shared()
    start = {"base_model": server.model, "lora_config": {"rank": 1}}
    with Raw(server, server.add_key("uploader")) as raw, Raw(server) as other:
        for _ in range(64):
            raw.call("external_weights_upload_start", **start)
        assert "has started 64 uploads" in raw.post("external_weights_upload_start", json=start).json()["detail"]
        other.call("external_weights_upload_start", **start)


def test_an_upload_is_not_harmed_by_the_end_of_a_stalled_one_that_it_replaces(shared, connect):
    server = shared()
    with Raw(server) as raw:
        started = raw.call("external_weights_upload_start", base_model=server.model, lora_config={"rank": 1})
    url, folder = started["urls_v2"]["adapter_config.json"]["url"], server.state / "uploads" / started["upload_id"]
    start = f"PUT {urlsplit(url).path} HTTP/1.1\r\nHost: test\r\nContent-Length: 2\r\n\r\n{{".encode()
    stalled, retry = connect(url, start), connect(url, start)
    wait_for(lambda: len(list(folder.glob("*.draft"))) == 2, "both uploads to begin")
    stalled.close()
    wait_for(lambda: len(list(folder.glob("*.draft"))) == 1, "the stalled upload to end")
    retry.sendall(b"}")
    assert retry.recv(12) == b"HTTP/1.1 200"
    assert (folder / "adapter_config.json").read_text() == "{}"


@pytest.mark.parametrize("value", [b"{},", b"[],", b'"",', b"0,"])
def test_json_that_would_take_too_much_memory_is_refused_before_it_is_parsed(shared, value):
    server = shared()
    with Raw(server) as raw, memory_stays_within(server.rank_processes()[0], 40 * MIB):
        body = b'{"a": [' + value * (20 * MIB // len(value)) + b"0]}"
        for route in ("forward_backward", "asample"):
            assert "more than 256 MiB once parsed" in post_compressed(raw, route, body).json()["detail"]
        body = b'{"a": [' + value * (1_000_000 // len(value)) + b"0]}"
        assert "more than 16.0 MiB once parsed" in post_compressed(raw, "retrieve_future", body).json()["detail"]


def test_json_within_the_limit_keeps_to_it_and_its_memory_goes_back(shared):
    server = shared()
    with Raw(server) as raw, memory_stays_within(server.rank_processes()[0], 280 * MIB):
        for value, count in [(b"{},", 1_150_000), (b"0,", 5_500_000)]:
            response = post_compressed(raw, "asample", b'{"a": [' + value * count + b"0]}")
            assert "give base_model" in response.json()["detail"]


def test_empty_protobuf_messages_keep_to_their_limit_and_their_memory_goes_back(shared):
    server = shared()
    with Raw(server) as raw, memory_stays_within(server.rank_processes()[0], 300 * MIB):
        response = post_compressed(raw, "forward_backward", b"\x1a\x00" * 3_000_000, **{"Content-Type": PROTOBUF})
        assert "unpacks to more than 256" in response.json()["detail"]


def test_json_inside_a_string_or_an_uploaded_file_is_measured_too(shared):
    server, bomb = shared(), '{"a": [' + "{}," * 4_000_000 + "0]}"
    with Raw(server) as raw, memory_stays_within(server.rank_processes()[0], 40 * MIB):
        metadata = {"resources": bomb[:900_000]}
        response = raw.post("create_model", json=model_request(raw, user_metadata=metadata))
        assert "at most" in response.json()["detail"]

        started = raw.call("external_weights_upload_start", base_model=server.model, lora_config={"rank": 1})
        files = {
            "adapter_config.json": json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 1}).encode(),
            "adapter_model.safetensors": len(bomb).to_bytes(8, "little") + bomb.encode(),
        }
        for name, content in files.items():
            raw.put(started["urls_v2"][name]["url"], content=content).raise_for_status()
        response = raw.post("external_weights_upload_finish", json={"upload_id": started["upload_id"]})
        assert "too many values" in response.json()["detail"]


def model_request(raw, **fields):
    session = raw.call("create_session")["session_id"]
    return {"session_id": session, "model_seq_id": 0, "base_model": raw.model, "lora_config": {"rank": 1}, **fields}


def sparse_datum(rows, width):
    """Its only entry is in its last row."""
    layout = {"shape": [rows, width], "sparse_crow_indices": [0] * rows + [1], "sparse_col_indices": [width - 1]}
    inputs = {
        "target_tokens": tinker.TensorData(data=[7], dtype="int64", **layout),
        "weights": tinker.TensorData(data=[1.0], dtype="float32", **layout),
    }
    return tinker.Datum(model_input=tinker.ModelInput.from_ints([1] * rows), loss_fn_inputs=inputs)


@pytest.mark.parametrize(
    ("rows", "width", "count", "message"),
    [
        (1, 20_000_000, 1, "datum 0: target_tokens: its shape is [1, 20000000], and a datum may have 4194304 targets"),
        (1, 2_000_000, 1, "datum 0: target_tokens: it is too sparse for its shape, [1, 2000000]"),
        (100, 300, 1000, "it is too sparse for its shape, [100, 300]"),
        (600, 128, 500, "the tensors of one request may have 67108864 values at most"),
    ],
)
def test_sparse_targets_that_cost_far_more_than_their_entries_are_refused(shared, rows, width, count, message):
    server = shared()
    with Raw(server) as raw:
        run = raw.create_run()
        request = training_message(run, 1, [sparse_datum(rows, width)])
        request.data.extend([request.data[0]] * (count - 1))
        head, worker = (server.rank_processes()[rank] for rank in (0, 1))
        with memory_stays_within(head, 150 * MIB), memory_stays_within(worker, 16 * MIB):
            assert message in raw.result(raw.send_training(request.SerializeToString()).json())["error"]


def test_sparse_targets_of_an_ordinary_width_are_computed(shared):
    run, targets = Run(shared()), np.zeros((200, 100))
    targets[-1, -1] = 7
    assert same_bits(run.forward([sparse_datum(200, 100)]), run.forward([datum([1] * 200, targets, weights=targets)]))


@pytest.mark.parametrize(
    ("good", "count"), [(GOOD, 1030), (random_data(1, [630])[0], 600)], ids=["many datums", "6 MB"]
)
def test_a_call_with_one_bad_datum_trains_none_of_the_others(shared, good, count):
    run = Run(shared()).train(1)
    before = run.probe()
    backward = run.client.forward_backward([good] * count + [datum([1, 9999], [2, 3], weights=[1, 1])], "cross_entropy")
    step = run.client.optim_step(tinker.AdamParams(learning_rate=0.1))
    with pytest.raises(tinker.RequestFailedError, match=f"datum {count}: model_input: token 9999"):
        backward.result()
    step.result()
    assert same_bits(run.probe(), before)


def test_the_largest_request_that_the_sdk_is_told_to_make_is_parsed(shared):
    """As many datums and bytes as the SDK may put in one request, in the short chunks of a rendered chat."""
    with Raw(shared()) as raw:
        config = raw.call("client/config")
        count = config["fwdbwd_max_chunk_len"]
        length = config["fwdbwd_max_chunk_bytes_count"] // count // 16  # a token, a target and a weight take 16 bytes
        chunks = [tinker.types.EncodedTextChunk(tokens=[1] * 8)] * (length // 8)
        inputs = datum([1] * length, [1] * length, weights=[1] * length).loss_fn_inputs
        request = training_message(
            raw.create_run(), 1, [tinker.Datum(model_input=tinker.ModelInput(chunks=chunks), loss_fn_inputs=inputs)]
        )
        request.data.extend([request.data[0]] * (count - 1))
        del request.data[-1].loss_fn_inputs["weights"]
        error = raw.result(raw.send_training(request.SerializeToString()).json())["error"]
        assert "datum 65535: loss_fn_inputs lacks weights" in error
