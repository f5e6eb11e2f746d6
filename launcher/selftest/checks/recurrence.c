/* Checks of the convolution and the scan of Gated DeltaNet and of Mamba-2. */
#include "launcher/selftest/checks/formula.h"
#include "launcher/selftest/checks/piecewise.h"

#define EPSILON 1e-4F

/* A shape is {{value heads, key heads, key size, group, group offset}, value size}. The awkward ones fill no whole
 * number of vectors, and start inside a group, as a rank's shard may. */
static const struct scan_shape awkward = {{3, 2, 18, 3, 2}, 21}, awkward_and_wide = {{2, 2, 70, 2, 1}, 75};
static const struct scan_shape aligned = {{2, 1, 128, 2}, 128}, mamba_aligned = {{3, 1, 128, 3}, 64};

/* A tree that forks twice in one place, again a row later, and at the end of a branch; and a second tree. */
static const struct segment bushy_segments[] = {{0, 90, 0, -1}, {90, 2, 71, 0}, {92, 1, 73, 1},
                                                {93, 5, 70, 0}, {98, 1, 70, 0}, {99, 7, 0, -1}};
static const struct forest bushy = {bushy_segments, COUNT_OF(bushy_segments), 2};

/* A short tree that forks twice after row 5 and again a row later, and a second tree. */
static const struct segment short_segments[] = {
    {0, 12, 0, -1}, {12, 2, 7, 0}, {14, 4, 6, 0}, {18, 1, 6, 0}, {19, 5, 0, -1}};
static const struct forest short_trees = {short_segments, COUNT_OF(short_segments)};

/* A root of a few chunks with one branch. */
static const struct segment long_segments[] = {{0, 200, 0, -1}, {200, 40, 64, 0}};
static const struct forest long_tree = {long_segments, COUNT_OF(long_segments)};

/* The rows of the steps of prefill and decoding with which a sequence begins, up to the zero. */
static const int long_steps[] = {2, 1, 1, 66, 1, 3, 0};

/* With large shapes, one long sequence takes the place of the bushy forest. */
static struct forest bushy_or_large(struct harness *h)
{
    struct segment *single = harness_host(h, 1, sizeof *single);
    *single = (struct segment){0, h->large, 0, -1};
    return h->large ? (struct forest){single, 1} : bushy;
}

static struct scan_shape small_or_large(const struct harness *h, struct scan_shape small)
{
    int keys = CEIL_DIV(h->large, 256);
    return h->large ? (struct scan_shape){{2 * keys, keys, 128, 2}, 128} : small;
}

/* The tensor is random, with NaNs in its padding rows. */
static struct tensor padded_tensor(struct harness *h, enum dtype dtype, struct forest forest, int width)
{
    struct tensor tensor = harness_tensor(h, dtype, forest_rows(forest) + forest.padding, width);
    return forest.padding > 0 ? harness_copy(h, tensor_rows(tensor, 0, forest_rows(forest)), forest.padding) : tensor;
}

static struct tensor padded_activations(struct harness *h, struct forest forest, int width)
{
    return padded_tensor(h, h->device->activations, forest, width);
}

static struct tensor unpadded(struct forest forest, struct tensor tensor)
{
    return tensor_rows(tensor, 0, forest_rows(forest));
}

/* The context of the formulas. */
struct scan_case {
    const void *op;
    struct forest forest;
};

static void convolution_formula(const struct evaluation *e)
{
    const struct scan_case *scan = e->context;
    const struct convolution *op = scan->op;
    size_t channels = op->x.width, size = op->shape.heads.size, keys = op->shape.heads.keys * size;
    for (int row = 0; row < forest_rows(scan->forest); row++) {
        double *y = e->out + row * channels;
        for (size_t channel = 0; channel < channels; channel++) {
            size_t part = MIN(channel / keys, 2);
            const float *weights = op->weights[part] + (channel - part * keys) * CONVOLUTION_TAPS;
            double sum = op->biases[part] ? op->biases[part][channel - part * keys] : 0;
            for (int tap = CONVOLUTION_TAPS, from = row; tap > 0 && from >= 0;
                 from = forest_row_before(scan->forest, from))
                sum += weights[--tap] * e->in[0][from * channels + channel];
            y[channel] = sum * formula_sigmoid(sum);
        }
        for (double *head = y; op->normalizes && head < y + 2 * keys; head += size)
            formula_rms_norm(head, size, NULL, op->epsilon, head);
    }
}

