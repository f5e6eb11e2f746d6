/* The backward pass of latent attention (kernels/ops/latent.h), which every device computes with the same calls. */
#pragma once

#include "kernels/device.h"

/* Returns the head size of the expanded form, in which queries, keys and values are padded with zeros to one size. */
static inline int latent_expanded_size(const struct latent_shape *shape)
{
    int size = shape->key + shape->rope > shape->value ? shape->key + shape->rope : shape->value;
    return size + size % 2;
}

/* Returns the size in bytes of the workspace that `latent_backward` needs. It reads only the op's batch and shapes. */
size_t latent_backward_workspace(const struct device *device, const struct latent_attention *op);

/* Sets `dq` and `dcompressed` to the gradients of q and `compressed` as they were before `prepare`. In a row chunk,
 * it first adds the chunk's terms to `dkeys`, in its own rows and in those of its context. */
void latent_backward(struct device *device, const struct latent_attention *op, struct tensor dout, struct tensor dq,
                     struct tensor dcompressed);
