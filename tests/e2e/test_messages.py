"""Large commands and replies between the head and the workers, and ranks that have no memory for them."""

import numpy as np
import pytest
import tinker

from support.data import VOCABULARY, datum, logprobs_of, random_data, random_tokens, same_bits
from support.rank_faults import inject
from support.raw import Raw, training_message
from support.runs import Run, draw
from support.waiting import in_background

KIB, MIB = 2**10, 2**20
PART = 4 * MIB


@pytest.fixture(scope="module")
def troubled(model, new_server, tmp_path_factory):
    """One replica of two ranks, and the control of its faults."""
    options = ["--ranks-per-replica", 2, "--snapshot-interval", "1h"]
    server = new_server(model(), tmp_path_factory.mktemp("server"), *options, ranks=3)
    faults = inject(server)
    with server:
        yield server, faults


def wide_datum(width, length=8):
    """Has `width` targets at each position, which go round the vocabulary."""
    targets = np.tile(np.arange(width) % VOCABULARY, (length, 1))
    return datum(random_tokens(1, length), targets, weights=np.full(targets.shape, 1 / width))


def sample_with_table(sampler, length=600, k=VOCABULARY):
    prompt = tinker.ModelInput.from_ints(random_tokens(2, length))
    parameters = tinker.SamplingParams(max_tokens=1, seed=1)
    return sampler.sample(prompt, 1, parameters, include_prompt_logprobs=True, topk_prompt_logprobs=k).result()


def test_a_large_command_and_its_reply_go_in_parts(troubled):
    server, faults = troubled
    run = Run(server)
    (narrow,) = run.forward([wide_datum(VOCABULARY)])
    (wide,) = run.forward([wide_datum(140_000)])  # 8.5 MiB there, and 4.3 MiB back
    assert same_bits([wide], [narrow[:, np.arange(140_000) % VOCABULARY]])
    assert faults.largest_message == PART


def test_datums_that_share_all_their_rows_are_not_all_put_in_one_pass(private):
    """These 3,145,728 targets have only 8 rows. A pass takes 2,097,152, and so 8 MiB of logprobs come back."""
    with private("--log-level", "debug") as server, Raw(server) as raw:
        run, one = raw.create_run(), wide_datum(4096)
        (alone,) = logprobs_of(raw.result(raw.train(run, 1, [one])))
        message = training_message(run, 2, [one])
        message.data.extend([message.data[0]] * 95)
        together = logprobs_of(raw.result(raw.send_training(message.SerializeToString()).json()))
        assert same_bits(together, [alone] * 96)
        assert server.log().count("a pass over 8 tokens") == 1 + 2


@pytest.mark.parametrize(
    ("rank", "thread", "size", "message"),
    [
        (0, "train-sched", 64 * KIB, "the head cannot send a command: out of memory"),
        (1, "", 64 * KIB, "rank 1 cannot read a command: out of memory"),
        (2, "", 64 * KIB, "rank 2 cannot read a command: out of memory"),
        (2, "", PART + KIB, "rank 2 cannot read a command: out of memory"),  # after the first part
    ],
)
def test_a_training_command_without_memory_fails_with_its_step_and_the_run_goes_on(
    troubled, rank, thread, size, message
):
    server, faults = troubled
    run = Run(server)
    run.backward(random_data(2))
    faults.refuse_buffers(rank, size, thread)
    with pytest.raises(tinker.RequestFailedError, match=message):
        run.backward([wide_datum(70_000)])
    faults.clear()
    with pytest.raises(tinker.RequestFailedError, match="gradient was discarded"):
        run.step()
    assert same_bits(run.train(1).probe(), Run(server).train(1).probe())


@pytest.mark.parametrize(
    ("rank", "thread", "k", "message"),
    [
        (1, "", 40, "rank 1 cannot reply to the head: out of memory"),
        (0, "decode-sched", 40, "the head cannot read a reply: out of memory"),
        (0, "decode-sched", 300, "the head cannot hold the sample's result: out of memory"),  # its replies are small
    ],
)
def test_a_sample_that_finds_no_memory_fails_alone_and_the_next_is_answered(troubled, rank, thread, k, message):
    server, faults = troubled
    sampler = Run(server).sampler()
    before = draw(sampler, max_tokens=600)
    faults.refuse_buffers(rank, 96 * KIB, thread)
    batch_mate = in_background(lambda: draw(sampler, max_tokens=600))
    with pytest.raises(tinker.RequestFailedError, match=message):
        sample_with_table(sampler, k=k)
    assert batch_mate.result() == before
    faults.clear()
    assert len(sample_with_table(sampler, 20).topk_prompt_logprobs) == 20


def test_a_save_and_a_load_without_memory_for_a_piece_fail_and_change_nothing(troubled):
    server, faults = troubled
    run = Run(server).train(1)
    path, _ = run.save()
    before = run.train(2).probe()
    faults.refuse_buffers(0, 16 * KIB, "task")
    with pytest.raises(tinker.RequestFailedError, match="rank 0 cannot receive a message"):
        run.save()
    faults.refuse_buffers(2, 16 * KIB, "import")
    with pytest.raises(tinker.RequestFailedError, match="rank 2 cannot receive a message"):
        Run.resume(server, path, optimizer=True)
    faults.clear()
    assert same_bits(run.probe(), before)
    assert same_bits(Run.resume(server, path, optimizer=True).train(2).probe(), before)
