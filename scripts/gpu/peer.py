"""How fast PyTorch + PEFT trains and decodes at its best, both eager and compiled.

The base and the adapters are bf16, and attention is SDPA without a mask, which takes a flash kernel. What is compiled
is the repeated layer, once for all of them, since the whole model would take minutes.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers

from benchmarks.workloads import LORA_RANK, OLD_LOGPROB, Example
from gpu.node import Node
from gpu.speed import say_step_time, say_training_rates
from gpu.weights import random_model, torch_device, transformers_config

MICRO_BATCH = 2  # sequences of 2,048: they fill an 80 GB GPU's multiprocessors, and fit it without recomputation
WARM_UP_STEPS = 3


def load(node: Node, model: str, attention: str) -> Any:
    config = transformers_config(node.sizes.config(model))
    base = random_model(config, torch.bfloat16, torch_device(node), attn_implementation=attention)
    lora = peft.LoraConfig(r=LORA_RANK, lora_alpha=32, target_modules="all-linear")
    peft.get_peft_model(base, lora, autocast_adapter_dtype=False)  # or it would make the adapters fp32
    for name, parameter in base.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.001)  # a GPU multiplies zeros faster than it does real data
    return base


def compiler_options(node: Node) -> dict[str, Any]:
    """With --toy the model is traced, but no code is generated for it."""
    return {"dynamic": False, "backend": "aot_eager" if node.toy else "inductor"}


def compile_layers(node: Node, base: Any) -> None:
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # rather than fall back to eager, and be called compiled
    for layer in base.model.layers:
        layer.compile(**compiler_options(node))


def timed(device: torch.device, work: Callable[[], object]) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


class Trainer:
    def __init__(self, base: Any) -> None:
        self.body, self.head, self.device = base.model, base.lm_head, base.device
        self.optimizer = torch.optim.AdamW([each for each in base.parameters() if each.requires_grad], 1e-5, fused=True)
        self.loss: Callable[..., torch.Tensor] = self.eager_loss

    def eager_loss(self, hidden: torch.Tensor, targets: torch.Tensor, advantages: torch.Tensor | None) -> torch.Tensor:
        losses = torch.nn.functional.cross_entropy(self.head(hidden).float(), targets, reduction="none")
        return (losses if advantages is None else -(-losses - OLD_LOGPROB).exp() * advantages).sum()

    def backward(self, tokens: torch.Tensor, unweighted: int, advantages: torch.Tensor | None) -> None:
        """Logits are computed only where there is a loss."""
        embedded = self.body.embed_tokens(tokens[:, :-1]).requires_grad_()  # or the first layer would be compiled apart
        hidden = self.body(inputs_embeds=embedded, use_cache=False).last_hidden_state[:, unweighted:]
        each_row = None if advantages is None else advantages.repeat_interleave(hidden.shape[1])
        torch.autograd.backward(self.loss(hidden.flatten(0, 1), tokens[:, unweighted + 1 :].flatten(), each_row))

    def step(self, examples: list[Example]) -> float:
        """The examples are all of one length. Returns the seconds."""
        tokens = torch.tensor([each.tokens for each in examples], device=self.device)
        advantages = torch.tensor([each.advantage or 0.0 for each in examples], device=self.device)
        first = examples[0]

        def work() -> None:
            for rows, weights in zip(*(torch.split(each, MICRO_BATCH) for each in (tokens, advantages)), strict=True):
                self.backward(rows, first.unweighted, None if first.advantage is None else weights)
            self.optimizer.step()
            self.optimizer.zero_grad()

        return timed(self.device, work)


def train(node: Node, model: str) -> None:
    base = load(node, model, "sdpa").train()
    trainer = Trainer(base)
    say_training_rates(trainer.step, model, node.sizes, " (eager)")
    compile_layers(node, base)
    trainer.loss = torch.compile(trainer.eager_loss, **compiler_options(node))
    say_training_rates(trainer.step, model, node.sizes, " (compiled)")


def attend_to_static_cache(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object, scaling: float, **__: object
) -> tuple[torch.Tensor, None]:
    """Takes the place of transformers' StaticCache, with which SDPA needs a mask and a copy of the keys for each query
    head, and each layer is compiled apart. This cache is as long as the context, and the step fills its last row."""
    module.cached_keys[:, :, module.last_row] = key
    module.cached_values[:, :, module.last_row] = value
    count, heads, _rows, size = query.shape
    grouped = query.reshape(count, key.shape[1], -1, size)
    out = torch.nn.functional.scaled_dot_product_attention(
        grouped, module.cached_keys, module.cached_values, scale=scaling
    )
    return out.reshape(count, 1, heads, size), None


def as_graph(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Whatever is compiled, tuned or allocated at first use must be so before the capture, and on another stream."""
    if device.type != "cuda":
        step()
        return step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def decoding_step_time(node: Node, base: Any, count: int) -> float:
    """A step draws a token and gives its logprob, as tinkerd's does. The host never waits for one."""
    sizes, config, device = node.sizes, base.config, base.device
    shape = (count, config.num_key_value_heads, sizes.context, config.head_dim)
    last_row = torch.tensor([sizes.context - 1], device=device)
    for layer in base.model.layers:
        attention = layer.self_attn
        attention.cached_keys, attention.cached_values = (
            torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(2)
        )
        attention.last_row = last_row
    tokens = torch.randint(config.vocab_size, (count, 1), device=device)
    chosen_logprobs = torch.zeros(count, 1, device=device)

    def step() -> None:
        hidden = base.model(tokens, position_ids=last_row[None], use_cache=False).last_hidden_state[:, 0]
        logprobs = base.lm_head(hidden).log_softmax(-1, dtype=torch.float32)
        tokens.copy_((logprobs - torch.empty_like(logprobs).exponential_().log_()).argmax(-1, keepdim=True))
        chosen_logprobs.copy_(logprobs.gather(-1, tokens))

    replay = as_graph(step, device)
    seconds = [timed(device, lambda: [replay() for _ in range(sizes.steps)]) for _ in range(sizes.rounds)]
    return statistics.median(seconds) / sizes.steps


def decode(node: Node, model: str) -> None:
    """The adapter is not merged into the weights, just as tinkerd's is not. Each step is one CUDA graph."""
    transformers.AttentionInterface.register("static_cache", attend_to_static_cache)
    base = load(node, model, "static_cache").eval()
    with torch.no_grad():
        for variant in ("eager", "compiled"):
            if variant == "compiled":
                compile_layers(node, base)
            for count in (1, node.sizes.decode_batch):
                say_step_time(decoding_step_time(node, base, count), count, node.sizes, f" ({variant})")
