"""The memory and disk that results take, and how long they can be read."""

import contextlib
import time

import numpy as np
import pytest
from tinker import types

from lib.plain_http import PROTOBUF, begin_poll, sample_body
from support.clock import control_clock
from support.data import logprobs_of, random_data, random_tokens, same_bits
from support.models import write_model
from support.raw import Raw
from support.servers import HEAD, grows_less_than
from support.waiting import wait_for

MIB = 2**20
SMALL_BUDGET = ("llama", "--result-memory", "8M")


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A small model whose top-k tables can take 8 MiB."""
    shape = {"vocab_size": 1030, "max_position_embeddings": 1030, "num_hidden_layers": 1}
    return write_model(tmp_path_factory.mktemp("roomy"), "llama", **shape)


def ask_top_k(raw, seed, length=600, k=300):
    body = sample_body(random_tokens(seed, length), base_model=raw.model, prompt_logprobs=True, topk_prompt_logprobs=k)
    return raw.call("asample", **body)


def ask_one_token(raw):
    return raw.call("asample", **sample_body([1, 2, 3], base_model=raw.model))


def queued_samples(server):
    return sum(each["queued_samples"] for each in server.status()["tenants"])


def await_idle_workers(server, other):
    """Returns once the number of unfinished samples has stopped falling, although another key's samples go through."""
    counts = [None, queued_samples(server)]
    while counts[-1] != counts[-2]:
        for _ in range(5):
            other.result(ask_one_token(other), types.SampleResponse)
        counts.append(queued_samples(server))
    return counts[-1]


def check_unread_results_are_bounded(server, limit, length, k):
    with Raw(server) as raw, Raw(server, server.add_key("other")) as other, grows_less_than(server, HEAD, limit):
        futures = [ask_top_k(raw, seed % 2, length, k) for seed in range(80)]
        assert await_idle_workers(server, other) > 0
        expected = [other.poll(ask_top_k(other, seed, length, k)).content for seed in range(2)]
        assert len(expected[0]) > length * k * 8
        for seed in reversed(range(80)):  # the first to be read is the last that would start
            assert raw.poll(futures[seed]).content == expected[seed % 2]


def test_samples_wait_while_unread_results_fill_their_keys_memory_and_can_be_read_in_any_order(shared):
    check_unread_results_are_bounded(shared(*SMALL_BUDGET), 30 * MIB, 600, 300)  # of 110 MiB


@pytest.mark.long("engine/head/futures.c", "engine/head/result_budget.c")
def test_640_mib_of_unread_results_keep_to_the_default_limit(private, roomy):
    with private(model_folder=roomy) as server:
        check_unread_results_are_bounded(server, 340 * MIB, 1024, 1024)


def test_a_result_larger_than_the_whole_limit_is_computed_once_it_is_polled_for(shared):
    with Raw(shared(*SMALL_BUDGET)) as raw:
        body = sample_body([1], 100, base_model=raw.model, num_samples=40, topk_sample_logprobs=300)
        cancelled, large, small = raw.call("asample", **body), raw.call("asample", **body), ask_one_token(raw)
        raw.call("cancel_future", request_id=cancelled["request_id"])
        assert "cancelled" in raw.result(cancelled)["error"]
        assert len(raw.result(small, types.SampleResponse).sequences) == 1
        assert len(raw.poll(large).content) > 8 * MIB


@pytest.mark.parametrize("accept", [PROTOBUF, "application/json"])
def test_a_hundred_stalled_polls_of_one_large_result_share_it(private, roomy, accept):
    length = 1024 if accept == PROTOBUF else 128  # JSON takes four times the room
    with private(model_folder=roomy) as server, Raw(server) as raw, contextlib.ExitStack() as connections:
        future = ask_top_k(raw, 1, length, 1024)
        expected = raw.result(future, types.SampleResponse)
        with grows_less_than(server, HEAD, 40 * MIB):
            for _ in range(100 if accept == PROTOBUF else 20):
                assert connections.enter_context(begin_poll(server.url, server.key, future, accept)).recv(12)
            as_json = raw.post("retrieve_future", json=future).json()
        assert as_json["topk_prompt_logprobs"][0] is None
        assert np.array_equal(as_json["topk_prompt_logprobs"][1:], expected.topk_prompt_logprobs[1:])


def test_stalled_responses_count_against_their_key_until_they_are_closed(private, roomy):
    with private("--result-memory", "12M", model_folder=roomy) as server, Raw(server) as raw:
        run = raw.create_run()
        trained = raw.train(run, 1, random_data(1, [1000] * 20))
        expected = raw.poll(trained).content
        with begin_poll(server.url, server.key, ask_top_k(raw, 1, 1024, 1024)) as stalled:
            assert stalled.recv(12)
            refused = raw.poll(trained)
            assert (refused.status_code, "--result-memory" in refused.text) == (429, True)
            with Raw(server, server.add_key("other")) as other:
                assert len(other.poll(ask_top_k(other, 1, 1024, 1024)).content) > 8 * MIB
        wait_for(lambda: raw.poll(trained).content == expected, "the closed connection to give its memory back")


def test_results_that_were_sent_on_a_link_that_went_silent_can_still_be_had(private):
    server = private("--session-timeout", "1h", ranks=1, starter="alone")
    clock = control_clock(server)
    with server, Raw(server) as raw, Raw(server, server.add_key("other")) as other:
        run = raw.create_run()
        futures = [ask_one_token(raw), raw.train(run, 1, random_data(1)), *(raw.step(run, 2 + i) for i in range(300))]
        lost = [raw.poll(future).content for future in futures]
        of_other = ask_one_token(other)
        for _ in range(300):
            other.poll(of_other)
        clock.value += 195
        time.sleep(2.2)  # two threads act on timeouts, and each wakes every second
        assert [raw.poll(future).content for future in futures] == lost

        clock.value += 24 * 3600
        other.result(ask_one_token(other), types.SampleResponse)
        raw.result(ask_one_token(raw), types.SampleResponse)
        assert raw.poll(futures[0]).status_code == 410  # the SDK sends a sample again
        assert [raw.poll(future).content for future in futures[1:]] == lost[1:]


def test_the_journal_forgets_a_sent_result_only_after_1024_more_requests_of_its_run(private):
    """To cancel a finished request does not count as reading it."""
    with private() as server, Raw(server) as raw:
        run, busy_run = raw.create_run(), raw.create_run()
        of_idle_run = raw.train(run, 1, random_data(1))
        expected = logprobs_of(raw.result(of_idle_run))
        unread, read = raw.train(busy_run, 1, random_data(1)), raw.step(busy_run, 2)
        raw.result(read)
        raw.call("cancel_future", request_id=unread["request_id"])
        for seq_id in range(3, 3 + 1024):
            last = raw.step(busy_run, seq_id)
        raw.result(last)
        time.sleep(1.2)  # housekeeping wakes every second, and a poll before that would bring the result into memory
        assert raw.poll(read).status_code == 410
        assert same_bits(logprobs_of(raw.result(unread)), expected)
        assert same_bits(logprobs_of(raw.result(of_idle_run)), expected)
