/* What a Gated DeltaNet block keeps in a layer, and between the steps of decoding. */
#pragma once

#include "kernels/device.h"

struct delta_tensors {
    /* Kept for the backward pass, which replaces `qkvz` with its gradient. */
    struct tensor qkvz, ab; /* the two projections */
    struct tensor qkv;      /* after the convolution */
    struct tensor deltas, out;

    /* Scratch. */
    struct tensor gated;
    struct tensor dout, dqkv, dab;
};

struct model;

/* A decoded sequence's state has this many for each delta layer. */
size_t delta_slot_floats(const struct model *model);
