/* Splits a training request into micro-batches, and assigns each to a replica.
 *
 * The plan decides the order in which a gradient is summed, so it is a pure function of its arguments and never depends
 * on the current load or free memory. Changing the algorithm changes the rounding of steps that are replayed from the
 * journal. */
#pragma once

#include "base/memory.h"
#include "model/train/datum.h"

/* A pass has at most this many cells (datum_cell_count), unless it is one datum with more. Rows do not bound the cells,
 * since a row has those of every datum that shares it, and each datum may have several. A cell takes up to 150 bytes of
 * a worker's memory. */
#define MAX_PASS_CELLS ((size_t)1 << 21)

/* A micro-batch holds the datums order[first .. first + count) of its plan. */
struct micro_batch {
    int first, count;
    int rows; /* tokens to compute, with shared prefixes counted once */
    int replica;
    size_t cells;
};

struct micro_batch_plan {
    int *order;                        /* the datums' indexes, sorted by input so that common prefixes are adjacent */
    struct micro_batch *micro_batches; /* the largest first */
    int micro_batch_count;
};

struct micro_batch_limits {
    /* The rows in a micro-batch. A longer datum stays in one, and is computed in row chunks. Datums that share a prefix
     * may stay together up to twice the budget or twice the prefix, whichever is more. */
    int token_budget;
    int replicas;
    int largest_goes_to; /* the replica that gets the largest micro-batch, or the only one */
};

/* Makes the plan, with its arrays in `arena`. It fails only for lack of memory. */
bool micro_batch_plan_make(const struct datum *datums, int count, const struct micro_batch_limits *limits,
                           struct arena *arena, struct micro_batch_plan *out, struct error *err);
