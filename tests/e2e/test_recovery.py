"""What a restart brings back, and what it gives up."""

import time

import pytest
import tinker

from support import faults
from support.data import logprobs_of, random_data, same_bits, sequence_datum
from support.raw import Raw
from support.runs import Run, adapter_files, draw
from support.servers import QUICK_RESTARTS
from support.state import query
from support.waiting import in_background, wait_for


def crash(server):
    server.kill()
    server.start()


def count_rows(server, table):
    return query(server, f"SELECT count(*) FROM {table}")[0][0]


@pytest.mark.parametrize("interval", ["1h", "0.001s"], ids=["from the journal", "from snapshots"])
def test_a_pending_gradient_and_ephemeral_samplers_survive_a_crash(shared, private, interval):
    def scenario(server, interrupt):
        run = Run(server)
        samplers = [run.train(seed).sampler() for seed in range(7)]
        run.backward(random_data(10))
        interrupt(server)
        draws = [draw(sampler) for sampler in samplers]
        run.backward(random_data(11))
        interrupt(server)
        run.step()
        return draws, run.probe()

    draws, logprobs = scenario(private("--snapshot-interval", interval).start(), crash)
    expected_draws, expected_logprobs = scenario(shared(), lambda server: None)
    assert draws == expected_draws
    assert draws[0] != draws[-1]
    assert same_bits(logprobs, expected_logprobs)


def test_unread_results_and_seq_ids_survive_and_pending_samples_are_gone(private):
    server = private().start()
    address = server.url, server.key
    with Raw(server) as raw:
        run = raw.create_run()
        trained = raw.train(run, 1, random_data(1))
        norm = raw.gradient_norm(run, 2)
        prompt = {"chunks": [{"tokens": [1]}]}
        sampled = raw.call("asample", base_model=server.model, prompt=prompt, num_samples=1, sampling_params={})
    crash(server)
    assert (server.url, server.key) == address
    with Raw(server) as raw:
        assert raw.result(trained).metrics["loss:sum"] != 0
        assert raw.train(run, 1, random_data(1)) == trained
        assert raw.gradient_norm(run, 2) == norm
        assert raw.gradient_norm(run, 3) == 0
        assert raw.poll({"request_id": sampled["request_id"]}).status_code == 410


def test_a_replay_repeats_no_save_and_loads_what_was_there_at_the_time(private):
    server = private("--snapshot-interval", "1h").start()
    source = Run(server).train(1)
    path = source.client.save_state("rolling").result().path
    run = Run.resume(server, path, optimizer=True)
    source.train(2).client.save_state("rolling", overwrite=True).result()
    expected = run.train(3).probe(), source.probe()
    files = {file: file.stat().st_mtime_ns for file in adapter_files(server)}
    crash(server)
    assert all(map(same_bits, (run.probe(), source.probe()), expected))
    assert {file: file.stat().st_mtime_ns for file in adapter_files(server)} == files


def test_snapshots_trim_the_journal(private):
    server = private("--snapshot-interval", "0.001s").start()
    run = Run(server)
    wait_for(lambda: run.train(1) and adapter_files(server), "a snapshot")
    first = adapter_files(server)
    wait_for(lambda: run.train(1) and adapter_files(server).isdisjoint(first), "the first snapshot to be replaced")
    server.kill()
    assert count_rows(server, "requests") < count_rows(server, "entries") - 2


def test_a_client_that_returns_after_a_long_silence_finds_its_run(shared, private):
    def scenario(server, pause):
        with Raw(server) as raw:
            run = raw.create_run()
            raw.train(run, 1, random_data(1))
            raw.step(run, 2)
            raw.result(raw.train(run, 3, random_data(2)))
            pause()
            return raw.gradient_norm(run, 4)

    server = private("--session-timeout", "0.3s").start()
    assert scenario(server, lambda: server.await_log("has left the workers' memory")) == scenario(
        shared(), lambda: None
    )


