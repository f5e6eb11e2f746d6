/* How a request is cut into micro-batches and dealt to replicas.
 *
 * The plan decides the order of a gradient's sums, so it is a pure function of its arguments: it never follows the
 * load or the memory of the moment. A change to it changes the rounding of replayed steps. */
#pragma once

#include "base/memory.h"
#include "model/train/datum.h"

/* A micro-batch: the datums order[first .. first + count). */
struct micro_batch {
    int first, count;
    int rows; /* tokens to compute, with shared prefixes counted once */
    int replica;
};

struct train_plan {
    int *order; /* sorted by tokens, which puts datums with a common prefix side by side */
    struct micro_batch *micro_batches;
    int micro_batch_count;
};

struct train_plan_limits {
    int token_budget; /* rows in a piece; a longer datum gets one to itself, and a shared prefix may double it */
    int replicas;
    int first_replica; /* the one that a request of a single piece goes to */
};

bool train_plan_make(const struct datum *datums, int count, const struct train_plan_limits *limits, struct arena *arena,
                     struct train_plan *out, struct error *err);
