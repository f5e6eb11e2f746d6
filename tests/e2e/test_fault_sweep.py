"""Fails one write, sync, rename or allocation of a short scenario at a time, with and without a restart after it. The
client must get either the undisturbed weights or an error that names the cause.

By default a seeded choice of the operations is failed. TINKERD_FAULTS=all fails every one of them in turn, and a number
fails that many of each kind.
"""

import errno
import itertools
import os
import random
import re
import time

import httpx
import pytest
from tinker import types

from support import faults
from support.data import logprobs_of, random_data, same_bits
from support.raw import PROTOBUF, Raw, training_message
from support.rollouts import Rollout
from support.runs import PROPORTIONAL_ADAM
from support.state import check

FAULTS = os.environ.get("TINKERD_FAULTS", "4")
SEED = int(os.environ.get("TINKERD_SEED", 1))

KINDS = {
    "write, full": ("write", errno.ENOSPC),
    "write, failing": ("write", errno.EIO),
    "sync": ("sync", errno.EIO),
    "rename": ("rename", errno.EIO),
    "allocation": ("allocate tinkerd", errno.ENOMEM),
    "allocation by SQLite": ("allocate libsqlite3", errno.ENOMEM),
    "allocation by the HTTP library": ("allocate libmicrohttpd", errno.ENOMEM),
}
CAUSES = "No space left|disk is full|Input/output error|disk I/O error|out of memory|Cannot allocate memory"
STEPS = [[1, 2], [3]]  # the seeds of each step's forward_backward calls


class RefusedError(Exception):
    pass


class Client:
    """Retries what the SDK would retry, but without its pauses, and restarts the server once the fault has struck."""

    def __init__(self, server, control, restarts):
        self.server, self.control, self.restarts = server, control, restarts
        self.raw, self.seq_ids, self.errors = Raw(server), itertools.count(1), []

    def restart(self):
        self.server.kill()
        self.control.countdown, self.restarts = 0, False
        self.server.start()

    def post(self, route, **how):
        deadline = time.monotonic() + 60
        while True:
            assert time.monotonic() < deadline, f"{route} gets no answer"
            try:
                response = self.raw.post(route, **how)
            except httpx.TransportError:
                if self.server.process.poll() is not None:
                    assert re.search(CAUSES, self.server.log()), self.server.log()
                    self.restart()
                continue
            if response.status_code not in (408, 429) and response.status_code < 500:
                return response

    def call(self, route, **how):
        response = self.post(route, **how)
        if response.status_code != 200:
            raise RefusedError(response.text)
        return response.json()

    def ask(self, route, kind=types.ForwardBackwardOutput, **how):
        """Returns the result of a request that has a future, or None after noting its error."""
        try:
            self.accepted = self.call(route, **how)
            future = {"request_id": self.accepted["request_id"]}
            response = self.post("retrieve_future", json=future, headers={"Accept": f"{PROTOBUF}, application/json"})
            if response.status_code == 410 and route == "asample":
                return self.ask(route, kind, **how)
            if response.status_code != 200 or b'"error"' in response.content[:20]:
                raise RefusedError(response.text)
            return self.raw.parse(response, kind)
        except RefusedError as error:
            self.errors.append(f"{route}: {error}")
            return None
        finally:
            if self.restarts and self.control.hits:
                self.restart()

    def submit(self, route, **body):
        return self.ask(route, json={"model_id": self.run, "seq_id": next(self.seq_ids), **body})

    def train(self, seed, forward_only=False):
        message = training_message(self.run, next(self.seq_ids), random_data(seed, [5, 9]))
        message.forward_only = forward_only
        return self.ask("forward_backward", content=message.SerializeToString(), headers={"Content-Type": PROTOBUF})

    def begin(self):
        session = self.call("create_session", json={"tags": []})["session_id"]
        self.session, self.run = session, f"{session}:train:0"
        body = {"session_id": session, "model_seq_id": 0, "base_model": self.server.model}
        return self.ask("create_model", json=body | {"lora_config": {"rank": 2, "seed": 1}})

    def step(self, seeds):
        """Sends the optim_step even if a part has failed, as a script does that does not wait for each result."""
        parts = [self.train(seed) for seed in seeds]
        stepped = self.submit("optim_step", adam_params=PROPORTIONAL_ADAM)
        assert not stepped or all(parts), f"a step was applied without all of its gradient: {self.errors}"
        return stepped

    def probe(self):
        return logprobs_of(self.train(999, forward_only=True))

    def sample(self, sampler):
        """Returns a recorded sample's logprobs, and its loss with stable_reinforce."""
        body = {"prompt": {"chunks": [{"tokens": [3, 1]}]}, "sampling_params": {"max_tokens": 3, "seed": 1, "stop": []}}
        body |= {"sampling_session_id": sampler["sampling_session_id"], "num_samples": 1}
        if not (result := self.ask("asample", types.SampleResponse, json=body | {"record_stability_info": True})):
            return None
        (sequence,), (name,) = result.sequences, self.accepted["sample_sequence_ids"]
        data = [Rollout([3, 1], sequence.tokens, sequence.logprobs, name).datum()]
        message = training_message(self.run, next(self.seq_ids), data)
        message.loss_fn, message.forward_only = "stable_reinforce", True
        scored = self.ask("forward_backward", content=message.SerializeToString(), headers={"Content-Type": PROTOBUF})
        return scored and (sequence.logprobs, scored.metrics["loss:sum"])

    def end(self):
        self.call(f"sessions/{self.session}/finish", json={"reason": {"type": "success"}})
        self.raw.close()


