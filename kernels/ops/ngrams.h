/* Adds the embedding of a token's n-grams to the residual streams (kernels/ops/streams.h), as Qwen4 does. The caller
 * has projected the embedding to one value, and to a key for each stream. With norm(x) = weight * x / rms(x), and
 * `size` the width of one stream, stream c gets
 *
 *     score = norm(keys[c]) . norm(x[c]) / sqrt(size)
 *     gate  = sigmoid(sign(score) * sqrt(max(|score|, MIN_NGRAM_SCORE)))
 *     y[c]  = x[c] + gate * value + silu(convolution(norm(gate * value)))
 *
 * The convolution is causal and depthwise, and its taps are `dilation` positions apart. Its input is the value times
 * the norm's weight times one number for each row and stream, the "scale". So the input is never stored, and a
 * sequence's state has only its last values and scales.
 *
 * There is no backward pass for a paged batch. */
#pragma once

#include "kernels/ops/recurrence.h"

#include <math.h>

#define NGRAM_TAPS 4
#define MIN_NGRAM_SCORE 1e-6F

/* What the forward pass finds for one stream of one row. */
struct ngram_gate {
    float gate, scale;
    float scale_derivative; /* with respect to the gate */

    /* The gate's gradient with respect to x is key_factor * key * key_norm * query_norm + stream_factor * x. */
    float key_factor, stream_factor;
};

struct ngram_layer {
    struct recurrence recurrence;
    const int32_t *positions; /* [rows] */
    int streams, dilation;
    struct tensor x, y;                              /* fp32; y may alias x unless a backward pass follows */
    struct tensor keys, value;                       /* activations, as wide as x and as one stream */
    const float *key_norm, *query_norm, *value_norm; /* the weights of the three norms, each as wide as x */
    const float *taps;                               /* [width of x][NGRAM_TAPS]; the last is the current row's */
    float epsilon;
    struct ngram_gate *gates; /* [rows][streams]: the forward pass writes them, and the backward pass reads them */
    struct recurrent_states states; /* see ngram_state_floats and ngram_gradient_floats for their sizes */
    void *workspace;
};

struct ngram_ops {
    /* Returns bytes, and reads only shapes. A workspace need not keep its contents from one call to the next. */
    size_t (*workspace)(const struct device *device, const struct ngram_layer *op, bool backward);
    void (*forward)(struct device *device, const struct ngram_layer *op);

    /* Turns the fp32 `dx` from the gradient of y into that of x. */
    void (*backward)(struct device *device, const struct ngram_layer *op, struct tensor dx);
};

/* A sequence's state is a ring with an entry for each of the positions that the convolution looks back over. An entry
 * is the value, followed by the streams' scales. */
static inline HOST_DEVICE int ngram_history(int dilation)
{
    return (NGRAM_TAPS - 1) * dilation;
}

static inline size_t ngram_state_floats(int streams, int size, int dilation)
{
    return ((size_t)ngram_history(dilation) * (size_t)(size + streams) + 15) & ~(size_t)15;
}

/* The backward pass first finds these "terms" for each stream of each row: what the row's output contributes to the
 * gradient of the scale that each tap has read, and last to that of the row's own gate. */
#define NGRAM_TERMS (NGRAM_TAPS + 1)

/* The gradient that is carried to a cut is the terms of the positions after it, each summed over all branches:
 * [history][streams][NGRAM_TERMS]. */
static inline HOST_DEVICE int ngram_gradient_floats(int streams, int dilation)
{
    return ngram_history(dilation) * streams * NGRAM_TERMS;
}

/* The rest of this file is for the devices. */

static inline HOST_DEVICE float *ngram_state_entry(const struct ngram_layer *op, float *state, int position)
{
    return state + (size_t)(position % ngram_history(op->dilation)) * (size_t)(op->value.width + op->streams);
}

/* Returns whether any range has a final state. */
static inline bool ngram_saves_states(const struct ngram_layer *op)
{
    return op->recurrence.paged || op->recurrence.cuts.outgoing > 0;
}

/* Returns how many entries of its range's final state a row saves, from its own position backward. That is none if
 * later rows would replace it. A paged state is updated in place, but one at a cut starts empty, so there the first row
 * of a short range also saves the positions before it. */
static inline HOST_DEVICE int ngram_entries_to_save(const struct ngram_layer *op, int index, int row)
{
    const struct scan_range *range = &op->recurrence.ranges[index];
    int in_reach = ngram_history(op->dilation) - (range->first_row + range->rows - 1 - row);
    if (in_reach <= 0 || !scan_final_state(op->states, range))
        return 0;
    if (range->outgoing_cut < 0 || row > range->first_row)
        return 1;
    return in_reach <= op->positions[row] ? in_reach : op->positions[row] + 1;
}

/* Returns the entry of its range's final state for the position that is `distance` before a row's. */
static inline HOST_DEVICE float *ngram_final_entry(const struct ngram_layer *op, int range, int row, int distance)
{
    return ngram_state_entry(op, scan_final_state(op->states, &op->recurrence.ranges[range]),
                             op->positions[row] - distance);
}

/* Returns how many positions back a tap reads. */
static inline HOST_DEVICE int ngram_tap_distance(const struct ngram_layer *op, int tap)
{
    return (NGRAM_TAPS - 1 - tap) * op->dilation;
}

