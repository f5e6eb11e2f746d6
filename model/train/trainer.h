/* One micro-batch, forward and backward. */
#pragma once

#include "base/memory.h"
#include "model/lora/adapter.h"
#include "model/model.h"
#include "model/train/loss.h"

/* Returns every target's logprob, datum after datum, and adds to the adapter's gradient unless the training is forward
 * only. Collective over the replica. On failure it returns NULL and has added nothing. */
const float *trainer_run(struct model *model, struct adapter *adapter, const struct training *training,
                         struct arena *arena, struct error *err);
