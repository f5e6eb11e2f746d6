"""Replicas park, wake and leave as a whole, while clients carry on."""

import threading

import pytest
import tinker

from support.data import assert_close, random_data, same_bits
from support.runs import Run, draw
from support.servers import SMALL_MICRO_BATCHES, hosts_of, replica_states
from support.waiting import in_background, wait_for


def await_states(server, *states):
    wait_for(lambda: replica_states(server) == sorted(states), f"the replicas to be {states}")


def scale(server, replicas):
    result = server.ask("scale", replicas)
    assert result.returncode == 0, result.stderr + server.log()


def maps_weights(process):
    return any("packed" in area.path for area in process.memory_maps())


def test_the_last_replica_parks_too_and_work_wakes_it_with_nothing_lost(shared, private):
    def scenario(server, pause):
        run = Run(server).train(1)
        sampler, base = run.sampler(), server.client().create_sampling_client(base_model=server.model).result()
        run.backward(random_data(2))
        answers = []
        for ask in (lambda: draw(base), lambda: draw(sampler), lambda: run.step().metrics):
            pause()
            answers.append(ask())
        return [*answers, run.probe()[0].tolist()]

    def await_parked():
        await_states(server, "parked")
        assert not maps_weights(server.rank_processes()[1])

    with private("--idle-timeout", "0.3s", "--min-replicas", 0) as server:
        assert scenario(server, await_parked) == scenario(shared(), lambda: None)


@pytest.mark.parametrize("size", [1, 2])
def test_a_pending_gradient_is_handed_over_and_a_replay_of_that_gives_the_same_bits(shared, private, size):
    """A replay reduces the gradient at the step's next forward_backward, and so in the last step not at all."""
    options = (*SMALL_MICRO_BATCHES, "--ranks-per-replica", size, "--snapshot-interval", "1h")
    server = private(*options, ranks=1 + 3 * size).start()
    run, expected = Run(server), Run(shared())
    for seed, (replicas, goes_on) in enumerate([(2, True), (3, True), (1, True), (3, True), (1, False)]):
        for each in (run, expected):
            each.backward(random_data(seed, [40] * 6))
        scale(server, replicas)
        await_states(server, *["active"] * replicas, *["parked"] * (3 - replicas))
        for each in (run, expected):
            if goes_on:
                each.backward(random_data(10 + seed, [40] * 6))
            each.step()
    weights = run.checkpoint().arrays
    assert_close(weights[0], expected.checkpoint().weights, 1e-4, "weights", relative=True)
    server.kill()
    server.start()
    assert same_bits(run.checkpoint().arrays, weights)


def test_samples_in_progress_are_handed_over(private, model):
    with private(model_folder=model("wide"), ranks=3) as server:
        sampler = Run(server).train(1).sampler()
        parameters = tinker.SamplingParams(max_tokens=300, seed=1, stop=[])
        futures = [sampler.sample(tinker.ModelInput.from_ints([1, 2]), 2, parameters) for _ in range(2)]
        draw(sampler)
        scale(server, 1)
        await_states(server, "active", "parked")
        assert not all(future.done() for future in futures)
        first, second = ([each.logprobs for each in future.result().sequences] for future in futures)
        assert first == second


def test_only_launch_can_add_ranks(shared):
    result = shared().ask("scale", 2)
    assert (result.returncode, "only tinkerd launch can add more" in result.stderr) == (2, True)


