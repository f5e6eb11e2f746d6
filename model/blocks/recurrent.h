/* The computation that Gated DeltaNet and Mamba-2 share: input projections, a short convolution of q, k and v, a scan,
 * a norm that z gates, and an output projection. kernels/ops/recurrence.h has the formulas. */
#pragma once

#include "model/blocks/block.h"

#include <jansson.h>

/* The block's tensor list. Q, K, V and Z are one fused set, and A and B another. TAPS and CONVOLUTION_BIASES have an
 * entry for each of q, k and v. A block leaves out what its rule does not have. */
enum { Q, K, V, Z, OUT, A, B, TAPS, RATES = TAPS + 3, BIASES, NORM, SKIPS, CONVOLUTION_BIASES };

#define RANDOM_RATES ((struct distribution){-1.5F, 2.5F}) /* from a very slow decay to a very fast one */

/* What a kind of block chooses, for one rank. */
struct recurrent_form {
    enum scan_rule rule;
    struct scan_shape shape;
    enum norm_gate gate;
    int norm_size;
    float min_step, max_step; /* only for Mamba-2 */
};

/* Fails, naming the key, unless the convolution's length there is the one that the kernels have. */
bool recurrent_check_taps(const json_t *json, const char *key, struct error *err);

/* Returns the taps for a projection's outputs, which are the stored convolution's channels from `first` on. */
struct tensor_spec recurrent_taps_spec(const struct tensor_spec *projection, int first, int channels);

/* The convolution's state comes first, and then the scan's. */
static inline size_t recurrent_state_floats(struct scan_shape shape)
{
    return convolution_state_floats(shape) + scan_state_floats(shape);
}

/* These do the work of a block's `allocate`, `forward` and `backward`. */
void recurrent_allocate(struct block *block, struct recurrent_form form, struct bump_allocator *kept,
                        struct bump_allocator *scratch);
void recurrent_forward(const struct block *block, struct tensor y);
void recurrent_backward(const struct block *block, struct tensor dy, struct tensor dx);
