"""A run that waits for adapter memory gets it, however busy the runs that hold it are."""

import contextlib
import itertools
import threading
from collections import deque

import tinker

from support.data import random_data, same_bits
from support.runs import Run, draw
from support.waiting import in_background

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
