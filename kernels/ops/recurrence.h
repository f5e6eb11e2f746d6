/* The operations of Gated DeltaNet: a short convolution, the gated delta rule, and a gated norm.
 *
 * The backward operations are for batches without pages. */
#pragma once

#include "kernels/ops/attention.h"

#define CONVOLUTION_TAPS 4
#define SCAN_CHUNK 64 /* the most rows in a chunk */

/* Consecutive rows through which a recurrence runs: a segment, or a part of one that is cut where children branch off.
 * Children thus always continue from a range's last row. A range with children is "inner", and one without is a leaf.
 */
struct scan_range {
    int first_row, rows;
    int parent, first_child, next_sibling; /* indexes of ranges, or -1 */
    int slot;                              /* numbers the inner ranges, whose last states are needed; -1 for a leaf */
    int branch;                            /* numbers the ranges that have parents; -1 for a root */
    int first_chunk;

    /* In a paged batch, the sequence's states. A range starts from them if it `resumes`, and leaves its own there. */
    float *states;
    bool resumes;
};

/* Each range is cut into chunks from its own start, so that they do not depend on its place in the batch. */
struct scan_chunk {
    int first_row, rows, range;
};

/* Part of a batch's description. Ranges and chunks are in order of rows. A padding segment is a tree of one range and
 * one chunk, which have no rows. */
struct recurrence {
    const struct scan_range *ranges;
    const struct scan_chunk *chunks;
    const int *tree_starts; /* [tree_count + 1]: where each one's ranges begin */
    int range_count, chunk_count, tree_count, slot_count;
    bool paged;

    /* What the inner ranges have together, and how many of them have parents; only for counting the bytes moved. */
    int inner_rows, inner_chunks, inner_branches;
};

/* The row that comes `distance` before a row of a range. If the tree's root starts too late for that, the result is
 * negative: -1 for the position just before the root, and so on. */
static inline ON_DEVICE int scan_row_before(const struct scan_range *ranges, int range, int row, int distance)
{
    int offset = row - distance - ranges[range].first_row;
    while (offset < 0 && ranges[range].parent >= 0) {
        range = ranges[range].parent;
        offset += ranges[range].rows;
    }
    return offset < 0 ? offset : ranges[range].first_row + offset;
}

/* The "queries" are the value heads, which share both q and k in groups. */
struct delta_shape {
    struct head_shape heads;
    int value_size;
};

/* Of q, k and v side by side. */
static inline ON_DEVICE int delta_channels(struct delta_shape shape)
{
    return 2 * shape.heads.keys * shape.heads.size + shape.heads.queries * shape.value_size;
}

/* The convolution's state is its last inputs, [CONVOLUTION_TAPS - 1][channels]. */
static inline size_t convolution_state_floats(struct delta_shape shape)
{
    return ((CONVOLUTION_TAPS - 1) * (size_t)delta_channels(shape) + 15) & ~(size_t)15;
}

/* Of all the heads. Both sizes are padded, and the layout is the device's own. */
static inline ON_DEVICE size_t delta_state_floats(struct delta_shape shape)
{
    return (size_t)shape.heads.queries * (size_t)((shape.heads.size + 15) & ~15) *
           (size_t)((shape.value_size + 15) & ~15);
}

/* y = silu(a weighted sum of each channel's last few rows), after which each head of q and k is scaled to an rms of 1.
 */
struct convolution {
    struct recurrence recurrence;
    struct delta_shape shape;
    const float *weights[3]; /* of q, k and v: [channels][CONVOLUTION_TAPS], the last for the row itself */
    float epsilon;           /* is added to a head's mean square */
    struct tensor x, y;      /* activations: q, k and v side by side */
    size_t state_offset;     /* floats from a sequence's states to this operation's; a multiple of 16 */
    void *workspace;
};

/* One head of q, k or v among the channels of a convolution. */
struct convolved_head {
    int first_channel, size;
    bool normalized;
    const float *weights;
};

static inline ON_DEVICE int convolved_head_count(struct delta_shape shape)
{
    return 2 * shape.heads.keys + shape.heads.queries;
}

static inline ON_DEVICE struct convolved_head convolved_head_at(const struct convolution *op, int index)
{
    int keys = op->shape.heads.keys, key_size = op->shape.heads.size;
    int part = index < 2 * keys ? index / keys : 2, size = part < 2 ? key_size : op->shape.value_size;
    int within = (index - part * keys) * size;
    const float *weights = part == 0 ? op->weights[0] : part == 1 ? op->weights[1] : op->weights[2];
    struct convolved_head head = {part * keys * key_size + within, size, part < 2,
                                  weights + (size_t)within * CONVOLUTION_TAPS};
    return head;
}

/* The gated delta rule. A head's state S is [key size][value size], and with each row
 *
 *     decay = exp(-exp(rate) softplus(a + bias))     beta = sigmoid(b)
 *     delta = v - decay S'k     S = decay S + beta k delta'     out = S'q
 *
 * where q and k come with an rms of 1, and count as divided by the key size and by its root. */
struct delta_rule {
    struct recurrence recurrence;
    struct delta_shape shape;
    const float *rates, *biases; /* [heads] */
    struct tensor q, k, v;       /* activations */
    struct tensor a, b;          /* fp32 [rows][heads] */
    struct tensor out;           /* like v */
    struct tensor deltas;        /* like v; left out unless there will be a backward pass */
    size_t state_offset;         /* as for the convolution */
    void *workspace;
};

/* All are activations. That of `out` is given, and the others are set. */
struct delta_gradients {
    struct tensor out, q, k, v, a, b;
};

/* y = silu(z) * weight * x / rms(x), for each head of `size` columns. All three are activations. */
struct gated_norm {
    struct tensor x, z, y;
    int size;
    const float *weight; /* [size] */
    float epsilon;
};

/* The workspace functions look at shapes and counts alone. No workspace has to last from one call to the next. */
struct recurrence_ops {
    size_t (*convolution_workspace)(const struct device *device, const struct convolution *op, bool backward);
    void (*convolve)(struct device *device, const struct convolution *op);

    /* Replaces x with its gradient, and overwrites `dy`. */
    void (*convolve_backward)(struct device *device, const struct convolution *op, struct tensor dy);

    size_t (*delta_workspace)(const struct device *device, const struct delta_rule *op, bool backward);
    void (*delta_rule)(struct device *device, const struct delta_rule *op);
    void (*delta_rule_backward)(struct device *device, const struct delta_rule *op, const struct delta_gradients *d);

    void (*gated_norm)(struct device *device, const struct gated_norm *op);

    /* Computes y again, and replaces z with its gradient and `dy` with that of x. */
    void (*gated_norm_backward)(struct device *device, const struct gated_norm *op, struct tensor dy);
};
