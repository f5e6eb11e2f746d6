"""Groups, and the runs that ask for their resources."""

import json
import logging

import pytest
import tinker

from support.data import random_data
from support.raw import Raw
from support.reference import Reference, assert_matches
from support.runs import Run, sample
from support.servers import assert_refuses, replica_states
from support.waiting import wait_for


@pytest.fixture
def configured(private, tmp_path):
    def make(ranks, **config):
        (tmp_path / "tinkerd.json").write_text(json.dumps(config, default=str))
        return private("--config", tmp_path / "tinkerd.json", ranks=ranks)

    return make


def asking(resources):
    return {"resources": json.dumps(resources)}


def test_a_teacher_is_served_beside_a_student(configured, model):
    teacher = str(model("qwen3"))
    groups = [{"name": "student", "replicas": 2}, {"name": "teacher", "model": teacher, "ranks_per_replica": 2}]
    with configured(5, groups=groups) as server:
        service = server.client()
        assert [each.model_name for each in service.get_server_capabilities().supported_models] == [
            server.model,
            teacher,
        ]
        for name in (server.model, teacher):
            run = Run(server, service.create_lora_training_client(name, rank=5).result()).train(1)
            assert_matches(run, Reference(name, run.checkpoint().weights), random_data(2))
            base = service.create_sampling_client(base_model=name).result()
            assert len(sample(base, [1, 2], max_tokens=3, stop=[])[0].tokens) == 3
        path = run.save()[0]
        assert Run.resume(server, path, optimizer=True).client.get_info().model_name == teacher
        with pytest.raises(tinker.BadRequestError, match="belongs to the base model"):
            service.create_sampling_client(model_path=path, base_model=server.model).result()


def test_one_name_may_not_stand_for_two_models(configured, model):
    groups = [{"name": name, "model": model(name), "served_name": "ours"} for name in ("llama", "qwen2")]
    assert_refuses(configured(3, groups=groups), "different weights under the name ours")


def test_a_run_goes_where_its_own_or_else_its_sessions_resources_are(configured):
    groups = [{"name": name, "bundle": {"resources": {name: 1}}} for name in ("slow", "fast")]
    with configured(3, groups=groups, resources={"slow": 1, "fast": 1}) as server:
        service = server.client(user_metadata=asking({"fast": 0.25}))
        for metadata, group in [
            (None, "fast"),
            (asking({"slow": 0.5}), "slow"),
            ({"resources": "'{\"fast\": 0.5}'"}, "fast"),
        ]:
            run = service.create_lora_training_client(server.model, user_metadata=metadata).result()
            assert f"{run.model_id}: LoRA rank 32 on {server.model}, in group {group}" in server.log()
        for resources, message in [
            ({"fast": 2}, "can ever provide fast 2.*group fast has fast 1"),
            ({"CPU": 1}, "not a custom resource"),
            ([1], "must be a map"),
        ]:
            with pytest.raises(tinker.BadRequestError, match=message):
                service.create_lora_training_client(server.model, user_metadata=asking(resources)).result()
        with pytest.raises(tinker.BadRequestError, match="can ever provide tpu 1"):
            server.client(user_metadata=asking({"tpu": 1})).create_sampling_client(base_model=server.model).result()


def request_run(raw):
    session = raw.call("create_session", tags=[], user_metadata=asking({"seat": 1}))["session_id"]
    return session, raw.call(
        "create_model", session_id=session, model_seq_id=0, base_model=raw.model, lora_config={"rank": 1}
    )


def test_the_eleventh_run_waits_with_the_reason_and_keeps_its_place_across_a_restart(configured, caplog, monkeypatch):
    monkeypatch.setattr("tinker.lib.queue_state_logger.PAUSE_GRACE_PERIOD", 0)  # or it says nothing for 15 minutes
    server = configured(2, resources={"seat": 10}).start()
    with Raw(server) as raw:
        sessions = [session for session, future in (request_run(raw) for _ in range(10)) if raw.result(future)]
        _, waiting = request_run(raw)
    server.kill()
    with Raw(server.start()) as raw, caplog.at_level(logging.WARNING):
        twelfth = server.client().create_lora_training_client(server.model, user_metadata=asking({"seat": 1}))
        reply = raw.poll(waiting)
        assert (reply.status_code, reply.json()["queue_state"]) == (408, "paused_capacity")
        wait_for(lambda: "other runs hold seat 10" in caplog.text, "the SDK to show the reason")
        raw.call(f"sessions/{sessions[0]}/finish")
        assert "model_id" in raw.result(waiting)
        assert not twelfth.future().done()
        raw.call(f"sessions/{sessions[1]}/finish")
        Run(server, twelfth.result()).train(1)


def test_a_request_for_a_run_that_no_group_can_serve_fails_when_its_session_finishes(configured):
    with configured(2, resources={"seat": 1}) as server, Raw(server) as raw:
        raw.result(request_run(raw)[1])
        session, waiting = request_run(raw)
    configured(2)  # rewrites the file, so that no host has a seat any more
    with server, Raw(server) as raw:
        raw.call(f"sessions/{session}/finish")
        assert "session has finished" in raw.result(waiting)["error"]


def test_the_eleventh_run_wakes_a_replica_which_stays_until_it_is_not_needed(configured):
    groups = [{"idle_timeout": "0.2s", "bundle": {"resources": {"seat": 10}}}]
    with configured(3, groups=groups, resources={"seat": 20}) as server, Raw(server) as raw:
        for _ in range(10):
            raw.result(request_run(raw)[1])
        wait_for(lambda: replica_states(server) == ["active", "parked"], "a replica to park")
        session, future = request_run(raw)
        raw.result(future)
        wait_for(lambda: replica_states(server) == ["active", "active"], "it to wake")
        raw.call(f"sessions/{session}/finish")
        wait_for(lambda: replica_states(server) == ["active", "parked"], "it to park again")
