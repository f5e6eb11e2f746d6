"""A few threads of the head keep all replicas busy, and a replica's next command is waiting for it."""

import collections
import re
import time
from pathlib import Path

import pytest
import tinker

from support.data import datum, logprobs_of, random_data, random_tokens, same_bits
from support.keys import Key
from support.memory import with_pool
from support.models import write_model
from support.rank_faults import inject
from support.runs import Run, draw
from support.servers import HEAD, SMALL_MICRO_BATCHES, WORKER, layout, paused
from support.waiting import wait_for

TELLING = (*SMALL_MICRO_BATCHES, "--log-level", "debug")
SPARE, WITHDRAWAL = "is sent a spare command", "is asked to decline its spare"


@pytest.fixture(scope="module")
def watched(model, new_server, tmp_path_factory):
    """One worker, and the control of its faults."""
    server = new_server(model(), tmp_path_factory.mktemp("server"), *TELLING, "--snapshot-interval", "1h", ranks=2)
    faults = inject(server)
    with server:
        yield server, faults


@pytest.fixture
def server(watched):
    return watched[0]


def logging(server, line, action):
    """Calls the action, and waits until the server has logged the line once more."""
    before = server.log().count(line)
    result = action()
    wait_for(lambda: server.log().count(line) > before, line)
    return result


def threads_of(server, rank):
    """Returns the name and the folder of each of the rank's threads."""
    folders = Path(f"/proc/{server.rank_processes()[rank].pid}/task").iterdir()
    return [((folder / "comm").read_text().strip(), folder) for folder in folders]


def passes_of_commands(log):
    return [int(count) for count in re.findall(r"micro-batch\(es\) in (\d+) pass", log)]


def run_of_key(server, name):
    service = server.client(server.add_key(name))
    return Run(server, service.create_lora_training_client(server.model, rank=5, seed=1).result())


def test_eight_busy_replicas_take_no_more_threads_than_one_and_a_stopped_one_holds_up_no_other(private):
    """The pools for tasks and for I/O are left out: they grow with the runs and the keys."""
    counts = []
    for replicas in (1, 8):
        with private(*TELLING, "--threads", 1, ranks=1 + replicas) as server, Key(server, "sampling") as key:
            run = Run(server)
            with paused(server, WORKER):
                held = key.submit([1], tokens=40)
                others = [key.submit([1], tokens=40) for _ in range(replicas - 1)]
                completions = [key.completions(future) for future in others]
                trained = run.client.forward_backward(random_data(1, [60] * 24), "cross_entropy")
                wait_for(lambda: len(set(re.findall(r"replica (\d+) gets", server.log()))) == replicas, "work for all")  # noqa: B023
                names = [name for name, _ in threads_of(server, HEAD)]
            assert completions == [key.completions(held)] * (replicas - 1)
            trained.result()
            counts.append(collections.Counter(name for name in names if not name.startswith(("task", "io-"))))
    assert counts[0]["train-sched"] > 0
    assert counts[0] == counts[1]


def test_the_next_pass_waits_at_the_replica_and_gives_way_to_another_keys_request(server):
    long, short, data = Run(server), run_of_key(server, "short"), random_data(1, [60] * 4)
    long.backward(data)
    expected, start = long.take_gradient(), len(server.log())
    with paused(server, WORKER):
        futures = [logging(server, SPARE, lambda: long.client.forward_backward(data, "cross_entropy"))]
        futures += [
            logging(server, WITHDRAWAL, lambda: short.client.forward_backward(random_data(2, [9]), "cross_entropy"))
        ]
    for future in futures:
        future.result()
    assert re.findall(r"a pass over (\d+) tokens", server.log()[start:]) == ["60", "9", "60", "60", "60"]
    assert same_bits([long.take_gradient()], [expected])


@pytest.mark.parametrize("cancels", [False, True])
def test_a_sample_in_a_withdrawn_command_starts_with_the_next_or_can_be_cancelled(watched, cancels):
    server, faults = watched
    with Key(server, f"cancels-{cancels}") as key:
        expected = [key.completions(key.submit([token], tokens=40)) for token in (1, 2, 3)]
        Run(server)  # is answered after any decoding command that is left
        with paused(server, WORKER):
            faults.stall(HEAD, "MPI_Isend", seconds=1e-6, thread="decode-sched")
            first = key.submit([1], tokens=40)
            wait_for(lambda: faults.hits, "the first command")
            faults.clear()
            second = logging(server, SPARE, lambda: key.submit([2], tokens=40))
            if cancels:
                logging(server, WITHDRAWAL, lambda: key.cancel([second]))
                second = key.submit([2], tokens=40)
                third = key.submit([3], tokens=40)
            else:
                third = logging(server, WITHDRAWAL, lambda: key.submit([3], tokens=40))
        assert [key.completions(future) for future in (first, second, third)] == expected
        wait_for(lambda: key.unfinished() == 0, "the samples to go")


