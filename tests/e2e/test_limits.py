"""Limits on requests, memory and disk, and the eviction of runs and samplers."""

import http.client
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tinker
import zstandard

from support.data import datum, random_data, same_bits
from support.raw import PROTOBUF, Raw, training_message
from support.runs import Run, adapter_files, draw, read_checkpoint, sample
from support.servers import HEAD, WORKER, grows_less_than, peak_memory
from support.waiting import wait_for

MIB = 2**20


def resident(server):
    return np.array([process.memory_full_info().uss for _, process in sorted(server.rank_processes().items())])


def test_a_flood_of_large_requests_is_acknowledged_whole_in_bounded_memory(private):
    server = private().start()
    with Raw(server) as raw:
        runs = [raw.create_run() for _ in range(4)]
        for count, datums in [(64, 50), (200, 300)]:  # of 500 KB, and of 3 MB
            data = random_data(1, [630]) * datums
            bodies = [training_message(run, 0, data).SerializeToString() for run in runs]
            with ThreadPoolExecutor(count) as threads:
                futures = list(
                    threads.map(
                        lambda index, bodies=bodies: Raw(server).send_training(bodies[index % 4]).json(), range(count)
                    )
                )
            assert len({future["request_id"] for future in futures}) == count
            assert all(future["request_id"].startswith("entry-") for future in futures)
        assert peak_memory(server.rank_processes()[0]) < 300 * MIB
        server.kill()
        with Raw(server.start()) as again:
            assert again.poll(futures[-1]).status_code in (200, 408)


@pytest.mark.long("engine/head/runs/request_memory.c")
def test_a_keys_runs_hold_only_so_many_large_requests_in_memory_and_all_are_answered(private):
    with private("--watchdog-timeout", "10m") as server, Raw(server) as raw:
        runs, worker = [raw.create_run() for _ in range(48)], server.rank_processes()[WORKER]
        request = training_message("", 0, random_data(1, [630]))
        request.data.extend([request.data[0]] * 2000)  # 15 MB, and quick to compute, since the datums are alike
        futures = []
        worker.suspend()
        with grows_less_than(server, HEAD, 600 * MIB):
            for run in runs:
                request.model_id = run
                futures.append(raw.send_training(request.SerializeToString()).json())
        worker.resume()
        assert len({raw.result(future).metrics["loss:sum"] for future in futures}) == 1


def test_bodies_past_their_limits_are_refused_also_after_zstd(shared):
    with Raw(shared()) as raw:
        run, headers = raw.create_run(), {"Content-Type": PROTOBUF, "Content-Encoding": "zstd"}
        body = training_message(run, 0, random_data(1)).SerializeToString()
        packed = raw.post("forward_backward", content=zstandard.compress(body), headers=headers).json()
        assert raw.result(packed).metrics == raw.result(raw.send_training(body).json()).metrics
        for content, message in [
            (zstandard.compress(bytes(65 * MIB)), "larger than 64"),
            (zstandard.compress(body)[:-9], "not a whole zstd"),
            (zstandard.compress(body + b"\x1a\x00" * 2**22), "unpacks to more than 256"),  # empty datums
        ]:
            assert message in raw.post("forward_backward", content=content, headers=headers).json()["detail"]
        assert "larger than 1" in raw.post("create_session", json={"tags": ["x" * MIB]}).json()["detail"]
        assert "depth" in raw.post("asample", content=b"[" * 10**6).json()["detail"]
        too_many = training_message(run, 0, [datum([1], [2], weights=[1])])
        too_many.data.extend([too_many.data[0]] * 65536)
        assert "65536 datums at most" in raw.result(raw.send_training(too_many.SerializeToString()).json())["error"]


def test_past_the_queue_limit_a_request_fails_with_its_step_and_is_never_told_to_wait(shared):
    run = Run(shared("llama", "--queue-limit", "100K")).train(1)
    before = run.probe()
    run.backward(random_data(2))
    with pytest.raises(tinker.RequestFailedError, match="--queue-limit"):
        run.backward(random_data(3, [600] * 20))
    with pytest.raises(tinker.RequestFailedError, match="gradient was discarded"):
        run.step()
    assert same_bits(run.probe(), before)
    for _ in range(20):  # what has been answered no longer counts
        run.backward(random_data(3, [600]))


def test_more_runs_than_fit_in_memory_are_swapped_to_disk_with_the_same_bits(shared, private):
    def tenant(server, seed):
        run = Run(server, seed=seed)
        samplers = [run.train(step).sampler() for step in range(3)]
        run.backward(random_data(9))
        draws = [sample(each, [1, 2], seed=1, max_tokens=3, stop=[])[0].logprobs for each in samplers]
        return [*draws, *run.train(4).probe()]

    with private("--adapter-memory", "600K") as server, ThreadPoolExecutor(5) as threads:  # room for two runs
        together = list(threads.map(lambda seed: tenant(server, seed), range(5)))
        assert server.log().count("has left the workers' memory") >= 3
    assert all(same_bits(answers, tenant(shared(), seed)) for seed, answers in enumerate(together))


