/* The operations of the recurrent ("linear attention") layers of hybrid models, Gated DeltaNet and Mamba-2: a short
 * causal convolution, a scan that carries a state from row to row, and a gated norm.
 *
 * There are no backward operations for a paged batch. */
#pragma once

#include "kernels/ops/attention.h"

#include <math.h>

#define CONVOLUTION_TAPS 4
#define SCAN_CHUNK 64 /* the maximum number of rows in a scan chunk */

/* A scan range is consecutive rows through which a recurrent state is carried without a fork. A child segment needs the
 * state at the position where it starts, so each segment is cut into ranges at those positions, and a range always
 * continues from the last row of its parent range. For example, the sequences "a b c d" and "a b x" are the two
 * segments "a b c d" and "x", but three ranges: "a b", and its children "c d" and "x".
 *
 * A range with children is "inner", and one without is a leaf.
 *
 * A long batch may be computed a "row chunk" at a time. The operations then see only that chunk's rows and ranges, and
 * a range's parent and children are those within the chunk. A "cut" is a row from which a sequence continues in a later
 * chunk. Ranges end at cuts, and the state there is carried from chunk to chunk: see `struct recurrent_states`. */
struct scan_range {
    int first_row, rows;
    int parent, first_child, next_sibling; /* indexes of ranges, or -1 */
    int slot;        /* the index among inner ranges, whose last states are saved; -1 for a leaf */
    int branch;      /* the index among ranges that have a parent or an incoming cut; -1 for the others */
    int first_chunk; /* the index of the range's first scan chunk */

    /* In a paged batch, `states` are the sequence's recurrent states. The range starts from them if it `resumes`, and
     * from zeros if not. Either way it stores its last states there. */
    float *states;
    bool resumes;

    /* The cut from which the range continues, if it has one in place of a parent, and the cut at its last row. They are
     * indexes among the cuts of all row chunks, or -1. */
    int incoming_cut, outgoing_cut;
};

/* A scan chunk is up to SCAN_CHUNK rows of one range, and is a GPU's unit of work. Chunks are counted from the start of
 * their range, so they do not depend on where the range lies in the batch. */
struct scan_chunk {
    int first_row, rows, range;
};

/* How many of some ranges have an incoming cut, and how many an outgoing one. */
struct cut_counts {
    int incoming, outgoing;
};

/* The part of a batch's description that recurrent layers use. Ranges and chunks are in row order. A padding segment is
 * a tree of one range and one chunk, both without rows. Only the first tree can have begun in an earlier row chunk. It
 * may then have several ranges without a parent, of which some may have the same incoming cut. */
struct recurrence {
    const struct scan_range *ranges;
    const struct scan_chunk *chunks;
    const int *tree_starts; /* [tree_count + 1]: the index of each tree's first range, and then range_count */
    int range_count, chunk_count, tree_count, slot_count; /* slot_count is the number of inner ranges */
    int branch_count;
    int cut_count; /* in all row chunks together */
    struct cut_counts cuts;
    bool paged;

    /* The inner ranges' total rows and chunks, and how many of them are branches or have cuts. These serve only for
     * statistics of the bytes that kernels move. */
    int inner_rows, inner_chunks, inner_branches;
    struct cut_counts inner_cuts;
};

/* Where an operation keeps the states that outlast a call. */
struct recurrent_states {
    size_t offset; /* in a paged batch, where its state starts in a range's `states`, in floats; a multiple of 16 */

    /* Both are fp32, with a row for each cut. The forward pass sets the state of each outgoing cut. The backward pass
     * goes from the last row chunk to the first, and reads the states again. It reads the gradients of outgoing cuts,
     * and adds to those of incoming ones, which start as zeros. Each device chooses the form of a gradient. */
    struct tensor carried, carried_gradients;
};

/* Returns a cut's row of `carried` or `carried_gradients`, or NULL if the cut is -1. */
static inline HOST_DEVICE float *scan_at_cut(struct tensor carried, int cut)
{
    return cut >= 0 ? tensor_floats(carried, (size_t)cut) : NULL;
}

/* Returns the state that an earlier call has left for a range to start from, or NULL. */
static inline HOST_DEVICE float *scan_initial_state(struct recurrent_states states, const struct scan_range *range)
{
    return range->resumes ? range->states + states.offset : scan_at_cut(states.carried, range->incoming_cut);
}

/* Returns where a range leaves its last state for a later call, or NULL. */
static inline HOST_DEVICE float *scan_final_state(struct recurrent_states states, const struct scan_range *range)
{
    return range->states ? range->states + states.offset : scan_at_cut(states.carried, range->outgoing_cut);
}

/* A row of the batch and its range. If `row` is negative, it is a position in the range's initial state instead: -1 for
 * the position just before the range, and so on. */
