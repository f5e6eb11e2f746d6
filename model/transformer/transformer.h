/* Runs a pass through the model's layers. All of these functions are collective over the replica.
 *
 * A pass is transformer_begin, transformer_forward, and unembed_forward for each chunk (see
 * model/transformer/unembed.h). A training pass adds unembed_backward after each chunk that has a loss, and ends with
 * transformer_backward. */
#pragma once

#include "model/pass/pass.h"

/* Initializes a pass, lays it out in the model's pass buffer, and uploads the batch's description. The pass needs no
 * cleanup, and is valid until the model is next used. Either every rank of the replica succeeds or none does, and no
 * later step of the pass can fail. */
bool transformer_begin(struct pass *pass, struct model *model, const struct batch *batch, struct error *err);

/* Embeds the batch's tokens and runs every layer, which leaves the residual stream in the pass's `final_residual`. */
void transformer_forward(struct pass *pass);

/* Backpropagates the pass's `dresidual`, the gradient of its `final_residual`, through the layers, and adds to the
 * adapters' gradients. */
void transformer_backward(struct pass *pass);
