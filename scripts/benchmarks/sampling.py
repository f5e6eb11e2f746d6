"""Sampling with an adapter, beside llama.cpp without one."""

from __future__ import annotations

import contextlib

import tinker

from benchmarks import workloads
from benchmarks.client import Trainer, training_on
from benchmarks.measure import Peer, Round, Setting, environment_of, medians, report, timed
from benchmarks.models import write_gguf
from lib.server import Server


def sampling_round(trainer: Trainer, count: int) -> Round:
    trainer.step(workloads.sequences(0, 1, 8))
    sampler = trainer.client.save_weights_and_get_sampling_client().result()
    settings = tinker.SamplingParams(max_tokens=workloads.NEW_TOKENS, stop=[])

    def sample(seed: int) -> None:
        answer = sampler.sample(tinker.ModelInput.from_ints(workloads.prompt(seed)), count, settings).result()
        if any(len(sequence.tokens) != workloads.NEW_TOKENS for sequence in answer.sequences):
            raise RuntimeError("a sample stopped early")

    return lambda seed: timed(lambda: sample(seed))


def compare(setting: Setting, count: int) -> None:
    converted = write_gguf(setting.model, setting.new_folder().with_suffix(".gguf"))
    with contextlib.ExitStack() as stack:
        trainer = stack.enter_context(training_on(Server(setting.model, setting.new_folder())))
        contenders = {"tinkerd": sampling_round(trainer, count)}
        for attention in ("flash", "plain"):
            peer = Peer(environment_of("llama-cpp") / "python", "-m", "benchmarks.llama_cpp_peer", converted, attention)
            stack.callback(peer.close)
            contenders[f"llama.cpp, {attention} attention"] = peer.round(str(count))
        seconds = medians(contenders, setting.rounds)
    for name, each in seconds.items():
        ratio = f"   tinkerd: {each / seconds['tinkerd']:.2f}x the speed" * (name != "tinkerd")
        report(name, f"{count * workloads.NEW_TOKENS / each:6.1f} tokens/s{ratio}")
    ours = seconds.pop("tinkerd")
    setting.ratios[f"sample-{count}, against llama.cpp"] = min(seconds.values()) / ours
