"""Listing, paging and searching, through the SDK and its command line."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tinker import types

from support.runs import Run, adapter_files
from support.servers import client_environment
from support.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore::tinker.ExperimentalWarning")


def all_pages(search, request, key):
    items = []
    while True:
        page = search(request).result()
        items += getattr(page, key)
        if page.next_cursor is None:
            return items
        request = request.model_copy(update={"cursor": page.next_cursor})


def test_checkpoints_are_paged_and_searched(shared):
    server = shared()
    key = server.add_key("pager")
    rest, client = (
        server.rest_client(key),
        server.client(key).create_lora_training_client(server.model, rank=1).result(),
    )
    paths = [
        client.save_state(f"é {i}", user_metadata={"odd": str(i % 2), "all": "yes"}).result().path for i in range(5)
    ][::-1]
    page = rest.list_user_checkpoints(limit=2, offset=3).result()
    assert ([each.tinker_path for each in page.checkpoints], page.cursor.total_count) == (paths[3:], 5)
    assert rest.list_user_checkpoints(offset=9).result().checkpoints == []
    for conditions, expected in [
        ({}, paths),
        ({"user_metadata": {"odd": "0", "all": "yes"}}, paths[::2]),
        ({"checkpoint_type": "sampler"}, []),
        ({"base_models": []}, []),
        ({"base_models": [server.model], "project_ids": ["default"]}, paths),
    ]:
        found = all_pages(rest.search_checkpoints, types.CheckpointSearchRequest(limit=2, **conditions), "checkpoints")
        assert [each.tinker_path for each in found] == expected
    rest.delete_checkpoint_from_tinker_path(paths[0]).result()
    assert rest.get_training_run(client.model_id).result().last_checkpoint.tinker_path == paths[1]


def test_sessions_are_searched_by_name_metadata_and_how_they_ended(shared):
    server = shared()
    key, sessions = server.add_key("searcher"), []
    for name, ending in [("Big Red run", "success"), ("small red", "errored"), ("big blue", None)]:
        service = server.client(key, display_name=name, user_metadata={"size": name[:3].lower()})
        sessions.append(service.holder.get_session_id())
        if ending:
            service.close(ending, detail="why").result()
    rest = server.rest_client(key)
    for conditions, expected in [
        ({}, [2, 1, 0]),
        ({"display_name": "RED big"}, [0]),
        ({"display_name": "blue", "session_id": sessions[1]}, [2, 1]),
        ({"user_metadata": {"size": "big"}}, [2, 0]),
        ({"statuses": [{"type": "active"}, {"type": "client_finished", "reasons": ["errored"]}]}, [2, 1]),
        ({"statuses": [{"type": "client_finished"}]}, [1, 0]),
    ]:
        found = all_pages(rest.search_sessions, types.SessionSearchRequest(limit=1, **conditions), "sessions")
        assert [sessions.index(each.session_id) for each in found] == expected
    assert (found[0].status.reason.type, found[0].status.detail) == ("errored", "why")


def test_a_lifetime_that_is_set_later_really_ends(private):
    with private("--session-timeout", "1s", "--snapshot-interval", "1h") as server:
        run, rest = Run(server), server.rest_client()
        (kept, _), (brief, file) = run.save(), run.save()
        for path in (kept, brief):
            rest.set_checkpoint_ttl_from_tinker_path(path, 2).result()
        rest.set_checkpoint_ttl_from_tinker_path(kept, None).result()
        time.sleep(2)
        assert [each.tinker_path for each in rest.list_user_checkpoints().result().checkpoints] == [kept]
        wait_for(lambda: file not in adapter_files(server), "its file to go")


def test_the_command_line_manages_runs_and_checkpoints(shared, tmp_path):
    server = shared()
    key = server.add_key("typist")
    client = server.client(key).create_lora_training_client(server.model, rank=2).result()
    path = client.save_state("typed").result().path

    def cli(*words):
        env = client_environment(server, key) | {"HOME": str(tmp_path)}
        command = [Path(sys.executable).with_name("tinker"), "--format", "json", *map(str, words)]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, check=True).stdout

    assert client.model_id in cli("run", "list")
    assert json.loads(cli("run", "info", client.model_id))["lora_rank"] == 2
    cli("checkpoint", "publish", path)
    cli("checkpoint", "set-ttl", path, "--ttl", 7200)
    described = json.loads(cli("checkpoint", "info", path))
    assert (described["public"], bool(described["expires_at"])) == (True, True)
    cli("checkpoint", "unpublish", path)
    cli("checkpoint", "download", path, "--output", tmp_path)
    assert len(list(tmp_path.rglob("adapter_model.safetensors"))) == 1
    assert path in cli("checkpoint", "list", "--run-id", client.model_id)
    cli("checkpoint", "delete", path, "--yes")
    assert path not in cli("checkpoint", "list")
