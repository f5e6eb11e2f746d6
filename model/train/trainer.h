/* Runs training passes through the stages of a replica: forward, the loss's gradient, and backward. */
#pragma once

#include "model/train/packing.h"

/* Computes some micro-batches in order, and adds to their adapters' gradients. Returns each datum's outputs in turn
 * (datum_output_count), in `arena`. Only the last stage has them, and the others return zeros.
 *
 * Each micro-batch gets the same bits as it would in a call of its own. Those that share a pass must have different
 * adapters and be within their token budgets, and either all or none of them must be forward-only.
 *
 * It is collective over the replica. On failure it returns NULL, and no gradient has changed. */
const float *trainer_run(struct model *model, const struct train_input *inputs, int count, struct arena *arena,
                         struct error *err);
