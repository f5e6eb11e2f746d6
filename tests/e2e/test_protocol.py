"""Keys, ordering, retries and malformed bodies, over plain HTTP."""

import json
import random
import stat

import httpx
import pytest
import tinker

from support.data import random_data
from support.raw import Raw, training_message
from support.runs import Run, adapter_files
from support.waiting import wait_for


@pytest.fixture
def raw(shared):
    with Raw(shared()) as client:
        yield client


def test_only_the_health_check_needs_no_key(shared):
    with httpx.Client(base_url=shared().url, trust_env=False) as client:
        assert client.get("/api/v1/healthz").json() == {"status": "ok"}
        for headers in ({}, {"X-API-Key": ""}, {"X-API-Key": shared().key[:-1]}, {"X-API-Key": shared().key + "0"}):
            for path in ("/api/v1/create_session", "/api/v1/retrieve_future", "/admin/stop", "/nowhere"):
                assert client.post(path, headers=headers, json={}).status_code == 401
    with pytest.raises(tinker.AuthenticationError):
        tinker.ServiceClient(base_url=shared().url, api_key="tml-wrong").get_server_capabilities()


def test_the_env_file_is_private_and_says_how_to_connect(shared):
    env = shared().state / "env"
    assert stat.S_IMODE(env.stat().st_mode) == 0o600
    assert env.read_text() == f"export TINKER_BASE_URL={shared().url}\nexport TINKER_API_KEY={shared().key}\n"
    assert shared().key not in shared().log()


def test_the_model_is_served_under_each_of_its_names(shared):
    server = shared("llama", "--served-name", "lab/small", "--served-name=lab/tiny")
    models = server.client().get_server_capabilities().supported_models
    assert [(each.model_name, each.max_context_length) for each in models] == [
        (name, 640) for name in (server.model, "lab/small", "lab/tiny")
    ]
    client = server.client().create_lora_training_client("lab/tiny").result()
    assert client.get_tokenizer().decode([0]) == "<|end|>"


def test_a_repeated_seq_id_gets_the_same_future_and_adds_its_gradient_once(raw):
    once, twice = raw.create_run(), raw.create_run()
    raw.train(once, 1, random_data(1))
    assert raw.train(twice, 1, random_data(1)) == raw.train(twice, 1, random_data(2))
    assert raw.gradient_norm(twice, 2) == raw.gradient_norm(once, 2) > 0


def test_a_missing_seq_id_is_not_waited_for_and_one_that_comes_late_fails(raw):
    run = raw.create_run()
    assert raw.result(raw.train(run, 4, random_data(1))).metrics["loss:sum"] != 0
    assert "seq_id 3 arrived after seq_id 4" in raw.result(raw.step(run, 3))["error"]
    assert raw.gradient_norm(run, 5) > 0


def test_repeated_creations_return_the_first(raw):
    session = raw.call("create_session", tags=[])["session_id"]
    model = {"session_id": session, "model_seq_id": 3, "base_model": raw.model, "lora_config": {"rank": 2}}
    assert raw.call("create_model", **model) == raw.call("create_model", **model)
    assert raw.result(raw.call("create_model", **model)) == {"model_id": f"{session}:train:3"}
    sampler = {"session_id": session, "sampling_session_seq_id": 0, "base_model": raw.model}
    assert raw.call("create_sampling_session", **sampler) == raw.call("create_sampling_session", **sampler)
    request = {
        **raw.call("create_sampling_session", **sampler),
        "seq_id": 10**19,
        "prompt": {"chunks": [{"tokens": [1]}]},
    }
    assert (
        raw.call("asample", **request)
        == raw.call("asample", **request)
        != raw.call("asample", **{**request, "seq_id": 10**19 + 1})
    )


def test_a_result_can_be_read_again_and_an_unknown_one_is_gone(raw):
    future = raw.train(raw.create_run(), 1, random_data(1))
    assert raw.result(future).metrics == raw.result(future).metrics
    for unknown in ("entry-99999999", "entry-01", "anything", "x" * 10_000):
        assert raw.poll({"request_id": unknown}).status_code == 410


