"""A database that has lost work is refused, no checkpoint is deleted, and `tinkerd recover` brings them back."""

import itertools
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import faults
from support.data import random_data, same_bits
from support.raw import Raw
from support.runs import Run, adapter_files, read_checkpoint
from support.servers import assert_refuses
from support.state import check, checkpoints, contents, flip_bit, query, recover

AGE_RECIPIENT = "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p"


def resume(server, path, key=None):
    return Run(server, server.client(key).create_training_client_from_state_with_optimizer(path).result())


@pytest.fixture(scope="module")
def story(model, new_server, tmp_path_factory):
    """The directory of a killed server, and a backup from an earlier stop. Two keys have saved before and after it."""
    folder = tmp_path_factory.mktemp("story")
    server = new_server(model(), folder, "--snapshot-interval", "1h", starter="alone")
    keys = {name: server.add_key(name) for name in ("first", "second")}
    weights = {name: {} for name in keys}
    try:
        service = server.start().client(keys["first"])
        run = Run(server, service.create_lora_training_client(server.model, rank=5, seed=1).result())

        def save(seed, name, **how):
            path = run.train(seed).client.save_state(name, **how).result().path
            weights["first"][path] = run.probe()
            return path

        early = save(1, "early", ttl_seconds=3600, user_metadata={"epoch": "1"})
        save(2, "latest")
        deleted = save(3, "deleted")
        at_backup = run.probe()
        assert server.stop() == 0
        shutil.copytree(server.state, folder / "backup")
        server.start()
        save(4, "latest", overwrite=True)
        late = save(5, "late")
        secret = run.client.save_weights_external("secret", age_encryption_recipients=[AGE_RECIPIENT]).result().path
        with Raw(server, keys["first"]) as first, Raw(server, keys["second"]) as second:
            checkpoint_route = f"training_runs/{run.client.model_id}/checkpoints/weights"
            first.delete(f"{checkpoint_route}/deleted").raise_for_status()
            del weights["first"][deleted]
            first.post(f"{checkpoint_route}/late/publish").raise_for_status()
            weights["second"][second.call("copy_weights", source_path=late)["tinker_path"]] = weights["first"][late]
            last_future = first.step(run.client.model_id, 1000)
        holder = service._session_holder  # closed as conftest.py does, since this client outlives its server
        holder.run_coroutine_threadsafe(holder.aclose()).result()
    finally:
        server.kill()
    return SimpleNamespace(
        folder=folder,
        keys=keys,
        weights=weights,
        run=run.client.model_id,
        early=early,
        secret=secret,
        at_backup=at_backup,
        last_future=last_future,
    )


@pytest.fixture
def server(story, private, tmp_path):
    shutil.copytree(story.folder / "state", tmp_path / "state")
    return private(folder=tmp_path, starter="alone")


def rewrite(name, change):
    return lambda state, backup: (state / name).write_bytes(change((state / name).read_bytes()))


def remove(*names):
    return lambda state, backup: [(state / name).unlink() for name in names]


def put_back(*names):
    def damage(state, backup):
        (state / "tinkerd.db-wal").unlink()
        for name in names:
            shutil.copy(backup / name, state)

    return damage


def keep_only_the_files(state, backup):
    remove("tinkerd.db-wal", "commits")(state, backup)
    (state / "tinkerd.db").write_bytes(b"")


