/* One micro-batch, forward and backward. */
#pragma once

#include "model/train/packing.h"

/* Returns every target's logprob, datum after datum, and adds to the adapters' gradients. Each gets the bits that it
 * would alone. The shares must have different adapters, and be all forward only or none.
 *
 * Collective over the replica. On failure it returns NULL and has added nothing. */
const float *trainer_run(struct model *model, const struct adapter_datums *inputs, int count, struct arena *arena,
                         struct error *err);
