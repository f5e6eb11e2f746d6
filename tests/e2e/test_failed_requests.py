"""Every request that a user sees fail is counted once, and gets one line in the log."""

import errno
import itertools
import re

import httpx
import pytest
import tinker

from support import faults
from support.clock import control_clock
from support.data import random_data, random_tokens
from support.raw import Raw
from support.runs import Run, adapter_files, draw, sample

LINE = re.compile(r"\S+ \S+ tinkerd: (\w+): (?:key (\S+)|no key): (.*)")
FAILURE = re.compile(r"(.+?) failed \((client|server)'s fault\)(?: for (\w+ \S+))?: (.*)")
LEVELS = {"client": "info", "server": "error"}
BAD_DATA = random_data(1, vocabulary=10**6)


class User:
    """A key of its own, and what the server says about it."""

    names = itertools.count()

    def __init__(self, server):
        self.server, self.name = server, f"user-{next(self.names)}"
        self.key, self.seen = server.add_key(self.name), 0

    def new_run(self):
        client = self.server.client(self.key).create_lora_training_client(self.server.model, rank=5)
        return Run(self.server, client.result())

    def get(self, path):
        return httpx.get(self.server.url + path, headers={"X-API-Key": self.key}, trust_env=False).raise_for_status()

    def counts(self):
        (tenant,) = self.get("/status").json()["tenants"]
        return tenant["failed_requests"], tenant["server_failures"]

    def new_failures(self):
        """Returns the request, fault, subject and message of each line since the last call, and checks that the counts
        agree with the log."""
        lines = lines_of(self.server, self.name)
        failures = [FAILURE.fullmatch(text).groups() for _, text in lines]
        assert [level for level, _ in lines] == [LEVELS[fault] for _, fault, *_ in failures]
        assert self.counts() == (len(failures), sum(fault == "server" for _, fault, *_ in failures))
        new, self.seen = failures[self.seen :], len(failures)
        return new

    def assert_failed(self, request, subject, message, fault="client"):
        (failure,) = self.new_failures()
        assert failure[:3] == (request, fault, subject)
        assert re.search(message, failure[3])
        return failure[3]

    def assert_fails(self, call, request, subject, message):
        """Checks that the SDK's call fails, and that the log has the message that its user saw."""
        with pytest.raises((tinker.TinkerError, ValueError)) as caught:
            call().result()
        assert self.assert_failed(request, subject, message) in str(caught.value).replace("\\'", "'")


def lines_of(server, name, marks=itertools.count()):  # noqa: B008
    """Lines are written in order, so all are there once that of one more failure is."""
    mark = f"mark-{next(marks)}-"
    with Raw(server) as raw:
        raw.get(mark)
    server.await_log(mark, timeout=20)
    matches = filter(None, map(LINE.fullmatch, server.log().splitlines()))
    return [(match[1], match[3]) for match in matches if match[2] == name]


@pytest.fixture
def user(shared):
    return User(shared("llama", "--queue-limit", "64K"))


def test_a_script_in_which_nothing_fails_has_no_failures(user):
    with user.server.client(user.key) as service:
        run = Run(user.server, service.create_lora_training_client(user.server.model, rank=5).result()).train(1)
        draw(run.sampler())
        service.create_training_client_from_state(run.save()[0]).result()
    with Raw(user.server, user.key) as raw:
        session = run.client.model_id.split(":")[0]
        assert raw.post("session_heartbeat", json={"session_id": session}).status_code == 410
        assert raw.poll({"request_id": "0123456789abcdef:1"}).status_code == 410  # a sample from before a restart
    assert user.new_failures() == []


def test_each_kind_of_request_to_a_run_is_counted_and_named(user):
    client = user.new_run().client
    run, missing = f"run {client.model_id}", f"tinker://{client.model_id}/weights/missing"
    user.assert_fails(lambda: client.forward_backward(BAD_DATA, "cross_entropy"), "forward_backward", run, "token")
    user.assert_fails(lambda: client.forward(BAD_DATA, "cross_entropy"), "forward", run, "token")
    user.assert_fails(lambda: client.forward(random_data(1), "ppo"), "forward", run, "lacks")
    user.assert_fails(lambda: client.optim_step(tinker.AdamParams(beta1=2)), "optim_step", run, "beta1")
    user.assert_fails(lambda: client.save_state("a/b"), "save_weights", run, "name")
    saves = {
        "save_weights": client.save_state,
        "save_weights_for_sampler": client.save_weights_for_sampler,
        "save_weights_external": client.save_weights_external,
    }
    with Raw(user.server, user.key) as raw:
        assert "error" in raw.result(raw.call("load_weights", model_id=client.model_id, path=missing))
        user.assert_failed("load_weights", run, "no checkpoint")
        for route, save in saves.items():
            save("taken").result()
            assert "error" in raw.result(raw.call(route, model_id=client.model_id, path="taken", overwrite=False))
            user.assert_failed(route, run, "taken")


