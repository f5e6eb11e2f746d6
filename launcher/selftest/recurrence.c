/* Checks of the operations of Gated DeltaNet. */
#include "launcher/selftest/trial.h"
#include "model/pass/scan_ranges.h"

#define EPSILON 1e-4F
#define STATE_OFFSET 16

/* These start inside a group, as a rank's slice may. */
static const struct delta_shape awkward = {{3, 2, 18, 3, 2}, 21}, awkward_and_wide = {{2, 2, 70, 2, 1}, 75};
static const struct delta_shape aligned = {{2, 1, 128, 2}, 128};

struct forest {
    const struct segment *segments;
    int count, padding;
};

/* A tree that forks twice in one place, again a row later, and at the end of a branch; and a second tree. */
static const struct segment bushy_segments[] = {{0, 90, 0, -1}, {90, 2, 71, 0}, {92, 1, 73, 1},
                                                {93, 5, 70, 0}, {98, 1, 70, 0}, {99, 7, 0, -1}};
static const struct forest bushy = {bushy_segments, COUNT_OF(bushy_segments), 2};

/* A root of a few chunks with one branch. */
static const struct segment long_segments[] = {{0, 200, 0, -1}, {200, 40, 64, 0}};
static const struct forest long_tree = {long_segments, COUNT_OF(long_segments)};

static int rows_of(const struct forest *forest)
{
    const struct segment *last = &forest->segments[forest->count - 1];
    return last->first_row + last->rows;
}

/* With large shapes, one long sequence takes the place of any forest. */
static struct forest forest_for(struct trial *trial, const struct forest *small)
{
    struct segment *single = trial_host(trial, 1, sizeof *single);
    *single = (struct segment){0, trial->large, 0, -1};
    return trial->large ? (struct forest){single, 1} : *small;
}

static struct delta_shape shape_for(const struct trial *trial, struct delta_shape small)
{
    int keys = CEIL_DIV(trial->large, 256);
    return trial->large ? (struct delta_shape){{2 * keys, keys, 128, 2}, 128} : small;
}

static struct recurrence describe(struct trial *trial, const struct forest *forest)
{
    struct batch batch = {rows_of(forest), forest->count, forest->segments, .paged = forest->segments[0].state != NULL};
    struct batch_description description = {batch.rows + forest->padding, forest->count + forest->padding};
    struct list_writer lists = {0};
    scan_ranges_describe(&batch, &description, &lists);
    size_t size = lists.host.used;
    lists = (struct list_writer){{trial_host(trial, size, 1)}, trial_workspace(trial, size)};
    struct recurrence recurrence = scan_ranges_describe(&batch, &description, &lists);
    trial->device->upload(trial->device, lists.device, lists.host.base, size);
    return recurrence;
}

/* Its rows of padding hold NaNs. */
static struct tensor padded_tensor(struct trial *trial, enum dtype dtype, const struct forest *forest, int width)
{
    struct tensor tensor = trial_tensor(trial, dtype, rows_of(forest) + forest->padding, width);
    struct tensor padding = tensor_rows(tensor, rows_of(forest), forest->padding);
    if (forest->padding > 0)
        trial->device->copy(trial->device, padding.data, trial_workspace(trial, tensor_extent(padding)),
                            tensor_extent(padding));
    return tensor;
}

static struct tensor activations(struct trial *trial, const struct forest *forest, int width)
{
    return padded_tensor(trial, trial->device->activations, forest, width);
}

static struct tensor duplicate(struct trial *trial, struct tensor tensor)
{
    void *data = trial_workspace(trial, tensor_extent(tensor));
    trial->device->copy(trial->device, data, tensor.data, tensor_extent(tensor));
    tensor.data = data;
    return tensor;
}

static void keep(struct trial *trial, const struct forest *forest, struct tensor tensor)
{
    trial_keep(trial, tensor_rows(tensor, 0, rows_of(forest)), ACTIVATIONS);
}

/* The first rows of a sequence as steps of prefill and decoding, which begin with NaNs in its state. */
static const int steps[] = {2, 1, 1, 66, 1, 3};
#define STEPPED_ROWS 74

static float *fresh_state(struct trial *trial, size_t floats)
{
    return trial_workspace(trial, (STATE_OFFSET + floats) * sizeof(float));
}

static struct recurrence describe_step(struct trial *trial, int position, int rows, float *state, int padding)
{
    struct segment segment = {0, rows, position, -1};
    segment.state = state;
    return describe(trial, &(struct forest){&segment, 1, padding});
}

