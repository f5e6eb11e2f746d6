/* The model's layers, forward and backward. */
#pragma once

#include "model/pass/pass.h"

/* From the batch's tokens to the last layer's output. */
void transformer_forward(struct pass *pass);

/* From `dstream`, the gradient of that output, to the adapters' gradients. */
void transformer_backward(struct pass *pass);