def test_an_rl_loop_keeps_to_the_adapter_memory_and_its_older_samplers_still_answer(private):
    """At this LoRA rank a sampler shows in the worker's RSS. However small the budget, the run and one sampler stay."""
    with private("--adapter-memory", "1K", "--snapshot-interval", "1h") as server:
        run, worker = Run(server, rank=1024), server.rank_processes()[1]
        samplers, draws, sizes = [], [], []
        for step in range(7):
            samplers.append(run.train(0).sampler())
            assert len(adapter_files(server)) == step  # the previous sampler went to disk to make room
            draws.append(draw(samplers[-1]))
            sizes.append(worker.memory_info().rss)
        assert max(sizes) - sizes[1] < 2 * next(iter(adapter_files(server))).stat().st_size
        assert [draw(each) for each in samplers] == draws
        server.kill()
        server.start()
        with ThreadPoolExecutor(7) as threads:
            assert list(threads.map(draw, samplers)) == draws


def test_samplers_stay_while_they_fit_and_the_least_recently_used_make_room_for_a_run(private):
    with private() as server:
        second_weights = Run(server).train(0, 1).checkpoint().weights
    # Room for ten samplers, with their small tables of addresses, and not for eleven. A run is as large as four.
    with private("--adapter-memory", int(10.5 * second_weights.nbytes)) as server:
        run = Run(server)
        first, *_ = [run.train(step).sampler() for step in range(3)]
        draw(first)
        assert not adapter_files(server)
        Run(server)
        (file,) = adapter_files(server)
        assert same_bits([read_checkpoint(file).weights], [second_weights])


def test_a_run_keeps_the_ephemeral_samplers_that_were_used_last(private):
    server = private("--unnamed-samplers", 3).start()
    run = Run(server)
    reference, forgotten = run.sampler(), run.train(1).sampler()
    for seed in range(8):
        sample(reference, [1], max_tokens=1)
        sample(run.train(seed).sampler(), [1], max_tokens=1)
    for _ in range(2):
        sample(reference, [1], max_tokens=1)
        with pytest.raises((tinker.NotFoundError, tinker.RequestFailedError), match="keeps the 3 that were used last"):
            sample(forgotten, [1], max_tokens=1)
        server.kill()
        server.start()


@pytest.mark.long
def test_a_key_has_only_so_many_sessions_runs_and_samplers_and_gets_room_back_from_a_finished_session(private):
    with private() as server, Raw(server) as raw, Raw(server, server.add_key("other")) as other:
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"))  # much quicker than httpx

        def post(route, **body):
            connection.request("POST", f"/api/v1/{route}", json.dumps(body), {"X-API-Key": server.key})
            return json.load(connection.getresponse())

        def create_all(session, seq_id):
            common = {"session_id": session, "base_model": server.model}
            return [
                (
                    "runs",
                    4096,
                    lambda: post("create_model", model_seq_id=next(seq_id), lora_config={"rank": 1}, **common),
                ),
                (
                    "samplers",
                    32768,
                    lambda: post("create_sampling_session", sampling_session_seq_id=next(seq_id), **common),
                ),
                ("open sessions", 16384, lambda: post("create_session", tags=[])),
            ]

        full, spare = (raw.call("create_session", tags=[])["session_id"] for _ in range(2))
        for name, limit, create in create_all(full, itertools.count()):
            assert not any("detail" in create() for _ in range(limit - 2 * (name == "open sessions")))
            assert f"{limit} {name} at most" in create()["detail"]
        other.create_run()
        raw.call(f"sessions/{full}/finish", reason={"type": "success"})
        for name, _, create in create_all(spare, itertools.count()):
            wait_for(lambda create=create: "detail" not in create(), f"room for {name}", timeout=300, pause=0.5)


def test_a_session_that_stays_silent_is_finished_in_the_end(private):
    with private("--session-timeout", "0.2s", "--session-lifetime", "1.5s") as server, Raw(server) as raw:
        run = raw.create_run()
        raw.train(run, 1, random_data(1))
        raw.gradient_norm(run, 2)
        wait_for(lambda: adapter_files(server), "its snapshot")
        wait_for(lambda: not adapter_files(server), "that to be removed")
        assert raw.post("session_heartbeat", json={"session_id": run.split(":")[0]}).status_code == 410


@pytest.mark.long
def test_memory_and_disk_stay_flat_over_a_thousand_rounds(private):
    with private() as server:
        run, data, usage = Run(server, rank=32), random_data(1, [50] * 2), []
        for step in range(1, 1001):
            run.client.forward_backward(data, "cross_entropy")
            run.client.optim_step(tinker.AdamParams())
            sample(run.sampler(), list(range(40)), max_tokens=2)
            if step % 50 == 0:
                time.sleep(0.1)
                disk = sum(file.stat().st_size for file in server.state.rglob("*") if file.is_file())
                usage.append([*resident(server), disk])
    # Usage goes up and down with the snapshots. A leak of the samplers alone would add 200 MiB to the second half.
    early, late = np.max(usage[4:10], axis=0), np.max(usage[14:], axis=0)
    print("head, worker, disk in MiB:", early / MIB, late / MIB)
    assert all(late < early + 2 * MIB)