/* Which last rows of a forest are one tree, and that tree as a batch of its own. */
static struct recurrence describe_last_tree(struct trial *trial, const struct forest *forest, int *first_row)
{
    int root = forest->count - 1;
    while (forest->segments[root].parent >= 0)
        root--;
    *first_row = forest->segments[root].first_row;
    struct forest alone = {NULL, forest->count - root};
    struct segment *segments = trial_host(trial, (size_t)alone.count, sizeof *segments);
    for (int i = 0; i < alone.count; i++) {
        segments[i] = forest->segments[root + i];
        segments[i].first_row -= *first_row;
        segments[i].parent -= i > 0 ? root : 0;
    }
    alone.segments = segments;
    return describe(trial, &alone);
}

static void convolve_in_steps(struct trial *trial, const struct convolution *whole, int padding)
{
    struct convolution op = *whole;
    struct tensor y = trial_activations(trial, STEPPED_ROWS, whole->y.width);
    float *state = fresh_state(trial, convolution_state_floats(op.shape));
    op.state_offset = STATE_OFFSET;
    for (int i = 0, position = 0; position < STEPPED_ROWS; position += steps[i++]) {
        op.recurrence = describe_step(trial, position, steps[i], state, padding);
        op.x = tensor_rows(whole->x, position, steps[i]);
        op.y = tensor_rows(y, position, steps[i]);
        trial->device->recurrence.convolve(trial->device, &op);
    }
    trial_same_bits(trial, y, tensor_rows(whole->y, 0, STEPPED_ROWS));
}

static struct convolution make_convolution(struct trial *trial, struct delta_shape shape, const struct forest *forest)
{
    struct convolution op = {describe(trial, forest), shape, .epsilon = EPSILON};
    size_t keys = (size_t)shape.heads.keys * (size_t)shape.heads.size, channels = (size_t)delta_channels(shape);
    for (int part = 0; part < 3; part++)
        op.weights[part] = trial_random(trial, CONVOLUTION_TAPS * (part < 2 ? keys : channels - 2 * keys));
    op.x = activations(trial, forest, (int)channels);
    op.y = activations(trial, forest, (int)channels);
    op.workspace = trial_workspace(trial, trial->device->recurrence.convolution_workspace(trial->device, &op, true));
    return op;
}

static void convolve(struct trial *trial, struct delta_shape shape, const struct forest *small, bool in_steps)
{
    struct device *device = trial->device;
    struct forest forest = forest_for(trial, small);
    struct convolution op = make_convolution(trial, shape_for(trial, shape), &forest);
    struct tensor dy = activations(trial, &forest, op.x.width);
    device->recurrence.convolve(device, &op);
    keep(trial, &forest, op.y);
    if (in_steps)
        convolve_in_steps(trial, &op, forest.padding);
    while (trial_repeats(trial, 5.0 * (double)tensor_bytes(op.x))) {
        device->recurrence.convolve(device, &op);
        device->recurrence.convolve_backward(device, &op, dy);
    }
    keep(trial, &forest, op.x);
}

static void check_convolution(struct trial *trial)
{
    convolve(trial, awkward, &bushy, true);
    if (!trial->large)
        convolve(trial, awkward_and_wide, &bushy, true);
}

static void check_aligned_convolution(struct trial *trial)
{
    if (!trial->large)
        convolve(trial, aligned, &long_tree, false);
}

/* The heads' memories range from thousands of rows to about one. */
static struct delta_rule make_delta_rule(struct trial *trial, struct delta_shape shape, const struct forest *forest)
{
    static const float some_rates[] = {-4, 0, -8};
    int heads = shape.heads.queries, keys = shape.heads.keys * shape.heads.size, values = heads * shape.value_size;
    float *rates = trial_host(trial, (size_t)heads, sizeof *rates);
    for (int head = 0; head < heads; head++)
        rates[head] = some_rates[head % COUNT_OF(some_rates)];
    struct delta_rule op = {describe(trial, forest), shape, trial_copy(trial, rates, (size_t)heads)};
    op.biases = trial_random(trial, (size_t)heads);
    op.q = activations(trial, forest, keys);
    op.k = activations(trial, forest, keys);
    op.v = activations(trial, forest, values);
    op.a = padded_tensor(trial, DTYPE_F32, forest, heads);
    op.b = padded_tensor(trial, DTYPE_F32, forest, heads);
    op.out = activations(trial, forest, values);
    op.deltas = activations(trial, forest, values);
    op.workspace = trial_workspace(trial, trial->device->recurrence.delta_workspace(trial->device, &op, true));
    return op;
}