static struct convolution make_convolution(struct harness *h, enum scan_rule rule, struct scan_shape shape,
                                           struct forest forest)
{
    struct convolution op = {harness_scan_ranges(h, forest), shape, .normalizes = rule == SCAN_DELTA,
                             .epsilon = EPSILON};
    size_t keys = (size_t)shape.heads.keys * (size_t)shape.heads.size, channels = (size_t)scan_channels(shape);
    for (int part = 0; part < 3; part++) {
        size_t count = part < 2 ? keys : channels - 2 * keys;
        op.weights[part] = harness_floats(h, CONVOLUTION_TAPS * count);
        op.biases[part] = rule == SCAN_MAMBA ? harness_floats(h, count) : NULL;
    }
    op.x = padded_activations(h, forest, (int)channels);
    op.y = padded_activations(h, forest, (int)channels);
    op.workspace = harness_nans(h, h->device->recurrence.convolution_workspace(h->device, &op, true));
    return op;
}

/* The inputs are q, k, v, a and any b. Each column of a head's state evolves on its own, and is kept for every row. */
static void scan_formula(const struct evaluation *e)
{
    const struct scan_case *scan = e->context;
    const struct scan *op = scan->op;
    const struct head_shape *heads = &op->shape.heads;
    size_t rows = forest_rows(scan->forest), size = heads->size, columns = op->v.width;
    double *zeros = harness_host(e->h, (rows + 1) * size, sizeof *zeros), *states = zeros + size,
           root = sqrt(heads->size);
    bool is_mamba = op->rule == SCAN_MAMBA;
    for (size_t column = 0; column < columns; column++) {
        size_t head = column / op->shape.value_size, key_head = (heads->group_offset + head) / heads->group;
        for (size_t row = 0; row < rows; row++) {
            size_t key = (row * heads->keys + key_head) * size, gate = row * heads->queries + head;
            const double *q = e->in[0] + key, *k = e->in[1] + key;
            const double *old = states + forest_row_before(scan->forest, (int)row) * (ptrdiff_t)size;
            double v = e->in[2][row * columns + column], step = log1p(exp(e->in[3][gate] + op->biases[head]));
            step = is_mamba ? fmin(fmax(step, op->min_step), op->max_step) : step;
            double decay = exp(-exp((double)op->rates[head]) * step), *state = states + row * size;
            double written =
                is_mamba ? step * v
                         : formula_sigmoid(e->in[4][gate]) * (v - decay * formula_dot(old, k, size) / root) / root;
            for (size_t i = 0; i < size; i++)
                state[i] = decay * old[i] + written * k[i];
            double read = formula_dot(state, q, size);
            e->out[row * columns + column] = is_mamba ? read + op->skips[head] * v : read / heads->size;
        }
    }
}

/* The heads' memories range from thousands of rows to about one. Some of Mamba's steps reach each limit. */
static struct scan make_scan(struct harness *h, enum scan_rule rule, struct scan_shape shape, struct forest forest)
{
    static const float some_rates[] = {-4, 0, -8};
    int heads = shape.heads.queries, keys = shape.heads.keys * shape.heads.size, values = heads * shape.value_size;
    float *rates = harness_host(h, (size_t)heads, sizeof *rates);
    for (int head = 0; head < heads; head++)
        rates[head] = some_rates[head % COUNT_OF(some_rates)];
    struct scan op = {harness_scan_ranges(h, forest), shape, rule, harness_upload(h, rates, heads, sizeof *rates)};
    op.biases = harness_floats(h, (size_t)heads);
    op.q = padded_activations(h, forest, keys);
    op.k = padded_activations(h, forest, keys);
    op.v = padded_activations(h, forest, values);
    op.a = padded_tensor(h, DTYPE_F32, forest, heads);
    op.out = padded_activations(h, forest, values);
    if (rule == SCAN_DELTA) {
        op.b = padded_tensor(h, DTYPE_F32, forest, heads);
        op.deltas = padded_activations(h, forest, values);
    } else {
        op.skips = harness_floats(h, (size_t)heads);
        op.min_step = 0.35F;
        op.max_step = 1.2F;
    }
    op.workspace = harness_nans(h, h->device->recurrence.scan_workspace(h->device, &op, true));
    return op;
}

