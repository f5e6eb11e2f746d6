/* Lays out all the tensors of a pass in the pass buffer (model/memory/pool.h), and chooses how much to recompute so
 * that they fit. */
#pragma once

#include "model/pass/pass.h"

/* Reserves the pass's memory on the host and in the memory pool, places its tensors there, and uploads the batch's
 * description. description_set_counts must have been called. It is collective, and succeeds on every rank or on
 * none. */
bool layout_allocate(struct pass *pass, struct error *err);

/* Returns the size in bytes of the pass buffer for training on one datum of `rows` tokens with the most recomputation.
 * The model needs only its config, shard and device. */
size_t layout_min_pass_buffer_size(struct model *model, int rows, int lora_rank);