static struct delta_gradients make_gradients(struct trial *trial, const struct delta_rule *op,
                                             const struct forest *forest)
{
    struct delta_gradients d = {activations(trial, forest, op->out.width)};
    d.q = activations(trial, forest, op->q.width);
    d.k = activations(trial, forest, op->k.width);
    d.v = activations(trial, forest, op->v.width);
    d.a = activations(trial, forest, op->a.width);
    d.b = activations(trial, forest, op->b.width);
    return d;
}

static struct delta_rule rows_of_rule(struct delta_rule op, int first, int count)
{
    struct tensor *tensors[] = {&op.q, &op.k, &op.v, &op.a, &op.b, &op.out, &op.deltas};
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        *tensors[i] = tensor_rows(*tensors[i], first, count);
    return op;
}

static void delta_rule_in_steps(struct trial *trial, const struct delta_rule *whole, int padding)
{
    struct delta_rule paged = *whole;
    float *state = fresh_state(trial, delta_state_floats(whole->shape));
    paged.out = trial_activations(trial, STEPPED_ROWS, whole->out.width);
    paged.deltas = (struct tensor){0};
    paged.state_offset = STATE_OFFSET;
    for (int i = 0, position = 0; position < STEPPED_ROWS; position += steps[i++]) {
        struct delta_rule op = rows_of_rule(paged, position, steps[i]);
        op.recurrence = describe_step(trial, position, steps[i], state, padding);
        trial->device->recurrence.delta_rule(trial->device, &op);
    }
    trial_same_bits(trial, paged.out, tensor_rows(whole->out, 0, STEPPED_ROWS));
}

/* The last tree must get the same gradients when it is alone. */
static void delta_gradients_alone(struct trial *trial, const struct forest *forest, const struct delta_rule *whole,
                                  struct delta_gradients d)
{
    int first;
    struct recurrence recurrence = describe_last_tree(trial, forest, &first);
    int rows = rows_of(forest) - first;
    struct delta_rule op = rows_of_rule(*whole, first, rows);
    struct tensor *gradients[] = {&d.q, &d.k, &d.v, &d.a, &d.b}, together[COUNT_OF(gradients)];
    for (size_t i = 0; i < COUNT_OF(gradients); i++) {
        together[i] = tensor_rows(*gradients[i], first, rows);
        *gradients[i] = trial_activations(trial, rows, together[i].width);
    }
    d.out = tensor_rows(d.out, first, rows);
    op.recurrence = recurrence;
    op.workspace = trial_workspace(trial, trial->device->recurrence.delta_workspace(trial->device, &op, true));
    trial->device->recurrence.delta_rule_backward(trial->device, &op, &d);
    for (size_t i = 0; i < COUNT_OF(gradients); i++)
        trial_same_bits(trial, *gradients[i], together[i]);
}

static struct delta_gradients run_delta_rule(struct trial *trial, const struct delta_rule *op,
                                             const struct forest *forest)
{
    struct delta_gradients d = make_gradients(trial, op, forest);
    while (trial_repeats(trial, 28.0 * op->v.rows * op->v.width * op->shape.heads.size)) {
        trial->device->recurrence.delta_rule(trial->device, op);
        trial->device->recurrence.delta_rule_backward(trial->device, op, &d);
    }
    const struct tensor results[] = {op->out, op->deltas, d.q, d.k, d.v, d.a, d.b};
    for (size_t i = 0; i < COUNT_OF(results); i++)
        keep(trial, forest, results[i]);
    return d;
}

static void check_delta_rule(struct trial *trial)
{
    struct forest forest = forest_for(trial, &bushy);
    struct delta_rule op = make_delta_rule(trial, shape_for(trial, awkward), &forest);
    struct delta_gradients d = run_delta_rule(trial, &op, &forest);
    delta_rule_in_steps(trial, &op, forest.padding);
    delta_gradients_alone(trial, &forest, &op, d);
}

static void check_wide_delta_rule(struct trial *trial)
{
    if (trial->large)
        return;
    struct delta_rule op = make_delta_rule(trial, awkward_and_wide, &bushy);
    run_delta_rule(trial, &op, &bushy);
}

static void check_aligned_delta_rule(struct trial *trial)
{
    if (trial->large)
        return;
    struct delta_rule op = make_delta_rule(trial, aligned, &long_tree);
    run_delta_rule(trial, &op, &long_tree);
}

