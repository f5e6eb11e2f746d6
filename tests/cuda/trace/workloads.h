/* The workloads that gpu-trace measures. They run through the code of a real worker, with its default settings. */
#pragma once

#include "collectives/world.h"
#include "tests/cuda/trace/recorder.h"

struct workload {
    const char *name, *model;
    bool decodes;
    int sequences, length; /* length is the tokens in a datum, or in the context that a decode step attends to */
};

struct trace {
    struct recorded step;
    size_t peak_memory;    /* in bytes, since the worker started */
    size_t offloaded;      /* the bytes of adapters that are in the host's memory */
    int sequences;         /* how many sequences took part in the step */
    size_t weights_and_kv; /* the bytes of weights and KV cache that a decode step must read; 0 in training */
};

/* Runs a workload, and measures one step of it. `models` is a directory with a folder for each model, which holds its
 * config.json. Afterwards, `recorder_kernel` lists the kernels of the measured step. */
bool workload_trace(const struct workload *workload, const char *models, struct communicator *world, struct trace *out,
                    struct error *err);