/* The convolution's input for one stream, some positions before a row: the value of a row of the batch, or else a value
 * in a state. Before the start of a sequence there is neither. */
struct ngram_input {
    int row; /* or negative */
    const float *saved;
    float scale;
};

static inline HOST_DEVICE struct ngram_input ngram_input_of(const struct ngram_layer *op, int range, int row,
                                                            int stream, int distance)
{
    int position = op->positions[row] - distance;
    struct scan_row source = scan_row_before(op->recurrence.ranges, range, row, distance);
    struct ngram_input input = {source.row, NULL, 0};
    if (input.row >= 0) {
        input.scale = op->gates[(size_t)input.row * (size_t)op->streams + (size_t)stream].scale;
    } else if (position >= 0) {
        input.saved =
            ngram_state_entry(op, scan_initial_state(op->states, &op->recurrence.ranges[source.range]), position);
        input.scale = input.saved[op->value.width + stream];
    }
    return input;
}

/* The sums over one stream of one row from which its gate follows. NGRAM_DOT has both norms' weights in its terms. */
enum { NGRAM_KEY_SQUARES, NGRAM_STREAM_SQUARES, NGRAM_VALUE_SQUARES, NGRAM_DOT, NGRAM_SUMS };

static inline HOST_DEVICE struct ngram_gate ngram_gate_of(const struct ngram_layer *op, const float *sums)
{
    float size = (float)op->value.width, stream_square = sums[NGRAM_STREAM_SQUARES] / size + op->epsilon;
    float factor = 1 / (sqrtf(sums[NGRAM_KEY_SQUARES] + size * op->epsilon) * sqrtf(stream_square));
    float score = factor * sums[NGRAM_DOT], root = sqrtf(fmaxf(fabsf(score), MIN_NGRAM_SCORE));
    float gate = 1 / (1 + expf(score > 0 ? -root : score < 0 ? root : score));
    float derivative = fabsf(score) < MIN_NGRAM_SCORE ? 0 : gate * (1 - gate) / (2 * root);
    float inverse_rms = 1 / sqrtf(gate * gate * sums[NGRAM_VALUE_SQUARES] / size + op->epsilon);
    struct ngram_gate out = {gate, gate * inverse_rms, op->epsilon * inverse_rms * inverse_rms * inverse_rms,
                             derivative * factor, -derivative * score / (size * stream_square)};
    return out;
}

static inline size_t ngram_terms_size(const struct ngram_layer *op)
{
    return (size_t)op->x.rows * (size_t)op->streams * NGRAM_TERMS * sizeof(float);
}

/* Below, `terms` are [rows][streams][NGRAM_TERMS]. */

/* Returns the sum of one column of the terms over the rows that are `distance` positions after `row`, on every branch
 * of its tree, and also beyond cuts. It goes depth first through the ranges below `range`, in which `row` lies. */
static inline HOST_DEVICE float ngram_sum_after(const struct ngram_layer *op, const float *terms, int column, int range,
                                                int row, int distance)
{
    const struct scan_range *ranges = op->recurrence.ranges;
    size_t stride = (size_t)op->streams * NGRAM_TERMS;
    float sum = 0;
    for (int at = range, offset = row + distance - ranges[range].first_row;; at = ranges[at].next_sibling) {
        for (; offset >= ranges[at].rows; at = ranges[at].first_child) {
            const float *later = scan_at_cut(op->states.carried_gradients, ranges[at].outgoing_cut);
            if (later)
                sum += later[(size_t)(offset - ranges[at].rows) * stride + (size_t)column];
            if (ranges[at].first_child < 0)
                break;
            offset -= ranges[at].rows;
        }
        if (offset < ranges[at].rows)
            sum += terms[(size_t)(ranges[at].first_row + offset) * stride + (size_t)column];
        for (; at != range && ranges[at].next_sibling < 0; at = ranges[at].parent)
            offset += ranges[ranges[at].parent].rows;
        if (at == range)
            return sum;
    }
}

static inline HOST_DEVICE float ngram_gate_gradient(const struct ngram_layer *op, const float *terms, int range,
                                                    int row, int stream)
{
    size_t index = (size_t)row * (size_t)op->streams + (size_t)stream;
    float dscale = 0;
    for (int tap = 0; tap < NGRAM_TAPS; tap++)
        dscale += ngram_sum_after(op, terms, stream * NGRAM_TERMS + tap, range, row, ngram_tap_distance(op, tap));
    return terms[index * NGRAM_TERMS + NGRAM_TAPS] + op->gates[index].scale_derivative * dscale;
}

/* Adds to one element of the gradient of every incoming cut. */
static inline HOST_DEVICE void ngram_carry_gradient(const struct ngram_layer *op, const float *terms, int element)
{
    int columns = op->streams * NGRAM_TERMS;
    for (int index = 0; index < op->recurrence.tree_starts[1]; index++) {
        const struct scan_range *range = &op->recurrence.ranges[index];
        float *gradient = scan_at_cut(op->states.carried_gradients, range->incoming_cut);
        if (gradient)
            gradient[element] +=
                ngram_sum_after(op, terms, element % columns, index, range->first_row, element / columns);
    }
}