/* `steps` may be NULL. */
static void run_convolution(struct harness *h, struct convolution op, struct forest forest, const int *steps)
{
    struct device *device = h->device;
    struct tensor dy = padded_activations(h, forest, op.x.width), y = unpadded(forest, op.y);
    struct formula formula = {convolution_formula, &(struct scan_case){&op, forest}, y, formula_save(h, dy)};
    formula.inputs[0] = (struct formula_input){formula_save(h, unpadded(forest, op.x)), unpadded(forest, op.x)};
    device->recurrence.convolve(device, &op);
    harness_record(h, y, ACTIVATIONS);
    if (steps)
        piecewise_compare_steps(h, &op, NULL, steps, forest.padding);
    while (harness_repeat(h, 5.0 * (double)tensor_bytes(op.x))) {
        device->recurrence.convolve(device, &op);
        if (forest.chunk_rows > 0)
            piecewise_convolution(h, &op, forest, dy);
        else
            device->recurrence.convolve_backward(device, &op, dy);
    }
    harness_record(h, unpadded(forest, op.x), ACTIVATIONS);
    formula_check(h, &formula);
}

static void check_convolution(struct harness *h)
{
    struct forest forest = bushy_or_large(h);
    run_convolution(h, make_convolution(h, SCAN_DELTA, small_or_large(h, awkward), forest), forest, long_steps);
    if (h->large)
        return;
    run_convolution(h, make_convolution(h, SCAN_DELTA, awkward_and_wide, bushy), bushy, long_steps);
    run_convolution(h, make_convolution(h, SCAN_MAMBA, awkward, bushy), bushy, long_steps);
}

static void check_convolution_aligned(struct harness *h)
{
    run_convolution(h, make_convolution(h, SCAN_DELTA, aligned, long_tree), long_tree, NULL);
}

static struct scan_gradients run_scan(struct harness *h, const struct scan *op, struct forest forest)
{
    struct scan_gradients d = {padded_activations(h, forest, op->out.width)};
    const struct tensor inputs[] = {op->q, op->k, op->v, op->a, op->b};
    struct tensor *gradients[] = {&d.q, &d.k, &d.v, &d.a, &d.b};
    struct formula formula = {scan_formula, &(struct scan_case){op, forest}, unpadded(forest, op->out), d.out};
    size_t count = COUNT_OF(inputs) - !op->b.data;
    for (size_t i = 0; i < count; i++) {
        *gradients[i] = padded_activations(h, forest, inputs[i].width);
        formula.inputs[i] = (struct formula_input){unpadded(forest, inputs[i]), unpadded(forest, *gradients[i])};
    }
    while (
        harness_repeat(h, (op->rule == SCAN_DELTA ? 28.0 : 20.0) * op->v.rows * op->v.width * op->shape.heads.size)) {
        h->device->recurrence.scan(h->device, op);
        if (forest.chunk_rows > 0)
            piecewise_scan(h, op, forest, &d);
        else
            h->device->recurrence.scan_backward(h->device, op, &d);
    }
    harness_record(h, formula.out, ACTIVATIONS);
    if (op->deltas.data)
        harness_record(h, unpadded(forest, op->deltas), ACTIVATIONS);
    for (size_t i = 0; i < count; i++)
        harness_record(h, formula.inputs[i].gradient, ACTIVATIONS);
    formula_check(h, &formula);
    return d;
}

