/* Divides the pass buffer (model/memory/pool.h) among the passes that go through a replica's stages together, and
 * chooses how much each of them recomputes so that they fit. The buffer holds, in this order:
 *
 *     the residual stream | its gradient | scratch | slot 0 | slot 1 | ...
 *
 * The passes share the first three. A slot has what one pass saves until its backward pass is over (layout.h).
 *
 * A pipeline's decoding steps are reserved for one at a time, and each leaves the earlier ones what they need. Their
 * scratch is at least as large as their stream, so that a stage can hold one stream that comes and one that goes. */
#pragma once

#include "model/pass/pass.h"

/* The sizes of those parts in bytes, and of a slot's counterpart in host memory. */
struct pass_buffer {
    size_t stream, gradient, scratch, slot, host_slot;
    int slots;
    bool one_at_a_time; /* there is no memory to fill the pipeline, so each pass must end before the next begins */
};

/* Reserves memory for some passes, on the host and in the memory pool, and sets each one's `stream` and
 * `stream_gradient`. It is collective over the replica, and succeeds on every rank or on none. */
bool pass_buffer_reserve(struct pass *passes, int count, struct pass_buffer *out, struct error *err);

/* Lays out pass number `index` of those. The pass that is `slots` before it must be over. */
void pass_buffer_place(const struct pass_buffer *buffer, struct pass *pass, int index);

/* The bytes of a pass buffer, and what some of them hold. The rest is workspace. */
struct pass_buffer_parts {
    size_t total;
    size_t inputs;  /* of layers, saved for the backward pass, with the residual stream and its gradient */
    size_t carried; /* between row chunks: keys, values and recurrent states, with one layer's gradients of them */
};

/* Measures the pass buffer for training on datums of `rows` tokens, with the most recomputation and a full pipeline.
 * The model needs only its config, shard and device. */
struct pass_buffer_parts pass_buffer_min_size(struct model *model, int rows, int token_budget, int lora_rank);
