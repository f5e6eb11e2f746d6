"""Requests at the edges of every limit, several at once from several keys, to a server with ASan and UBSan.

TINKERD_EDGES=all adds the heavy requests, a long context and more layouts. TINKERD_EDGES_SEED chooses other requests.
"""

import contextlib
import os
import queue
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lib.server import BINARY
from support.edges import EDGES, LONG_CONTEXT, SHORT_CONTEXT, VOCABULARY, Client, RefusedError
from support.images import write_vision_model
from support.models import shape, write_model

EVERYTHING = os.environ.get("TINKERD_EDGES") == "all"
SEED = int(os.environ.get("TINKERD_EDGES_SEED", 0))
KEYS, CLIENTS = 3, 5
WITH_IMAGES = "qwen3_5_moe"

# ASan reserves terabytes of addresses, so a limit on those cannot work. It watches each rank's resident memory itself.
MEMORY_CAP_MIB = 2048 if EVERYTHING else 1024
TIGHT_MEMORY = ("--host-memory", "2G", "--adapter-memory", "64M", "--result-memory", "64M")

LAYOUTS = [pytest.param("qwen3_5_moe", SHORT_CONTEXT, 2, (), id="one worker")]
if EVERYTHING:
    LAYOUTS += [
        pytest.param("qwen3_5_moe", SHORT_CONTEXT, 3, ("--ranks-per-replica", 2), id="two shards"),
        pytest.param("qwen3", SHORT_CONTEXT, 3, ("--token-budget", 64), id="two replicas"),
        pytest.param("llama", LONG_CONTEXT, 2, (), id="long context"),
    ]


def write_small_model(folder, family, context):
    layers = {"layer_types": ["linear_attention", "full_attention"]} if family == "qwen3_5_moe" else {}
    sizes = shape(16, 2, 1, 9, VOCABULARY, 2 if layers else 1, max_position_embeddings=context, **layers)
    if family == WITH_IMAGES:
        return write_vision_model(folder, "vision_moe", **sizes)
    return write_model(folder, family, **sizes)


def find_fault(client, edge, size, refusal):
    """Sends one request, and returns what is wrong with its answer, or None."""
    try:
        edge.send(client, size)
    except RefusedError as error:
        return None if refusal and re.search(refusal, str(error)) else f"refused with: {error}"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return f"answered, and not refused with {refusal!r}" if refusal else None


def work_through(cases, server, key, context):
    """Sends cases until none are left, and returns the faults."""
    faults = []
    with contextlib.closing(Client(server, key, context)) as client:
        for number, (edge, size, refusal) in iter(cases.get, None):
            client.rng, start = np.random.default_rng([SEED, number]), time.monotonic()
            fault = find_fault(client, edge, size, refusal)
            print(f"{edge.send.__name__} of {size}: {fault or 'right'}, in {time.monotonic() - start:.1f} s")
            faults += [f"{edge.send.__name__} of {size}: {fault}"] if fault else []
            if server.process.poll() is not None:
                break
    return faults


@pytest.mark.timeout(7200 if EVERYTHING else 300)
@pytest.mark.parametrize(("family", "context", "ranks", "options"), LAYOUTS)
def test_every_size_at_a_limit_is_answered_or_refused_by_name(private, tmp_path, family, context, ranks, options):
    reports = f"log_path={tmp_path}/report"
    env = {  # Open MPI leaks
        "ASAN_OPTIONS": f"{reports} detect_leaks=0 quarantine_size_mb=32 hard_rss_limit_mb={MEMORY_CAP_MIB}",
        "UBSAN_OPTIONS": f"{reports} print_stacktrace=1",
    }
    folder, binary = write_small_model(tmp_path / "model", family, context), BINARY.parents[1] / "sanitized/tinkerd"
    server = private(*TIGHT_MEMORY, *options, model_folder=folder, ranks=ranks, binary=binary, env=env)
    edges = [edge for edge in EDGES if family == WITH_IMAGES or not edge.has_images]
    numbered = list(enumerate((edge, *each) for edge in edges for each in edge.sizes(context, EVERYTHING)))
    random.Random(SEED).shuffle(numbered)
    cases = queue.SimpleQueue()
    for case in numbered + [None] * CLIENTS:
        cases.put(case)
    try:
        with server, ThreadPoolExecutor(CLIENTS) as threads:
            keys = [server.add_key(f"key-{index}") for index in range(KEYS)]
            found = threads.map(lambda index: work_through(cases, server, keys[index % KEYS], context), range(CLIENTS))
            faults = [fault for each in found for fault in each]
            assert not faults, "\n".join([*faults, server.log()[-2000:]])
            assert server.process.poll() is None, server.log()
    finally:
        text = "".join(file.read_text() for file in tmp_path.glob("report.*"))
        assert not text, text
