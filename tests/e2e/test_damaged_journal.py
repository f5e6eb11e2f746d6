"""Damage to a run's journal is named, and never replays to other weights."""

import re
import shutil
import struct
from types import SimpleNamespace

import numpy as np
import pytest

from support.data import VOCABULARY, datum, logprobs_of, random_data, same_bits
from support.raw import Raw
from support.runs import PROPORTIONAL_ADAM, Run
from support.state import check, checkpoints, flip_bit, query, recover
from support.waiting import wait_for

PROBE = random_data(999, [40])


@pytest.fixture(scope="module")
def story(model, new_server, tmp_path_factory):
    """Two runs that each have a snapshot, a checkpoint and a later step. The first also has a pending request."""
    folder = tmp_path_factory.mktemp("story")
    server = new_server(model(), folder, "--snapshot-interval", "1h")
    try:
        with Raw(server.start()) as raw:
            runs = [raw.create_run(), raw.create_run()]
            for seed in (1, 2):
                for run in runs:
                    unread = raw.train(run, 10 * seed, random_data(seed))
                    raw.step(run, 10 * seed + 1)
                    raw.result(raw.call("save_weights", model_id=run, seq_id=10 * seed + 2, path=f"after-{seed}"))
                if seed == 1:
                    server.stop()
                    server.start()
            server.rank_processes()[1].suspend()
            pending = raw.train(runs[0], 30, random_data(3))
    finally:
        server.kill()
    return SimpleNamespace(state=server.state, run=runs[0], bystander=runs[1], pending=pending, unread=unread)


@pytest.fixture
def server(story, private, tmp_path):
    shutil.copytree(story.state, tmp_path / "state")
    return private(folder=tmp_path, starter="alone")


def flip_in_request(seq_id, needle):
    def damage(server):
        ((request,),) = query(
            server, "SELECT bytes FROM requests JOIN entries ON number = entry WHERE run = 1 AND seq_id = ?", seq_id
        )
        changed = flip_bit(request, request.index(needle))
        query(
            server,
            "UPDATE requests SET bytes = ? WHERE entry = (SELECT number FROM entries WHERE run = 1 AND seq_id = ?)",
            changed,
            seq_id,
        )

    return damage


def tokens_of(seed):
    return struct.pack("<7i", *random_data(seed)[1].model_input.to_ints())


def sql(statement):
    return lambda server: query(server, statement)


DAMAGES = {
    "token": flip_in_request(20, tokens_of(2)),
    "learning rate": flip_in_request(21, struct.pack("<d", PROPORTIONAL_ADAM["learning_rate"])),
    "pending token": flip_in_request(30, tokens_of(3)),
    "state": sql("UPDATE entries SET state = 1 WHERE run = 1 AND seq_id = 21"),
    "replicas": sql("UPDATE entries SET replicas = 3 WHERE run = 1 AND seq_id = 20"),
    "missing entry": sql("DELETE FROM entries WHERE run = 1 AND seq_id = 21"),
    "missing last entries": sql("DELETE FROM entries WHERE run = 1 AND seq_id >= 21"),
    "missing request": sql("DELETE FROM requests WHERE entry = (SELECT max(entry) FROM requests)"),
    "seed": sql("UPDATE runs SET seed = seed + 2 WHERE number = 1"),
    "LoRA rank": sql("UPDATE runs SET rank = 4 WHERE number = 1"),
    "optimizer": sql("UPDATE runs SET optimizer = 1 WHERE number = 1"),
    "unknown optimizer": sql("UPDATE runs SET optimizer = -7 WHERE number = 1"),
    "snapshot's place": sql("UPDATE runs SET snapshot_entry = last_entry WHERE number = 1"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_journal_holds_its_run_back_and_nothing_else(shared, story, server, damage):
    DAMAGES[damage](server)
    checked = server.ask("check").stdout
    expected = Run(shared()).train(1, 2).probe()
    for seq_id in (40, 50):
        with Raw(server.start()) as raw:
            error = raw.result(raw.train(story.run, seq_id, PROBE))["error"]
            assert re.search("cannot be restored.*tinkerd.db is damaged.*held back", error)
            assert same_bits(logprobs_of(raw.result(raw.train(story.bystander, seq_id, PROBE))), expected)
        if seq_id == 50:
            assert same_bits(Run.resume(server, f"tinker://{story.run}/weights/after-2", True).probe(), expected)
        server.kill()
    assert re.search(f"problem: .*{story.run}.*tinkerd.db is damaged", checked)
    assert "1 problem(s)" in checked


def test_recovery_makes_a_checkpoint_of_a_damaged_runs_snapshot(shared, story, server):
    DAMAGES["token"](server)
    output = recover(server)
    assert story.run in output
    assert story.bystander not in output
    assert check(server) == []
    (path,) = (path for path in checkpoints(server.start()) if "recovered" in path)
    assert path.startswith(f"tinker://{story.run}/weights/")
    assert same_bits(Run.resume(server, path, optimizer=True).train(2).probe(), Run(shared()).train(1, 2).probe())
    with Raw(server) as raw:
        assert "held back" in raw.result(story.pending)["error"]
        assert raw.gradient_norm(story.bystander, 40) == 0


def test_a_damaged_result_is_named_and_not_delivered(story, server):
    entry = int(story.unread["request_id"].removeprefix("entry-"))
    ((result,),) = query(server, "SELECT bytes FROM results WHERE entry = ?", entry)
    query(server, "UPDATE results SET bytes = ? WHERE entry = ?", flip_bit(result, 100), entry)
    (problem,) = check(server)
    assert f"the result of entry {entry} does not match" in problem
    with Raw(server.start()) as raw:
        response = raw.poll(story.unread)
        assert (response.status_code, "does not match its checksum" in response.text) == (400, True)


def test_a_large_request_and_its_result_are_files_that_are_checked_and_removed(private):
    targets = np.random.default_rng(1).integers(0, VOCABULARY, (500, 600))
    data = [datum(targets[:, 0], targets, weights=np.ones(targets.shape))]
    server = private("--snapshot-interval", "1h", starter="alone")
    with Raw(server.start()) as raw:
        run = raw.create_run()
        future = raw.train(run, 1, data)
        expected = logprobs_of(raw.result(future))
        raw.gradient_norm(run, 2)
        probe = logprobs_of(raw.result(raw.train(run, 3, PROBE)))
        server.kill()
        result, request = sorted((server.state / "journal").iterdir(), key=lambda file: file.stat().st_size)
        for file in (result, request):
            whole = file.read_bytes()
            file.write_bytes(flip_bit(whole, 10**6))
            assert len(check(server)) == 1
            file.unlink()
            assert len(check(server)) == 1
            file.write_bytes(whole)
        (server.state / "journal/left-by-a-crash").touch()
        server.start()
        assert same_bits(logprobs_of(raw.result(future)), expected)
        assert same_bits(logprobs_of(raw.result(raw.train(run, 4, PROBE))), probe)
        raw.call(f"sessions/{run.split(':')[0]}/finish")
        wait_for(lambda: not any((server.state / "journal").iterdir()), "the journal's files to go")
