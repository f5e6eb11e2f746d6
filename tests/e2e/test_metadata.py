"""Whatever a client stores with a session, run or checkpoint is either refused or listed, at a bounded cost."""

import contextlib
import sqlite3

import pytest
from tinker import types

from support.raw import Raw

pytestmark = pytest.mark.filterwarnings("ignore::tinker.ExperimentalWarning")


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def list_everything(server, key=None):
    """Returns the sessions, runs and checkpoints that the SDK finds, after trying every other kind of listing."""
    rest = server.rest_client(key)
    sessions = rest.search_sessions(types.SessionSearchRequest()).result().sessions
    runs = rest.list_training_runs().result().training_runs
    checkpoints = rest.list_user_checkpoints().result().checkpoints
    assert rest.list_sessions().result().sessions == [each.session_id for each in sessions]
    for session in sessions:
        rest.get_session(session.session_id).result()
    for run in runs:
        rest.list_checkpoints(run.training_run_id).result()
    filters = {"user_metadata": {"a": "b"}, "project_ids": ["default"]}
    assert not rest.search_sessions(types.SessionSearchRequest(display_name="x", **filters)).result().sessions
    assert not rest.search_checkpoints(types.CheckpointSearchRequest(**filters)).result().checkpoints
    return sessions, runs, checkpoints


def store_everywhere(raw, metadata):
    """Gives the JSON text as the user_metadata of a session, a run and a checkpoint. Returns the errors."""
    run = raw.create_run()
    errors = []
    for route, fields in {
        "create_session": '"tags": []',
        "create_model": f'"session_id": "{run.split(":")[0]}", "model_seq_id": 1, "base_model": "{raw.model}", '
        '"lora_config": {"rank": 1}',
        "save_weights": f'"model_id": "{run}", "path": "a"',
    }.items():
        body = f'{{{fields}, "user_metadata": {metadata}}}'.encode(errors="surrogateescape")
        answer = raw.post(route, content=body).json()
        answer = raw.result(answer) if "request_id" in answer else answer
        errors.append(answer.get("detail") or answer.get("error"))
    return errors


def test_odd_metadata_is_refused_by_name_or_listed(shared):
    server = shared()
    key = server.add_key("odd")
    refused = {
        nested(2040): "depth of more than 900",
        nested(900): "depth of more than 900",
        '{"a": "\udcff"}': "unable to decode byte",
        r'{"a": "\ud800"}': "invalid Unicode",
        r'{"a": "\u0000"}': r"\u0000",
        r'{"\u0000": "a"}': "NUL",
        '{"a": 1e999}': "overflow",
        '{"a": [%s0]}' % ("1e15," * 100_000): "1.0 MiB of JSON at most",  # each is stored with all its digits
    }
    with Raw(server, key) as raw:
        for metadata, message in refused.items():
            assert all(message in error for error in store_everywhere(raw, metadata)), metadata[:20]
        odd = f'{{"deep": {nested(898)}, "long": "{"x" * 10**6}", '
        odd += f'"large": {10**40}, "nan": NaN, "real": 1e308, "": null, "é\\"": "\\u001f"}}'
        assert store_everywhere(raw, odd) == [None] * 3
        assert raw.get("training_runs?project_id=%ff").json()["detail"] == "the query is not valid UTF-8"
    for items in list_everything(server, key):
        (metadata,) = [each.user_metadata for each in items if each.user_metadata]
        assert (metadata["large"], metadata['é"'], metadata["deep"].count("{")) == (str(10**40), "\x1f", 898)


def test_odd_ends_and_projects_of_a_session_are_refused_by_name_or_listed(shared):
    server = shared()
    key = server.add_key("finisher")
    with Raw(server, key) as raw:
        session = raw.call("create_session")["session_id"]
        assert "1024 bytes at most" in raw.put(f"sessions/{session}/project", json={"project_id": "x" * 1025}).text
        assert "the reason must be" in raw.post(f"sessions/{session}/finish", json={"reason": {"type": "bored"}}).text
        raw.call(f"sessions/{session}/finish", reason={"type": "errored"}, detail="€" * 30_000)
    (session,), _, _ = list_everything(server, key)
    assert session.status.detail == "€" * 30_000