LOSSES = {
    "empty": (rewrite("tinkerd.db", lambda old: b""), "is empty"),
    "missing": (remove("tinkerd.db"), "is missing"),
    "empty, and no other record": (keep_only_the_files, "is empty"),
    "overwritten": (rewrite("tinkerd.db", lambda old: os.urandom(len(old))), "is damaged"),
    "older copy": (put_back("tinkerd.db"), "has lost acknowledged work"),
    "older copy with its count": (put_back("tinkerd.db", "commits"), "has lost acknowledged work: it is older than"),
    "log lost": (remove("tinkerd.db-wal"), "has lost acknowledged work"),
    "bit flipped in the log": (
        rewrite("tinkerd.db-wal", lambda old: flip_bit(old, len(old) // 3)),
        "has lost acknowledged work",
    ),
    "log cut short": (rewrite("tinkerd.db-wal", lambda old: old[: len(old) * 9 // 10]), "has lost acknowledged work"),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_database_that_has_lost_work_is_refused_and_its_checkpoints_are_recovered(story, server, loss):
    damage, cause = LOSSES[loss]
    damage(server.state, story.folder / "backup")
    before = contents(server)
    assert_refuses(server, f"tinkerd.db {cause}.*tinkerd recover")
    assert contents(server) == before
    assert cause in check(server)[0]

    files = adapter_files(server)
    recover(server)
    assert check(server) == []
    assert "nothing to recover" in recover(server)
    server.start()
    assert adapter_files(server) == files
    for name, key in story.keys.items():
        listed = checkpoints(server, key)
        assert {path for path in listed if "/recovered-" not in path} - {story.secret} == set(story.weights[name])
        assert not any(checkpoint.public or checkpoint.expires_at for checkpoint in listed.values())
        for path, expected in story.weights[name].items():
            assert same_bits(resume(server, path, key).probe(), expected)

    key = story.keys["first"]
    listed = checkpoints(server, key)
    assert listed[story.early].user_metadata == {"epoch": "1"}
    assert all(
        name.endswith(".age") for name in server.rest_client(key).get_external_weights_urls(story.secret).result().urls
    )
    (snapshot,) = (path for path in listed if "/weights/recovered-" in path)
    assert same_bits(resume(server, snapshot, key).probe(), story.at_backup)
    with Raw(server, key) as raw:
        answer = raw.post("optim_step", json={"model_id": story.run, "seq_id": 2000, "adam_params": {}})
        error = answer.text if answer.status_code == 404 else raw.result(answer.json())["error"]
        assert re.search("has ended|has lost work.*held back", error)
        assert raw.poll(story.last_future).status_code == 410


def flip_in(server, name, needle):
    """Flips a bit of some bytes in a table or an index, where the database still has the right structure after it."""
    pages = query(server, "SELECT pgoffset, pgsize FROM dbstat WHERE name = ? AND pagetype = 'leaf'", name)
    file = server.state / "tinkerd.db"
    content = file.read_bytes()
    offset = max(content.rfind(needle, start, start + size) for start, size in pages)
    assert offset > 0
    file.write_bytes(flip_bit(content, offset))


@pytest.mark.parametrize(
    "damage",
    [
        lambda server, story: flip_in(server, "sessions", story.run.split(":")[0].encode()),
        lambda server, story: flip_in(server, "runs", b"second"),
        lambda server, story: flip_in(server, "checkpoints", AGE_RECIPIENT.encode()),
        lambda server, story: flip_in(server, "checkpoints_by_expiry", expiry_of(server, story.early)),
        lambda server, story: flip_in(server, "sqlite_schema", b"finish_reason"),
        lambda server, story: flip_in(server, "sqlite_schema", b"commits INTEGER"),
        lambda server, story: query(server, "DELETE FROM sessions"),
    ],
    ids=["session's id", "owner", "recipient", "time to live", "column", "column of the count", "missing session"],
)
def test_damage_to_the_catalog_is_refused_and_recovered(story, server, damage):
    damage(server, story)
    files = adapter_files(server)
    assert_refuses(server, "tinkerd.db is damaged.*tinkerd recover")
    assert adapter_files(server) == files
    assert f"recovered: {story.early} of first" in recover(server)
    assert check(server) == []


def expiry_of(server, path):
    return query(server, "SELECT expires FROM checkpoints WHERE path = ?", path)[0][0].to_bytes(4, "big")


def test_files_that_are_put_back_after_a_recovery_are_kept_and_recovered_again_and_again(story, server):
    backup = story.folder / "backup"
    put_back("tinkerd.db")(server.state, backup)
    for file in adapter_files(server) - {server.state / "adapters" / file.name for file in backup.glob("adapters/*")}:
        file.rename(server.state.parent / file.name)
    (server.state / "adapters" / query(server, "SELECT snapshot FROM runs")[0][0]).unlink()
    assert f"dropped: tinker://{story.run}/weights/deleted" in recover(server)
    assert check(server) == []
    for file in [*server.state.parent.glob("?" * 32), *backup.glob("adapters/*")]:
        shutil.copy(file, server.state / "adapters")
    files = adapter_files(server)
    assert server.start().stop() == 0
    assert adapter_files(server) == files

    recover(server)
    with server:
        names = set(checkpoints(server, story.keys["first"]))
    assert sum("/latest" in name for name in names) == 2
    (server.state / "tinkerd.db").unlink()
    recover(server)
    assert set(checkpoints(server.start(), story.keys["first"])) == names


def test_a_recovery_that_is_killed_leaves_a_whole_database_whole(story, server):
    shutil.copytree(story.folder / "backup/adapters", server.state / "adapters", dirs_exist_ok=True)
    before = shutil.copytree(server.state, server.state.with_name("before"))
    control = faults.inject(server)
    for countdown in itertools.count(1):
        control.arm(faults.KILL, countdown, only="rename")
        command = [server.binary, "recover", "--state-dir", server.state]
        status = subprocess.run(command, env=server.env, capture_output=True, check=False).returncode
        assert check(server) == []
        assert query(server, "SELECT count(*) FROM runs WHERE ended IS NULL AND held_back IS NULL") == [(1,)]
        if status == 0:
            break
        shutil.rmtree(server.state)
        shutil.copytree(before, server.state)
    assert countdown > 3


def test_a_lost_label_is_written_again(server):
    (label,) = (server.state / "labels").iterdir()
    label.unlink()
    server.start()
    assert label.exists()


def test_a_whole_directory_passes_the_check_and_has_nothing_to_recover(server):
    assert check(server) == []
    before = contents(server)
    assert "nothing to recover" in recover(server)
    assert contents(server) == before
    server.start()
    for command in ("check", "recover"):
        assert "is in use" in server.ask(command).stderr


def test_the_check_names_each_damaged_or_missing_file_and_what_it_is(story, server):
    (damaged,), (missing,) = query(
        server, "SELECT file FROM checkpoints WHERE path LIKE '%/early' OR path LIKE '%/latest' ORDER BY path"
    )
    file = server.state / "adapters" / damaged
    file.write_bytes(flip_bit(file.read_bytes(), 1000))
    (server.state / "adapters" / missing).unlink()
    problems = "\n".join(check(server))
    assert re.search(f"{story.early}: .*{damaged} is damaged", problems)
    assert re.search(f"/latest: .*{missing}: No such file", problems)
    assert len(problems.splitlines()) == 2


def test_a_file_that_the_database_never_knew_is_kept(story, server):
    ((name,),) = query(server, "SELECT file FROM checkpoints WHERE path = ?", story.early)
    shutil.copy(server.state / "adapters" / name, server.state / "adapters" / ("0" * 32))
    (server.state / "adapters/README").write_text("mine")
    files = adapter_files(server)
    with server:
        assert "2 file(s) that the database does not name" in server.log()
        Run(server).client.save_state("sweeps").result()
        assert adapter_files(server) > files


def test_the_whole_file_of_a_save_that_a_crash_cut_short_is_removed(private):
    server = private("--snapshot-interval", "1h", starter="alone")
    control = faults.inject(server)
    with Raw(server.start()) as raw:
        run = raw.create_run()
        control.arm(faults.KILL, 2, only="sync adapters")  # the folder's sync, which follows the file's and the rename
        future = raw.call("save_weights", model_id=run, seq_id=1, path="once")
        server.process.wait(timeout=60)
        (orphan,) = adapter_files(server)
        assert read_checkpoint(orphan).label["path"] == f"tinker://{run}/weights/once"
        server.start()
        assert "error" not in raw.result(future)
        assert len(adapter_files(server) - {orphan}) == len(adapter_files(server)) == 1


@pytest.fixture
def format_1(private, tmp_path):
    with tarfile.open(Path(__file__).parent / "kept/format-1.tar.xz") as kept:
        kept.extractall(tmp_path)
    return private("--served-name", "kept", model_folder=tmp_path / "model", folder=tmp_path, starter="alone")


def probe_kept(server, path):
    return resume(server, path).forward(random_data(1, [9], vocabulary=16))


def test_format_1_checkpoints_get_labels_and_so_keep_their_names(format_1):
    assert check(format_1) == []
    with format_1:
        (path,) = checkpoints(format_1)
        expected = probe_kept(format_1, path)
    (format_1.state / "tinkerd.db").write_bytes(b"")
    assert f"recovered: {path} of admin" in recover(format_1)
    assert same_bits(probe_kept(format_1.start(), path), expected)


def test_a_damaged_format_1_database_still_gives_the_names_of_its_checkpoints(format_1):
    ((path, run),) = query(format_1, "SELECT path, id FROM checkpoints JOIN runs ON runs.number = run")
    flip_in(format_1, "runs_by_session", run.split(":")[0].encode())
    assert_refuses(format_1, "tinkerd.db is damaged")
    assert f"recovered: {path} of admin" in recover(format_1)


def test_the_files_of_a_format_1_directory_without_its_database_go_to_the_administrator(format_1, private, tmp_path):
    shutil.copytree(format_1.state, tmp_path / "whole/state")
    with private(*format_1.options[2:], model_folder=format_1.model, folder=tmp_path / "whole") as whole:
        (path,) = checkpoints(whole)
        expected = probe_kept(whole, path)
    (format_1.state / "tinkerd.db").write_bytes(b"")
    (format_1.state / "tinkerd.db-wal").unlink()
    files = adapter_files(format_1)
    assert_refuses(format_1, "is empty")
    recover(format_1)
    recovered = checkpoints(format_1.start())
    assert len(recovered) == len(files)
    assert any(same_bits(probe_kept(format_1, path), expected) for path in recovered if "/weights/" in path)


def test_a_save_does_the_same_work_beside_3000_checkpoints(private):
    server = private("--snapshot-interval", "1h", starter="alone")
    control = faults.inject(server)
    with Raw(server.start()) as raw:
        run = raw.create_run()

        def save(seq_id):
            assert "error" not in raw.result(raw.call("save_weights", model_id=run, seq_id=seq_id, path=f"{seq_id}"))

        def allocations(seq_id):
            save(seq_id)
            return control.count("allocate", lambda: [save(seq_id + 1 + index) for index in range(5)])

        few = allocations(1)
        assert server.stop() == 0
        query(
            server,
            "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 3000) "
            "INSERT INTO checkpoints (path, run, kind, file, size, created) "
            "SELECT 'other-' || n, 1, 0, printf('%032x', n), 1, 1 FROM numbers",
        )
        query(server, "UPDATE checkpoints SET label = 1")
        for number in range(1, 3001):
            (server.state / f"adapters/{number:032x}").touch()
        server.start()
        assert allocations(10) < 1.2 * few
