/* The feed-forward network that MLPs and experts share: gate and up projections, SwiGLU, and a down projection.
 *
 * An expert's scale is applied before its down projection. That projection is linear, so the result is the same, while
 * the rows there are narrower and the expert's outputs need not be kept. */
#pragma once

#include "model/blocks/block.h"

enum { GATE, UP, DOWN, NETWORK_TENSORS }; /* the first entries of the block's tensor list */

struct network {
    const struct routing *routing; /* NULL unless the network is the routed experts' */
    struct tensor gate_up;         /* kept for the backward pass, which replaces it with its gradient */
    struct swiglu activation;      /* its `hidden` is scratch, and its scales are for the block to set */
    struct tensor dhidden, dscales;
};

/* Fails, naming the activation, unless config.json's is the network's. */
bool network_check_activation(const json_t *json, struct error *err);

/* Initializes a network and allocates its tensors, except the scales and their gradient. */
void network_allocate(struct block *block, struct network *network, const struct routing *routing,
                      struct bump_allocator *kept, struct bump_allocator *scratch);

/* These have the arguments of a block's `forward` and `backward`. */
void network_forward(const struct block *block, const struct network *network, struct tensor y);
void network_backward(const struct block *block, const struct network *network, struct tensor dy, struct tensor dx);
