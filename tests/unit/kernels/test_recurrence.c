#include "model/pass/scan_ranges.h"
#include "tests/unit/kernels/tensors.h"

#include <math.h>

#define ROWS ((size_t)24)
#define HEADS ((size_t)3)
#define KEY_HEADS ((size_t)2)
#define KEY_SIZE ((size_t)18)
#define VALUE_SIZE ((size_t)21)
#define KEYS (KEY_HEADS * KEY_SIZE)
#define VALUES (HEADS * VALUE_SIZE)
#define CHANNELS (2 * KEYS + VALUES)
#define EPSILON 0.01F

/* It starts inside a group, as a rank's slice may. */
static const struct delta_shape shape = {{HEADS, KEY_HEADS, KEY_SIZE, 3, 2}, VALUE_SIZE};

/* A tree that forks twice after row 5 and again a row later, and a second tree. */
static const struct segment forest[] = {{0, 12, 0, -1}, {12, 2, 7, 0}, {14, 4, 6, 0}, {18, 1, 6, 0}, {19, 5, 0, -1}};
/* The same, as the row before each. */
static const int before[ROWS] = {-1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 6, 12, 5, 14, 15, 16, 5, -1, 19, 20, 21, 22};

static void *random_bytes(size_t size)
{
    return random_floats(size / sizeof(float) + 1);
}

static struct recurrence describe(const struct segment *segments, int count, int padding)
{
    struct batch batch = {segments[count - 1].first_row + segments[count - 1].rows, count, segments,
                          .paged = segments[0].state != NULL};
    struct batch_description description = {batch.rows + padding, count + padding};
    struct list_writer lists = {0};
    struct recurrence counted = scan_ranges_describe(&batch, &description, &lists);
    char *memory = random_bytes(lists.host.used);
    lists = (struct list_writer){{memory}, memory};
    struct recurrence listed = scan_ranges_describe(&batch, &description, &lists);
    assert_int_equal(counted.chunk_count, listed.chunk_count);
    assert_int_equal(counted.slot_count, listed.slot_count);
    return listed;
}

/* With a gap after each row, as a view of some columns has. */
static struct tensor random_rows(size_t width)
{
    return (struct tensor){random_floats(ROWS * (width + 3)), DTYPE_F32, ROWS, (int)width, width + 3};
}

static float *without_gaps(struct tensor tensor)
{
    size_t width = (size_t)tensor.width;
    float *values = random_floats(ROWS * width);
    for (size_t row = 0; row < ROWS; row++)
        memcpy(values + row * width, tensor_floats(tensor, row), width * sizeof *values);
    return values;
}

static double *doubles_of(struct tensor tensor)
{
    return as_doubles(without_gaps(tensor), ROWS * (size_t)tensor.width);
}

static void scale_to_unit_rms(double *x, size_t size)
{
    double squares = 0;
    for (size_t i = 0; i < size; i++)
        squares += x[i] * x[i];
    for (size_t i = 0; i < size; i++)
        x[i] /= sqrt(squares / (double)size + EPSILON);
}

TEST(segments_are_cut_where_children_branch_off_and_into_chunks_from_there)
{
    static const struct segment segments[] = {{0, 200, 0, -1}, {200, 3, 200, 0}, {203, 70, 10, 0}, {273, 1, 12, 2}};
    static const struct scan_range expected[] = {{0, 10, -1, 3, -1, 0, -1, 0},   {10, 190, 0, 2, -1, 1, 0, 1},
                                                 {200, 3, 1, -1, -1, -1, 1, 4},  {203, 2, 0, 5, 1, 2, 2, 5},
                                                 {205, 68, 3, -1, -1, -1, 3, 6}, {273, 1, 3, -1, 4, -1, 4, 8},
                                                 {274, 0, -1, -1, -1, -1, -1, 9}};
    struct recurrence recurrence = describe(segments, COUNT_OF(segments), 1);
    assert_int_equal(recurrence.range_count, COUNT_OF(expected));
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_memory_equal(&recurrence.ranges[i], &expected[i], offsetof(struct scan_range, states));
    assert_int_equal(recurrence.tree_count, 2);
    assert_memory_equal(recurrence.tree_starts, ((int[]){0, 6, 7}), 3 * sizeof(int));
    assert_int_equal(recurrence.chunk_count, 10);
    assert_memory_equal(&recurrence.chunks[3], (&(struct scan_chunk){138, 62, 1}), sizeof(struct scan_chunk));
    assert_int_equal(recurrence.chunks[9].rows, 0);
}

struct convolved {
    const float *weights;
    double *x;
};

