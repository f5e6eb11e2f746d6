/* The output end of the model, a chunk of rows at a time. Trainer and sampler both get their logprobs here, which is
 * why they agree. All arguments are host memory, and every rank of the replica gets the same results. */
#pragma once

#include "model/pass/pass.h"

/* Computes the logits of `count` distinct rows of the batch, at most the chunk's capacity. The other functions then
 * work on these, and number them from 0. */
void unembed_forward(struct pass *pass, const int *rows, int count);

/* Works out the logprobs of the first `count` cells that the chunk is `asked` for, each a row and a token, in order of
 * rows. They stay on the device, from place `first` among the batch's, until they are fetched. */
void unembed_score(struct pass *pass, int count, int first);
const float *unembed_fetch(struct pass *pass, int first, int count);

/* The two after it need every rank's logits, which this brings together. */
void unembed_gather(struct pass *pass);
void unembed_draw(struct pass *pass, const struct draw *draws, int32_t *tokens);
void unembed_rank(struct pass *pass, int count, int32_t *tokens); /* [rows][count], the likeliest first */

/* Given the chunk's `slopes` for the cells that were last scored, adds to the adapters' gradients and sets these rows
 * of the pass's `dstream`. */
void unembed_backward(struct pass *pass);
