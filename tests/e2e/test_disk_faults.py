"""A disk that fails or fills up fails requests clearly, and damages nothing."""

import errno
import itertools
import os
import re
import subprocess

import httpx
import pytest
import tinker

from support import faults
from support.data import logprobs_of, random_data, same_bits
from support.raw import Raw
from support.runs import Run, adapter_files, read_checkpoint
from support.waiting import in_background, wait_for

STEPS_OF_A_SAVE = {
    "write tinkerd.db-wal",
    "sync tinkerd.db-wal",
    "write adapters/X.draft",
    "sync adapters/X.draft",
    "rename adapters/X.draft",
    "sync adapters",
}


class Saver:
    """Saves under one name again and again, each time with other weights. It uses plain HTTP, because the SDK
    would wait before each retry."""

    def __init__(self, server):
        self.server, self.seq_ids = server, itertools.count(1)
        self.raw = Raw(server)
        self.run, self.reader = self.raw.create_run(), self.raw.create_run()
        self.path = f"tinker://{self.run}/weights/latest"

    def weights_of(self, run):
        return self.raw.result(self.raw.train(run, next(self.seq_ids), random_data(0))).metrics["loss:sum"]

    def train(self):
        self.weights_of(self.run)
        self.raw.gradient_norm(self.run, next(self.seq_ids))
        return self.weights_of(self.run)

    def save(self, seq_id):
        future = self.raw.call("save_weights", model_id=self.run, seq_id=seq_id, path="latest", overwrite=True)
        return self.raw.result(future)

    def stored(self):
        load = self.raw.call("load_weights", model_id=self.reader, seq_id=next(self.seq_ids), path=self.path)
        assert "error" not in self.raw.result(load)
        return self.weights_of(self.reader)


@pytest.mark.timeout(600)  # with SIGKILL, the server starts again for each page that a save writes
@pytest.mark.parametrize("error", [errno.EIO, errno.ENOSPC, faults.KILL], ids=["EIO", "ENOSPC", "SIGKILL"])
def test_a_failure_at_each_write_sync_and_rename_of_a_save_leaves_one_whole_checkpoint(private, error):
    server = private("--snapshot-interval", "1h", starter="alone")
    control = faults.inject(server)
    saver = Saver(server.start())
    saver.train()
    saver.save(next(saver.seq_ids))
    old, victims = saver.stored(), set()
    # The database's writes vary in number, so a single count could pass over an operation that follows them.
    kinds, countdown = ["write tinkerd.db", "sync tinkerd.db", "adapters"], 1
    while kinds:
        new, seq_id = saver.train(), next(saver.seq_ids)
        control.arm(error, countdown, only=kinds[0])
        try:
            result = saver.save(seq_id)
        except httpx.TransportError:
            assert error == faults.KILL
            server.kill()
            server.start()
            result = saver.save(seq_id)
            assert "error" not in result
        hits = control.hits
        control.clear()
        if "error" in result:
            assert re.search(f"{os.strerror(error)}|disk I/O error|disk is full", result["error"])
            assert result["category"] == "server"
        assert saver.stored() == (old := old if "error" in result else new)
        assert saver.weights_of(saver.run) == new
        if hits:
            victims.add(re.sub("[0-9a-f]{32}", "X", control.victim.decode()))
        kinds, countdown = (kinds, countdown + 1) if hits else (kinds[1:], 1)
    assert victims >= STEPS_OF_A_SAVE

    server.kill()
    server.start()
    assert saver.stored() == saver.weights_of(saver.run) == new
    for file in adapter_files(server):
        read_checkpoint(file)


def test_training_that_cannot_be_stored_fails_with_its_step_and_later_steps_work(shared, private):
    server = private()
    control = faults.inject(server)
    run = Run(server.start()).train(1)
    run.backward(random_data(2))
    control.arm(errno.ENOSPC, lasting=True)
    with pytest.raises(tinker.RequestFailedError, match=r"could not be stored.*full"):
        run.backward(random_data(3))
    control.clear()
    tenant = server.status()["tenants"][0]
    assert (tenant["queued_requests"], tenant["queued_bytes"]) == (0, 0)
    with pytest.raises(tinker.RequestFailedError, match="gradient was discarded"):
        run.step()
    expected = Run(shared()).train(1, 4).probe()
    assert same_bits(run.train(4).probe(), expected)
    server.kill()
    server.start()
    assert same_bits(run.probe(), expected)


