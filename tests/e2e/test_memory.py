"""When a worker's memory pool is short, training recomputes more and sampling shrinks before any request fails."""

from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
import tinker

from support.data import random_data, random_tokens, same_bits
from support.memory import OPTIONS, last_recomputation, size_in, sizes_in, with_pool
from support.models import write_model
from support.runs import Run, draw
from support.stand_in import needs_cuda_toolkit

SMALL_GPU = 64 * 2**20
LONG_CHUNKS = ("--token-budget", 128)  # a long datum would be slow in the row chunks of the usual options
SHORTAGE = "a pass needs memory that other adapters hold"


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deep"), "llama", num_hidden_layers=27, max_position_embeddings=4096)


@pytest.mark.parametrize(("workers", "budget", "fewest_kept"), [(1, 1200, 1), (2, 256, 0)])
def test_longer_datums_are_recomputed_more_with_the_same_bits_and_only_then_refused(
    private, deep, workers, budget, fewest_kept
):
    """A pass within the budget always keeps its last layer's activations, and one in row chunks need not."""

    def gradient(run, length):
        run.backward(random_data(length, [length]))
        return run.take_gradient()

    lengths, plans, gradients, options = [], [], [], ("--token-budget", budget, "--activation-memory", "1G")
    with with_pool(private, 15 * 2**20, *options, model_folder=deep, workers=workers) as server:
        run = Run(server).train(1)
        expected = run.probe()
        advice = (
            r"a pass over \d+ tokens: out of memory: it needs [\d.]+ MiB, and there is [\d.]+ MiB.*--ranks-per-replica"
        )
        with pytest.raises(tinker.RequestFailedError, match=advice):
            for length in [10, 300, *range(800, 4096, 400)]:
                gradients.append(gradient(run, length))
                lengths.append(length)
                plans.append(last_recomputation(server))
        with pytest.raises(tinker.RequestFailedError, match="the weights are unchanged"):
            run.step()
        assert same_bits(run.probe(), expected)
        assert same_bits([gradient(run, 10)], gradients[:1])
    assert plans[0] == (27, 1)
    assert 1 < plans[1][0] < 27
    assert plans[-1][0] == fewest_kept
    assert plans[-1][1] > 1

    with private(*OPTIONS, *options, "--ranks-per-replica", workers, model_folder=deep, ranks=1 + workers) as server:
        run = Run(server).train(1)
        for index in (1, -1):
            assert same_bits([gradient(run, lengths[index])], [gradients[index]])
            assert last_recomputation(server) == (27, 1)


def test_other_runs_and_samplers_make_way_for_a_pass_that_needs_their_memory(private, deep):
    def long_step(run):
        run.backward(random_data(1, [5]))
        run.backward(random_data(2, [9, 1100]))
        run.step()

    def work(server):
        first, second, *others = (Run(server, rank=rank).train(1) for rank in (2, 2, 6, 6))
        first.backward(random_data(3, [5]))
        sampler = others[0].sampler()
        with ThreadPoolExecutor() as threads:
            list(threads.map(long_step, [first, second]))
        later = first.sampler()
        long_step(first)
        shortages = [server.log().count(SHORTAGE)]
        server.kill()
        server.start()
        results = [run.probe() for run in (*others, second, first)], draw(sampler), draw(later)
        return [*shortages, server.log().count(SHORTAGE)], *results

    with with_pool(private, 14 * 2**20, *LONG_CHUNKS, "--adapter-memory", "10M", model_folder=deep) as server:
        (while_training, while_replaying), probes, *draws = work(server)
        assert while_training >= 1
        assert while_replaying >= 1
    with private(*OPTIONS, *LONG_CHUNKS, model_folder=deep, ranks=2) as server:
        _, expected_probes, *expected_draws = work(server)
    assert all(map(same_bits, probes, expected_probes))
    assert draws == expected_draws


def test_a_pass_waits_for_a_sampler_that_is_in_use_and_repeats_none_of_its_request(private, deep):
    """One replica is refused the long datum, while the other computes short ones."""

    def work(server):
        path = Run(server, rank=20).client.save_weights_for_sampler("large").result().path
        run, sampler = Run(server, rank=2).train(1), server.client().create_sampling_client(model_path=path).result()
        data = random_data(2, [9, 14, 1400, 12, 15])
        run.backward(data)
        prompt = tinker.ModelInput.from_ints([1])
        futures = [sampler.sample(prompt, 64, tinker.SamplingParams(max_tokens=60, stop=[])) for _ in range(6)]
        with ThreadPoolExecutor(len(futures)) as threads:
            next(as_completed(threads.submit(future.result) for future in futures))  # the others have far to go
            run.backward(data)
        assert [len(future.result().sequences) for future in futures] == [64] * 6
        return run.take_gradient()

    options = (*LONG_CHUNKS, "--adapter-memory", "10M")
    with with_pool(private, 14 * 2**20, *options, model_folder=deep, workers=2, replicas=2) as server:
        gradient = work(server)
        assert "waits for samplers" in server.log()
    with private(*OPTIONS, *LONG_CHUNKS, model_folder=deep, ranks=3) as server:
        assert same_bits([gradient], [work(server)])


