#include "tests/unit/kernels/tensors.h"

#include <math.h>

#define ROWS ((size_t)5)

static const size_t widths[] = {2, 16, 38, 4100};

/* Two inputs, as the device has them and as the formulas do. */
struct example {
    size_t width, count;
    float *a, *b, *out, *dout;
    double *plain_a, *plain_b;
};

static struct example make_example(size_t width)
{
    size_t count = ROWS * width;
    struct example e = {
        width, count, random_floats(count), random_floats(count), random_floats(count), random_floats(count)};
    for (size_t i = 0; i < count; i++)
        e.a[i] *= 8;
    e.plain_a = as_doubles(e.a, count);
    e.plain_b = as_doubles(e.b, count);
    return e;
}

static void normalize(const void *context, double *out)
{
    const struct example *e = context;
    for (const double *x = e->plain_a; x < e->plain_a + e->count; x += e->width) {
        double squares = 0;
        for (size_t i = 0; i < e->width; i++)
            squares += x[i] * x[i];
        for (size_t i = 0; i < e->width; i++)
            *out++ = e->plain_b[i] * x[i] / sqrt(squares / (double)e->width + 0.5);
    }
}

static struct tensor rows_of(const struct example *e, float *values)
{
    return (struct tensor){values, DTYPE_F32, ROWS, (int)e->width, e->width};
}

/* The stream is a sum of two halves, and the gradient is added to what was there. */
static void check_norm(struct device *device)
{
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        struct example e = make_example(widths[i]);
        struct formula formula = {normalize, &e, e.count};
        float *dy = memcpy(random_floats(e.count), e.dout, e.count * sizeof *dy), *dx = random_floats(e.count);
        const double *before = as_doubles(dx, e.count);
        for (size_t k = 0; k < e.count; k++)
            e.a[k] /= 2;
        struct tensor x = rows_of(&e, e.a);
        struct norm op = {x, x, x, rows_of(&e, e.out), .weight = e.b, .epsilon = 0.5F};
        device->rows.norm(device, &op);
        assert_close(e.a, e.plain_a, e.count);
        assert_close(e.out, formula_value(&formula), e.count);

        op.branch = op.sum = (struct tensor){0};
        device->rows.norm_backward(device, &op, rows_of(&e, dy), rows_of(&e, dx), rows_of(&e, dx));
        for (size_t k = 0; k < e.count; k++)
            dx[k] = (float)(dx[k] - before[k]);
        assert_gradient(&formula, e.dout, e.plain_a, dx, e.count);
    }
}

static void check_chosen_rows(struct device *device)
{
    struct example e = make_example(38);
    const double *expected = formula_value(&(struct formula){normalize, &e, e.count});
    struct norm op = {rows_of(&e, e.a), .y = tensor_rows(rows_of(&e, e.out), 0, 2), (int32_t[]){3, 1}, e.b, 0.5F};
    device->rows.norm(device, &op);
    assert_close(e.out, expected + 3 * e.width, e.width);
    assert_close(e.out + e.width, expected + e.width, e.width);
}

static void check_adamw(struct device *device)
{
    struct example e = make_example(4101);
    double *expected = unit_new(e.count, sizeof *expected), squares = 0;
    for (size_t i = 0; i < e.count; i++) {
        e.dout[i] = fabsf(e.dout[i]);
        double g = 0.5 * e.b[i], first = 0.9 * e.out[i] + 0.1 * g, second = 0.8 * e.dout[i] + 0.2 * g * g;
        expected[i] = 0.99 * e.a[i] - 3 * first / (sqrt(second) / 0.7 + 0.25);
        squares += e.plain_b[i] * e.plain_b[i];
    }
    assert_close(&(float){(float)device->rows.sum_of_squares(device, e.b, e.count)}, &squares, 1);
    device->rows.adamw(
        device, &(struct adamw){e.a, e.b, e.out, e.dout, e.count, 0.5F, 0.9F, 0.8F, 0.1F, 0.2F, 0.25F, 0.99F, 3, 0.7F});
    assert_close(e.a, expected, e.count);
    assert_true(device->rows.sum_of_squares(device, e.b, e.count) == 0);
}

TEST(the_norm_and_its_gradient_follow_the_formula)
{
    on_every_device(check_norm);
}

TEST(a_norm_takes_the_rows_that_it_is_given)
{
    on_every_device(check_chosen_rows);
}

TEST(adamw_follows_the_formula_and_clears_the_gradient)
{
    on_every_device(check_adamw);
}

SUITE(rows, CASE(the_norm_and_its_gradient_follow_the_formula), CASE(a_norm_takes_the_rows_that_it_is_given),
      CASE(adamw_follows_the_formula_and_clears_the_gradient))
