"""Training and sampling beside PyTorch + PEFT.

The truth is PyTorch in fp32. tinkerd may be at most twice as far from it as PyTorch in bf16 is.
"""

from __future__ import annotations

import random
import tempfile
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers

from benchmarks.measure import report
from benchmarks.models import write_random
from benchmarks.workloads import Example
from gpu.node import Node

VOCABULARY = 523
SHAPE = {
    "hidden_size": 136,
    "intermediate_size": 203,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
EPSILON = 1e6  # with this as its rate too, and no momentum, Adam subtracts the gradient itself


def examples(seed: int) -> list[Example]:
    """Two of them share their start."""
    rng = random.Random(seed)
    shared, *rest = (rng.choices(range(VOCABULARY), k=length) for length in (37, 3, 34, 2, 131))
    return [Example(tokens) for tokens in (shared + rest[0], shared + rest[1], *rest[2:])]


def flat_weights(adapter: Path) -> torch.Tensor:
    tensors = safetensors.torch.load_file(adapter / "adapter_model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def in_pytorch(folder: Path, adapter: Path, batch: list[Example], dtype: torch.dtype) -> list[torch.Tensor]:
    """Gives the logprobs and the gradient."""
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True, torch_device="cpu")
    logprobs = torch.cat(
        [
            model(torch.tensor([each.tokens[:-1]]))
            .logits[0]
            .float()
            .log_softmax(-1)[range(each.length), each.tokens[1:]]
            for each in batch
        ]
    )
    torch.autograd.backward(-logprobs.sum())
    gradients = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    return [logprobs.detach(), torch.cat([gradients[name].flatten() for name in sorted(gradients)])]


def compare(node: Node, workers: int, ranks_per_replica: int) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder, batch = Path(name), examples(2)
        write_random(
            transformers.Qwen3Config(**SHAPE, num_hidden_layers=2, vocab_size=VOCABULARY, initializer_range=0.08),
            folder,
        )
        with node.serve(folder, workers, "--ranks-per-replica", ranks_per_replica, "--token-budget", 128) as client:
            client.backward(examples(1))
            client.step(learning_rate=0.01)  # until B has moved, A has no gradient
            before = client.export(folder / "before")
            logprobs = torch.tensor([each for row in client.backward(batch) for each in row])
            client.step(learning_rate=EPSILON / 1000, eps=EPSILON, beta1=0, beta2=0)
            gradient = 1000 * (flat_weights(before) - flat_weights(client.export(folder / "after")))

            prompt = batch[0].tokens
            samples = client.sample(prompt, 3, 30)
            scored = client.backward([Example(prompt + each["tokens"]) for each in samples])
        passed = [row[len(prompt) - 1 :] for row in scored] == [each["logprobs"] for each in samples]
        report("the sampler's logprobs are the trainer's, bit for bit", "ok" if passed else "FAILED")
        truths, peers = (in_pytorch(folder, before, batch, dtype) for dtype in (torch.float32, torch.bfloat16))
    for what, ours, truth, peer in zip(["logprobs", "gradient"], [logprobs, gradient], truths, peers, strict=True):
        error, allowed = (float(torch.dist(each, truth) / torch.linalg.norm(truth)) for each in (ours, peer))
        passed &= error <= 2 * allowed
        report(
            f"{what}: off by {error:.1e}, and PyTorch in bf16 by {allowed:.1e}",
            "ok" if error <= 2 * allowed else "FAILED",
        )
    return passed