def test_a_step_that_was_answered_is_replayed_on_a_cpu_even_beyond_the_pool(private, deep, tmp_path):
    data = random_data(1, [1700])
    server = private(*OPTIONS, *LONG_CHUNKS, model_folder=deep, folder=tmp_path / "kept", ranks=2).start()
    run = Run(server)
    run.backward(data)
    run.step()
    expected = run.probe()
    server.kill()
    with private(*OPTIONS, "--host-memory", "16M", model_folder=deep, folder=tmp_path / "kept", ranks=2):
        assert same_bits(run.probe(), expected)
        with pytest.raises(tinker.RequestFailedError, match=r"a pass over 1700 tokens: out of memory.*--host-memory"):
            run.backward(data)


@pytest.mark.parametrize(("family", "pool"), [("llama", 2), ("qwen3_5", 2.5)])
def test_sampling_takes_smaller_steps_when_memory_is_short(private, model, family, pool):
    def ask(server):
        sampler = Run(server, rank=8).sampler()
        futures = [
            sampler.sample(
                tinker.ModelInput.from_ints(random_tokens(seed, length)),
                2,
                tinker.SamplingParams(max_tokens=20, seed=1, stop=[]),
                include_prompt_logprobs=True,
            )
            for seed, length in enumerate([500, 2, 200, 200, 200, 1, 500, 200])
        ]
        results = [future.result() for future in futures]
        return [(each.prompt_logprobs, [(one.tokens, one.logprobs) for one in each.sequences]) for each in results]

    with with_pool(private, pool * 2**20, "--kv-cache-memory", "1G", model_folder=model(family)) as server:
        answers = ask(server)
        assert "memory is short" in server.log()
    with private(*OPTIONS, model_folder=model(family), ranks=2) as server:
        assert answers == ask(server)


@pytest.mark.parametrize(("family", "workers"), [("llama", 1), ("qwen3_5", 2)])
def test_training_takes_memory_from_samples_under_way_and_changes_none(private, model, family, workers):
    def ask(sampler):
        return [
            sampler.sample(
                tinker.ModelInput.from_ints(random_tokens(seed, 200)),
                12,
                tinker.SamplingParams(max_tokens=250 if seed else 40, seed=1, stop=[]),
            )
            for seed in range(6)
        ]

    def samples_of(futures):
        return [(each.tokens, each.logprobs) for future in futures for each in future.result().sequences]

    options = ("--token-budget", 620, "--kv-cache-memory", "1G")
    with with_pool(private, 5.5 * 2**20, *options, model_folder=model(family), workers=workers) as server:
        run = Run(server).train(1)
        sampler, data = run.sampler(), random_data(2, [620])
        expected = samples_of(ask(sampler)), run.forward(data)
        futures = ask(sampler)
        futures[0].result()  # the others have far to go
        run.backward(data)
        assert samples_of(futures) == expected[0]
        assert same_bits(run.forward(data), expected[1])
        log = server.log()
    shrinks = [line for line in log.splitlines() if "the KV cache shrinks" in line]
    assert any(size_in(line, "shrinks to SIZE") < size_in(line, "sequences hold SIZE") for line in shrinks)


@needs_cuda_toolkit
def test_a_long_pass_leaves_room_for_as_many_runs_and_one_more_fails_alone(on_stand_in):
    def fill(server):
        runs = []
        with pytest.raises(
            tinker.RequestFailedError,
            match=r"failed: a run of LoRA rank 64: out of GPU memory: it needs.*--adapter-memory",
        ):
            while len(runs) < 100:
                runs.append(Run(server, rank=64))
        return len(runs)

    counts = []
    for length in (2, 600):
        with on_stand_in("--adapter-memory", "1G", ranks=2, env={"STAND_IN_MEMORY": str(SMALL_GPU)}) as server:
            run = Run(server)
            run.backward(random_data(1, [length]))
            sampler = run.sampler()
            expected = draw(sampler)
            counts.append(fill(server))
            assert draw(sampler) == expected
    assert counts[0] == counts[1] > 1


@needs_cuda_toolkit
def test_a_run_that_is_too_large_for_the_gpu_is_offloaded_and_no_bit_changes(on_stand_in):
    """The run takes more than the whole of the smaller GPU."""
    results = []
    for memory in (14 * 2**20, SMALL_GPU):
        with on_stand_in("--token-budget", 16, ranks=2, env={"STAND_IN_MEMORY": str(memory)}) as server:
            run = Run(server, rank=256)
            run.backward(random_data(1, [9]))
            run.step()
            run = Run.resume(server, run.save()[0], optimizer=True)
            run.backward(random_data(2, [9]))
            run.step()
            arrays = run.checkpoint().arrays
            results.append((arrays.tobytes(), draw(run.sampler(), max_tokens=2)))
            assert ("kept in host memory" in server.log()) == (18 * arrays.shape[1] > memory) == (memory < SMALL_GPU)
    assert results[0] == results[1]


def test_passes_go_through_the_stages_one_at_a_time_when_memory_is_short(private):
    data = random_data(1, [600, 600, 600])

    def gradient(server):
        run = Run(server, rank=1).train(1)
        run.backward(data)
        return run.take_gradient()

    options = (*LONG_CHUNKS, "--pipeline-stages", 2, "--activation-memory", "1K")
    with with_pool(private, 2**25, *options, workers=2) as server:
        expected = gradient(server)
        assert "one at a time" not in server.log()
        full = max(sizes_in(server.log(), "600 tokens in .* has a buffer of SIZE"))
    with with_pool(private, full * 0.95, *options, workers=2) as server:
        assert same_bits([gradient(server)], [expected])
        assert "3 passes go through the stages one at a time" in server.log()
