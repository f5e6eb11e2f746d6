"""The sampler and the trainer agree to the bit."""

import tinker

from support.data import random_data, random_tokens, same_bits, sequence_datum
from support.runs import Run


def assert_sampler_agrees_with_trainer(server):
    run = Run(server).train(1)
    sampler = run.sampler()
    # The lengths fall on both sides of the size of a KV page, of a block of keys and of a prefill chunk.
    prompts = [random_tokens(length, length) for length in (1, 2, 32, 33, 34, 127, 530)]

    def ask(client, prompt, count):
        parameters = tinker.SamplingParams(max_tokens=37, seed=len(prompt), stop=[])
        return client.sample(tinker.ModelInput.from_ints(prompt), count, parameters, include_prompt_logprobs=True)

    alone = [ask(sampler, prompt, 1).result() for prompt in prompts]

    neighbour = Run(server, rank=9, seed=2).train(2)
    others = [neighbour.sampler(), server.client().create_sampling_client(base_model=server.model).result()]
    noise = [neighbour.client.forward_backward(random_data(seed), "cross_entropy") for seed in range(4)]
    busy = []
    for index, prompt in enumerate(prompts):
        noise.append(ask(others[index % 2], prompts[-2 - index % 3], 3))
        busy.append(ask(sampler, prompt, 1 + 2 * index))

    sequences, expected = [], []
    for prompt, single, future in zip(prompts, alone, busy, strict=True):
        batched = future.result()
        assert batched.sequences[0].tokens == single.sequences[0].tokens
        assert batched.sequences[0].logprobs == single.sequences[0].logprobs
        assert batched.prompt_logprobs == single.prompt_logprobs
        sequences.append(prompt + batched.sequences[-1].tokens)
        expected.append(batched.prompt_logprobs[1:] + batched.sequences[-1].logprobs)
    for future in noise:
        future.result()

    data = [sequence_datum(tokens) for tokens in sequences]
    assert same_bits(run.forward(data), expected)
    assert same_bits([run.forward([datum])[0] for datum in data], expected)
    scored = [sampler.compute_logprobs(tinker.ModelInput.from_ints(tokens)) for tokens in sequences]
    assert [future.result() for future in scored] == [[None, *logprobs] for logprobs in expected]
    # Datums that share their start are computed as a tree.
    cuts = [len(expected[-1]), 40, 200]
    branches = [sequence_datum(sequences[-1][: cut + 1] + [1] * (cut < cuts[0]) * 9) for cut in cuts]
    assert same_bits(
        [row[:cut] for row, cut in zip(run.forward(branches), cuts, strict=True)], [expected[-1][:cut] for cut in cuts]
    )