def test_downtime_does_not_count_towards_the_session_timeout(private):
    server = private("--session-timeout", "2s").start()
    with Raw(server) as raw:
        run = raw.create_run()
    server.kill()
    time.sleep(2.5)
    with Raw(server.start()) as raw:
        raw.call("session_heartbeat", session_id=run.split(":")[0])
        assert raw.gradient_norm(run, 1) == 0


def test_a_damaged_snapshot_is_named_and_the_run_returns_once_it_is_mended(private):
    server = private().start()
    run = Run(server).train(1)
    expected = run.probe()
    assert server.stop() == 0
    (snapshot,) = adapter_files(server)
    whole = snapshot.read_bytes()
    snapshot.write_bytes(whole[:200] + bytes([whole[200] ^ 1]) + whole[201:])
    server.start()
    with pytest.raises(tinker.RequestFailedError, match=f"cannot be restored.*{snapshot.name} is damaged"):
        run.probe()
    Run(server).train(1)
    snapshot.write_bytes(whole)
    assert same_bits(run.probe(), expected)


@pytest.mark.parametrize("kind", ["training", "sample"])
def test_a_request_that_kills_a_worker_every_time_is_failed_and_the_others_go_on(shared, private, kind):
    server = private(*QUICK_RESTARTS, starter="launch")
    faults.inject(server)
    culprit, bystander = Run(server.start()).train(1), Run(server, seed=2)
    before = culprit.probe()
    if kind == "training":
        future = culprit.client.forward_backward([sequence_datum([*faults.POISON, 1])], "cross_entropy")
    else:
        future = culprit.sampler().sample(tinker.ModelInput.from_ints(faults.POISON), 1, tinker.SamplingParams())
    bystander.train(1, 2, 3)
    with pytest.raises(tinker.RequestFailedError, match="crashed 5 times in a row"):
        future.result()
    assert server.log().count("starting it again") == 5
    assert same_bits(bystander.probe(), Run(shared(), seed=2).train(1, 2, 3).probe())
    if kind == "training":
        with pytest.raises(tinker.RequestFailedError, match="gradient was discarded"):
            culprit.step()
    assert same_bits(culprit.probe(), before)


def answered_poison(private):
    """Returns a server, its faults and a run whose journal holds an answered request that can kill a worker."""
    server = private(*QUICK_RESTARTS, "--snapshot-interval", "1h", starter="launch")
    control = faults.inject(server)
    control.tolerates_poison = True
    run = Run(server.start())
    run.backward([sequence_datum([*faults.POISON, 1])])
    run.step()
    return server, control, run


def test_five_kills_while_an_answered_request_is_replayed_cost_nothing(private):
    server, control, run = answered_poison(private)
    expected = run.probe()
    control.tolerates_poison = False
    server.rank_processes()[1].kill()
    probe = in_background(run.probe)
    server.await_log("starting it again", 1 + 5)
    control.tolerates_poison = True
    assert same_bits(probe.result(timeout=120), expected)


def test_a_run_whose_replay_always_crashes_is_given_up_and_can_be_tried_again(private):
    server, control, run = answered_poison(private)
    expected = run.probe()
    control.tolerates_poison = False
    server.rank_processes()[1].kill()
    with pytest.raises(tinker.RequestFailedError, match=r"cannot be restored.*crashed 8 times in a row"):
        run.probe()
    control.tolerates_poison = True
    assert same_bits(run.probe(), expected)


def test_five_kills_of_the_whole_job_do_not_count_as_a_waiting_requests_crashes(shared, private):
    server = private(starter="alone")
    control = faults.inject(server)
    with Raw(server.start()) as raw:
        run = raw.create_run()
        control.arm(faults.HOLD, only="marks")  # the request stops as soon as it is marked as in progress
        future = raw.train(run, 1, random_data(1))
        for kills in range(1, 6):
            wait_for(lambda: control.hits, "the request to begin")
            server.kill()
            # A start writes the file twice, before the request does.
            control.arm(faults.HOLD, 3 if kills < 5 else 0, only="marks")
            server.start()
        assert same_bits(logprobs_of(raw.result(future)), Run(shared()).forward(random_data(1)))
