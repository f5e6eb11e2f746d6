"""What samplers record for stable_reinforce survives a crash, stays within its key's limit, and expires."""

import contextlib
import errno
import sqlite3
from dataclasses import replace

import numpy as np
import pytest
import tinker

from support import faults
from support.clock import control_clock
from support.data import random_tokens, same_bits
from support.keys import Key
from support.models import write_model
from support.rollouts import TOP_TOKENS, Policy, failure_of, recording_sampler, rl_data, roll_out
from support.runs import Run
from support.state import flip_bit
from support.waiting import wait_for

LOSS = "stable_reinforce"
TOKEN_BYTES = (TOP_TOKENS + 1) * 8
PROMPT = random_tokens(0, 5)
HOUR = 3600


def crash(server):
    server.kill()
    server.start()


def record_bytes(server, key="admin"):
    return next(each for each in server.status()["tenants"] if each["name"] == key)["record_bytes"]


def submit(sampler, count, tokens):
    parameters = tinker.SamplingParams(max_tokens=tokens, stop=[])
    return sampler.sample(tinker.ModelInput.from_ints(PROMPT), count, parameters)


def test_served_samples_can_be_trained_on_after_a_crash_and_their_spans_are_still_checked(shared, private):
    def scenario(server, interrupt):
        run = Policy(server)
        data, plain = rl_data(run.recording_sampler, lengths=(9, 130)), roll_out(run.sampler(), PROMPT)[0]
        one, other = roll_out(run.recording_sampler, PROMPT, 2)
        run.train(1)
        interrupt(server)
        run.backward(data, LOSS)
        run.backward([plain.datum()], "importance_sampling")
        assert "without record_stability_info=True" in failure_of(run.client.forward([plain.datum()], LOSS))
        one.id = other.id
        assert "the datum has other tokens" in failure_of(run.client.forward([one.datum()], "importance_sampling"))
        run.step()
        return run.probe()

    assert same_bits(scenario(private().start(), crash), scenario(shared(), lambda server: None))


def test_a_record_expires_a_day_after_its_last_use_and_a_replay_does_not_need_it(private):
    server = private("--snapshot-interval", "7d", "--session-timeout", "7d", starter="alone")
    clock = control_clock(server)
    run = Policy(server.start())
    used, unused = ([each.datum() for each in roll_out(run.recording_sampler, PROMPT, 2)] for _ in range(2))
    both = record_bytes(server)
    assert both >= 4 * 9 * TOKEN_BYTES
    clock.value += 23 * HOUR
    run.backward(used, LOSS)
    assert record_bytes(server) == both
    clock.value += 2 * HOUR
    wait_for(lambda: record_bytes(server) < both, "one record to expire")
    assert "its record has expired" in failure_of(run.client.forward_backward(unused, LOSS))
    run.backward(used, LOSS)
    run.step()
    run.backward(used, LOSS)
    weights = run.probe()
    clock.value += 25 * HOUR
    wait_for(lambda: record_bytes(server) == 0, "the other to expire")
    crash(server)
    assert same_bits(run.probe(), weights)
    assert run.step().metrics["unclipped_grad_l2:mean"] > 0


def test_a_key_at_its_limit_loses_records_that_it_has_used_and_then_its_samples_fail(private):
    with private("--record-limit", "100K", starter="alone") as server:
        run = Policy(server)
        first, second = (
            [each.datum() for each in roll_out(run.recording_sampler, PROMPT, max_tokens=150)] for _ in range(2)
        )
        assert "this key's records would exceed 100 KiB (the server's --record-limit)" in failure_of(
            submit(run.recording_sampler, 1, 150)
        )
        assert submit(run.sampler(), 1, 150).result().sequences
        assert "datum 1: " in failure_of(run.client.forward([*first, replace(second[0], model_input_spans=[])], LOSS))
        assert "would exceed" in failure_of(submit(run.recording_sampler, 1, 150)), "a refused request counted as a use"

        service = server.client(server.add_key("other"))
        sampler = service.create_sampling_client(base_model=server.model, record_stability_info=True).result()
        assert submit(sampler, 2, 150).result().sequences
        assert record_bytes(server, "other") >= 300 * TOKEN_BYTES

        run.backward(second, LOSS)
        third = [each.datum() for each in roll_out(run.recording_sampler, PROMPT, max_tokens=150)]
        run.backward(first + third, LOSS)
        assert "its record has expired" in failure_of(run.client.forward_backward(second, LOSS))
        assert 300 * TOKEN_BYTES <= record_bytes(server) <= 100 * 1024


def test_records_leave_room_on_a_disk_that_is_smaller_than_their_limit(private, network):
    host = network.hosts[1]
    server = private(prefix=host.prefix, starter="alone")
    server.state.mkdir()
    host.run(f"mount -t tmpfs -o size=12m none {server.state}")
    run = Policy(network.start(server))
    service = server.client(server.add_key("other"))
    sampler = service.create_sampling_client(base_model=server.model, record_stability_info=True).result()
    used = [roll_out(run.recording_sampler, PROMPT, 64, max_tokens=30)[0].datum()]
    run.backward(used, LOSS)
    with pytest.raises(tinker.RequestFailedError, match="has room for only"):
        for _ in range(8):  # a third of the disk holds seven of these at most
            submit(sampler, 64, 30).result()
    assert "made room for others" in failure_of(run.client.forward(used, LOSS))
    run.train(1)
    service.close("success").result(timeout=30)
    wait_for(lambda: record_bytes(server, "other") == 0, "the session's records to go")
    run.backward(rl_data(run.recording_sampler), LOSS)


