/* A micro-batch of datums as a forest of segments, without padding. A prefix that a datum shares with the one before
 * it is there only once, so one row may have the targets of several datums. */
#pragma once

#include "base/memory.h"
#include "model/pass/pass.h"
#include "model/train/loss.h"

/* Where a target came from. */
struct origin {
    const struct datum *datum;
    int target;
    int place; /* among the targets of all the datums, end to end */
};

struct packing {
    struct batch batch;

    /* The batch's rows in the order in which they get their logits. The first `learning_rows` are those with a target
     * that counts for the loss; the rest need no backward pass. */
    int *outputs;
    int learning_rows;

    /* The targets of outputs[i] are [first_cell[i], first_cell[i + 1]). A cell's row is that i. */
    int *first_cell;
    struct cell *cells;
    struct origin *origins;
};

bool packing_make(const struct training *training, const struct adapter *adapter, struct arena *arena,
                  struct packing *out, struct error *err);