def scenario(client, steps=STEPS):
    """Returns the steps that were taken, and what was saved or sampled after how many of them."""
    taken, seen = [], {}
    for seeds in steps:
        if client.step(seeds):
            taken.append(seeds)
        if "saved" not in seen:
            seen["saved"] = list(taken), client.submit("save_weights", path="saved")
            sampler = client.submit("save_weights_for_sampler", sampling_session_seq_id=0)
            seen["sampled"] = list(taken), sampler and client.sample(sampler)
    return taken, seen


@pytest.fixture(scope="module")
def undisturbed(shared):
    """The probe and the sample for each choice of the steps."""
    outcomes = {}
    for steps in ([], STEPS[:1], STEPS[1:], STEPS):
        client = Client(shared(), faults.Control(), restarts=False)
        client.begin()
        assert all(client.step(seeds) for seeds in steps)
        sample = client.sample(client.submit("save_weights_for_sampler", sampling_session_seq_id=0))
        outcomes[str(steps)] = client.probe(), sample
        client.end()
    return outcomes


def disturb(client, undisturbed):
    """Runs the scenario with a fault armed, and checks what has become of it."""
    try:
        created = client.begin()
    except RefusedError as error:
        client.errors.append(str(error))
        created = None
    taken, seen = scenario(client) if created else (None, None)
    client.control.countdown = 0
    if client.restarts and client.control.hits:
        client.restart()
    assert not client.errors or re.search(CAUSES, client.errors[0]), client.errors
    if not created:
        return
    assert client.errors or taken == STEPS
    assert same_bits(client.probe(), undisturbed[str(taken)][0]), client.errors
    steps, sample = seen["sampled"]
    assert sample in (None, undisturbed[str(steps)][1])
    steps, saved = seen["saved"]
    if saved:
        assert client.submit("load_weights", path=saved["path"], optimizer=True), client.errors
        assert same_bits(client.probe(), undisturbed[str(steps)][0])
    client.end()


@pytest.mark.timeout(300 if FAULTS == "4" else 0)
@pytest.mark.parametrize("kind", KINDS)
def test_one_fault_gives_the_undisturbed_weights_or_names_its_cause(private, undisturbed, kind):
    only, error = KINDS[kind]
    server = private("--snapshot-interval", "0.001s", starter="alone")
    control = faults.inject(server)
    client = Client(server.start(), control, restarts=False)
    count = control.count(only, lambda: client.begin() and scenario(client))
    assert count > 0
    assert not client.errors
    chosen = range(1, count + 1)
    if FAULTS != "all":
        chosen = random.Random(f"{SEED} {kind}").sample(chosen, min(int(FAULTS), count))
    struck, failures = 0, []
    for countdown, restarts in itertools.product(chosen, [False, True]):
        control.arm(error, countdown, only=only)
        try:
            disturb(Client(server, control, restarts), undisturbed)
        except Exception as failure:  # the sweep goes on, so that a long run reports everything that it finds
            failures.append(f"operation {countdown} ({control.victim.decode()}), {restarts=}: {failure!r:.1000}")
            control.countdown = 0
            server.kill()
            server.start()
        struck += control.hits
    print(f"{kind}: {struck} faults in {2 * len(chosen)} tries, of {count} operations")
    assert not failures, "\n".join(failures)
    assert struck > 0
    control.clear()
    assert server.stop() == 0
    assert check(server) == []