struct scan_row {
    int range, row;
};

/* Returns the row that is `distance` positions before `row`, which lies in `range`. */
static inline HOST_DEVICE struct scan_row scan_row_before(const struct scan_range *ranges, int range, int row,
                                                          int distance)
{
    int offset = row - distance - ranges[range].first_row;
    while (offset < 0 && ranges[range].parent >= 0) {
        range = ranges[range].parent;
        offset += ranges[range].rows;
    }
    struct scan_row found = {range, offset < 0 ? offset : ranges[range].first_row + offset};
    return found;
}

/* Returns the index of the range that holds a row, among the first `count` ranges, or -1 if none does. */
static inline HOST_DEVICE int scan_range_of_row(const struct scan_range *ranges, int count, int row)
{
    int first = 0;
    for (int end = count; end - first > 1;) {
        int middle = first + (end - first) / 2;
        if (ranges[middle].first_row <= row)
            first = middle;
        else
            end = middle;
    }
    return row >= ranges[first].first_row && row < ranges[first].first_row + ranges[first].rows ? first : -1;
}

/* The heads of a scan. Several value heads share one head of q and k, just as query heads share a key head in
 * attention. So heads.queries counts the value heads, heads.keys counts the heads of q and of k, and heads.size is the
 * key size. */
struct scan_shape {
    struct head_shape heads;
    int value_size;
};

/* Returns the width of q, k and v side by side, which is the number of the convolution's channels. */
static inline HOST_DEVICE int scan_channels(struct scan_shape shape)
{
    return 2 * shape.heads.keys * shape.heads.size + shape.heads.queries * shape.value_size;
}

/* Returns the size of the convolution's state, which is its last inputs, [CONVOLUTION_TAPS - 1][channels], rounded up
 * to a multiple of 16 floats. */
static inline size_t convolution_state_floats(struct scan_shape shape)
{
    return ((CONVOLUTION_TAPS - 1) * (size_t)scan_channels(shape) + 15) & ~(size_t)15;
}

/* Returns the size of a scan's states for all heads. The key and value sizes are padded to multiples of 16, and
 * each device chooses the layout. */
static inline HOST_DEVICE size_t scan_state_floats(struct scan_shape shape)
{
    return (size_t)shape.heads.queries * (size_t)((shape.heads.size + 15) & ~15) *
           (size_t)((shape.value_size + 15) & ~15);
}

/* A causal depthwise convolution: y = silu(bias + the weighted sum of a channel's last CONVOLUTION_TAPS inputs). */
struct convolution {
    struct recurrence recurrence;
    struct scan_shape shape;
    const float *weights[3]; /* for q, k and v: [channels][CONVOLUTION_TAPS]; the last tap is the current row's */
    const float *biases[3];  /* likewise [channels], or NULL for zeros */
    bool normalizes;         /* each head of q and k is then scaled to an rms of 1 */
    float epsilon;           /* added to a head's mean square */
    struct tensor x, y;      /* activations: q, k and v side by side */
    struct recurrent_states states; /* a state and its gradient have convolution_state_floats each */
    void *workspace;
};

/* The channels of v are never normalized, so the convolution cuts them into heads of this size, whatever the scan's. */
#define CONVOLVED_VALUE_SIZE 128

/* The channels of a convolution that belong to one head of q, k or v. */
struct convolved_head {
    int first_channel, size;
    bool normalized;
    const float *weights, *biases;
};

static inline HOST_DEVICE int convolved_head_count(struct scan_shape shape)
{
    return 2 * shape.heads.keys +
           (shape.heads.queries * shape.value_size + CONVOLVED_VALUE_SIZE - 1) / CONVOLVED_VALUE_SIZE;
}

/* Returns head `index`, counting the heads of q, then of k, then of v. */
static inline HOST_DEVICE struct convolved_head convolved_head_at(const struct convolution *op, int index)
{
    int keys = op->shape.heads.keys, key_size = op->shape.heads.size;
    int part = index < 2 * keys ? index / keys : 2, size = part < 2 ? key_size : CONVOLVED_VALUE_SIZE;
    int within = (index - part * keys) * size, first = part * keys * key_size + within;
    int left = scan_channels(op->shape) - first;
    const float *weights = part == 0 ? op->weights[0] : part == 1 ? op->weights[1] : op->weights[2];
    const float *biases = part == 0 ? op->biases[0] : part == 1 ? op->biases[1] : op->biases[2];
    struct convolved_head head = {first, size < left ? size : left, part < 2 && op->normalizes,
                                  weights + (size_t)within * CONVOLUTION_TAPS, biases ? biases + within : NULL};
    return head;
}

