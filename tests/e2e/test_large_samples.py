"""Samples with long prompts and large tables of logprobs are answered, in memory that follows what they compute."""

import numpy as np
import pytest
import tinker
from tinker.proto import tinker_public_pb2

from support.data import random_tokens, same_bits
from support.models import write_model
from support.raw import Raw
from support.servers import peak_memory

MIB = 2**20
ONE_TOKEN = tinker.SamplingParams(max_tokens=1)
SMALLEST = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}


@pytest.fixture(scope="module")
def server(new_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    model = write_model(folder / "model", "qwen3", max_position_embeddings=40000, vocab_size=1100, **SMALLEST)
    with new_server(model, folder / "server", ranks=2) as server:
        yield server


@pytest.fixture
def sampler(server):
    return server.client().create_sampling_client(base_model=server.model).result()


def sparse(shape, row_starts, columns, tokens):
    indexes = {"sparse_crow_indices": row_starts, "sparse_col_indices": columns}
    return tinker.TensorData(data=tokens, dtype="int64", shape=shape, **indexes)


def score(sampler, prompt, targets):
    return sampler.sample(tinker.ModelInput.from_ints(prompt), 1, ONE_TOKEN, target_prompt_logprobs=targets)


def test_a_long_scored_prompt_and_a_very_wide_sparse_table_are_computed_side_by_side(server, sampler):
    prompt = random_tokens(1, 32768)
    long = sampler.compute_logprobs(tinker.ModelInput.from_ints(prompt))
    for width in (2**23, 2**31 - 1):
        wide = score(sampler, prompt[:2], sparse([1, width], [0, 1], [width - 1], prompt[1:2]))
        scored = wide.result(timeout=60).target_prompt_logprobs
        assert (scored.shape, scored.sparse_col_indices) == ([1, width], [width - 1])
        assert same_bits([scored.data], [long.result()[1:2]])
    assert np.isfinite(long.result()[1:]).all()
    assert same_bits(
        [sampler.compute_logprobs(tinker.ModelInput.from_ints(prompt[:600])).result()[1:]], [long.result()[1:600]]
    )


def test_a_row_may_name_1024_tokens_however_wide_it_is(sampler):
    def dense(named):
        return tinker.TensorData(data=[-1] * (70000 - named) + [5] * named, dtype="int64", shape=[1, 70000])

    (expected,) = sampler.compute_logprobs(tinker.ModelInput.from_ints([1, 5])).result()[1:]
    scored = score(sampler, [1, 2], dense(1024)).result(timeout=60).target_prompt_logprobs
    assert same_bits([scored.data], [[0] * (70000 - 1024) + [expected] * 1024])
    for named in (1025, 70000):
        with pytest.raises(tinker.RequestFailedError, match=f"row 0 names {named} tokens, and a row may name 1024"):
            score(sampler, [1, 2], dense(named)).result()


def test_a_stop_string_has_a_limit(sampler):
    def ask(length):
        parameters = tinker.SamplingParams(max_tokens=1, stop=["x" * length])
        return sampler.sample(tinker.ModelInput.from_ints([1]), 1, parameters).result()

    assert len(ask(1024).sequences) == 1
    with pytest.raises(tinker.RequestFailedError, match="stop: string 0 is longer than 1024 bytes"):
        ask(1025)


def test_a_result_that_takes_many_replies_has_every_row_in_its_place(sampler):
    """A reply holds the tables of about 40 of these positions."""
    prompt, width = random_tokens(2, 200), 1024
    named = np.random.default_rng(0).integers(-300, 1100, (199, width)).clip(min=-1)
    result = sampler.sample(
        tinker.ModelInput.from_ints(prompt),
        3,
        tinker.SamplingParams(max_tokens=60, stop=[], seed=1),
        include_prompt_logprobs=True,
        topk_prompt_logprobs=width,
        topk_sample_logprobs=width,
        prompt_alt_tokens_k=width,
        target_prompt_logprobs=tinker.TensorData.from_numpy(named),
    ).result()

    def assert_among(top, tokens, logprobs):
        """The top 1,024 are nearly the whole vocabulary."""
        listed = dict(top)
        assert all(listed.get(token, logprob) == logprob for token, logprob in zip(tokens, logprobs, strict=True))

    alternatives, targets = result.prompt_alt_tokens, result.target_prompt_logprobs.to_numpy()
    drawn, drawn_logprobs = alternatives.tokens.to_numpy(), alternatives.logprobs.to_numpy()
    assert np.array_equal(targets < 0, named >= 0)
    for row, top in enumerate(result.topk_prompt_logprobs[1:]):
        assert_among(top, [prompt[row + 1]], [result.prompt_logprobs[row + 1]])
        assert_among(top, named[row].tolist(), targets[row].tolist())
        assert_among(top, drawn[row].tolist(), drawn_logprobs[row].tolist())
    for sequence in result.sequences:
        assert len(sequence.tokens) == 60
        for top, token, logprob in zip(sequence.topk_logprobs, sequence.tokens, sequence.logprobs, strict=True):
            assert_among(top, [token], [logprob])


@pytest.mark.long("model/sample", "engine/head/sampling")
def test_seventeen_cached_prompts_with_the_widest_top_k_all_get_their_answers(server):
    """Each response has 128 MiB, though only its last row is scored. A long prompt ahead of them makes them wait for
    one another."""
    prompt = random_tokens(3, 16384)
    with Raw(server) as raw:

        def submit(tokens, **options):
            body = {"prompt": {"chunks": [{"tokens": tokens}]}, "sampling_params": {"max_tokens": 1}, **options}
            return {"request_id": raw.call("asample", base_model=raw.model, **body)["request_id"]}

        def last_row(future):
            while (response := raw.poll(future)).status_code == 408:
                pass
            top = tinker_public_pb2.SampleResponse.FromString(response.content).topk_prompt_logprobs
            assert (top.length, top.k) == (16384, 1024)
            return top.token_ids[-4096:], top.logprobs[-4096:]

        raw.result(submit(prompt), tinker.SampleResponse)
        submit(random_tokens(4, 16384))
        table = {"topk_prompt_logprobs": 1024, "prompt_logprobs": True, "prompt_logprobs_last_n": 1}
        futures = [submit(prompt, **table) for _ in range(17)]
        ((tokens, logprobs),) = set(map(last_row, futures))
    assert len(set(np.frombuffer(tokens, np.int32))) == 1024
    assert 0.9 < np.exp(np.frombuffer(logprobs, np.float32)).sum() < 1
    assert peak_memory(server.rank_processes()[1]) < 128 * MIB
