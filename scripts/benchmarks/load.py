"""How time and memory follow the load: more tenants, more datums, longer ones, and none at all."""

from __future__ import annotations

import contextlib
import functools
import time

import transformers

from benchmarks import workloads
from benchmarks.client import Trainer, new_client, step_together, training_on
from benchmarks.measure import MIB, Round, Setting, medians, memory, peak_memory, report, timed
from lib.server import Server

TENANTS = 8
IDLE_SECONDS = 10
SHORT_LENGTH = 768


def steps_of(trainer: Trainer, count: int, length: int) -> Round:
    return lambda seed: timed(functools.partial(trainer.step, workloads.sequences(seed, count, length)))


def tenants(setting: Setting) -> None:
    with contextlib.ExitStack() as stack:
        trainer = stack.enter_context(training_on(Server(setting.model, setting.new_folder())))
        keys = [trainer.server.add_key(f"tenant{index}") for index in range(TENANTS)]
        clients = [new_client(stack.enter_context(trainer.server.client(key)), setting.model) for key in keys]

        def together(seed: int) -> float:
            examples = workloads.sequences(seed, TENANTS, 64)
            return timed(
                lambda: step_together([(client, [each]) for client, each in zip(clients, examples, strict=True)])
            )

        seconds = medians({"one": steps_of(trainer, TENANTS, 64), "many": together}, 3 * setting.rounds)
    report(f"one tenant with {TENANTS} datums of 64 tokens", f"{TENANTS * 64 / seconds['one']:6.0f} tokens/s")
    share = seconds["one"] / seconds["many"]
    report(f"{TENANTS} tenants with one each", f"{TENANTS * 64 / seconds['many']:6.0f} tokens/s ({share:.0%})")


def batch(setting: Setting) -> None:
    with training_on(Server(setting.model, setting.new_folder())) as trainer:
        processes = list(trainer.server.rank_processes().values())
        rounds = {f"{count} sequences of 256 tokens": steps_of(trainer, count, 256) for count in (2, 20)}
        next(iter(rounds.values()))(0)
        peaks = {name: peak_memory(processes, work) for name, work in rounds.items()}
        seconds = medians(rounds, setting.rounds)
    for name, each in seconds.items():
        report(name, f"{each:6.1f} s ({each / min(seconds.values()):.1f}x) {peaks[name]:6.0f} MiB")


def saved_bytes_per_token(model: str) -> tuple[int, int]:
    """Returns those of the layers' inputs, the output layer's included, and those of their keys and values."""
    config = transformers.AutoConfig.from_pretrained(model)
    layers, head_size = config.num_hidden_layers, config.head_dim
    return 4 * (layers + 1) * config.hidden_size, 4 * layers * 2 * config.num_key_value_heads * head_size


def length(setting: Setting) -> None:
    """Both lengths are whole chunks of the token budget. No activations are kept, as when memory is short."""
    options = ("--activation-memory", "1K", "--token-budget", SHORT_LENGTH // 3, "--snapshot-interval", "1h")
    with training_on(Server(setting.model, setting.new_folder(), *options)) as trainer:
        worker = [trainer.server.rank_processes()[1]]
        short, long = (peak_memory(worker, steps_of(trainer, 1, times * SHORT_LENGTH)) for times in (1, 10))
    inputs, keys = (9 * SHORT_LENGTH * size / MIB for size in saved_bytes_per_token(setting.model))
    report(f"a sequence of {SHORT_LENGTH} tokens", f"{short:6.0f} MiB")
    report(f"a sequence of {10 * SHORT_LENGTH} tokens", f"{long:6.0f} MiB, {long - short:.0f} more")
    report(
        "the added tokens' saved inputs, and keys and values", f"{inputs:6.0f} + {keys:.0f} = {inputs + keys:.0f} MiB"
    )


def idle(setting: Setting) -> None:
    def launch(_seed: int) -> float:
        start = time.perf_counter()
        with training_on(Server(setting.model, setting.new_folder())):
            return time.perf_counter() - start

    # The round that warms up also packs the weights, if this is the first start on the host.
    seconds = medians({"launch": launch}, 3 * setting.rounds)["launch"]
    report("from launch to the first training client", f"{seconds:6.3f} s")
    with training_on(Server(setting.model, setting.new_folder())) as trainer:
        processes = list(trainer.server.rank_processes().values())
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(IDLE_SECONDS)
        busy = sum(sum(process.cpu_times()[:2]) for process in processes) - before
        report("idle, head and worker together", f"{busy / IDLE_SECONDS:6.1%} of a core, {memory(processes):.1f} MiB")