class BusyClient:
    """Trains and samples without a pause, on batches whose size the test can change."""

    def __init__(self, server):
        self.run, self.sizes, self.size, self.done = Run(server, seed=2), [], 1, threading.Event()
        self.losses = in_background(self.train, self.run, self.next_sizes())

    def next_sizes(self):
        while not self.done.wait(0.02):
            self.sizes.append(self.size)
            yield self.sizes[-1]

    @staticmethod
    def train(run, sizes):
        losses = []
        for seed, size in enumerate(sizes):
            losses.append(run.backward(random_data(seed, [40] * size)).metrics["loss:sum"])
            run.step(learning_rate=0.01)
            draw(run.sampler(), max_tokens=1)
        return losses

    def await_steps(self):
        steps = len(self.sizes)
        wait_for(lambda: len(self.sizes) > steps + 3 or self.losses.done(), "more steps", timeout=120)

    def assert_matches(self, server):
        self.await_steps()
        self.done.set()
        expected = Run(server, seed=2)
        assert_close(self.losses.result(), self.train(expected, self.sizes), 1e-4, "losses", relative=True)
        assert_close(self.run.probe(), expected.probe(), 1e-4, "logprobs")


@pytest.fixture
def busy_client():
    made = []
    yield lambda server: made.append(BusyClient(server)) or made[-1]
    for each in made:
        each.done.set()


def test_a_replica_on_two_hosts_parks_wakes_and_is_removed_as_one(shared, private, network, busy_client):
    options = [*SMALL_MICRO_BATCHES, "--ranks-per-replica", 2, "--idle-timeout", "1s"]
    server = network.start(private(*options, starter="launch", **network.spread(3, 1, 1)))
    far = [server.rank_processes()[rank] for rank in (3, 4)]
    assert [replica["ranks"] for replica in server.status()["replicas"]] == [[1, 2], [3, 4]]
    client = busy_client(server)

    await_states(server, "active", "parked")
    assert not any(map(maps_weights, far))
    client.size = 4
    await_states(server, "active", "active")
    assert all(map(maps_weights, far))
    client.await_steps()

    scale(server, 1)
    assert hosts_of(server) == ["n1"] * 3
    assert server.status()["replicas"][0]["stages"] == 2, "a resize must keep the stages"
    assert not network.hosts[2].processes() + network.hosts[3].processes()
    client.await_steps()
    scale(server, 2)
    assert sorted(hosts_of(server)) == ["n1", "n1", "n1", "n2", "n3"]
    client.assert_matches(shared())


def test_a_lost_host_takes_out_its_whole_replica_and_the_job_goes_on(shared, private, network, busy_client):
    options = [*SMALL_MICRO_BATCHES, "--ranks-per-replica", 2, "--watchdog-timeout", "2s", "--host-timeout", "1s"]
    server = network.start(private(*options, starter="launch", **network.spread(3, 1, 1)))
    client = busy_client(server)
    client.size = 4
    client.await_steps()
    network.set_link(network.hosts[3], up=False)
    network.hosts[3].kill_processes()
    server.await_log("ready at", 2)
    assert "the host n3 does not answer" in server.log()
    assert hosts_of(server) == ["n1"] * 3
    assert server.status()["replicas"][0]["stages"] == 2
    client.assert_matches(shared())


def test_a_replica_that_stays_parked_is_released_and_comes_back_for_work(private):
    server = private(
        *SMALL_MICRO_BATCHES, "--idle-timeout", "0.5s", "--release-timeout", "0.5s", ranks=3, starter="launch"
    )
    run = Run(server.start())
    server.await_log("ready at", 2)
    assert len(server.rank_processes()) == 2
    run.backward(random_data(1, [60] * 4))
    server.await_log("ready at", 3)
    assert server.log().count("2 replica(s) of 1 rank(s)") == 2
    run.step()


def test_launch_grows_a_job_and_goes_back_if_that_cannot_fit(private, tmp_path):
    (tmp_path / "tinkerd.yaml").write_text("{resources: {seat: 2}, groups: [{bundle: {resources: {seat: 1}}}]}")
    with private("--config", tmp_path / "tinkerd.yaml", starter="launch") as server:
        scale(server, 2)
        result = server.ask("scale", 3)
        assert (result.returncode, "back with 2 replica(s)" in result.stderr) == (1, True)
        Run(server).train(1)
