"""A replica has a decoding step in flight on each of its pipeline stages, and samples what one without stages does."""

import collections
import functools
import random
import re

import pytest
import tinker

from families import test_glm_moe_dsa, test_nemotron_h, test_qwen4
from support.data import random_data, random_tokens
from support.keys import Key, numbers_of, random_request
from support.memory import size_in, with_pool
from support.models import write_model
from support.rank_faults import inject
from support.runs import Run
from support.servers import layout, paused, replica_states, scale_to
from support.stand_in import needs_cuda_toolkit
from support.waiting import wait_for

OPTIONS = ("--threads", 1, "--log-level", "debug")
LONG = {"max_position_embeddings": 4096}
WINDOWS = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
STOPS = ["th", "e ", *"abcdefg"]

# Among their stages are some without attention, without windows, without recurrent states, and without any cache.
MODELS = {
    "tied": lambda folder: write_model(folder, "llama", num_hidden_layers=4, **LONG),
    "experts": lambda folder: write_model(folder, "qwen3_moe"),
    "recurrent": lambda folder: write_model(folder, "qwen3_5", **LONG),
    "windows": lambda folder: write_model(folder, "qwen2", num_hidden_layers=4, **WINDOWS, **LONG),
    "selections": lambda folder: test_glm_moe_dsa.TestGlmMoeDsa().write(folder),
    "mamba": lambda folder: test_nemotron_h.TestNemotronH().write(folder),
    "ngrams": lambda folder: test_qwen4.TestQwen4Moe().write(folder),
}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def ask(sampler, prompt, count, tokens, stop=(), prompt_logprobs=False, **options):
    """Does with the SDK what Key.submit does."""
    parameters = tinker.SamplingParams(max_tokens=tokens, seed=1, stop=list(stop))
    prompt = tinker.ModelInput.from_ints(prompt)
    return sampler.sample(prompt, count, parameters, include_prompt_logprobs=prompt_logprobs, **options)


