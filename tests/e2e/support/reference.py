"""The same training in PyTorch, transformers and PEFT."""

from dataclasses import dataclass

import numpy as np
import peft
import tinker
import torch
import transformers

from support.data import assert_close
from support.models import FAMILIES
from support.runs import PROPORTIONAL_ADAM, Run

ATTENTION = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]
MLP = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
SHARED_EXPERT = [part.replace("mlp.", "mlp.shared_expert.") for part in MLP]


def loss_terms(name, config, p, inputs):
    if name == "cross_entropy":
        return -inputs["weights"] * p
    q, advantages = inputs["logprobs"], inputs["advantages"]
    ratio = torch.exp(p - q)
    if name == "gspo":
        mask = inputs["sequence_ratio_mask"]
        ratio = torch.exp(((p - q) * mask).sum() / mask.sum().clamp(min=1)).detach() * torch.exp(p - p.detach())
        clipped = ratio.clamp(config.get("clip_low_threshold", 1 - 3e-4), config.get("clip_high_threshold", 1 + 4e-4))
        return -torch.minimum(ratio * advantages, clipped * advantages)
    if name == "importance_sampling":
        return -ratio * advantages
    if name == "ppo":
        clipped = ratio.clamp(config.get("clip_low_threshold", 0.8), config.get("clip_high_threshold", 1.2))
        return -torch.minimum(ratio * advantages, clipped * advantages)
    if name == "cispo":
        clipped = ratio.clamp(config.get("clip_low_threshold", 0), config.get("clip_high_threshold", 4))
        return -clipped.detach() * advantages * p
    assert name == "dro"
    return -advantages * p + config.get("beta", 0.05) * (p - q) ** 2 / 2


def through_peft(base, rank, train_attn, train_mlp, train_unembed):
    """Returns the LoRA factors in a checkpoint's order, and a function from tokens to logits."""
    parts = ATTENTION * train_attn + MLP * train_mlp
    names = [f"model.layers.{layer}.{part}" for layer in range(base.config.num_hidden_layers) for part in parts]
    names += ["lm_head"] * train_unembed
    model = peft.get_peft_model(base, peft.LoraConfig(r=rank, lora_alpha=32, target_modules=names))
    factors = {}
    for name in names:
        factors[f"{name} A"] = base.get_submodule(name).lora_A["default"].weight
        factors[f"{name} B"] = base.get_submodule(name).lora_B["default"].weight
    return factors, lambda tokens: model(tokens).logits


@dataclass
class Projection:
    """The part of a layer's parameter that one pair of LoRA factors adapts."""

    parameter: str
    rows: slice | None = None  # its outputs, if they are not all
    transposed: bool = False  # the parameter has the inputs before the outputs


def whole(*modules):
    return [Projection(f"{module}.weight") for module in modules]


def stacked_experts(size, module="mlp.experts"):
    gate_up = [Projection(f"{module}.gate_up_proj", slice(first, first + size)) for first in (0, size)]
    return [*gate_up, Projection(f"{module}.down_proj")]


def qwen_projections(config):
    """Returns the projections that train_attn adapts, and those that train_mlp does."""
    keys = getattr(config, "linear_num_key_heads", 0) * getattr(config, "linear_key_head_dim", 0)
    qkv = [slice(0, keys), slice(keys, 2 * keys), slice(2 * keys, None)]
    delta = [Projection("linear_attn.in_proj_qkv.weight", rows) for rows in qkv]
    delta += whole("linear_attn.in_proj_z", "linear_attn.out_proj")
    experts = stacked_experts(getattr(config, "moe_intermediate_size", 0))
    return whole(*ATTENTION) + delta, whole(*MLP, *SHARED_EXPERT) + experts


def through_merging(base, projections, rank, train_attn, train_mlp, train_unembed, layers="model.layers"):
    """Like through_peft, for what PEFT cannot hold: several adapters on one weight, and factors that experts share."""
    weights = {name: weight.detach() for name, weight in base.named_parameters(remove_duplicate=False)}
    attention, mlp = projections(base.config.get_text_config())
    listed = [
        (f"{layers}.{layer}.{each.parameter}", each)
        for layer in range(base.config.get_text_config().num_hidden_layers)
        for each in attention * train_attn + mlp * train_mlp
    ] + [("lm_head.weight", Projection(""))] * train_unembed
    listed = [(name, each) for name, each in listed if name in weights]

    def part(weight, projection):
        return (weight.mT if projection.transposed else weight)[..., projection.rows or slice(None), :]

    factors = {}
    for index, (name, each) in enumerate(listed):
        *experts, outputs, inputs = part(weights[name], each).shape
        factors[f"{name} {index} A"] = torch.zeros(*experts * ("down" in name), rank, inputs, requires_grad=True)
        factors[f"{name} {index} B"] = torch.zeros(*experts * ("down" not in name), outputs, rank, requires_grad=True)

    def logits(tokens, **inputs):
        merged = {name: weights[name].clone() for name, _ in listed}
        for index, (name, each) in enumerate(listed):
            part(merged[name], each).add_(32 / rank * (factors[f"{name} {index} B"] @ factors[f"{name} {index} A"]))
        return torch.func.functional_call(base, weights | merged, tokens, inputs, tie_weights=False).logits

    return factors, logits