@pytest.mark.parametrize("restarts", [False, True], ids=["running on", "restarted"])
@pytest.mark.parametrize(
    ("story", "steps"),
    [
        ("b1 B2 . s! b3 s", [3]),  # the step lacks a part of its gradient
        ("b1 B2 S . b3 s", [3]),  # the first whole step once there is room
        ("b1 B2 S . s! b3 s", [3]),
        ("b1 S . b3 s", [3]),  # the client goes on without the step
        ("b1 S . s b3 s", [1, 3]),  # the client sends the step again
        ("b1 S B2 . b2 s! b3 s", [3]),
    ],
)
def test_a_step_is_applied_whole_or_not_at_all_whatever_a_full_disk_refuses(shared, private, story, steps, restarts):
    """b is a forward_backward of that seed's data, and s a step. The disk refuses those in capitals, and s! must fail.
    The dot is the restart."""
    server = private(starter="alone")
    control = faults.inject(server)
    with Raw(server.start()) as raw:
        run, refused = raw.create_run(), None
        for seq_id, word in enumerate(story.split(), 1):
            if word == ".":
                if restarts:
                    server.kill()
                    server.start()
                assert "could not be stored" in raw.result(refused)["error"]
                continue
            if word.isupper():
                control.arm(errno.ENOSPC, lasting=True)
            future = raw.step(run, seq_id) if word[0] in "sS" else raw.train(run, seq_id, random_data(int(word[1])))
            control.clear()
            refused = future if word.isupper() else refused
            cause = "could not be stored" if word.isupper() else "gradient was discarded" if word == "s!" else None
            assert (cause in raw.result(future)["error"]) if cause else ("error" not in str(raw.result(future))), word
        for _ in range(1 + restarts):
            probe = logprobs_of(raw.result(raw.train(run, (seq_id := seq_id + 1), random_data(999, [40]))))
            assert same_bits(probe, Run(shared()).train(*steps).probe())
            server.kill()
            server.start()


def test_a_checkpoint_can_be_deleted_on_a_really_full_disk_even_after_a_restart(private, network):
    host = network.hosts[1]
    server = private(prefix=host.prefix)
    server.state.mkdir()
    host.run(f"mount -t tmpfs -o size=8m none {server.state}")
    run = Run(network.start(server), rank=64).train(1)
    doomed = [run.client.save_state(f"doomed-{index}").result().path for index in range(2)]
    run.backward(random_data(2))

    def fill():
        command = ["dd", "if=/dev/zero", f"of={server.state}/filler", "oflag=append", "conv=notrunc"]
        subprocess.run([*host.prefix, *command], capture_output=True, check=False)

    fill()
    with pytest.raises(tinker.RequestFailedError, match=r"could not be stored.*full"):
        run.backward(random_data(3, [500] * 8))
    server.rest_client().delete_checkpoint_from_tinker_path(doomed[0]).result()
    fill()
    server.kill()
    network.start(server)
    server.rest_client().delete_checkpoint_from_tinker_path(doomed[1]).result()
    assert server.rest_client().list_user_checkpoints().result().checkpoints == []
    with pytest.raises(tinker.RequestFailedError, match="gradient was discarded"):
        run.step()
    run.train(4)


def test_a_really_full_disk_fails_a_save_and_clears_once_there_is_room(private, network):
    host = network.hosts[1]
    server = private(prefix=host.prefix)
    server.state.mkdir()
    host.run(f"mount -t tmpfs -o size=8m none {server.state}")
    run = Run(network.start(server), rank=32).train(1)
    path, expected = run.client.save_state("kept").result().path, run.probe()

    subprocess.run([*host.prefix, "dd", "if=/dev/zero", f"of={server.state}/filler"], capture_output=True, check=False)
    with pytest.raises(tinker.RequestFailedError, match=r"full|No space"):
        run.client.save_state("kept", overwrite=True).result()
    host.run(f"rm {server.state}/filler")

    assert same_bits(Run.resume(server, path, optimizer=True).probe(), expected)
    assert same_bits(Run.resume(server, run.client.save_state("later").result().path, optimizer=True).probe(), expected)


def test_a_request_that_is_answered_before_it_is_acknowledged_can_still_be_polled(private):
    server = private()
    control = faults.inject(server)
    with server, Raw(server) as raw:
        run, worker = raw.create_run(), server.rank_processes()[1]
        worker.suspend()
        raw.train(run, 1, random_data(1))
        wait_for(lambda: server.status()["runs"][0]["state"] == "busy", "the first request to begin")
        control.arm(faults.HOLD)
        step = in_background(raw.step, run, 2)
        wait_for(lambda: control.hits, "the step to be written")
        worker.resume()
        wait_for(lambda: server.status()["tenants"][0]["steps"] == 1, "the step to be taken")
        assert server.status()["tenants"][0]["queued_requests"] == 0
        assert not step.done()
        control.clear()
        assert raw.poll(step.result()).status_code == 200
