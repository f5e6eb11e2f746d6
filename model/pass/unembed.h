/* The output end of the model, a chunk of the batch's outputs at a time. Trainer and sampler both get their logprobs
 * here, which is why they agree. */
#pragma once

#include "model/pass/pass.h"

/* The most outputs that a chunk may have. The cuts decide the order of a gradient's sums, so this follows the model's
 * shape and never the free memory. */
int unembed_chunk_rows(const struct model *model, bool chooses_tokens);

void unembed_allocate(struct pass *pass, struct bump_allocator *scratch);

/* Chooses the tokens of the chunk's cells, if the batch has choices, and works out their logprobs. */
void unembed_forward(struct pass *pass, int chunk);

/* Straight after that: adds to the adapters' gradients, and to these rows of the pass's `dstream`. */
void unembed_backward(struct pass *pass, int chunk);

/* Before the first of those. */
void unembed_clear_gradient(struct pass *pass);

/* Uploads the batch's slopes again, after they have been changed. */
void unembed_update_loss_gradients(struct pass *pass);

/* Waits for the device, and gives every rank of the replica the batch's cells as they now are. */
const struct cell *unembed_fetch(struct pass *pass);
