"""A real pretrained model, downloaded by name."""

import math
import statistics

import pytest
import torch

import export
import preference
import reinforcement
import supervised
from chat import prompt_tokens
from lib.server import DEFAULT_MODEL
from support.data import assert_close, same_bits, sequence_datum
from support.reference import Reference
from support.runs import Run, sample

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def server(new_server, tmp_path_factory):
    running = new_server(DEFAULT_MODEL, tmp_path_factory.mktemp("server"), ranks=3).start(timeout=800)
    yield running
    assert running.stop() == 0


def test_it_matches_transformers_and_its_sampler_matches_its_trainer(server):
    run = Run(server)
    tokenizer = run.client.get_tokenizer()
    prompt = prompt_tokens(tokenizer, "What is the capital of France?")
    (answer,) = sample(run.sampler(), prompt, temperature=0, max_tokens=30, stop=["Paris"])
    assert tokenizer.decode(answer.tokens).endswith(" Paris")

    datum = sequence_datum(prompt + answer.tokens)
    (logprobs,) = run.forward([datum])
    assert same_bits([logprobs[len(prompt) - 1 :]], [answer.logprobs])
    with torch.no_grad():
        assert_close(logprobs, Reference(DEFAULT_MODEL, run.checkpoint().weights).logprobs(datum), 1e-3, "logprobs")


@pytest.mark.long
def test_it_learns_the_quickstarts_task_and_its_export_does_it_in_peft(server, tmp_path):
    before, after = supervised.fine_tune(server.client(), DEFAULT_MODEL)
    assert before == 0
    assert after >= 0.75
    export.download(server.rest_client(), tmp_path)
    assert export.reply_in_peft(tmp_path, export.MESSAGE) == "Fri 8pm | 3 guests | Lena"


@pytest.mark.long
def test_it_learns_that_task_with_dimuon_too(server):
    before, after = supervised.fine_tune(server.client(), DEFAULT_MODEL, optimizer="dimuon")
    assert before == 0
    assert after >= 0.75


@pytest.mark.long
def test_a_custom_loss_teaches_it_a_preference(server):
    losses = preference.align(server.client(), DEFAULT_MODEL)
    assert losses[0] == pytest.approx(math.log(2))
    assert statistics.mean(losses[-3:]) < 0.6


@pytest.mark.long
def test_reinforcement_learning_raises_its_reward(server):
    rewards = reinforcement.learn(server.client(), DEFAULT_MODEL)
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.2
