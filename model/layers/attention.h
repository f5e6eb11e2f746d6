/* The tensors of an attention block. `struct attention` says what most of them hold. */
#pragma once

#include "kernels/device.h"

struct attention_tensors {
    struct tensor qkv, out; /* kept for the backward pass, with `logsumexps` */
    float *logsumexps;
    struct tensor q, k;  /* scratch, unless they are columns of qkv */
    struct tensor gated; /* what the output projection reads: scratch, unless it is `out` */
    struct tensor dout, dqkv;
};
