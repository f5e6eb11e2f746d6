/* Runs one training pass: the forward pass, the loss's gradient, and the backward pass. */
#pragma once

#include "model/train/packing.h"

/* Runs the micro-batches of `count` runs in one pass, and adds to their adapters' gradients. Returns every target's
 * logprob, datum after datum, in `arena`. Each run gets the same bits as it would in a pass of its own. The inputs must
 * have different adapters, and either all or none of them must be forward-only.
 *
 * It is collective over the replica. On failure it returns NULL, and no gradient has changed. */
const float *trainer_run(struct model *model, const struct train_input *inputs, int count, struct arena *arena,
                         struct error *err);
