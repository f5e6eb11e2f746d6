/* The model's layers, forward and backward. */
#pragma once

#include "model/pass/pass.h"

/* Lays the pass out in the model's workspace, which it holds until the model is next used, and uploads the description
 * of the batch. Either every rank of the replica succeeds or none does, and nothing after this can fail. */
bool transformer_begin(struct pass *pass, struct model *model, const struct batch *batch, struct error *err);

/* From the batch's tokens to the last layer's output. */
void transformer_forward(struct pass *pass);

/* From `dstream`, the gradient of that output, to the adapters' gradients. */
void transformer_backward(struct pass *pass);
