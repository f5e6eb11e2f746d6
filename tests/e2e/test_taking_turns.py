"""A run or sampler that waits for adapter memory gets it, however busy those that hold it are."""

import contextlib
import itertools
import threading
from collections import deque

import pytest
import tinker

from support.data import random_data, same_bits
from support.runs import Run, draw
from support.servers import WORKER, grows_less_than
from support.waiting import in_background, wait_for

ROOM_FOR_ONE = "1K"
ROOM_FOR_TWO = "600K"


@contextlib.contextmanager
def kept_busy(send):
    """Keeps a queue of requests at the server until the block ends. `send` returns the futures of a few."""
    done, futures = threading.Event(), deque(future for _ in range(8) for future in send())

    def work():
        while not done.is_set():
            for future in send():
                futures.append(future)
                futures.popleft().result()
        return [future.result() for future in futures]

    futures[0].result()
    working = in_background(work)
    try:
        yield
    finally:
        done.set()
        working.result(timeout=60)


def assert_gets_its_turn(server, **lora):
    trained = in_background(lambda: Run(server, **lora).backward(random_data(1)))
    assert trained.result(timeout=30).metrics["loss:sum"] != 0
    assert "another run needs the room: see --adapter-memory" in server.log()


def test_a_run_that_only_evaluates_gives_way(private):
    with private("--adapter-memory", ROOM_FOR_ONE) as server:
        run = Run(server).train(1)
        before, data = run.probe(), random_data(2, [300] * 4)
        with kept_busy(lambda: [run.client.forward(data, "cross_entropy")]):
            assert_gets_its_turn(server)
        assert same_bits(run.probe(), before)


def test_a_run_whose_unsaved_sampler_is_always_in_use_gives_way(private):
    with private("--adapter-memory", ROOM_FOR_ONE) as server:
        sampler = Run(server).train(1).sampler()
        before, prompt = draw(sampler), tinker.ModelInput.from_ints([1])
        lengths = itertools.cycle(range(100, 600, 31))  # so that the samples do not all finish together

        def send():
            return [sampler.sample(prompt, 4, tinker.SamplingParams(max_tokens=next(lengths), stop=[]))]

        with kept_busy(send):
            assert_gets_its_turn(server)
        assert draw(sampler) == before


def test_small_runs_do_not_overtake_one_that_needs_all_the_memory(private):
    def steps_of(run):
        data, adam = random_data(2, [300] * 2), tinker.AdamParams(learning_rate=1e-4)
        return lambda: [run.client.forward_backward(data, "cross_entropy"), run.client.optim_step(adam)]

    with private("--adapter-memory", ROOM_FOR_TWO) as server:
        first, second = Run(server), Run(server)
        with kept_busy(steps_of(first)), kept_busy(steps_of(second)):
            assert_gets_its_turn(server, rank=32)


def save_sampler_weights(service, server, rank):
    return (
        Run(server, service.create_lora_training_client(server.model, rank=rank).result())
        .train(1)
        .client.save_weights_for_sampler("weights")
        .result()
        .path
    )


def new_sampler(service, path):
    return service.create_sampling_client(model_path=path).result()


def ask(sampler, max_tokens=30, prompt=(1, 2, 3)):
    parameters = tinker.SamplingParams(max_tokens=max_tokens, stop=[], seed=1)
    return sampler.sample(tinker.ModelInput.from_ints(list(prompt)), 1, parameters)


def test_24_samplers_in_use_at_once_keep_to_the_adapter_memory(private):
    with private("--adapter-memory", "20M") as server:
        with server.client() as service:
            path = save_sampler_weights(service, server, rank=440)  # 6 MiB
        service = server.client()
        samplers = [new_sampler(service, path) for _ in range(24)]
        expected = ask(samplers[0], 100).result().sequences[0]
        with grows_less_than(server, WORKER, 40 * 2**20):
            for future in [ask(each, 100) for each in samplers]:
                (sequence,) = future.result().sequences
                assert (sequence.tokens, sequence.logprobs) == (expected.tokens, expected.logprobs)


def test_samplers_that_are_always_busy_give_way_to_samplers_and_to_runs(private):
    """There is room for two samplers, or for one run."""
    with private("--adapter-memory", "170K") as server, contextlib.ExitStack() as load:
        services = [server.client(server.add_key(f"key{index}")) for index in range(3)]
        paths = [save_sampler_weights(service, server, rank=5) for service in services]
        for service, path in zip(services[:2], paths, strict=False):
            load.enter_context(kept_busy(lambda sampler=new_sampler(service, path): [ask(sampler)]))  # noqa: B008
        for service, path in zip(services[1:], paths[1:], strict=True):  # of a busy key, and of another
            assert len(ask(new_sampler(service, path)).result(timeout=30).sequences) == 1
        assert in_background(lambda: draw(Run(server).train(1).sampler())).result(timeout=30)


def test_nobody_waits_for_the_samples_of_a_sampler_that_fills_the_memory(private):
    with private("--adapter-memory", "1M") as server:
        large_key, small_key = server.add_key("large"), server.add_key("small")
        with server.client(large_key) as service:
            large_path = save_sampler_weights(service, server, rank=128)
        with server.client(small_key) as service:
            small_path = save_sampler_weights(service, server, rank=5)
        wait_for(lambda: all(run["state"] == "ended" for run in server.status()["runs"]), "the runs to end")
        for other in (
            lambda: ask(new_sampler(server.client(small_key), small_path), 1).result(),
            lambda: Run(server).backward(random_data(1)),
        ):
            with server.client(large_key) as service:
                large = new_sampler(service, large_path)
                parameters = tinker.SamplingParams(max_tokens=600, stop=[])
                endless = large.sample(tinker.ModelInput.from_ints([1]), 4096, parameters)
                wait_for(lambda: any(key["queued_samples"] for key in server.status()["tenants"]), "the sample")
                assert in_background(other).result(timeout=30)
                assert not endless.future().done()
            wait_for(lambda: not any(key["queued_samples"] for key in server.status()["tenants"]), "the sample to go")


@pytest.mark.parametrize("memory", ["300K", "1G"])
def test_one_keys_samplers_do_not_push_out_those_of_another(private, memory):
    """A sampler's cached prompts go when it is unloaded."""
    with private("--adapter-memory", memory) as server:
        keys, paths = [server.add_key(name) for name in ("quiet", "busy")], []
        for key in keys:
            with server.client(key) as service:
                paths.append(save_sampler_weights(service, server, rank=5))
        quiet, busy = new_sampler(server.client(keys[0]), paths[0]), server.client(keys[1])
        ask(quiet, 1, range(100)).result()
        for _ in range(8):
            ask(new_sampler(busy, paths[1]), 1).result()
        assert ask(quiet, 1, range(100)).result().prompt_cache_hit_tokens == 96
