"""Checks for a server that computes in bf16, as a GPU does."""

import numpy as np
import torch

from support.data import assert_close, logprobs_of, random_tokens, same_bits, sequence_datum
from support.reference import Reference
from support.runs import sample


def gradient_error(truth, gradients):
    """Returns the largest relative error of any LoRA factor's gradient."""
    expected = {name: factor.grad.numpy() for name, factor in truth.factors.items()}
    return np.max([np.linalg.norm(gradients[name] - each) / np.linalg.norm(each) for name, each in expected.items()])


def assert_matches_pytorch_within_rounding(run, data, projections=None, folder=None, reference=Reference):
    """Against PyTorch in fp32, we may be twice as far off as PyTorch in bf16. `folder` replaces the server's."""
    folder = folder or run.server.model
    truth, peer = (reference(folder, run.checkpoint().weights, projections=projections) for _ in range(2))
    expected = np.concatenate(truth.backward(data)[0])
    with torch.autocast("cpu", torch.bfloat16):
        allowed = 2 * np.std(np.concatenate(peer.backward(data)[0]) - expected)
    assert_close(np.std(np.concatenate(logprobs_of(run.backward(data))) - expected), 0, allowed, "logprobs")
    allowed = 2 * gradient_error(truth, {name: factor.grad.numpy() for name, factor in peer.factors.items()})
    assert_close(gradient_error(truth, truth.split(run.take_gradient())), 0, allowed, "gradient")


def sample_and_score(run):
    """Three samples are padded to four rows in a graph, and cross the end of a page."""
    prompt = random_tokens(3, 29)
    samples = sample(run.sampler(), prompt, 3, max_tokens=6, seed=1, stop=[], top_p=0.9)
    scored = run.forward([sequence_datum(prompt + each.tokens) for each in samples])
    assert same_bits([row[len(prompt) - 1 :] for row in scored], [each.logprobs for each in samples])
    return [(each.tokens, each.logprobs) for each in samples]
