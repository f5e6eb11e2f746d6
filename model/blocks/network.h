/* The feed-forward network that MLPs and experts share: gate and up projections, an activation, and a down
 * projection. With an activation that has no gate, the tensor list has no GATE.
 *
 * An expert's scale is applied before its down projection. That projection is linear, so the result is the same, while
 * the rows there are narrower and the expert's outputs need not be kept. */
#pragma once

#include "model/blocks/block.h"

enum { GATE, UP, DOWN, NETWORK_TENSORS }; /* the first entries of the block's tensor list */

struct network {
    const struct routing *routing; /* NULL unless the network is the routed experts' */
    struct tensor gate_up;         /* kept for the backward pass, which replaces it with its gradient */
    struct activation activation;  /* its `hidden` is scratch, and its scales are for the block to set */
    struct tensor dhidden, dscales;
};

/* Completes a tensor list: it fuses UP with GATE, or removes GATE if the activation has none. */
void network_fuse_gate(struct activation_function function, struct tensor_spec *tensors);

/* Initializes a network and allocates its tensors, except the scales and their gradient. */
void network_allocate(struct block *block, struct network *network, struct activation_function function,
                      const struct routing *routing, struct bump_allocator *kept, struct bump_allocator *scratch);

/* These are like a block's `forward` and `backward`, for the input x. */
void network_forward(const struct block *block, const struct network *network, struct tensor x, bool accumulates,
                     struct tensor y);
void network_backward(const struct block *block, const struct network *network, struct tensor x, struct tensor dy,
                      bool accumulates, struct tensor dx);
