/* The tensors of a Gated DeltaNet block, and the size of the state that it carries between decode steps. */
#pragma once

#include "kernels/device.h"

struct delta_tensors {
    /* Kept for the backward pass, which replaces `qkvz` with its gradient. */
    struct tensor qkvz, ab;    /* the outputs of the two fused input projections */
    struct tensor qkv;         /* after the convolution */
    struct tensor deltas, out; /* of the delta rule */

    /* Scratch. */
    struct tensor gated; /* the output of the gated norm */
    struct tensor dout, dqkv, dab;
};

struct model;

/* Returns how many floats of recurrent state a sequence has on this rank for each Gated DeltaNet layer. */
size_t delta_layer_state_floats(const struct model *model);
