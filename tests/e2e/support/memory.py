"""Servers with little memory, and what their logs say about it."""

import re

UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
OPTIONS = ("--token-budget", 16, "--lora-rank", 1, "--threads", 1, "--snapshot-interval", "1h", "--log-level", "debug")


def sizes_in(log, pattern):
    found = re.findall(pattern.replace("SIZE", r"([\d.]+) (\w+)"), log)
    return [int(float(number) * UNITS[unit]) for number, unit in found]


def size_in(log, pattern):
    return sizes_in(log, pattern)[-1]


def last_recomputation(server):
    return tuple(map(int, re.findall(r"activations of (\d+) layer\(s\) and one input in (\d+)", server.log())[-1]))


def with_pool(private, size, *options, workers=1, replicas=1, **how):
    """Returns a server whose workers each have about `size` bytes beside their weights."""
    options = (*OPTIONS, "--ranks-per-replica", workers // replicas, *options)
    with private(*options, "--host-memory", "64M", ranks=1 + workers, **how) as server:
        fixed = 2**26 - workers * size_in(server.log(), "a worker has SIZE beside its weights")
    return private(*options, "--host-memory", f"{int(fixed + workers * size) // 1024}K", ranks=1 + workers, **how)
