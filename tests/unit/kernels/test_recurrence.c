#include "tests/unit/kernels/tensors.h"

#include <math.h>

#define ROWS ((size_t)24)
#define CHANNELS ((size_t)19)
#define VALUE_SIZE ((size_t)21)
#define KEY_SIZE ((size_t)18)

/* A tree that forks twice after row 5 and again a row later, and a second tree. */
static const struct stretch stretches[] = {{0, 6, -1, 0},  {6, 1, 0, 1},   {7, 5, 1, -1},  {12, 2, 1, -1},
                                           {14, 4, 0, -1}, {18, 1, 0, -1}, {19, 5, -1, -1}};
static const int trees[] = {0, 6, 7};
/* The same, as the row before each. */
static const int before[ROWS] = {-1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 6, 12, 5, 14, 15, 16, 5, -1, 19, 20, 21, 22};

static struct recurrence make_recurrence(size_t slot_floats)
{
    return (struct recurrence){stretches, trees, 2, ROWS, random_floats(2 * slot_floats), 2, slot_floats};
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
}

static void check_convolution(struct device *device)
{
    size_t count = ROWS * CHANNELS;
    struct convolution op = {make_recurrence((CONVOLUTION_TAPS - 1) * CHANNELS), CHANNELS,
                             random_floats(CONVOLUTION_TAPS * CHANNELS), random_floats(count)};
    float *x = random_floats(count), *y = random_floats(count), *dy = random_floats(count), *dx = random_floats(count);
    struct convolved e = {op.weights, as_doubles(x, count)};
    struct formula formula = {convolve, &e, count};

    device->convolve(device, &op, x, y);
    assert_close(y, formula_value(&formula), count);
    device->convolve_backward(device, &op, dy, dx);
    assert_gradient(&formula, dy, e.x, dx, count);
}

TEST(a_convolution_over_a_forest_and_its_gradient_follow_the_formula)
{
    on_every_device(check_convolution);
}

struct remembered {
    const struct delta_rule *op;
    double *q, *k, *v, *a, *b;
};

/* One column of one head's state, from the row before to this one. Returns the output. */
static double remember(const struct remembered *e, size_t row, size_t head, size_t column,
                       double states[ROWS][KEY_SIZE])
{
    static const double nothing[KEY_SIZE];
    const struct head_shape *heads = &e->op->heads;
    const double *old = before[row] < 0 ? nothing : states[before[row]];
    size_t index = row * heads->queries + head,
           key = (row * heads->keys + (heads->group_offset + head) / heads->group) * KEY_SIZE;
    double decay = exp(-exp((double)e->op->rates[head]) * log1p(exp(e->a[index] + e->op->biases[head])));

    double surprise = e->v[index * VALUE_SIZE + column], out = 0;
    for (size_t i = 0; i < KEY_SIZE; i++)
        surprise -= decay * old[i] * e->k[key + i] / sqrt(KEY_SIZE);
    for (size_t i = 0; i < KEY_SIZE; i++) {
        states[row][i] = decay * old[i] + logistic(e->b[index]) * e->k[key + i] / sqrt(KEY_SIZE) * surprise;
        out += states[row][i] * e->q[key + i] / KEY_SIZE;
    }
    return out;
}

static void apply_delta_rule(const void *context, double *out)
{
    const struct remembered *e = context;
    size_t heads = e->op->heads.queries;
    double states[ROWS][KEY_SIZE] = {0};
    for (size_t head = 0; head < heads; head++)
        for (size_t column = 0; column < VALUE_SIZE; column++)
            for (size_t row = 0; row < ROWS; row++)
                out[(row * heads + head) * VALUE_SIZE + column] = remember(e, row, head, column, states);
}

static void check_delta_rule(struct device *device)
{
    struct head_shape heads = {3, 2, KEY_SIZE, 3, 2}; /* it starts inside a group, as a rank's slice may */
    size_t gates = ROWS * heads.queries, keys = ROWS * heads.keys * KEY_SIZE, values = gates * VALUE_SIZE;
    struct delta_rule op = {
        .recurrence = make_recurrence(delta_state_floats(&heads, VALUE_SIZE)),
        .heads = heads,
        .value_size = VALUE_SIZE,
        .rates = (float[]){-3, -1, 0}, /* from a long memory to a short one */
        .biases = random_floats(heads.queries),
        .q = random_floats(keys),
        .k = random_floats(keys),
        .v = random_floats(values),
        .a = random_floats(gates),
        .b = random_floats(gates),
        .out = random_floats(values),
        .surprises = random_floats(values),
        .decays = random_floats(gates),
        .strengths = random_floats(gates),
    };
    struct remembered e = {&op,
                           as_doubles(op.q, keys),
                           as_doubles(op.k, keys),
                           as_doubles(op.v, values),
                           as_doubles(op.a, gates),
                           as_doubles(op.b, gates)};
    struct formula formula = {apply_delta_rule, &e, values};
    device->delta_rule(device, &op);
    assert_close(op.out, formula_value(&formula), values);

    struct delta_gradients d = {
        .out = random_floats(values),
        .q = random_floats(keys),
        .k = random_floats(keys),
        .v = random_floats(values),
        .a = random_floats(gates),
        .b = random_floats(gates),
        .head_q = random_floats(gates * KEY_SIZE),
        .head_k = random_floats(gates * KEY_SIZE),
    };
    device->delta_rule_backward(device, &op, &d);
    assert_gradient(&formula, d.out, e.q, d.q, keys);
    assert_gradient(&formula, d.out, e.k, d.k, keys);
    assert_gradient(&formula, d.out, e.v, d.v, values);
    assert_gradient(&formula, d.out, e.a, d.a, gates);
    assert_gradient(&formula, d.out, e.b, d.b, gates);
}

TEST(the_delta_rule_over_a_forest_and_its_gradients_follow_the_formula)
{
    on_every_device(check_delta_rule);
}

SUITE(recurrence, CASE(a_convolution_over_a_forest_and_its_gradient_follow_the_formula),
      CASE(the_delta_rule_over_a_forest_and_its_gradients_follow_the_formula))