def test_a_finished_session_is_cleared_away_but_for_its_checkpoints(private):
    with private("--snapshot-interval", "0.001s") as server, Raw(server) as raw:
        with server.client() as service:
            run = Run(server, service.create_lora_training_client(server.model).result()).train(1, 2)
            samplers = [run.sampler() for _ in range(6)]
            path = run.client.save_state("kept").result().path
            session = run.client.model_id.split(":")[0]
            assert len(adapter_files(server)) > 1, samplers
        assert raw.post("session_heartbeat", json={"session_id": session}).status_code == 410
    with server:
        wait_for(lambda: len(adapter_files(server)) == 1, "the snapshot and the samplers to be swept")
        assert Run.resume(server, path, optimizer=True).client.get_info().lora_rank == 32


def test_a_chunked_body_is_read_and_an_endless_one_is_refused(raw):
    assert raw.post("create_session", content=iter([b'{"ta', b'gs": []}'])).status_code == 200
    response = raw.post("asample", content=iter([b" " * 2**20] * 65))
    assert (response.status_code, response.json()["detail"]) == (400, "the body is larger than 64.0 MiB")


def test_numbers_that_json_lacks_are_refused_by_name(raw):
    run = raw.create_run()
    for value in ("NaN", "-Infinity", "null", '"fast"'):
        future = raw.post(
            "optim_step", content=f'{{"model_id": "{run}", "adam_params": {{"learning_rate": {value}}}}}'
        ).json()
        assert raw.result(future) == {"error": "learning_rate must be a finite number", "category": "user"}


def test_mangled_json_bodies_get_an_answer_that_the_sdk_does_not_retry(raw):
    run = raw.create_run()
    session = run.split(":")[0]
    bodies = {
        "create_model": {
            "session_id": session,
            "model_seq_id": 1,
            "base_model": raw.model,
            "lora_config": {"rank": 2, "seed": 1},
        },
        "optim_step": {"model_id": run, "seq_id": 0, "adam_params": {"eps": 1}},
        "save_weights": {"model_id": run, "path": "a", "ttl_seconds": 5, "overwrite": True, "user_metadata": {}},
        "save_weights_for_sampler": {"model_id": run, "path": "a", "kind": "snapshot"},
        "load_weights": {"model_id": run, "session_id": session, "model_seq_id": 2, "path": "a", "optimizer": True},
        "create_sampling_session": {
            "session_id": session,
            "sampling_session_seq_id": 1,
            "base_model": raw.model,
            "model_path": None,
        },
        "asample": {
            "base_model": raw.model,
            "num_samples": 1,
            "prompt": {"chunks": [{"tokens": [1]}]},
            "sampling_params": {"max_tokens": 2, "stop": ["a"], "top_p": 1},
        },
        "get_info": {"model_id": run},
        "weights_info": {"tinker_path": "a"},
        "session_heartbeat": {"session_id": session},
        "retrieve_future": {"request_id": "entry-1"},
    }
    odd_values = [None, -1, 2**70, 1e300, "", "é" * 3000, [], [[1], "a"], {}, True]

    def variants(value):
        yield from odd_values
        for key in value if isinstance(value, dict) else ():
            yield from ({**value, key: inner} for inner in variants(value[key]))
        if isinstance(value, list):
            yield from ([inner] for inner in variants(value[0]))

    for route, body in bodies.items():
        for content in [*map(json.dumps, variants(body)), "{", "[" * 100_000, b"\xff", '{"a": "\\']:
            response = raw.post(route, content=content)
            assert response.status_code in (200, 400, 404, 410), (route, content)
            if "request_id" in response.json():
                raw.result(response.json(), tinker.SampleResponse)


def test_mangled_protobuf_bodies_do_no_harm(raw):
    run, rng = raw.create_run(), random.Random(0)
    message = training_message(run, 0, random_data(1, [3, 4]))
    sparse = message.data[1].loss_fn_inputs["weights"]
    sparse.sparse_csr.values, sparse.sparse_csr.col_indices = bytes(4), bytes(8)
    sparse.sparse_csr.crow_indices = bytes(32) + (1).to_bytes(8, "little")
    original = message.SerializeToString(deterministic=True)
    outcomes = set()
    for _ in range(500):
        content = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            content[rng.randrange(len(run) + 2, len(content))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        response = raw.send_training(bytes(content))
        assert response.status_code in (200, 400, 404)
        outcomes.add(type(raw.result(response.json())) if response.status_code == 200 else None)
    assert outcomes == {None, dict, tinker.ForwardBackwardOutput}
