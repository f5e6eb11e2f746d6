#include "launcher/selftest/checks/piecewise.h"

struct scan piecewise_scan_rows(struct scan op, int first, int count)
{
    struct tensor *tensors[] = {&op.q, &op.k, &op.v, &op.a, &op.b, &op.out, &op.deltas};
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        *tensors[i] = tensor_rows(*tensors[i], first, count);
    return op;
}

void piecewise_compare_steps(struct harness *h, const struct convolution *convolution, const struct scan *rule,
                             const int *steps, int padding)
{
    int rows = 0;
    for (const int *step = steps; *step; step++)
        rows += *step;
    size_t rule_offset = STATE_OFFSET + (convolution ? convolution_state_floats(convolution->shape) : 0);
    struct segment step = {.parent = -1};
    step.state = harness_nans(h, (rule_offset + (rule ? scan_state_floats(rule->shape) : 0)) * sizeof(float));
    struct tensor y = harness_activations(h, rows, convolution ? convolution->y.width : 0);
    struct tensor out = harness_activations(h, rows, rule ? rule->out.width : 0);
    for (; (step.rows = *steps++) > 0; step.position += step.rows) {
        /* The unit tests leave the earlier rows in front of a step, so that it is not the first in its batch. */
        step.first_row = h->unit_test ? step.position : 0;
        int first = step.position - step.first_row, count = step.first_row + step.rows;
        struct recurrence recurrence = harness_scan_ranges(h, (struct forest){&step, 1, padding});
        if (convolution) {
            struct convolution op = *convolution;
            op.recurrence = recurrence;
            op.x = tensor_rows(op.x, first, count);
            op.y = tensor_rows(y, first, count);
            op.states.offset = STATE_OFFSET;
            h->device->recurrence.convolve(h->device, &op);
        }
        if (rule) {
            struct scan op = piecewise_scan_rows(*rule, first, count);
            op.recurrence = recurrence;
            op.out = tensor_rows(out, first, count);
            op.deltas = (struct tensor){0};
            op.states.offset = rule_offset;
            h->device->recurrence.scan(h->device, &op);
        }
    }
    if (convolution)
        harness_same_bits(h, y, tensor_rows(convolution->y, 0, rows));
    if (rule)
        harness_same_bits(h, out, tensor_rows(rule->out, 0, rows));
}

struct pieces piecewise_chunks(struct harness *h, struct forest forest, size_t floats, size_t gradient_floats)
{
    struct pieces pieces = {.count = CEIL_DIV(forest_rows(forest), forest.chunk_rows)};
    pieces.each = harness_host(h, (size_t)pieces.count, sizeof *pieces.each);
    for (int i = 0, first = 0; i < pieces.count; i++, first += forest.chunk_rows)
        pieces.each[i] = (struct piece){first, MIN(forest.chunk_rows, forest_rows(forest) - first),
                                        harness_chunk_scan_ranges(h, forest, first)};
    size_t cuts = (size_t)pieces.each->recurrence.cut_count;
    pieces.states.carried =
        (struct tensor){harness_nans(h, cuts * floats * sizeof(float)), DTYPE_F32, (int)cuts, (int)floats, floats};
    pieces.states.carried_gradients = (struct tensor){harness_zeros(h, cuts * gradient_floats), DTYPE_F32, (int)cuts,
                                                      (int)gradient_floats, gradient_floats};
    return pieces;
}

static struct convolution convolution_piece(struct convolution op, const struct piece *piece)
{
    op.recurrence = piece->recurrence;
    op.x = tensor_rows(op.x, piece->first, piece->rows);
    op.y = tensor_rows(op.y, piece->first, piece->rows);
    return op;
}

void piecewise_convolution(struct harness *h, const struct convolution *whole, struct forest forest, struct tensor dy)
{
    const struct recurrence_ops *ops = &h->device->recurrence;
    size_t floats = convolution_state_floats(whole->shape);
    struct pieces pieces = piecewise_chunks(h, forest, floats, floats);
    struct convolution chunked = *whole;
    chunked.states = pieces.states;
    chunked.y = harness_blank(h, whole->y.dtype, forest_rows(forest), whole->y.width);
    for (int i = 0; i < pieces.count; i++) {
        struct convolution op = convolution_piece(chunked, &pieces.each[i]);
        ops->convolve(h->device, &op);
    }
    harness_same_bits(h, chunked.y, tensor_rows(whole->y, 0, chunked.y.rows));
    for (int i = pieces.count - 1; i >= 0; i--) {
        struct convolution op = convolution_piece(chunked, &pieces.each[i]);
        op.workspace = harness_nans(h, ops->convolution_workspace(h->device, &op, true));
        ops->convolve_backward(h->device, &op, tensor_rows(dy, pieces.each[i].first, op.x.rows));
    }
}

static struct scan scan_piece(struct harness *h, struct scan op, const struct piece *piece, bool backward)
{
    op = piecewise_scan_rows(op, piece->first, piece->rows);
    op.recurrence = piece->recurrence;
    op.workspace = harness_nans(h, h->device->recurrence.scan_workspace(h->device, &op, backward));
    return op;
}

void piecewise_scan(struct harness *h, const struct scan *whole, struct forest forest, const struct scan_gradients *d)
{
    size_t floats = scan_state_floats(whole->shape);
    struct pieces pieces = piecewise_chunks(h, forest, floats, floats);
    struct scan chunked = *whole;
    chunked.states = pieces.states;
    chunked.out = harness_blank(h, whole->out.dtype, forest_rows(forest), whole->out.width);
    for (int i = 0; i < pieces.count; i++) {
        struct scan op = scan_piece(h, chunked, &pieces.each[i], false);
        h->device->recurrence.scan(h->device, &op);
    }
    harness_same_bits(h, chunked.out, tensor_rows(whole->out, 0, chunked.out.rows));
    for (int i = pieces.count - 1; i >= 0; i--) {
        struct scan op = scan_piece(h, chunked, &pieces.each[i], true);
        struct scan_gradients own = *d;
        struct tensor *tensors[] = {&own.out, &own.q, &own.k, &own.v, &own.a, &own.b};
        for (size_t j = 0; j < COUNT_OF(tensors); j++)
            *tensors[j] = tensor_rows(*tensors[j], pieces.each[i].first, pieces.each[i].rows);
        h->device->recurrence.scan_backward(h->device, &op, &own);
    }
}