/* The forest's last tree, which is one segment, must get the same gradients when it is alone in the batch. */
static void compare_last_tree(struct harness *h, struct forest forest, const struct scan *whole,
                              struct scan_gradients d)
{
    int first = forest.segments[forest.count - 1].first_row, rows = forest_rows(forest) - first;
    struct scan op = piecewise_scan_rows(*whole, first, rows);
    struct tensor *gradients[] = {&d.q, &d.k, &d.v, &d.a, &d.b}, together[COUNT_OF(gradients)];
    size_t count = COUNT_OF(gradients) - !op.b.data;
    for (size_t i = 0; i < count; i++) {
        together[i] = tensor_rows(*gradients[i], first, rows);
        *gradients[i] = harness_activations(h, rows, together[i].width);
    }
    d.out = tensor_rows(d.out, first, rows);
    op.recurrence = harness_scan_ranges(h, (struct forest){&(struct segment){0, rows, 0, -1}, 1});
    op.workspace = harness_nans(h, h->device->recurrence.scan_workspace(h->device, &op, true));
    h->device->recurrence.scan_backward(h->device, &op, &d);
    for (size_t i = 0; i < count; i++)
        harness_same_bits(h, *gradients[i], together[i]);
}

static void check_scan(struct harness *h, enum scan_rule rule)
{
    struct forest forest = bushy_or_large(h);
    struct scan op = make_scan(h, rule, small_or_large(h, awkward), forest);
    struct scan_gradients d = run_scan(h, &op, forest);
    piecewise_compare_steps(h, NULL, &op, long_steps, forest.padding);
    compare_last_tree(h, forest, &op, d);
}

static void check_delta_rule(struct harness *h)
{
    check_scan(h, SCAN_DELTA);
}

static void check_mamba_scan(struct harness *h)
{
    check_scan(h, SCAN_MAMBA);
}

static void check_mamba_aligned(struct harness *h)
{
    struct scan op = make_scan(h, SCAN_MAMBA, mamba_aligned, long_tree);
    run_convolution(h, make_convolution(h, SCAN_MAMBA, mamba_aligned, long_tree), long_tree, NULL);
    run_scan(h, &op, long_tree);
}

static void check_delta_rule_wide(struct harness *h)
{
    struct scan op = make_scan(h, SCAN_DELTA, awkward_and_wide, bushy);
    run_scan(h, &op, bushy);
}

static void check_delta_rule_aligned(struct harness *h)
{
    struct scan op = make_scan(h, SCAN_DELTA, aligned, long_tree);
    run_scan(h, &op, long_tree);
}

/* One head forgets everything at every row. Another does so at every ninth, and forgets next to nothing between. */
static void check_delta_rule_decays(struct harness *h)
{
    struct scan op = make_scan(h, SCAN_DELTA, awkward, long_tree);
    float *a = harness_host(h, tensor_extent(op.a), 1);
    for (size_t row = 0; row < (size_t)op.a.rows; row++) {
        a[row * op.a.stride] = 50;
        a[row * op.a.stride + 1] = row % 9 == 4 ? 1000 : -12;
        a[row * op.a.stride + 2] = harness_random(h) - 2;
    }
    h->device->upload(h->device, op.a.data, a, tensor_extent(op.a));
    op.rates = harness_zeros(h, (size_t)op.a.width);
    run_scan(h, &op, long_tree);
}

/* The rates are as far apart as a published model's, and the steps, which have no limits, run from zero to large. */
static void check_mamba_decays(struct harness *h)
{
    static const float rates[] = {9, -6};
    struct scan op = make_scan(h, SCAN_MAMBA, awkward_and_wide, long_tree);
    float *a = harness_host(h, tensor_extent(op.a), 1);
    for (size_t row = 0; row < (size_t)op.a.rows; row++) {
        a[row * op.a.stride] = row % 9 == 4 ? 1 : harness_random(h) - 10;
        a[row * op.a.stride + 1] = row % 7 == 3 ? -200 : 2 * harness_random(h);
    }
    h->device->upload(h->device, op.a.data, a, tensor_extent(op.a));
    op.rates = harness_upload(h, rates, 1, sizeof rates);
    op.min_step = 0;
    op.max_step = INFINITY;
    run_scan(h, &op, long_tree);
}

