/* The tensors of an attention block. `struct attention` in kernels/ops/attention.h says what most of them hold. */
#pragma once

#include "kernels/device.h"

struct attention_tensors {
    struct tensor qkv, out; /* kept for the backward pass, with `logsumexps` */
    float *logsumexps;
    struct tensor q, k;  /* scratch, unless they are columns of qkv */
    struct tensor gated; /* the output projection's input: scratch, or `out` itself */
    struct tensor dout, dqkv;
};