@pytest.fixture(scope="module")
def old_rows(model, new_server, tmp_path_factory):
    """A server whose rows are as the first release could store them. The key "many" has 3,000 sessions, runs and
    checkpoints, between as many of the key "other"; "large" has 40 checkpoints with 1 MB of metadata each."""
    server = new_server(model(), tmp_path_factory.mktemp("old"))
    with server, Raw(server) as raw:
        assert store_everywhere(raw, "{}") == [None] * 3
    with contextlib.closing(sqlite3.connect(server.state / "tinkerd.db")) as database, database:
        database.execute("UPDATE sessions SET details = ?", [f'{{"user_metadata": {nested(2040)}}}'])
        database.execute("UPDATE sessions SET finished = 1, finish_reason = 'bored' WHERE rowid = 2")
        database.execute("UPDATE runs SET metadata = ?", [nested(2040)])
        database.execute("UPDATE checkpoints SET metadata = ?, public = 1", [nested(2040)])
        for index, tenant in enumerate(["many", "other"] * 3000 + ["large"] * 40):
            metadata = f'{{"index": "{"x" * 10**6 if tenant == "large" else index}"}}'
            database.execute(
                "INSERT INTO sessions (id, tenant, created, finished, finish_reason, details) "
                "VALUES (?, ?, 1, 1, 'success', '{}')",
                [f"s{index}", tenant],
            )
            run = database.execute(
                "INSERT INTO runs (id, session, tenant, created, ended, base_model, fingerprint, rank, "
                "train_attention, train_mlp, train_unembed, seed, token_budget) "
                "VALUES (?, ?, ?, 1, 1, 'm', 0, 1, 1, 1, 1, 0, 64)",
                [f"r{index}", f"s{index}", tenant],
            ).lastrowid
            copy_checkpoint(database, path=f"tinker://r{index}/weights/a", run=run, metadata=metadata, public=0)
    with server:
        yield server


def copy_checkpoint(database, **changes):
    cursor = database.execute("SELECT * FROM checkpoints ORDER BY number LIMIT 1")
    row = dict(zip([column[0] for column in cursor.description], cursor.fetchone(), strict=True))
    row |= changes | {"number": None}
    database.execute(
        f"INSERT INTO checkpoints ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()]
    )


def test_rows_that_are_nested_too_deeply_for_sqlite_break_no_listing(old_rows):
    sessions, runs, (checkpoint,) = list_everything(old_rows)
    assert (len(sessions), len(runs), checkpoint.user_metadata["a"].count("{")) == (2, 2, 2039)
    with Raw(old_rows) as raw, Raw(old_rows, old_rows.add_key("reader")) as reader:
        raw.put(f"sessions/{sessions[1].session_id}/project", json={"project_id": "p"}).raise_for_status()
        assert raw.get("training_runs?project_id=p").json()["cursor"]["total_count"] == 2
        published = reader.call("checkpoints/search", owner={"type": "all"}, user_metadata={"a": "b"})
        assert published["checkpoints"] == []


def test_a_listing_that_takes_many_transactions_has_each_item_once_and_in_order(old_rows):
    numbers = range(5998, -1, -2)
    with Raw(old_rows, old_rows.add_key("many")) as raw:
        page = raw.get("sessions?offset=7&limit=2900").json()
        assert (page["sessions"], page["cursor"]["total_count"]) == ([f"s{i}" for i in numbers[7:2907]], 3000)
        runs = raw.get("training_runs?limit=1000").json()["training_runs"]
        assert [run["last_checkpoint"]["user_metadata"]["index"] for run in runs] == [str(i) for i in numbers[:1000]]
        found = raw.call("checkpoints/search", user_metadata={"index": "4"})
        assert ([each["tinker_path"] for each in found["checkpoints"]], found["next_cursor"]) == (
            ["tinker://r4/weights/a"],
            None,
        )


def test_a_listing_that_is_too_large_is_refused_and_can_be_had_in_pages(old_rows):
    with Raw(old_rows, old_rows.add_key("large")) as raw:
        response = raw.get("checkpoints")
        assert (response.status_code, response.text[:47]) == (400, '{"detail":"the listing is larger than 32.0 MiB:')
        assert len(raw.get("checkpoints?offset=30&limit=30").json()["checkpoints"]) == 10
