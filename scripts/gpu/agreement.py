"""The sampler's logprobs are the trainer's to the bit, whatever else is in the batch, with graphs and without."""

from __future__ import annotations

import random
from typing import Any

from benchmarks.workloads import Example
from gpu.client import CheckError, Run, Session, batch_input, sample_request
from gpu.node import Node, say
from gpu.shapes import Config, Sizes, random_tokens

SECOND_LORA_RANK = 8
Rows = list[list[float]]


def require_equal(what: str, actual: Rows, expected: Rows) -> None:
    differences = [
        (sequence, position, a, b)
        for sequence, rows in enumerate(zip(actual, expected, strict=True))
        for position, (a, b) in enumerate(zip(*rows, strict=True))
        if a != b
    ]
    total = sum(map(len, expected))
    if differences:
        first = "the first at position {1} of sequence {0}: {2!r} against {3!r}".format(*differences[0])
        raise CheckError(f"{what}: {len(differences):,} of {total:,} logprobs differ, {first}")
    say(f"{what}: {total:,} logprobs are equal")


def whole_sequences(prompts: list[list[int]], answers: list[Any]) -> tuple[list[Example], Rows]:
    """Every sample with its prompt, and the logprobs that the sampler gave them."""
    pairs = zip(prompts, answers, strict=True)
    samples = [(prompt, answer, sample) for prompt, answer in pairs for sample in answer["sequences"]]
    return (
        [Example(prompt + sample["tokens"]) for prompt, _, sample in samples],
        [answer["prompt_logprobs"][1:] + sample["logprobs"] for _, answer, sample in samples],
    )


def check_server(session: Session, config: Config, sizes: Sizes) -> Rows:
    """Returns the logprobs of all that was sampled from the first adapter."""
    rng = random.Random(1)
    prompts = [random_tokens(rng, config, length) for length in sizes.prompts]
    examples = [Example(random_tokens(rng, config, length + 1)) for length in sizes.datums]
    run, neighbour = Run(session).train(examples), Run(session, SECOND_LORA_RANK).train(examples)
    sampler, others = run.sampler(), [neighbour.sampler(), session.base_sampler()]

    def submit(sampler: str, prompt: list[int], count: int, records: bool = False, **settings: float) -> Any:
        request = sample_request(sampler, prompt, count, sizes.new_tokens, True, records, **settings)
        return session.call("asample", request)

    alone, sampled_alone = whole_sequences(prompts, [session.wait(submit(sampler, each, 1)) for each in prompts])
    require_equal("one sequence at a time", sampled_alone, [run.forward([each])[0] for each in alone])

    batch_prompt = prompts[len(prompts) // 4]
    together, sampled_together = whole_sequences(
        [batch_prompt], [session.wait(submit(sampler, batch_prompt, sizes.decode_batch))]
    )
    require_equal(f"{sizes.decode_batch} sequences together", sampled_together, run.forward(together))

    # Prompts are computed while others decode, beside another adapter, the base model and training. Half of the
    # samples record.
    noise, futures = [neighbour.submit("forward_backward", forward_backward_input=batch_input(examples))], []
    for index, prompt in enumerate(prompts):
        noise.append(submit(others[index % 2], prompts[-1 - index], 3, top_k=50, top_p=0.9))
        futures.append(submit(sampler, prompt, 1 + index, records=index % 2 == 0))
    answers = [session.wait(each) for each in futures + noise][: len(futures)]
    mixed, sampled_mixed = whole_sequences(prompts, answers)
    require_equal("mixed batches", sampled_mixed, run.backward(mixed))
    firsts = [answer | {"sequences": answer["sequences"][:1]} for answer in answers]
    require_equal("a seeded sample, in a mixed batch and alone", whole_sequences(prompts, firsts)[1], sampled_alone)
    return sampled_alone + sampled_together + sampled_mixed


def check(node: Node, model: str) -> None:
    config = node.sizes.config(model, checked=True)
    for replicas, ranks in node.layouts():
        results = []
        for how, options in (("with", []), ("without", ["--no-graphs"])):
            say(f"\n{config['num_hidden_layers']} layers on {replicas} replica(s) of {ranks} rank(s), {how} graphs:")
            with node.serve(config, *options, replicas=replicas, ranks=ranks) as session:
                results.append(check_server(session, config, node.sizes))
        require_equal("with graphs and without", *results)