def test_records_go_with_their_session_and_give_the_disk_space_back(private):
    with private(starter="alone") as server:
        run = Run(server)
        assert submit(run.sampler(), 1, 5).result().sequences
        assert not (server.state / "sequences.db").exists()
        kept = [roll_out(recording_sampler(run), PROMPT)[0].datum()]
        size = record_bytes(server)

        service = server.client()
        sampler = service.create_sampling_client(base_model=server.model, record_stability_info=True).result()
        submit(sampler, 64, 100).result()
        for future in [submit(sampler, 1, 1) for _ in range(300)]:  # more than one transaction drops
            future.result()
        assert record_bytes(server) > size + 6400 * TOKEN_BYTES
        service.close("success").result()
        wait_for(lambda: record_bytes(server) == size, "the session's records to go")
        files = list(server.state.glob("sequences.db*"))
        wait_for(lambda: sum(each.stat().st_size for each in files) < 6400 * TOKEN_BYTES / 4, "the files to shrink")
        run.backward(kept, LOSS)


@pytest.mark.parametrize("ending", ["cancelled", "crashed"])
def test_a_sample_that_is_not_served_leaves_no_record(private, ending):
    server = private(starter="alone").start()
    with Key(server, "key") as key:
        future = key.submit(PROMPT, 64, 600, record_stability_info=True, **key.create_sampler()[1])
        wait_for(lambda: record_bytes(server, "key") > 0, "a part to be written")
        if ending == "cancelled":
            key.cancel([future])
            wait_for(lambda: record_bytes(server, "key") == 0, "the parts to go")
        else:
            crash(server)
        future = key.submit(PROMPT, record_stability_info=True, **key.create_sampler()[1])
        assert len(key.completions(future)) == 1
    assert record_bytes(server, "key") < 3 * TOKEN_BYTES


def test_recording_needs_a_session(shared):
    with Key(shared(), "sessionless") as key:
        assert (
            "record_stability_info needs a sampling_session_id"
            in key.result(key.submit(PROMPT, record_stability_info=True))["error"]
        )


@pytest.mark.parametrize("off", [False, None, 0], ids=str)
def test_every_way_to_say_no_still_gives_a_sample(shared, off):
    with Key(shared(), f"off-{off}") as key:
        assert key.completions(key.submit(PROMPT, record_stability_info=off)) == key.completions(key.submit(PROMPT))


def test_recording_needs_more_tokens_than_a_record_lists(private, tmp_path):
    with private(
        model_folder=write_model(tmp_path / "model", "llama", vocab_size=TOP_TOKENS), starter="alone"
    ) as server:
        sampler = server.client().create_sampling_client(base_model=server.model, record_stability_info=True).result()
        future = sampler.sample(tinker.ModelInput.from_ints([1]), 1, tinker.SamplingParams(max_tokens=1))
        assert "record_stability_info needs a vocabulary of more than 32 tokens" in failure_of(future)


@pytest.mark.parametrize("operation", ["write sequences.db", "sync sequences.db"])
def test_a_sample_whose_record_cannot_be_stored_fails_and_harms_no_other(private, operation):
    server = private(starter="alone")
    control = faults.inject(server)
    with server:
        run = Policy(server)
        earlier = rl_data(run.recording_sampler)
        control.arm(errno.EIO, only=operation)
        assert "the sample's record cannot be stored" in failure_of(submit(run.recording_sampler, 2, 5))
        run.backward(earlier + rl_data(run.recording_sampler), LOSS)


def test_the_parts_of_a_sample_that_failed_while_the_disk_did_are_dropped_afterwards(private):
    server = private("--record-lifetime", "2s", starter="alone")
    control = faults.inject(server)
    with server, Key(server, "key") as key:
        future = key.submit(PROMPT, 16, 600, record_stability_info=True, **key.create_sampler()[1])
        wait_for(lambda: record_bytes(server, "key") > 0, "a part to be written")
        control.arm(errno.ENOSPC, lasting=True, only="write sequences.db")
        assert "the sample's record cannot be stored" in key.result(future)["error"]
        wait_for(lambda: key.unfinished() == 0, "the sample to end")
        hits = control.hits
        wait_for(lambda: control.hits > hits + 1, "attempts to drop the parts")
        control.clear()
        wait_for(lambda: record_bytes(server, "key") == 0, "the parts to go")


def test_a_damaged_record_fails_its_step_and_a_damaged_database_is_begun_again(private):
    server = private(starter="alone").start()
    file, run = server.state / "sequences.db", Policy(server)
    data, weights = rl_data(run.recording_sampler), run.probe()
    server.stop()
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        row, cells = database.execute("SELECT max(rowid), cells FROM parts").fetchone()
        database.execute("UPDATE parts SET cells = ? WHERE rowid = ?", (flip_bit(cells, 4), row))
    server.start()
    run.backward(data[:2], LOSS)
    assert "sequences.db has a damaged record" in failure_of(run.client.forward_backward(data, LOSS))
    assert "gradient was discarded" in failure_of(run.client.optim_step(tinker.AdamParams()))
    assert same_bits(run.probe(), weights)

    server.stop()
    file.write_bytes(np.random.default_rng(0).bytes(50000))
    server.start()
    assert "its record has expired" in failure_of(run.client.forward_backward(data, LOSS))
    run.backward(rl_data(run.recording_sampler), LOSS)
    assert "sequences.db is damaged, and is begun again" in server.log()
