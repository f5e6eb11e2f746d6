/* Runs the pass of a decoding step, as one graph where it can.
 *
 * A step's operations follow from a few numbers and from where the workspace lies: see kernels/batch.h. The first step
 * with some numbers is run as it comes, which lets the libraries load and connect what they need. The second is
 * recorded, and later ones only launch that. NCCL wants all ranks to record alike, and they do, since they see the same
 * steps. */
#pragma once

#include "model/pass/pass.h"

#define MAX_GRAPHS 64

struct graph_key {
    int rows, context, spans, lora_rank, cells;
};

struct graph_entry {
    struct graph_key key;
    struct graph *graph; /* NULL before its second step, or if there was no memory for it */
    int steps;
    uint64_t last_used;
};

/* Zeroed is empty. */
struct graphs {
    struct graph_entry entries[MAX_GRAPHS];
    uint64_t workspace_serial, clock;
};

/* Whether the batch, with its outputs, can be made replayable. */
bool graphs_can_replay(const struct model *model, const struct batch *batch);

/* From the tokens to the cells, which are left on the device. Collective. */
void graphs_run(struct graphs *graphs, struct pass *pass);

void graphs_clear(struct graphs *graphs, struct device *device);