def ticks_of(server):
    """Returns the rows and sequences that the stages have computed in each tick, stage after stage."""
    ticks = collections.defaultdict(dict)
    pattern = r"in tick (\d+), stage (\d+) computes a step of (\d+) row\(s\) of (\d+) sequence"
    for tick, stage, rows, sequences in re.findall(pattern, server.log()):
        ticks[int(tick)][int(stage)] = (int(rows), int(sequences))
    return [[step for _, step in sorted(steps.items())] for steps in ticks.values()]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: MODELS[name](tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize("stages", [long(2), 4])
def test_all_stages_compute_at_once_and_have_even_parts_of_the_work(private, folders, stages):
    with private(*layout(stages, 1), *OPTIONS, model_folder=folders("tied"), ranks=1 + stages) as server:
        key = Key(server, "only")

        key.answer(key.submit([1], 16, 100))  # this takes several commands, between which the pipeline stays full
        assert ticks_of(server).count([(16 // stages, 16 // stages)] * stages) >= 97 * stages

        for seed in (1, 2):  # the first prompt makes the pass buffer grow, which drains the pipeline
            key.answer(key.submit(random_tokens(seed, 401)))
        assert [(400 // stages, 1)] * stages in ticks_of(server)

        futures = [key.submit([1], 256, 1000) for _ in range(stages)]
        wait_for(lambda: [(256, 256)] * stages in ticks_of(server), "a full step on every stage", pause=0.1)
        key.cancel(futures)


def crowd(server):
    """Three keys sample at once, one of them from an adapter, while a run trains and samples are cancelled. An endless
    sample keeps the KV cache full, so that sequences are preempted, and is still in flight when the server stops."""
    rng, run = random.Random(1), Run(server).train(1)
    sampler, hog, other = run.sampler(), Key(server, "hog"), Key(server, "other")
    hog.submit([1], 4096, 600)
    with_adapter, without = [ask(sampler, [1, 2], 12, 40, STOPS)], []
    for index in range(10):
        request = random_request(rng)
        with_adapter.append(ask(sampler, **request))
        cancelled = other.submit(request["prompt"], 3, 100)
        without.append(other.submit(**request))
        if index % 3 == 0:
            run.backward(random_data(index, [9]))
        other.cancel([cancelled])
    results = [future.result() for future in with_adapter]
    assert len({len(each.tokens) for each in results[0].sequences if each.stop_reason == "stop"}) > 1
    answers = [numbers_of(result) for result in results], [other.answer(future) for future in without]
    assert hog.unfinished() == 1
    return answers


@pytest.mark.parametrize(
    ("name", "stages", "stage_size", "cache"),
    [
        ("recurrent", 4, 1, "500K"),
        ("windows", 3, 1, "300K"),
        ("selections", 2, 1, "2M"),
        long("tied", 2, 2, "300K"),
        long("tied", 4, 1, "200K"),
        long("experts", 3, 1, "200K"),
        long("recurrent", 2, 2, "400K"),
        long("windows", 2, 1, "300K"),
        long("mamba", 4, 1, "500K"),
        long("ngrams", 3, 1, "800K"),
    ],
)
def test_stages_change_no_bit_of_samples_that_preempt_each_other(private, folders, name, stages, stage_size, cache):
    options = ("--threads", 1, "--kv-cache-memory")
    with private(*layout(1, stage_size), *options, "4M", model_folder=folders(name), ranks=1 + stage_size) as server:
        expected = crowd(server)
    ranks = 1 + stages * stage_size
    with private(*layout(stages, stage_size), *options, cache, model_folder=folders(name), ranks=ranks) as server:
        assert crowd(server) == expected


@pytest.mark.parametrize("name", ["recurrent", long("windows")])
def test_pieces_of_a_prompt_that_follow_each_other_fill_the_prefix_cache(private, folders, name):
    """A recurrent state is cached after 1,024 tokens, while the next pieces are about to overwrite it."""
    text, outcomes = random_tokens(0, 1700), []
    for stages in (1, 3):
        with private(*layout(stages, 1), *OPTIONS, model_folder=folders(name), ranks=1 + stages) as server:
            key = Key(server, "only")
            prompts = text, text[:1030] + random_tokens(1, 9), text
            results = [key.result(key.submit(prompt, 3, 4), tinker.SampleResponse) for prompt in prompts]
            outcomes.append([numbers_of(result) for result in results])
            assert [result.prompt_cache_hit_tokens for result in results] == [0, 1024, 1696]
            assert stages == 1 or any(len(steps) == 3 and min(steps) > (1, 1) for steps in ticks_of(server))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(("name", "pool"), [("tied", 2.1), long("recurrent", 5.5)])
def test_the_pass_buffer_and_the_cache_take_each_others_memory_under_steps_in_flight(private, folders, name, pool):
    def work(server):
        run = Run(server).train(1)
        sampler = run.sampler()
        futures = [ask(sampler, random_tokens(seed, 200), 8, 150 if seed else 20) for seed in range(5)]
        futures[0].result()  # the others have far to go
        run.backward(random_data(2, [620]))
        return [numbers_of(future.result()) for future in futures]

    options = ("--pipeline-stages", 3, "--kv-cache-memory", "1G")
    with with_pool(private, pool * 2**20, *options, model_folder=folders(name), workers=3) as server:
        answers = work(server)
        shrinks = [line for line in server.log().splitlines() if "the KV cache shrinks" in line]
    assert any(size_in(line, "shrinks to SIZE") < size_in(line, "sequences hold SIZE") for line in shrinks)
    with private("--threads", 1, "--token-budget", 16, model_folder=folders(name)) as server:
        assert answers == work(server)


def test_samples_that_start_again_after_a_lost_reply_find_whole_pages_in_the_prefix_cache(private, folders):
    """The reply with the first piece's tables is lost while the next pieces, and another key's, are in flight."""
    server = private(*layout(3, 1), "--threads", 1, model_folder=folders("tied"), ranks=4)
    faults, prompt = inject(server), random_tokens(0, 3000)
    with server:
        key, other, undisturbed = (Key(server, f"key-{index}") for index in range(3))
        expected = undisturbed.answer(undisturbed.submit(prompt, 2, 30))
        faults.refuse_buffers(3, 96 * 2**10)  # the last stage replies
        restarted = other.submit(prompt, 2, 30)
        failed = key.result(key.submit(prompt, prompt_logprobs=True, topk_prompt_logprobs=100))
        assert "cannot reply to the head" in failed["error"]
        faults.clear()
        assert [other.answer(restarted), key.answer(key.submit(prompt, 2, 30))] == [expected] * 2


@pytest.mark.parametrize(
    ("fixture", "name", "stage_size"),
    [
        ("private", "recurrent", 1),
        long("private", "windows", 2),
        pytest.param("on_stand_in", "tied", 1, marks=[pytest.mark.long, needs_cuda_toolkit]),
    ],
)
def test_a_replica_parks_with_steps_in_flight_and_its_samples_start_again_on_another(
    request, folders, fixture, name, stage_size
):
    """A sample takes 80 ticks, and the two commands that the second replica has when it drains take 64 at most."""
    make, second = request.getfixturevalue(fixture), 1 + 2 * stage_size  # that replica's first rank
    with make(*layout(2, stage_size), *OPTIONS, model_folder=folders(name), ranks=1 + 4 * stage_size) as server:
        sampler, futures = Run(server).train(1).sampler(), []

        def submit_until_second_has_two_commands():
            futures.append(ask(sampler, [1], 1, 40))
            return f"the replica of rank {second} is sent a spare" in server.log()

        with paused(server, 1), paused(server, second):
            wait_for(submit_until_second_has_two_commands, "a spare", pause=0.2)
            server.ask("scale", 1).check_returncode()
            wait_for(lambda: "draining" in replica_states(server), "a replica to drain")
        wait_for(lambda: "parked" in replica_states(server), "it to park")
        first, *others = (numbers_of(future.result()) for future in futures)
        assert others == [first] * len(others)
        assert [server.log().count(f"in tick {tick}, stage 0") for tick in (2, 78)] == [2, 1]

        scale_to(server, 2)
        futures = [ask(sampler, [1], 1, 40) for _ in range(2)]
        assert [numbers_of(future.result()) for future in futures] == [first] * 2


@needs_cuda_toolkit
@pytest.mark.parametrize(
    ("name", "stages", "stage_size"),
    [("tied", 3, 1), long("recurrent", 2, 2), long("windows", 4, 1), long("experts", 2, 1), long("selections", 2, 1)],
)
def test_stages_change_no_bit_of_a_gpus_samples_with_or_without_graphs(on_stand_in, folders, name, stages, stage_size):
    """The completions cross the end of a page, and training comes between their steps."""
    outcomes = []
    for count, options in ((1, ()), (stages, ()), (stages, ("--no-graphs",))):
        options = (*layout(count, stage_size), "--log-level", "debug", *options)
        with on_stand_in(*options, model_folder=folders(name), ranks=1 + count * stage_size) as server:
            run, key = Run(server), Key(server, "other")
            first = ask(run.sampler(), random_tokens(3, 30), 3, 5, topk_sample_logprobs=2)
            second = key.submit([1, 2, 3], 1, 4, prompt_logprobs=True)
            run.forward(random_data(1, [2]))
            outcomes.append((numbers_of(first.result()), key.answer(second)))
            assert ("recorded a graph" in server.log()) == ("--no-graphs" not in options)
            assert count == 1 or any(len(steps) > 1 for steps in ticks_of(server))
    assert outcomes[0] == outcomes[1] == outcomes[2]
