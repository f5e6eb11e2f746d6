/* Packs micro-batches of datums into one batch without padding. A prefix that a datum shares with the datum before it
 * is stored only once, so the segments form prefix trees, and one row may have the targets of several datums. */
#pragma once

#include "base/memory.h"
#include "model/pass/batch.h"
#include "model/train/loss.h"

/* One input of a training pass: a run's adapter and its micro-batch. A pass may have the inputs of several runs. */
struct train_input {
    const struct adapter *adapter;
    const struct train_request *training;
    int token_budget; /* the run's; a micro-batch with more rows is computed in row chunks */
    bool shares_pass; /* with the input before it */
    uint64_t tenant;  /* a handle of the one whose run it is */
};

/* A target of a datum, and where the batch has its cells. */
struct packed_target {
    const struct loss *loss;
    const struct datum *datum;
    const struct cell *summary; /* the sampler's, or NULL; the same tokens follow the target's own cell */
    int datum_index, target;    /* the datum's index among those of all inputs, and the target's within the datum */
    int cell;
};

struct packed_batch {
    struct batch batch; /* the caller adds the chunks and the loss gradients */

    /* Every row is an output. First come the rows with a target that the loss includes, input by input. The remaining
     * rows need no backward pass. */
    int *outputs;
    int *loss_starts; /* [inputs + 1]: input i's rows with a loss are outputs[loss_starts[i] .. loss_starts[i + 1]) */
    int datum_count;

    int *first_cells; /* the cells of outputs[i] are [first_cells[i], first_cells[i + 1]) */
    struct cell *cells;
    int target_count;
    struct packed_target *targets; /* datum after datum */
};

/* Packs `count` inputs. The result lives in `arena`, and points at the inputs' datums. It fails only for lack of
 * memory. */
bool packing_make(const struct train_input *inputs, int count, struct arena *arena, struct packed_batch *out,
                  struct error *err);
