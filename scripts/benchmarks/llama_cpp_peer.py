"""llama.cpp at its best: a native build, f16 weights, no adapter, one prompt shared by all samples, and no softmax.

usage: python -m benchmarks.llama_cpp_peer MODEL.gguf flash|plain
"""

from __future__ import annotations

import os
import sys
import time

import llama_cpp as llama
import numpy as np

from benchmarks import workloads

MOST_SAMPLES = 16


class Peer:
    def __init__(self, path: str, attention: str) -> None:
        llama._logger.set_verbose(False)
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.kv_unified = 2048, MOST_SAMPLES, True
        settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
        settings.flash_attn_type = int(attention == "flash")
        self.context = llama.llama_init_from_model(model, settings)
        self.batch = llama.llama_batch_init(workloads.PROMPT_TOKENS, 0, 1)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def decode(self, rows: list[tuple[int, int, int]], outputs: int) -> list[int]:
        """Each row is a token, its position and its sequence. Gives the likeliest tokens after the last few."""
        self.batch.n_tokens = len(rows)
        for i, (token, position, sequence) in enumerate(rows):
            self.batch.token[i], self.batch.pos[i], self.batch.seq_id[i][0] = token, position, sequence
            self.batch.n_seq_id[i], self.batch.logits[i] = 1, i >= len(rows) - outputs
        if llama.llama_decode(self.context, self.batch) != 0:
            raise RuntimeError("llama_decode failed")
        logits = np.ctypeslib.as_array(llama.llama_get_logits(self.context), (outputs, self.vocabulary))
        return [int(token) for token in logits.argmax(1)]

    def sample(self, prompt: list[int], count: int) -> None:
        memory = llama.llama_get_memory(self.context)
        llama.llama_memory_clear(memory, False)
        tokens = self.decode([(token, position, 0) for position, token in enumerate(prompt)], 1) * count
        for sequence in range(1, count):
            llama.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
        for position in range(len(prompt), len(prompt) + workloads.NEW_TOKENS - 1):
            tokens = self.decode([(token, position, sequence) for sequence, token in enumerate(tokens)], count)


def main() -> None:
    peer = Peer(*sys.argv[1:])
    for line in sys.stdin:
        count, seed = map(int, line.split())
        prompt, start = workloads.prompt(seed), time.perf_counter()
        peer.sample(prompt, count)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