static void convolve(const void *context, double *y)
{
    const struct convolved *e = context;
    for (size_t i = 0; i < ROWS * CHANNELS; i++) {
        size_t channel = i % CHANNELS;
        double sum = 0;
        for (int tap = CONVOLUTION_TAPS - 1, row = (int)(i / CHANNELS); tap >= 0 && row >= 0; tap--, row = before[row])
            sum += e->weights[channel * CONVOLUTION_TAPS + tap] * e->x[row * CHANNELS + channel];
        y[i] = sum * logistic(sum);
    }
    for (size_t row = 0; row < ROWS; row++)
        for (size_t first = 0; first < 2 * KEYS; first += KEY_SIZE)
            scale_to_unit_rms(y + row * CHANNELS + first, KEY_SIZE);
}

static struct convolution make_convolution(struct device *device)
{
    const float *weights = random_floats(CONVOLUTION_TAPS * CHANNELS);
    struct convolution op = {
        .recurrence = describe(forest, COUNT_OF(forest), 0),
        .shape = shape,
        .weights = {weights, weights + CONVOLUTION_TAPS * KEYS, weights + 2 * KEYS * CONVOLUTION_TAPS},
        .epsilon = EPSILON,
        .x = random_rows(CHANNELS),
        .y = random_rows(CHANNELS),
    };
    op.workspace = random_bytes(device->recurrence.convolution_workspace(device, &op, true));
    return op;
}

static void check_convolution(struct device *device)
{
    struct convolution op = make_convolution(device);
    struct convolved e = {op.weights[0], doubles_of(op.x)};
    struct formula formula = {convolve, &e, ROWS * CHANNELS};
    device->recurrence.convolve(device, &op);
    assert_close(without_gaps(op.y), formula_value(&formula), formula.outputs);

    struct tensor dy = random_rows(CHANNELS);
    const float *given = without_gaps(dy);
    device->recurrence.convolve_backward(device, &op, dy);
    assert_gradient(&formula, given, e.x, without_gaps(op.x), formula.outputs);
}

TEST(a_convolution_over_a_forest_and_its_gradient_follow_the_formula)
{
    on_every_device(check_convolution);
}

struct delta_inputs {
    const struct delta_rule *op;
    double *q, *k, *v, *a, *b;
};

/* One column of one head's state, from the row before to this one. Returns the output. */
static double delta_step(const struct delta_inputs *e, size_t row, size_t head, size_t column,
                         double states[ROWS][KEY_SIZE])
{
    static const double nothing[KEY_SIZE];
    const double *old = before[row] < 0 ? nothing : states[before[row]];
    size_t index = row * HEADS + head,
           key = row * KEYS + (shape.heads.group_offset + head) / shape.heads.group * KEY_SIZE;
    double decay = exp(-exp((double)e->op->rates[head]) * log1p(exp(e->a[index] + e->op->biases[head])));

    double delta = e->v[index * VALUE_SIZE + column], out = 0;
    for (size_t i = 0; i < KEY_SIZE; i++)
        delta -= decay * old[i] * e->k[key + i] / sqrt(KEY_SIZE);
    for (size_t i = 0; i < KEY_SIZE; i++) {
        states[row][i] = decay * old[i] + logistic(e->b[index]) * e->k[key + i] / sqrt(KEY_SIZE) * delta;
        out += states[row][i] * e->q[key + i] / KEY_SIZE;
    }
    return out;
}

static void apply_delta_rule(const void *context, double *out)
{
    double states[ROWS][KEY_SIZE] = {0};
    for (size_t head = 0; head < HEADS; head++)
        for (size_t column = 0; column < VALUE_SIZE; column++)
            for (size_t row = 0; row < ROWS; row++)
                out[row * VALUES + head * VALUE_SIZE + column] = delta_step(context, row, head, column, states);
}

static struct delta_rule make_delta_rule(struct device *device)
{
    static const float rates[HEADS] = {-3, -1, 0}; /* from a long memory to a short one */
    struct delta_rule op = {
        .recurrence = describe(forest, COUNT_OF(forest), 0),
        .shape = shape,
        .rates = rates,
        .biases = random_floats(HEADS),
        .q = random_rows(KEYS),
        .k = random_rows(KEYS),
        .v = random_rows(VALUES),
        .a = random_rows(HEADS),
        .b = random_rows(HEADS),
        .out = random_rows(VALUES),
        .deltas = random_rows(VALUES),
    };
    op.workspace = random_bytes(device->recurrence.delta_workspace(device, &op, true));
    return op;
}

