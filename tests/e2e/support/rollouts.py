"""Samples that become training data with provenance spans, and score centering in PyTorch."""

from dataclasses import dataclass

import numpy as np
import tinker
import torch
from tinker.types import PromptProvenanceSpan, SampledProvenanceSpan

from support.data import datum, random_tokens
from support.reference import Reference
from support.runs import Run, sample

TOP_TOKENS = 32  # how many of the sampler's likeliest tokens a record has


@dataclass
class Rollout:
    prompt: list
    tokens: list
    logprobs: list
    id: str

    def prompt_span(self, length, offset=0):
        return PromptProvenanceSpan(sequence_id=self.id, offset=offset, length=length)

    def sampled_span(self, length, offset=0):
        return SampledProvenanceSpan(sequence_id=self.id, offset=offset, length=length)

    def input_spans(self):
        return [self.prompt_span(len(self.prompt)), self.sampled_span(len(self.tokens) - 1)]

    def target_spans(self):
        return [self.prompt_span(len(self.prompt) - 1, 1), self.sampled_span(len(self.tokens))]

    def datum(self, advantages=1.0, **inputs):
        """`advantages` are those of the sampled tokens."""
        whole, padding = self.prompt + self.tokens, np.zeros(len(self.prompt) - 1)
        inputs["advantages"] = np.concatenate([padding, np.broadcast_to(advantages, len(self.tokens))])
        inputs["logprobs"] = np.concatenate([padding, self.logprobs])
        return datum(whole[:-1], whole[1:], **inputs).with_provenance(self.input_spans(), self.target_spans())


def roll_out(sampler, prompt, count=1, **parameters):
    sequences = sample(sampler, prompt, count, **{"max_tokens": 9, "seed": 1, "stop": [], **parameters})
    return [Rollout(prompt, each.tokens, each.logprobs, each.sequence_id) for each in sequences]


def recording_sampler(run):
    return run.client.save_weights_and_get_sampling_client(record_stability_info=True).result()


def rl_data(sampler, seed=0, lengths=(9, 4), **parameters):
    """Returns groups that share their prompts. Some advantages are zero, as are all of one datum's."""
    rng = np.random.default_rng(seed)
    rollouts = [
        rollout
        for index, length in enumerate(lengths)
        for rollout in roll_out(sampler, random_tokens(seed + index, 11 + index), 3, max_tokens=length, **parameters)
    ]
    data = [each.datum(rng.normal(size=len(each.tokens)) * (rng.random(len(each.tokens)) > 0.2)) for each in rollouts]
    return [rollouts[0].datum(0), *data[1:]]


def sampled_mask(datum):
    spans = datum.loss_fn_input_spans
    return torch.tensor([isinstance(span, SampledProvenanceSpan) for span in spans for _ in range(span.length)])


def score_centered(trainer, sampler, datum, kl_coeff=0.01, kl_estimator="k1"):
    """Returns the loss of one datum, and its targets' logprobs. `trainer` and `sampler` are References."""
    tokens = torch.tensor([datum.model_input.to_ints()])
    inputs = {name: tensor.to_torch() for name, tensor in datum.loss_fn_inputs.items()}
    log_p = torch.log_softmax(trainer.logits(tokens)[0].double(), -1)
    q = torch.softmax(sampler.logits(tokens)[0].detach().double(), -1)
    p = log_p.detach().exp()
    in_head = torch.zeros_like(q).scatter(-1, q.topk(TOP_TOKENS).indices, 1)
    rho = (q * (1 - in_head)).sum(-1, keepdim=True) / (p * (1 - in_head)).sum(-1, keepdim=True)
    logprobs = log_p.gather(-1, inputs["target_tokens"][:, None])[:, 0]
    main = -inputs["advantages"] * (logprobs - (in_head * (q - rho * p) * log_p).sum(-1))
    log_r = logprobs - inputs["logprobs"]
    kl = -log_r if kl_estimator == "k1" else log_r.exp() - 1 - log_r
    return (inputs.get("weights", 1) * (main + kl_coeff * kl * sampled_mask(datum))).sum(), logprobs.detach().numpy()


class CenteredReference(Reference):
    """A Reference whose loss is score centering, for the samples of another."""

    def __init__(self, folder, weights, sampler):
        super().__init__(folder, weights)
        self.sampler = sampler

    def backward(self, data, loss=None, config=None):
        values, logprobs = zip(
            *(score_centered(self, self.sampler, each, **config or {}) for each in data), strict=True
        )
        sum(values).backward()
        return list(logprobs), sum(values).item()


class Policy(Run):
    """A run with a recording sampler, of its weights after one step."""

    def __init__(self, server, **step):
        super().__init__(server)
        self.backward([datum(tokens := random_tokens(0, 40), tokens, weights=np.ones(40))])
        self.step(**step)
        self.recording_sampler = recording_sampler(self)

    def reference_after(self, *seeds, **step):
        """Trains on, so that the sampler is stale, and returns a CenteredReference of the new weights."""
        sampler = Reference(self.server.model, self.checkpoint().weights)
        for seed in seeds:
            self.backward([datum(tokens := random_tokens(seed, 60), tokens[::-1], weights=np.ones(60))])
            self.step(**step)
        return CenteredReference(self.server.model, self.checkpoint().weights, sampler)


def failure_of(future):
    """Returns the message with which a request fails."""
    try:
        future.result()
    except tinker.RequestFailedError as error:
        return str(error)
    raise AssertionError("the request succeeded")
