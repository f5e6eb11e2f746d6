"""Compares logprobs and the adapter's gradient with those of transformers.

The truth is PyTorch in fp32. tinkerd may be at most twice as far from it as PyTorch in bf16 is.
"""

from __future__ import annotations

import random
import re
from collections import defaultdict
from dataclasses import dataclass

import safetensors.torch
import torch

from benchmarks.workloads import LORA_RANK, Example
from gpu.client import CheckError, Run, Session
from gpu.node import Node, say
from gpu.shapes import Config, Sizes, random_tokens
from gpu.weights import random_model, torch_device, transformers_config

LORA_SCALE = 32 / LORA_RANK
EPSILON = 1e12  # with this as both epsilon and learning rate, and no momentum, Adam subtracts the gradient itself
ALLOWANCE = 2

# Maps an exported adapter's modules to transformers' fused weights, in the order in which each weight stacks them.
FUSED = {
    "linear_attn.in_proj_q": "linear_attn.in_proj_qkv.weight",
    "linear_attn.in_proj_k": "linear_attn.in_proj_qkv.weight",
    "linear_attn.in_proj_v": "linear_attn.in_proj_qkv.weight",
    "mlp.experts.w1": "mlp.experts.gate_up_proj",
    "mlp.experts.w3": "mlp.experts.gate_up_proj",
    "mlp.experts.w2": "mlp.experts.down_proj",
}
FACTOR_NAME = re.compile(
    r"base_model\.model\.(?P<layer>model\.layers\.\d+\.|)(?P<module>.*)\.lora_(?P<factor>[AB])\.weight"
)

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Outcome:
    logprobs: torch.Tensor
    gradients: Tensors  # by the factors' names

    def by_kind(self) -> Tensors:
        """Each kind of factor is compared by itself, so that a small one cannot hide behind a large one."""
        parts = defaultdict(list)
        for name, gradient in sorted(self.gradients.items()):
            parts["gradient of {module} {factor}".format_map(parse(name))].append(gradient.flatten())
        return {"logprobs": self.logprobs} | {kind: torch.cat(each) for kind, each in parts.items()}


def parse(name: str) -> dict[str, str]:
    match = FACTOR_NAME.fullmatch(name)
    assert match, name
    return match.groupdict()


def make_examples(seed: int, config: Config, sizes: Sizes) -> list[Example]:
    rng = random.Random(seed)
    start = random_tokens(rng, config, sizes.shared_start)
    return [Example(start * (index < 2) + random_tokens(rng, config, each)) for index, each in enumerate(sizes.datums)]


def in_tinkerd(session: Session, warm_up: list[Example], examples: list[Example]) -> tuple[Tensors, Outcome]:
    """Returns the adapter's weights, and tinkerd's logprobs and gradients for the examples."""
    run = Run(session).train(warm_up)
    adapter = safetensors.torch.load(run.export())
    logprobs = torch.tensor([each for row in run.backward(examples) for each in row])
    run.step(learning_rate=EPSILON, eps=EPSILON, beta1=0, beta2=0, weight_decay=0)
    after = safetensors.torch.load(run.export())
    return adapter, Outcome(logprobs, {name: each - after[name] for name, each in adapter.items()})


def merge(weights: Tensors, factors: Tensors) -> Tensors:
    """PEFT cannot hold several adapters on one weight, or factors that experts share, so all are merged."""
    changes: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, a in factors.items():
        layer, module, factor = parse(name).values()
        if factor == "A":
            b = factors[name.replace("lora_A", "lora_B")]
            changes[layer + FUSED.get(module, f"{module}.weight")][module] = (LORA_SCALE * b) @ a
    merged = {}
    for name, parts in changes.items():
        change = torch.cat([parts[module] for module in FUSED if module in parts] or [*parts.values()], -2)
        merged[name] = (weights[name] + change).to(weights[name].dtype)
    return merged


def in_pytorch(config: Config, adapter: Tensors, examples: list[Example], dtype: torch.dtype, device: str) -> Outcome:
    model = random_model(
        transformers_config(config), dtype, device, attn_implementation="sdpa", experts_implementation="eager"
    )
    model.requires_grad_(False)
    factors = {name: each.to(device, copy=True).requires_grad_() for name, each in adapter.items()}
    merged = merge(dict(model.named_parameters()), factors)
    # Gradients accumulate in these leaves one datum at a time, so that only one datum's activations are held.
    leaves = {name: each.detach().requires_grad_() for name, each in merged.items()}
    logprobs = []
    for example in examples:
        tokens = torch.tensor(example.tokens, device=device)
        logits = torch.func.functional_call(model, leaves, (tokens[None, :-1],), {"use_cache": False}).logits[0]
        losses = torch.nn.functional.cross_entropy(logits.float(), tokens[1:], reduction="none")
        torch.autograd.backward(losses.sum(), inputs=[*leaves.values()])
        logprobs.append(-losses.detach().cpu())
    totals = [torch.zeros_like(each) if each.grad is None else each.grad for each in leaves.values()]
    gradients = torch.autograd.grad([*merged.values()], [*factors.values()], totals)
    return Outcome(torch.cat(logprobs), {name: each.cpu() for name, each in zip(factors, gradients, strict=True)})


def compare(ours: Outcome, truth: Outcome, peer: Outcome) -> list[str]:
    """Returns the kinds that are too far off."""
    say(f"  {'Relative error of':<40} {'tinkerd':>9} {'bf16':>9}  share of the allowance")
    failed, actual, rounded = [], ours.by_kind(), peer.by_kind()
    for kind, expected in truth.by_kind().items():
        size = expected.double().norm()
        error, usual = ((each[kind] - expected).double().norm() / size for each in (actual, rounded))
        share = float(error / (ALLOWANCE * usual))
        passed = share <= 1 and bool(usual < 1)  # a NaN fails too
        say(f"  {kind:<40} {error:9.1e} {usual:9.1e}  {share:4.0%}{'' if passed else '  FAILED'}")
        failed += [] if passed else [kind]
    return failed


def check(node: Node, model: str) -> None:
    config, device = node.sizes.config(model, checked=True), torch_device(node)
    torch.backends.cudnn.enabled = False  # it would round the fp32 inputs of a convolution to TF32
    warm_up, examples = (make_examples(seed, config, node.sizes) for seed in (1, 2))
    results = {}
    for replicas, ranks in node.layouts():  # all before PyTorch takes any of the GPU's memory
        with node.serve(config, replicas=replicas, ranks=ranks) as session:
            results[replicas, ranks] = in_tinkerd(session, warm_up, examples)
    failed = []
    for (replicas, ranks), (adapter, ours) in results.items():
        say(f"{config['num_hidden_layers']} layers on {replicas} replica(s) of {ranks} rank(s)")
        truth, peer = (in_pytorch(config, adapter, examples, each, device) for each in (torch.float32, torch.bfloat16))
        failed += compare(ours, truth, peer)
    if failed:
        raise CheckError(f"{len(failed)} result(s) are more than twice as far from fp32 as PyTorch in bf16 is")