/* One head forgets everything at every row. Another does so at every ninth, and forgets next to nothing between. */
static void check_extreme_decays(struct trial *trial)
{
    if (trial->large)
        return;
    struct delta_rule op = make_delta_rule(trial, awkward, &long_tree);
    float *a = trial_host(trial, tensor_extent(op.a), 1);
    for (size_t row = 0; row < (size_t)op.a.rows; row++) {
        a[row * op.a.stride] = 50;
        a[row * op.a.stride + 1] = row % 9 == 4 ? 1000 : -12;
        a[row * op.a.stride + 2] = trial_number(trial) - 2;
    }
    trial->device->upload(trial->device, op.a.data, a, tensor_extent(op.a));
    op.rates = trial_zeros(trial, (size_t)op.a.width);
    run_delta_rule(trial, &op, &long_tree);
}

/* A step of decoding for several sequences, which have states from a step before. */
static void check_decoding(struct trial *trial)
{
    struct device *device = trial->device;
    struct delta_shape shape = shape_for(trial, aligned);
    size_t floats = convolution_state_floats(shape) + delta_state_floats(shape);
    struct forest forest = {NULL, trial->large ? CEIL_DIV(trial->large, 64) : 3};
    struct segment *segments = trial_host(trial, (size_t)forest.count, sizeof *segments);
    for (int i = 0; i < forest.count; i++)
        segments[i] = (struct segment){i, 1, 1, -1, .state = trial_zeros(trial, floats)};
    forest.segments = segments;
    struct convolution convolution = make_convolution(trial, shape, &forest);
    struct delta_rule rule = make_delta_rule(trial, shape, &forest);
    rule.deltas = (struct tensor){0};
    rule.state_offset = convolution_state_floats(shape);
    while (trial_repeats(trial, 4.0 * forest.count * (double)(floats * sizeof(float)))) {
        for (int step = 0; step < 2; step++) {
            device->recurrence.convolve(device, &convolution);
            device->recurrence.delta_rule(device, &rule);
        }
    }
    keep(trial, &forest, convolution.y);
    keep(trial, &forest, rule.out);
}

static void gate(struct trial *trial, int rows, int heads, int size)
{
    struct device *device = trial->device;
    struct gated_norm op = {.size = size, .weight = trial_random(trial, (size_t)size), .epsilon = EPSILON};
    op.x = trial_activations(trial, rows, heads * size);
    op.z = trial_activations(trial, rows, heads * size);
    op.y = trial_activations(trial, rows, heads * size);
    struct tensor dy = trial_activations(trial, rows, heads * size);
    struct gated_norm last = {tensor_rows(op.x, rows - 1, 1),
                              tensor_rows(duplicate(trial, op.z), rows - 1, 1),
                              trial_activations(trial, 1, heads * size),
                              size,
                              op.weight,
                              EPSILON};
    device->recurrence.gated_norm(device, &op);
    device->recurrence.gated_norm(device, &last);
    trial_keep(trial, op.y, ACTIVATIONS);
    trial_same_bits(trial, last.y, tensor_rows(op.y, rows - 1, 1));

    struct tensor y = op.y;
    op.y = trial_activations(trial, rows, heads * size);
    while (trial_repeats(trial, 6.0 * (double)tensor_bytes(op.x)))
        device->recurrence.gated_norm_backward(device, &op, dy);
    if (!trial->large)
        trial_same_bits(trial, op.y, y);
    trial_keep(trial, op.z, ACTIVATIONS);
    trial_keep(trial, dy, ACTIVATIONS);
}

static void check_gated_norm(struct trial *trial)
{
    if (trial->large)
        gate(trial, trial->large, CEIL_DIV(trial->large, 128), 128);
    else
        gate(trial, 7, 3, 21);
}

static void check_aligned_gated_norm(struct trial *trial)
{
    if (!trial->large)
        gate(trial, 20, 4, 128);
}

const struct check recurrence_checks[] = {
    {"convolution", "B", check_convolution},
    {"convolution-aligned", NULL, check_aligned_convolution},
    {"delta-rule", "FLOP", check_delta_rule},
    {"delta-rule-wide", NULL, check_wide_delta_rule},
    {"delta-rule-decays", NULL, check_extreme_decays},
    {"delta-rule-aligned", NULL, check_aligned_delta_rule},
    {"delta-decode-aligned", "B", check_decoding},
    {"gated-norm", "B", check_gated_norm},
    {"gated-norm-aligned", NULL, check_aligned_gated_norm},
    {0},
};
