/* Runs the pass of a decode step, by launching a recorded CUDA graph where it can.
 *
 * A step's kernel launches depend only on a few sizes and on the pass buffer's address: see kernels/batch.h. The first
 * step with given sizes runs eagerly, which lets the libraries load kernels and open connections. The second is
 * recorded, and later ones only launch its graph. NCCL requires all ranks of a stage to record the same graphs, and
 * they do, since they run the same steps. Transfers between stages are outside the graphs. */
#pragma once

#include "model/pass/pass.h"

#define MAX_GRAPHS 64

/* The padded sizes that decide a step's kernel launches. */
struct graph_key {
    int rows, context, spans, lora_rank, cells;
    int penalizes, follows_images; /* 0 or 1; a bool would leave padding, and keys are compared as bytes */
};

struct graph_entry {
    struct graph_key key;
    struct graph *graph; /* NULL before its second step, or if there was no memory for it */
    int steps;           /* how many steps had this key, counted up to 2 */
    uint64_t last_used;
};

/* The most recently used graphs. A zeroed structure is an empty cache. */
struct graphs {
    struct graph_entry entries[MAX_GRAPHS];
    uint64_t pass_buffer_serial; /* of the pass buffer whose addresses the graphs hold */
    uint64_t clock;              /* counts the steps that looked for a graph; `last_used` is one of its values */
};

/* Returns whether a batch, whose outputs must be attached already, may be marked `padded_for_graph`. */
bool graphs_can_run(const struct model *model, const struct batch *batch);

/* Collective. Runs the forward pass and the unembedding. The cells stay on the device until unembed_download_cells. */
void graphs_run(struct graphs *graphs, struct pass *pass);

void graphs_clear(struct graphs *graphs, struct device *device);