/* Runs two steps of decoding for several sequences, so that the second has states from a step before. */
static void check_decoding(struct harness *h)
{
    struct scan_shape shape = small_or_large(h, aligned);
    size_t floats = convolution_state_floats(shape) + scan_state_floats(shape);
    int count = h->large ? CEIL_DIV(h->large, 64) : 3;
    struct segment *segments = harness_host(h, (size_t)count, sizeof *segments);
    for (int i = 0; i < count; i++)
        segments[i] = (struct segment){i, 1, 1, -1, .state = harness_zeros(h, floats)};
    struct convolution convolution = make_convolution(h, SCAN_DELTA, shape, (struct forest){segments, count});
    struct scan rule = make_scan(h, SCAN_DELTA, shape, (struct forest){segments, count});
    rule.deltas = (struct tensor){0};
    rule.states.offset = convolution_state_floats(shape);
    while (harness_repeat(h, 4.0 * count * (double)(floats * sizeof(float)))) {
        for (int step = 0; step < 2; step++) {
            h->device->recurrence.convolve(h->device, &convolution);
            h->device->recurrence.scan(h->device, &rule);
        }
    }
    harness_record(h, convolution.y, ACTIVATIONS);
    harness_record(h, rule.out, ACTIVATIONS);
}

/* The epsilon is large and no head's decay is negligible, so that a small mistake in the use of either shows. */
static void check_recurrence_edges(struct harness *h)
{
    const struct forest forest = short_trees;
    static const float rates[] = {-3, -1, 0};
    struct convolution convolution = make_convolution(h, SCAN_DELTA, awkward, forest);
    convolution.epsilon = 0.01F;
    run_convolution(h, convolution, forest, NULL);
    struct scan rule = make_scan(h, SCAN_DELTA, awkward, forest);
    rule.rates = harness_upload(h, rates, 1, sizeof rates);
    run_scan(h, &rule, forest);
    convolution.x = padded_activations(h, forest, convolution.x.width); /* the backward pass has overwritten it */
    h->device->recurrence.convolve(h->device, &convolution);
    piecewise_compare_steps(h, &convolution, &rule, (int[]){2, 1, 1, 5, 3, 0}, 2);
}

static void run_in_chunks(struct harness *h, enum scan_rule rule, struct scan_shape shape, struct forest forest,
                          int chunk_rows)
{
    forest.chunk_rows = chunk_rows;
    run_convolution(h, make_convolution(h, rule, shape, forest), forest, NULL);
    struct scan op = make_scan(h, rule, shape, forest);
    run_scan(h, &op, forest);
}

/* With 46 rows, a range of the bushy forest has a cut at each end and a child as well, and two ranges of one chunk
 * follow the same cut. With 2, a chunk is shorter than the convolution, and a cut is followed in three chunks. */
static void check_delta_rule_chunks(struct harness *h)
{
    run_in_chunks(h, SCAN_DELTA, awkward_and_wide, bushy, 46);
    run_in_chunks(h, SCAN_DELTA, awkward, short_trees, 2);
}

static void check_mamba_chunks(struct harness *h)
{
    run_in_chunks(h, SCAN_MAMBA, awkward, bushy, 46);
}

static void check_chunks_aligned(struct harness *h)
{
    run_in_chunks(h, SCAN_DELTA, aligned, long_tree, 120);
}

static void check_small_chunks(struct harness *h)
{
    static const int sizes[] = {1, 3, 7, 13};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        run_in_chunks(h, (i + h->seed) % 2 ? SCAN_MAMBA : SCAN_DELTA, awkward, short_trees, sizes[i]);
}

const struct check recurrence_checks[] = {
    {"convolution", check_convolution, ALL_SHAPES, "B"},
    {"convolution-aligned", check_convolution_aligned},
    {"delta-rule", check_delta_rule, ALL_SHAPES, "FLOP"},
    {"delta-rule-wide", check_delta_rule_wide},
    {"delta-rule-decays", check_delta_rule_decays},
    {"delta-rule-aligned", check_delta_rule_aligned},
    {"delta-decode-aligned", check_decoding, ALL_SHAPES, "B"},
    {"mamba-scan", check_mamba_scan, ALL_SHAPES, "FLOP"},
    {"mamba-decays", check_mamba_decays},
    {"mamba-aligned", check_mamba_aligned},
    {"delta-rule-chunks", check_delta_rule_chunks},
    {"delta-chunks-aligned", check_chunks_aligned},
    {"mamba-chunks", check_mamba_chunks},
    {"recurrence-small-chunks", check_small_chunks, UNIT_TESTS_ONLY},
    {"recurrence-edges", check_recurrence_edges, UNIT_TESTS_ONLY},
    {0},
};
