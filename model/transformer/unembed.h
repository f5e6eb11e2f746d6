/* The unembedding: the final norm, the LM head and the log-softmax, computed for one chunk of the batch's outputs at a
 * time. Training and sampling both get their logprobs here, which is why the two agree. It is part of the last stage,
 * and the functions that compute are collective over that stage. */
#pragma once

#include "model/pass/pass.h"

/* Returns the maximum number of outputs in a chunk. It is lower if tokens are to be chosen, since one rank then holds
 * the logits of the whole vocabulary. Chunk boundaries decide the order in which a gradient is summed, so the result
 * depends on the model's shape and never on the free memory. */
int unembed_chunk_rows(const struct model *model, bool chooses_tokens);

/* Allocates the tensors for the largest chunk. It is called while the pass is being laid out. */
void unembed_allocate(struct pass *pass, struct bump_allocator *scratch);

/* Computes the logprobs of a chunk's cells, after choosing their tokens if the batch has `choices`. */
void unembed_forward(struct pass *pass, int chunk);

/* Adds a chunk's contribution to the adapters' gradients and, if the batch has `backward_through_layers`, to the
 * chunk's rows of the pass's `dresidual`. It must directly follow unembed_forward of the same chunk, whose logits it
 * reads. */
void unembed_backward(struct pass *pass, int chunk);

/* If the batch has `backward_through_layers`, these come before and after the calls of unembed_backward for the outputs
 * of each row chunk, even if it has none. They set its rows of `stream_gradient`, and may overwrite those of `stream`.
 */
void unembed_begin_gradient(struct pass *pass, int row_chunk);
void unembed_end_gradient(struct pass *pass, int row_chunk);

/* Uploads the batch's loss gradients again, after the caller has changed them. */
void unembed_upload_loss_gradients(struct pass *pass);

/* Waits for the device, and returns the batch's cells with the tokens and logprobs computed so far. Every rank of the
 * stage gets the same cells, in memory that belongs to the pass. */
const struct cell *unembed_download_cells(struct pass *pass);
