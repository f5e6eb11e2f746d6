"""A script carries on, and ends with the same weights, whatever is killed meanwhile.

TINKERD_KILLS sets how many kills the first test makes.
"""

import collections
import contextlib
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.data import assert_close, same_bits
from support.runs import read_checkpoint
from support.servers import QUICK_RESTARTS, client_environment
from support.waiting import wait_for

KILLS = int(os.environ.get("TINKERD_KILLS", 6))
OPTIONS = ["--token-budget", 48, "--snapshot-interval", "1s"]


class Script:
    def __init__(self, server, steps=10**6, rl=True):
        self.server = server
        self.output, self.stop = server.state.with_name("output"), server.state.with_name("stop")
        command = [
            sys.executable,
            Path(__file__).parent / "support/chaos_script.py",
            server.model,
            str(steps),
            self.stop,
            *["RL"] * rl,
        ]
        with self.output.open("w") as output:
            self.process = subprocess.Popen(command, env=client_environment(server), stdout=output)

    def steps(self):
        return [json.loads(line) for line in self.output.read_text().split("\n")[:-1]]

    def wait_for(self, condition, what):
        wait_for(lambda: self.process.poll() is not None or condition(), what, timeout=120, pause=0.001)
        assert self.process.poll() is None, "the script has seen an error"

    def await_progress(self):
        size = self.output.stat().st_size
        self.wait_for(lambda: self.output.stat().st_size > size, "another step")

    def outcome(self):
        assert self.process.wait(timeout=280 + KILLS) == 0
        assert self.server.stop() == 0
        with contextlib.closing(sqlite3.connect(self.server.state / "tinkerd.db")) as database:
            ((file,),) = database.execute("SELECT file FROM checkpoints WHERE path LIKE '%/final'")
        return self.steps(), read_checkpoint(self.server.state / "adapters" / file).arrays

    def finish(self):
        self.await_progress()
        self.stop.touch()
        return self.outcome()


@pytest.fixture
def script():
    scripts = []
    yield lambda *arguments, **how: scripts.append(Script(*arguments, **how)) or scripts[-1]
    for each in scripts:
        each.process.kill()
        each.process.wait()


def kill_repeatedly(server, script, kills, seed):
    rng = random.Random(seed)
    plan = [(moment, victim) for victim in ("head", "worker", "mpirun") for moment in ("any", "save", "replay")]
    plan = [plan[index * 4 % len(plan)] for index in range(kills)]  # a few kills cover every moment and victim
    rng.shuffle(plan)
    plan.sort(key=lambda kill: kill[0] == "replay")
    replays = [kill for kill in plan if kill[0] == "replay"]
    others = plan[: -len(replays)]
    for place in sorted(rng.sample(range(len(others)), len(replays)), reverse=True):
        others.insert(place + 1, replays.pop())  # a replay needs a kill before it

    restorations = 0
    for starts, (moment, victim) in enumerate(others, 1):
        server.await_log("ready at", starts)
        ranks = server.rank_processes()
        target = {"head": ranks[0], "worker": ranks[rng.randrange(1, server.ranks)], "mpirun": ranks[0].parent()}[
            victim
        ]
        if moment == "replay":
            script.wait_for(lambda before=restorations: server.log().count("restoring it") > before, "a replay")
        else:
            script.await_progress()
        if moment == "save":
            script.wait_for(lambda: any((server.state / "adapters").glob("*.draft")), "a save")
        time.sleep(rng.uniform(0, 1 if moment == "any" else 0.005))
        target.send_signal(signal.SIGKILL)
        psutil.wait_procs(ranks.values(), timeout=30)
        restorations = server.log().count("restoring it")
    server.await_log("ready at", kills + 1)
    print(collections.Counter(others))


def assert_kills_change_no_bit(new_server, script, kills, seed):
    server = new_server()
    disturbed = script(server)
    kill_repeatedly(server, disturbed, kills, seed)
    steps, arrays = disturbed.finish()
    print(f"{kills} kills in {len(steps)} steps")

    expected_steps, expected_arrays = script(new_server(), len(steps)).outcome()
    assert steps == expected_steps
    assert same_bits(arrays, expected_arrays)


@pytest.mark.timeout(300 + 20 * KILLS)
@pytest.mark.parametrize(("size", "kills"), [(1, KILLS), (2, 3)], ids=["two replicas", "one replica of two ranks"])
def test_kills_change_no_bit_of_the_losses_samples_or_weights(private, model, script, size, kills):
    def new_server():
        options = [*OPTIONS, *QUICK_RESTARTS, "--ranks-per-replica", size]
        return private(*options, model_folder=model("wide"), ranks=3, starter="launch").start()

    assert_kills_change_no_bit(new_server, script, kills, seed=size)


@pytest.mark.timeout(300 + 20 * KILLS)
@pytest.mark.parametrize(
    ("family", "stage_size", "replicas", "kills"),
    [("llama", 1, 1, 3), pytest.param("qwen3_5_moe", 2, 2, KILLS, marks=pytest.mark.long)],
    ids=["two stages", "two replicas of two split stages"],
)
def test_nor_do_they_with_a_stage_on_each_of_two_hosts(
    private, model, network, script, family, stage_size, replicas, kills
):
    def new_server():
        options = [*OPTIONS, *QUICK_RESTARTS, "--ranks-per-replica", 2 * stage_size, "--strategy", "spread"]
        hosts = network.spread(1 + stage_size * replicas, stage_size * replicas)
        server = network.start(private(*options, model_folder=model(family), starter="launch", **hosts))
        assert {(rank["host"], rank["stage"]) for rank in server.status()["ranks"][1:]} == {("n1", 0), ("n2", 1)}
        return server

    assert_kills_change_no_bit(new_server, script, kills, seed=stage_size)


def test_a_plain_mpirun_with_other_workers_carries_on_within_rounding(private, model, script):
    """The script does not train on its samples, since rounding may change which token is drawn."""
    server = private(*OPTIONS, model_folder=model("wide"), ranks=3).start()
    disturbed = script(server, rl=False)
    rng = random.Random(3)
    for ranks, size in [(2, 1), (4, 1), (3, 2), (1, 1)]:
        disturbed.await_progress()
        time.sleep(rng.uniform(0, 0.3))
        server.kill()
        server.ranks = ranks
        server.options.append(f"--ranks-per-replica={size}")
        server.start()
    steps, arrays = disturbed.finish()

    calm = private(*OPTIONS, model_folder=model("wide"), ranks=3).start()
    expected_steps, expected_arrays = script(calm, len(steps), rl=False).outcome()
    assert_close(*([step["losses"] for step in each] for each in (steps, expected_steps)), 1e-5, "losses", True)
    assert_close(arrays[0], expected_arrays[0], 1e-4, "weights", relative=True)
