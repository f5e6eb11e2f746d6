/* A micro-batch of datums as a forest of segments, without padding. A prefix that a datum shares with the one before
 * it is there only once, so one row may have the targets of several datums. */
#pragma once

#include "base/memory.h"
#include "model/pass/batch.h"
#include "model/train/loss.h"

/* One run's datums in a pass, which other runs may share. */
struct adapter_datums {
    const struct adapter *adapter;
    const struct train_request *training;
};

/* Where a target came from. */
struct target_origin {
    const struct loss *loss;
    const struct datum *datum;
    int datum_index, target;
    int flat_index; /* among the targets of all the datums, end to end */
};

struct packed_batch {
    struct batch batch; /* as yet without chunks or slopes */

    /* The batch's rows in the order in which they get their logits. First come those with a target that counts for the
     * loss, share by share; the rest need no backward pass. */
    int *outputs;
    int *loss_starts; /* [shares + 1]: where each share's begin, and where they end */
    int datum_count;

    /* The targets of outputs[i] are [first_cells[i], first_cells[i + 1]). */
    int *first_cells;
    struct cell *cells;
    struct target_origin *origins;
};

bool packing_make(const struct adapter_datums *inputs, int count, struct arena *arena, struct packed_batch *out,
                  struct error *err);