@pytest.mark.parametrize("work", ["training", "decoding"])
def test_a_worker_receives_its_next_command_while_it_computes_and_then_all_is_quiet(watched, work):
    server, faults = watched
    run = Run(server)
    sampler = run.sampler()

    def has_received():
        if work == "training":
            run.backward(random_data(1, [500] * 8))
        else:
            draw(sampler, max_tokens=600)
        return faults.hits > 0

    faults.stall(WORKER, "MPI_Imrecv", seconds=1e-6, thread="mailbox")
    wait_for(has_received, "a command to arrive during another")
    faults.clear()

    threads = threads_of(server, HEAD) + threads_of(server, WORKER)
    folders = [folder for name, folder in threads if name in {"train-sched", "decode-sched", "mailbox"}]

    def are_asleep():
        before = [(folder / "schedstat").read_text() for folder in folders]
        time.sleep(0.1)
        return before == [(folder / "schedstat").read_text() for folder in folders]

    assert folders
    wait_for(are_asleep, "the threads to stop polling")


def test_stages_get_commands_of_many_passes_which_two_keys_share_and_no_bit_changes(server, private):
    data, other_data = random_data(1, [60] * 34), random_data(2, [50, 100, 9])
    alone = Run(server)
    expected = [logprobs_of(alone.backward(data)), [alone.take_gradient()], alone.forward(other_data)]
    with private(*TELLING, *layout(2, 1), ranks=3) as staged:
        run, other = Run(staged), run_of_key(staged, "other")
        run.backward(data)
        assert passes_of_commands(staged.log()) == [17, 17]
        assert same_bits([run.take_gradient()], expected[1])

        start = len(staged.log())
        with paused(staged, WORKER):
            trained = logging(staged, SPARE, lambda: run.client.forward_backward(data, "cross_entropy"))
            evaluated = logging(staged, WITHDRAWAL, lambda: other.client.forward(other_data, "cross_entropy"))
        outcomes = [logprobs_of(trained.result()), [run.take_gradient()], logprobs_of(evaluated.result())]
        first, withdrawn, shared = passes_of_commands(staged.log()[start:])
        assert (first, withdrawn) == (17, 17)
        assert shared > 17
    assert all(map(same_bits, outcomes, expected))


def test_passes_that_a_stage_has_no_host_memory_for_together_are_computed_one_by_one(server, private):
    """The memory pool foresees neither failure: that of receiving the command, and that of preparing its passes.
    Only all the datums' targets together take a MiB."""
    targets, weights = [range(300)] * 60, [[0.01] * 300] * 60
    data, alone = [datum(random_tokens(seed, 60), targets, weights=weights) for seed in range(16)], Run(server)
    expected = [*logprobs_of(alone.backward(data)), alone.take_gradient()]
    staged = private(*TELLING, *layout(2, 1), "--snapshot-interval", "1h", ranks=3)
    faults = inject(staged)
    with staged:
        run = Run(staged)
        for refuse in (lambda: faults.refuse_buffers(WORKER, 2**20), lambda: faults.stall(WORKER, "calloc")):
            refuse()
            logprobs = logprobs_of(run.backward(data))
            assert faults.hits > 0
            faults.clear()
            assert same_bits([*logprobs, run.take_gradient()], expected)


def test_a_datum_that_cannot_fit_fails_no_other_keys_passes_and_none_of_its_own_overtakes_it(private, tmp_path):
    deep = write_model(tmp_path / "deep", "llama", num_hidden_layers=27, max_position_embeddings=200_000)
    with with_pool(private, 2**25, "--pipeline-stages", 2, model_folder=deep, workers=2) as server:
        first, greedy, modest, data = Run(server), Run(server), run_of_key(server, "modest"), random_data(1, [15] * 3)

        def submit(line, run, data):
            return logging(server, line, lambda: run.client.forward_backward(data, "cross_entropy"))

        with paused(server, WORKER):
            submit("replica 0 gets", first, data)
            refused = submit(SPARE, greedy, random_data(2, [200_000]))
            computed = submit(WITHDRAWAL, modest, data)
        with pytest.raises(tinker.RequestFailedError, match="a pass over 200000 tokens: out of memory"):
            refused.result()
        computed.result()
        assert passes_of_commands(server.log())[:4] == [3, 1, 4, 1]
        assert same_bits([modest.take_gradient()], [first.take_gradient()])

        # The short datum waits behind the long one. Were it computed, a retry would sum the gradient in another order.
        start = len(server.log())
        with pytest.raises(tinker.RequestFailedError, match="out of memory"):
            greedy.backward(random_data(2, [200_000, 14]))
        assert passes_of_commands(server.log()[start:]) == [2, 1, 1]
        assert "a pass over 14 tokens" not in server.log()
