"""Reinforcement learning: reward the model for naming a color, briefly."""

from __future__ import annotations

import statistics

import tinker

from chat import connect, floats, next_token_datum, prompt_tokens

TOPICS = ["the sun", "a river", "an apple", "a piano", "rain", "a horse", "bread", "a bridge", "the moon", "a clock"]
COLORS = ["red", "orange", "yellow", "green", "blue", "brown", "black", "white", "gray", "gold", "silver"]
GROUP_SIZE = 8
PROMPTS_PER_STEP = 2
MAX_TOKENS = 32


def reward(text: str, length: int) -> float:
    """Gives 0.5 for naming a color, plus a bonus for brevity that falls from 0.5 at ten tokens to 0 at MAX_TOKENS."""
    brevity = min(1.0, (MAX_TOKENS - length) / (MAX_TOKENS - 10))
    return (any(color in text.lower() for color in COLORS) + brevity) / 2


def make_datum(prompt: list[int], sample: tinker.SampledSequence, advantage: float) -> tinker.Datum:
    unscored = [0.0] * (len(prompt) - 1)
    return next_token_datum(
        prompt + sample.tokens,
        logprobs=floats(unscored + (sample.logprobs or [])),
        advantages=floats(unscored + [advantage] * len(sample.tokens)),
    )


def learn(service: tinker.ServiceClient, model: str, steps: int = 10) -> list[float]:
    """Trains with a policy gradient, and returns each step's mean reward."""
    client = service.create_lora_training_client(model, rank=16, seed=0, user_metadata={"name": "colors"}).result()
    tokenizer = client.get_tokenizer()
    history = []
    for step in range(steps):
        sampler = client.save_weights_and_get_sampling_client().result()
        topics = [TOPICS[(step * PROMPTS_PER_STEP + i) % len(TOPICS)] for i in range(PROMPTS_PER_STEP)]
        prompts = [prompt_tokens(tokenizer, f"What color is {topic}?") for topic in topics]
        parameters = tinker.SamplingParams(max_tokens=MAX_TOKENS, seed=step)
        futures = [sampler.sample(tinker.ModelInput.from_ints(prompt), GROUP_SIZE, parameters) for prompt in prompts]
        groups = [future.result().sequences for future in futures]

        # A sample's advantage is its reward minus the mean reward of the samples for the same prompt.
        data, means = [], []
        for prompt, group in zip(prompts, groups, strict=True):
            rewards = [reward(tokenizer.decode(sample.tokens), len(sample.tokens)) for sample in group]
            means.append(statistics.mean(rewards))
            data += [make_datum(prompt, sample, own - means[-1]) for sample, own in zip(group, rewards, strict=True)]
        result = client.forward_backward(data, "importance_sampling")
        client.optim_step(tinker.AdamParams(learning_rate=6e-4)).result()

        history.append(statistics.mean(means))
        gap = result.result().metrics["sampler_gap:max"]
        answer = tokenizer.decode(groups[0][0].tokens, skip_special_tokens=True)
        print(f"step {step + 1:2}  reward {history[-1]:.2f}  sampler gap {gap:g}  {answer[:60]!r}", flush=True)
    return history


if __name__ == "__main__":
    learn(*connect())
