/* The work that gpu-trace measures. It goes through the code of a real worker, with a worker's default settings. */
#pragma once

#include "collectives/world.h"
#include "tests/cuda/trace/recorder.h"

struct workload {
    const char *name, *model;
    bool decodes;
    int sequences, length; /* in tokens: of a datum, or of the context that the step attends to */
};

struct trace {
    struct recorded step;
    size_t peak_memory;    /* from the start of the worker */
    int sequences;         /* that took part in the step */
    size_t weights_and_kv; /* the bytes of both that a step of decoding cannot do without reading */
};

/* `models` has a folder with each model's config.json. Afterwards the recorder's kernels are those of the step. */
bool workload_trace(const struct workload *workload, const char *models, struct communicator *world, struct trace *out,
                    struct error *err);