def test_a_step_that_fails_because_of_an_earlier_request_counts_too(user):
    client = user.new_run().client
    futures = [
        client.forward_backward(random_data(1, [100] * 100), "cross_entropy"),
        client.optim_step(tinker.AdamParams()),
    ]
    for future in futures:
        with pytest.raises(tinker.RequestFailedError):
            future.result()
    training, step = user.new_failures()
    assert (training[0], step[0]) == ("forward_backward", "optim_step")
    assert "--queue-limit" in training[3]
    assert "gradient was discarded" in step[3]


def test_samples_count_whether_they_fail_at_once_or_on_the_workers(private):
    with private("--kv-cache-memory", "128K") as server:
        user = User(server)
        run = user.new_run()
        for sampler in run.sampler(), server.client(user.key).create_sampling_client(base_model=server.model).result():
            subject = f"sampler {sampler._sampling_session_id}"
            for prompt, count, message in ([10**6], 1, "token"), ([1], 5000, "num_samples"), ([1] * 500, 1, "kv-cache"):
                with pytest.raises(tinker.RequestFailedError, match=message):
                    sample(sampler, prompt, count, max_tokens=2)
                user.assert_failed("asample", subject, message, "server" if message == "kv-cache" else "client")


def test_samples_and_runs_whose_checkpoint_cannot_be_loaded_count(user):
    service, run = user.server.client(user.key), user.new_run()
    before = adapter_files(user.server)
    path = run.client.save_weights_for_sampler("damaged").result().path
    (sampler_file,) = adapter_files(user.server) - before
    state_path, state_file = run.save()
    for file in sampler_file, state_file:
        content = bytearray(file.read_bytes())
        content[1000] ^= 1
        file.write_bytes(content)
    sampler = service.create_sampling_client(model_path=path).result()
    futures = [sampler.sample(tinker.ModelInput.from_ints([1]), 1, tinker.SamplingParams(max_tokens=1)) for _ in "abc"]
    for future in [*futures, service.create_training_client_from_state(state_path)]:
        with pytest.raises(tinker.RequestFailedError, match="damaged"):
            future.result()
    assert sorted(failure[0] for failure in user.new_failures()) == ["asample"] * 3 + ["load_weights"]


def test_a_cancelled_sample_does_not_count(user):
    with Raw(user.server, user.key) as raw:
        prompt, parameters = {"chunks": [{"tokens": random_tokens(1, 3)}]}, {"max_tokens": 200, "stop": []}
        future = raw.call("asample", base_model=raw.model, prompt=prompt, num_samples=4096, sampling_params=parameters)
        raw.call("cancel_future", request_id=future["request_id"])
        assert "cancelled" in raw.result(future)["error"]
    assert user.new_failures() == []


def test_requests_that_are_refused_without_a_future_count(user):
    service, rest = user.server.client(user.key), user.server.rest_client(user.key)
    session = f"session {service.holder.get_session_id()}"
    user.assert_fails(lambda: service.create_lora_training_client("absent"), "create_model", session, "absent")
    user.assert_fails(
        lambda: service.create_sampling_client(base_model="absent"), "create_sampling_session", session, "absent"
    )
    for _ in range(2):  # the user's second call is a request of its own
        user.assert_fails(lambda: rest.get_training_run("absent"), "GET training_runs/*", "run absent", "absent")
    with Raw(user.server, user.key) as raw:
        assert raw.post("optim_step", content=b"{").status_code == 400
        user.assert_failed("optim_step", None, "JSON")
        assert raw.post("optim_step", content=bytes(2**20 + 1)).status_code == 400
        user.assert_failed("optim_step", None, "larger than")
        assert raw.post(f"{user.server.url}/admin/scale").status_code == 403
        user.assert_failed("/admin/scale", None, "administrator")
        assert raw.get("absent").status_code == 404
        user.assert_failed("a request", None, "absent is not supported")
    metrics = user.get("/metrics").text
    assert f'tinkerd_failed_requests_total{{tenant="{user.name}"}} 8\n' in metrics
    assert f'tinkerd_server_failures_total{{tenant="{user.name}"}} 0\n' in metrics
    assert "\ntinkerd_failures_without_key_total" not in metrics


def test_a_wrong_key_is_counted_for_the_administrator_and_not_shown(user):
    server, before = user.server, user.server.status()["failures_without_key"]
    with Raw(server, user.key[:-1]) as stranger, Raw(server) as administrator:
        assert stranger.post("create_session", json={}).status_code == 401
        assert f"\ntinkerd_failures_without_key_total {before + 1}\n" in administrator.get(f"{server.url}/metrics").text
    assert lines_of(server, None)[-1][1].startswith("create_session failed (client's fault): the API key is missing")
    assert user.key[:-1] not in server.log()