/* Each value head of a scan has a state S of [key size][value size], which each row updates by one of two rules:
 *
 *     the gated delta rule                              Mamba-2, whose papers call q, k, v and a  C, B, x and dt
 *
 *     decay = exp(-exp(rate) * softplus(a + bias))      step  = softplus(a + bias), clamped to its limits
 *     beta  = sigmoid(b)                                decay = exp(-exp(rate) * step)
 *     delta = v - decay * S'k
 *     S     = decay * S + beta * k delta'               S     = decay * S + step * k v'
 *     out   = S'q                                       out   = S'q + skip * v
 *
 * For the delta rule, the tensors q and k have an rms of 1 in each head, and the formulas use q / key size and
 * k / sqrt(key size). */
enum scan_rule { SCAN_DELTA, SCAN_MAMBA };

struct scan {
    struct recurrence recurrence;
    struct scan_shape shape;
    enum scan_rule rule;
    const float *rates, *biases;    /* [value heads] */
    struct tensor q, k, v;          /* activations */
    struct tensor a;                /* fp32 [rows][value heads] */
    struct tensor out;              /* shaped like v */
    struct recurrent_states states; /* a state and its gradient have scan_state_floats each */
    void *workspace;

    /* Only for the delta rule. */
    struct tensor b;      /* shaped like a */
    struct tensor deltas; /* shaped like v: each row's delta; omitted unless a backward pass follows */

    /* Only for Mamba-2. */
    const float *skips; /* [value heads] */
    float min_step, max_step;
};

/* The gradients of a `struct scan`'s tensors, all activations. The caller gives `out`, and gets the others. */
struct scan_gradients {
    struct tensor out, q, k, v, a, b;
};

static inline HOST_DEVICE float softplus(float x)
{
    return x > 20 ? x : log1pf(expf(x));
}

static inline HOST_DEVICE float mamba_step(const struct scan *op, int head, float a)
{
    float step = softplus(a + op->biases[head]);
    return step < op->min_step ? op->min_step : step > op->max_step ? op->max_step : step;
}

/* Returns whether a row's decay is less than the precision of fp32. The gradient of its log(decay) is then taken as
 * zero. What the backward pass finds for it is the rounding error of a sum, which a large rate would magnify. */
static inline HOST_DEVICE bool mamba_forgets(const struct scan *op, int head, float step)
{
    return expf(op->rates[head]) * step > 17;
}

/* Returns the gradient of a, from those of log(decay) and of the logarithm of the step that scales k v'. */
static inline HOST_DEVICE float mamba_gate_gradient(const struct scan *op, int head, float a, float dlog_decay,
                                                    float dlog_step)
{
    float x = a + op->biases[head], step = softplus(x);
    if (step < op->min_step || step > op->max_step)
        return 0;
    if (!mamba_forgets(op, head, step))
        dlog_step -= expf(op->rates[head]) * step * dlog_decay;
    return x < -20 ? dlog_step : dlog_step / (step * (1 + expf(-x)));
}

/* How a gated RMS norm combines its gate z with norm(x) = x / rms(x). */
enum norm_gate {
    NORM_THEN_SILU,    /* y = silu(z) * weight * norm(x) */
    NORM_THEN_SIGMOID, /* y = sigmoid(z) * weight * norm(x) */
    SILU_THEN_NORM,    /* y = weight * norm(silu(z) * x) */
};

/* A gated RMS norm of each group of `size` columns. x, z and y are activations. On a GPU, only SILU_THEN_NORM may have
 * groups wider than the device's max_state_size. */
struct gated_norm {
    struct tensor x, z, y;
    int size;
    enum norm_gate gate;
    const float *weight; /* [size], which all groups share; with SILU_THEN_NORM, one for each column of x */
    float epsilon;
};

/* The workspace functions return bytes, and read only shapes and counts. A workspace need not keep its contents from
 * one call to the next. */
struct recurrence_ops {
    size_t (*convolution_workspace)(const struct device *device, const struct convolution *op, bool backward);
    void (*convolve)(struct device *device, const struct convolution *op);

    /* Replaces op->x with its gradient, and uses `dy` as scratch memory. */
    void (*convolve_backward)(struct device *device, const struct convolution *op, struct tensor dy);

    size_t (*scan_workspace)(const struct device *device, const struct scan *op, bool backward);
    void (*scan)(struct device *device, const struct scan *op);
    void (*scan_backward)(struct device *device, const struct scan *op, const struct scan_gradients *d);

    void (*gated_norm)(struct device *device, const struct gated_norm *op);

    /* Recomputes op->y, replaces op->z with its gradient, and replaces `dy` with the gradient of x. */
    void (*gated_norm_backward)(struct device *device, const struct gated_norm *op, struct tensor dy);
};