class Reference:
    def __init__(self, folder, weights, rank=5, train_attn=True, train_mlp=True, train_unembed=True, projections=None):
        self.factors, self.logits = self.load(folder, (rank, train_attn, train_mlp, train_unembed), projections)
        with torch.no_grad():
            for name, values in self.split(weights).items():
                self.factors[name].copy_(torch.tensor(values))
        self.optimizer = torch.optim.AdamW(self.factors.values())

    def load(self, folder, lora, projections):
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
        if base.config.model_type in FAMILIES:
            return through_peft(base, *lora)
        return through_merging(base, projections or qwen_projections, *lora)

    def split(self, flat):
        """A checkpoint holds each A, then its B transposed."""
        parts, start = {}, 0
        for name, factor in self.factors.items():
            part = flat[start : start + factor.numel()]
            parts[name] = (
                part.reshape(factor.shape) if name.endswith("A") else part.reshape(factor.mT.shape).swapaxes(-1, -2)
            )
            start += factor.numel()
        assert start == len(flat)
        return parts

    def distribution(self, tokens):
        return torch.log_softmax(self.logits(torch.tensor([tokens]))[0].float(), -1)

    def distribution_of(self, model_input):
        return self.distribution(model_input.to_ints())

    def logprobs(self, datum):
        targets = datum.loss_fn_inputs["target_tokens"].to_torch()
        return (
            self.distribution_of(datum.model_input).gather(-1, targets.reshape(len(targets), -1)).reshape(targets.shape)
        )

    def backward(self, data, loss="cross_entropy", config=None):
        """Returns each datum's logprobs, and the loss."""
        all_logprobs, total = [], 0.0
        for datum in data:
            logprobs = self.logprobs(datum)
            inputs = {name: tensor.to_torch() for name, tensor in datum.loss_fn_inputs.items()}
            value = loss_terms(loss, config or {}, logprobs, inputs).sum()
            value.backward()
            all_logprobs.append(logprobs.detach().numpy())
            total += value.item()
        return all_logprobs, total

    def step(self, **adam):
        """Returns the gradient's norm before clipping."""
        adam = tinker.AdamParams(**{**PROPORTIONAL_ADAM, **adam})
        norm = torch.nn.utils.clip_grad_norm_(self.factors.values(), adam.grad_clip_norm or float("inf"))
        self.optimizer.param_groups[0].update(
            lr=adam.learning_rate, betas=(adam.beta1, adam.beta2), eps=adam.eps, weight_decay=adam.weight_decay
        )
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    def _compare(self, flat, expected_of, tolerance, what):
        """Compares each LoRA factor by itself, so that a small one cannot hide behind a large one."""
        shares = {}
        for name, actual in self.split(flat).items():
            expected = expected_of(self.factors[name]).detach().numpy()
            assert np.abs(expected).max() > 0, f"{name} is zero, so comparing it shows nothing"
            shares[name] = np.abs(actual - expected).max() / np.abs(expected).max()
        worst = max(shares, key=lambda name: np.nan_to_num(shares[name], nan=np.inf))
        assert_close(shares[worst], 0, tolerance, f"{what} of {worst}")

    def assert_gradient(self, flat):
        self._compare(flat, lambda factor: factor.grad, 1e-4, "gradient")
        self.optimizer.zero_grad()

    def assert_weights(self, flat):
        self._compare(flat, lambda factor: factor, 1e-4, "weights")


def pair(server, steps=(100,), projections=None, **lora):
    """Returns a run and its reference. The run takes a step first, since LoRA's A has no gradient while B is zero."""
    run = Run(server, **lora).train(*steps)
    return run, Reference(server.model, run.checkpoint().weights, projections=projections, **lora)


def assert_matches(run, reference, data, loss="cross_entropy", config=None):
    """Checks that one request gives the reference's logprobs, loss and gradient."""
    result = run.backward(data, loss, config)
    logprobs, total = reference.backward(data, loss, config)
    actual = [output["logprobs"].to_numpy() for output in result.loss_fn_outputs]
    assert [a.shape for a in actual] == [e.shape for e in logprobs]
    assert_close(np.concatenate(actual, None), np.concatenate(logprobs, None), 1e-4, "logprobs")
    assert_close(result.metrics["loss:sum"], total, 1e-4 * max(abs(total), 10), "loss")
    reference.assert_gradient(run.take_gradient())


def assert_matches_pytorch(server, data, loss="cross_entropy", **lora):
    assert_matches(*pair(server, **lora), data, loss)