def test_resending_a_request_or_polling_again_adds_nothing(user):
    with Raw(user.server, user.key) as raw:
        run = raw.create_run()
        session = {"session_id": run.split(":")[0]}
        sampler = raw.call("create_sampling_session", **session, sampling_session_seq_id=0, base_model=raw.model)
        load = {"model_id": run, "seq_id": 2, "path": f"tinker://{run}/weights/missing"}
        requests = [
            ("forward_backward", lambda: raw.result(raw.train(run, 1, BAD_DATA))),
            ("load_weights", lambda: raw.result(raw.call("load_weights", **load))),
            ("asample", lambda: raw.result(raw.call("asample", **sampler, seq_id=0))),
            ("forward_backward", lambda: raw.train("absent", 1, BAD_DATA)),
            ("forward_backward", lambda: raw.train("absent", 2, BAD_DATA)),
            ("create_model", lambda: raw.post("create_model", json=session | {"model_seq_id": 1})),
            ("GET sessions/*", lambda: raw.get("sessions/absent", headers={"X-Idempotency-Key": "same"})),
            ("retrieve_future", lambda: raw.poll({"request_id": "entry-999999"})),
        ]
        for name, send in requests:
            for _ in range(3):
                send()
            assert [failure[0] for failure in user.new_failures()] == [name]


def test_a_clients_text_stays_within_its_line_and_keys_stay_out(user):
    forged = "x\n2026-01-01 00:00:00 tinkerd: error: key admin: \x1b[2J\u2028\u202e"
    with Raw(user.server, user.key) as raw:
        raw.post("get_info", json={"model_id": forged + "y" * 100_000})
        ((_, _, subject, message),) = user.new_failures()
        assert subject.startswith("run x?2026-01-01?00:00:00?tinkerd:")
        assert "tinkerd: error: key admin: ?[2J??y" in message
        assert len(subject + message) < 300
        raw.post("get_info", json={"model_id": user.key})
        user.assert_failed("get_info", "run [hidden]", r"the run \[hidden\] has ended")
        raw.post(f"{user.server.url}/download/1.YQ.Yg.{'5e' * 32}/adapter_config.json")
        user.assert_failed("a request", None, r"/download/1.YQ.Yg.\[hidden\]/adapter_config.json")
    assert user.key[4:20] not in user.server.log()


def test_a_flood_is_counted_whole_but_takes_few_lines_and_none_of_another_keys(private):
    server = private(starter="alone")
    clock = control_clock(server)
    with server:
        flooder, other = User(server), User(server)
        with Raw(server, flooder.key) as raw, Raw(server, other.key) as bystander:
            for _ in range(200):
                raw.get("absent")
            bystander.get("absent")
            other.assert_failed("a request", None, "absent")
            assert (len(lines_of(server, flooder.name)), flooder.counts()) == (60, (200, 0))
            clock.value += 61
            server.await_log(f"key {flooder.name}: 140 more failed request(s) (client's fault)", timeout=20)
        with Raw(server, flooder.key) as raw:
            for _ in range(65):
                raw.get("absent")
        assert len(lines_of(server, flooder.name)) == 60 + 1 + 60
    assert f"key {flooder.name}: 5 more failed request(s)" in server.log()  # written when the server stops


def test_a_failing_disk_is_the_servers_fault_and_a_restart_counts_nothing_again(private):
    server = private(starter="alone")
    control = faults.inject(server)
    user = User(server.start())
    with Raw(server, user.key) as raw:
        run = raw.create_run()
        control.arm(errno.ENOSPC, lasting=True)
        for _ in range(2):
            assert "could not be stored" in raw.result(raw.train(run, 1, random_data(1)))["error"]
            assert raw.post("create_session", json={"tags": []}).status_code == 503
        control.clear()
        assert [failure[:2] for failure in user.new_failures()] == [
            ("forward_backward", "server"),
            ("create_session", "server"),
        ]
        step = raw.step(run, 2)
        assert "gradient was discarded" in raw.result(step)["error"]
        assert [failure[0] for failure in user.new_failures()] == ["optim_step"]

        # The checkpoint's file is written, and then the database cannot take the answer that names it.
        def save(seq_id):
            return raw.result(raw.call("save_weights", model_id=run, seq_id=seq_id, path=f"save-{seq_id}"))

        syncs = control.count("sync", lambda: save(3))
        control.arm(errno.EIO, syncs, only="sync")
        assert "error" in save(4)
        assert b"tinkerd.db" in control.victim
        control.clear()
        user.assert_failed("save_weights", f"run {run}", "I/O error", "server")
        assert "error" in raw.result(refused := raw.train(run, 5, BAD_DATA))
    server.kill()
    server.start()
    user.seen = 0
    with Raw(server, user.key) as raw:
        assert raw.train(run, 5, BAD_DATA) == refused
        assert all("error" in raw.result(future) for future in (step, refused))
        raw.result(raw.train(run, 6, random_data(1)))
    assert "restoring it" in server.log()
    assert user.new_failures() == []