static void check_delta_rule(struct device *device)
{
    struct delta_rule op = make_delta_rule(device);
    struct delta_inputs e = {
        &op, doubles_of(op.q), doubles_of(op.k), doubles_of(op.v), doubles_of(op.a), doubles_of(op.b)};
    struct formula formula = {apply_delta_rule, &e, ROWS * VALUES};
    device->recurrence.delta_rule(device, &op);
    assert_close(without_gaps(op.out), formula_value(&formula), formula.outputs);

    struct delta_gradients d = {
        .out = random_rows(VALUES),
        .q = random_rows(KEYS),
        .k = random_rows(KEYS),
        .v = random_rows(VALUES),
        .a = random_rows(HEADS),
        .b = random_rows(HEADS),
    };
    const float *dout = without_gaps(d.out);
    device->recurrence.delta_rule_backward(device, &op, &d);
    assert_gradient(&formula, dout, e.q, without_gaps(d.q), ROWS * KEYS);
    assert_gradient(&formula, dout, e.k, without_gaps(d.k), ROWS * KEYS);
    assert_gradient(&formula, dout, e.v, without_gaps(d.v), ROWS * VALUES);
    assert_gradient(&formula, dout, e.a, without_gaps(d.a), ROWS * HEADS);
    assert_gradient(&formula, dout, e.b, without_gaps(d.b), ROWS * HEADS);
}

TEST(the_delta_rule_over_a_forest_and_its_gradients_follow_the_formula)
{
    on_every_device(check_delta_rule);
}

/* The states begin with garbage, which the first step must ignore. */
static void check_steps(struct device *device)
{
    static const int steps[] = {2, 1, 1, 5, 3};
    struct convolution convolution = make_convolution(device);
    struct delta_rule rule = make_delta_rule(device);
    device->recurrence.convolve(device, &convolution);
    device->recurrence.delta_rule(device, &rule);
    const float *y = without_gaps(convolution.y), *out = without_gaps(rule.out);

    convolution.y = random_rows(CHANNELS);
    convolution.state_offset = 16;
    rule.out = random_rows(VALUES);
    rule.deltas = (struct tensor){0};
    rule.state_offset = convolution.state_offset + convolution_state_floats(shape);
    struct segment segment = {.parent = -1, .state = random_floats(rule.state_offset + delta_state_floats(shape))};
    for (size_t i = 0; i < COUNT_OF(steps); segment.first_row = segment.position += steps[i++]) {
        segment.rows = steps[i];
        convolution.recurrence = rule.recurrence = describe(&segment, 1, 2);
        device->recurrence.convolve(device, &convolution);
        device->recurrence.delta_rule(device, &rule);
    }
    assert_memory_equal(without_gaps(convolution.y), y, (size_t)forest[0].rows * CHANNELS * sizeof *y);
    assert_memory_equal(without_gaps(rule.out), out, (size_t)forest[0].rows * VALUES * sizeof *out);
}

TEST(a_sequence_that_goes_through_its_states_in_steps_gets_the_bits_of_one_pass)
{
    on_every_device(check_steps);
}

struct gated {
    const float *weight;
    double *x, *z;
};

static void apply_gated_norm(const void *context, double *y)
{
    const struct gated *e = context;
    memcpy(y, e->x, ROWS * VALUES * sizeof *y);
    for (size_t first = 0; first < ROWS * VALUES; first += VALUE_SIZE)
        scale_to_unit_rms(y + first, VALUE_SIZE);
    for (size_t i = 0; i < ROWS * VALUES; i++)
        y[i] *= e->weight[i % VALUE_SIZE] * e->z[i] * logistic(e->z[i]);
}

static void check_gated_norm(struct device *device)
{
    struct gated_norm op = {
        .x = random_rows(VALUES),
        .z = random_rows(VALUES),
        .y = random_rows(VALUES),
        .size = VALUE_SIZE,
        .weight = random_floats(VALUE_SIZE),
        .epsilon = EPSILON,
    };
    struct gated e = {op.weight, doubles_of(op.x), doubles_of(op.z)};
    struct formula formula = {apply_gated_norm, &e, ROWS * VALUES};
    device->recurrence.gated_norm(device, &op);
    const float *y = without_gaps(op.y);
    assert_close(y, formula_value(&formula), formula.outputs);

    struct tensor dy = random_rows(VALUES);
    const float *given = without_gaps(dy);
    op.y = random_rows(VALUES);
    device->recurrence.gated_norm_backward(device, &op, dy);
    assert_memory_equal(without_gaps(op.y), y, formula.outputs * sizeof *y);
    assert_gradient(&formula, given, e.x, without_gaps(dy), formula.outputs);
    assert_gradient(&formula, given, e.z, without_gaps(op.z), formula.outputs);
}

TEST(a_gated_norm_and_its_gradients_follow_the_formula)
{
    on_every_device(check_gated_norm);
}

SUITE(recurrence, CASE(segments_are_cut_where_children_branch_off_and_into_chunks_from_there),
      CASE(a_convolution_over_a_forest_and_its_gradient_follow_the_formula),
      CASE(the_delta_rule_over_a_forest_and_its_gradients_follow_the_formula),
      CASE(a_sequence_that_goes_through_its_states_in_steps_gets_the_bits_of_one_pass),
      CASE(a_gated_norm_and_its_gradients_follow_the_formula))
