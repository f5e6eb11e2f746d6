/* Runs a pass through the layers of this rank's pipeline stage. All of these functions are collective over the stage.
 *
 * A pass is transformer_init, pass_buffer_reserve and pass_buffer_place (pass_buffer.h), transformer_forward and, on
 * the last stage, unembed_forward for each chunk of outputs (unembed.h). A training pass adds unembed_backward after
 * each chunk that has a loss, and ends with transformer_backward. Only pass_buffer_reserve can fail, and a pass needs
 * no cleanup. The caller moves the pass's `stream` and `stream_gradient` between the stages (pipeline.h). */
#pragma once

#include "model/pass/pass.h"

void transformer_init(struct pass *pass, struct model *model, const struct batch *batch);

/* Turns the pass's `stream` from the stage's input into its output. The first stage starts from the batch's tokens,
 * and from the encodings of its images (model/vision/encodings.h). */
void transformer_forward(struct pass *pass);

/* Turns the pass's `stream_gradient` from the gradient of the stage's output into that of its input, and adds to the
 * adapters' gradients. The first stage does not compute the gradient of its input. */
void transformer_backward(struct pass *pass);
