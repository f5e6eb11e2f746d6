/* Runs recurrent operations a few rows at a time: in the steps of a sampler, or in the row chunks of a long batch. */
#pragma once

#include "launcher/selftest/checks/harness.h"

#define STATE_OFFSET 16 /* floats before a layer's states, where an earlier layer's would be */

/* Returns the operation on some of its rows. */
struct scan piecewise_scan_rows(struct scan op, int first, int count);

/* A sequence that goes through its states in steps must get the bits that the operations gave its rows in one pass.
 * Either operation may be NULL. Their states lie side by side, and begin as NaNs, which the first step must ignore. */
void piecewise_compare_steps(struct harness *h, const struct convolution *convolution, const struct scan *rule,
                             const int *steps, int padding);

/* One of a forest's row chunks. */
struct piece {
    int first, rows;
    struct recurrence recurrence;
};

struct pieces {
    struct piece *each;
    int count;
    struct recurrent_states states;
};

/* Describes a forest's row chunks, and allocates what they carry: states that begin as NaNs, and gradients of zero. */
struct pieces piecewise_chunks(struct harness *h, struct forest forest, size_t floats, size_t gradient_floats);

/* These take the place of a backward operation, after a forward one on all rows. They run forward through the forest's
 * row chunks, which must give the same bits, and then backward from the last chunk to the first. */
void piecewise_convolution(struct harness *h, const struct convolution *whole, struct forest forest, struct tensor dy);
void piecewise_scan(struct harness *h, const struct scan *whole, struct forest forest, const struct scan_gradients *d);
