"""Layers with a sliding window keep only the pages that the window still needs."""

import random

import pytest
import tinker

from support.data import random_tokens, same_bits, sequence_datum
from support.models import write_model
from support.runs import Run, sample
from support.stand_in import needs_cuda_toolkit

WINDOW = 40


def qwen2(folder, full_layers):
    """A page of 32 positions takes 4 KiB in each of the eight layers."""
    windows = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": full_layers}
    return write_model(folder, "qwen2", num_hidden_layers=8, max_position_embeddings=8192, **windows)


def assert_trainer_agrees(run, prompt, sequences):
    scored = run.forward([sequence_datum(prompt + each.tokens) for each in sequences])
    assert same_bits([row[len(prompt) - 1 :] for row in scored], [each.logprobs for each in sequences])


@pytest.mark.parametrize("full_layers", [0, 1])
def test_a_sequence_fits_in_a_cache_that_could_not_hold_all_its_pages(private, tmp_path, full_layers):
    """All pages of the 3,100 tokens would take 3 MiB."""
    folder = qwen2(tmp_path / "model", full_layers)
    with private("--kv-cache-memory", "1200K", model_folder=folder, starter="alone") as server:
        run, prompt = Run(server).train(1), random_tokens(0, 3000)
        assert_trainer_agrees(run, prompt, sample(run.sampler(), prompt, 2, max_tokens=100, seed=1, stop=[]))


def test_the_same_sequence_does_not_fit_without_a_window(private, tmp_path):
    server = private("--kv-cache-memory", "1200K", model_folder=qwen2(tmp_path / "model", 8), starter="alone")
    with server, pytest.raises(tinker.TinkerError, match="does not fit in the KV cache"):
        sample(Run(server).sampler(), random_tokens(0, 3000), max_tokens=1)


def test_the_prefix_cache_resumes_within_a_prompt_while_it_has_the_windows_pages(private, tmp_path):
    with private(model_folder=qwen2(tmp_path / "model", 1), starter="alone") as server:
        run, text = Run(server).train(1), random_tokens(0, 700)
        sampler, hits = run.sampler(), []
        for prompt in (text, text[:300] + random_tokens(1, 50), text):
            parameters = tinker.SamplingParams(max_tokens=5, seed=1, stop=[])
            result = sampler.sample(tinker.ModelInput.from_ints(prompt), 2, parameters).result()
            assert_trainer_agrees(run, prompt, result.sequences)
            hits.append(result.prompt_cache_hit_tokens)
        assert hits == [0, 288, 672]


def test_samples_that_preempt_each_other_and_evict_window_pages_keep_their_bits(private, tmp_path):
    folder, chance, text = qwen2(tmp_path / "model", 2), random.Random(0), random_tokens(0, 400)
    with private("--kv-cache-memory", "800K", "--ranks-per-replica", 2, model_folder=folder, ranks=3) as server:
        run = Run(server).train(1)
        sampler, asked = run.sampler(), []
        for seed in range(24):
            prompt = text[: chance.randrange(1, 400)] + random_tokens(seed, chance.choice([0, 1, 40]))
            parameters = tinker.SamplingParams(max_tokens=chance.choice([1, 30, 110]), seed=seed, stop=[])
            asked.append((prompt, sampler.sample(tinker.ModelInput.from_ints(prompt), 3, parameters)))
        for prompt, future in asked:
            assert_trainer_agrees(run, prompt, future.result().sequences)


@needs_cuda_toolkit
def test_a_gpus_graph_decodes_past_the_pages_that_the_window_has_freed(on_stand_in, tmp_path):
    """The first page is freed during the prompt, and the second at position 103, after the graph is recorded."""
    with on_stand_in("--log-level", "debug", model_folder=qwen2(tmp_path / "model", 1), ranks=2) as server:
        run, prompt = Run(server), random_tokens(0, 98)
        assert_trainer_agrees(run, prompt, sample(run.sampler(), prompt, 2, max_tokens=9, seed=1, stop=[]))
        assert "recorded a graph" in server.log()
