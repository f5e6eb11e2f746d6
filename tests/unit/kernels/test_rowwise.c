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

static void check_norm(struct device *device)
{
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        struct example e = make_example(widths[i]);
        struct formula formula = {normalize, &e, e.count};
        struct norm op = {e.a, e.b, ROWS, (int)e.width, 0.5F};
        device->norm(device, &op, e.out);
        assert_close(e.out, formula_value(&formula), e.count);
        device->norm_backward(device, &op, e.dout, e.out);
        assert_gradient(&formula, e.dout, e.plain_a, e.out, e.count);
    }
}

static void swiglu(const void *context, double *out)
{
    const struct example *e = context;
    for (size_t i = 0; i < e->count; i++)
        out[i] = e->plain_a[i] * logistic(e->plain_a[i]) * e->plain_b[i];
}

static void check_swiglu(struct device *device)
{
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        struct example e = make_example(widths[i]);
        struct formula formula = {swiglu, &e, e.count};
        device->swiglu(device, e.a, e.b, e.count, e.out);
        assert_close(e.out, formula_value(&formula), e.count);
        device->swiglu_backward(device, e.a, e.b, e.dout, e.count);
        assert_gradient(&formula, e.dout, e.plain_a, e.a, e.count);
        assert_gradient(&formula, e.dout, e.plain_b, e.b, e.count);
    }
}

/* The first of b are the gates. */
static void scale_rows(const void *context, double *out)
{
    const struct example *e = context;
    for (size_t i = 0; i < e->count; i++)
        out[i] = e->plain_a[i] * e->plain_b[i / e->width];
}

static void open_rows(const void *context, double *out)
{
    const struct example *e = context;
    for (size_t i = 0; i < e->count; i++)
        out[i] = e->plain_a[i] * logistic(e->plain_b[i / e->width]);
}

static void check_gate(struct device *device)
{
    for (size_t i = 0; i < 4; i++) {
        struct example e = make_example(i < 2 ? 1 : 38);
        struct gate op = {e.a, e.b, ROWS, (int)e.width, .sigmoid = i % 2};
        struct formula formula = {op.sigmoid ? open_rows : scale_rows, &e, e.count};
        device->gate(device, &op, e.out);
        assert_close(e.out, formula_value(&formula), e.count);

        float *dgates = random_floats(ROWS);
        device->copy(device, e.out, e.dout, e.count * sizeof *e.out);
        device->gate_backward(device, &op, e.out, dgates);
        assert_gradient(&formula, e.dout, e.plain_a, e.out, e.count);
        assert_gradient(&formula, e.dout, e.plain_b, dgates, ROWS);
    }
}

/* Row r is at position r, and b holds the frequencies. */
static void rotate(const void *context, double *out)
{
    const struct example *e = context;
    size_t half = e->width / 2;
    for (size_t row = 0; row < ROWS; row++, out += e->width) {
        const double *x = e->plain_a + row * e->width;
        for (size_t i = 0; i < half; i++) {
            double angle = (double)row * e->plain_b[i];
            out[i] = x[i] * cos(angle) - x[half + i] * sin(angle);
            out[half + i] = x[half + i] * cos(angle) + x[i] * sin(angle);
        }
    }
}

static void check_rope(struct device *device)
{
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        struct example e = make_example(widths[i]);
        device->rope_angles(device, (int32_t[]){0, 1, 2, 3, 4}, ROWS, e.b, (int)e.width, e.out);
        struct rope op = {e.a, ROWS, 1, (int)e.width, (int)e.width, e.out};
        device->rope(device, &op, false);
        assert_close(e.a, formula_value(&(struct formula){rotate, &e, e.count}), e.count);
        device->rope(device, &op, true);
        assert_close(e.a, e.plain_a, e.count);
    }
}

/* The logprob of each row's last column. */
static void score(const void *context, double *out)
{
    const struct example *e = context;
    for (const double *x = e->plain_a; x < e->plain_a + e->count; x += e->width) {
        double sum = 0;
        for (size_t i = 0; i < e->width; i++)
            sum += exp(x[i]);
        *out++ = x[e->width - 1] - log(sum);
    }
}

static void check_softmax(struct device *device)
{
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        struct example e = make_example(widths[i]);
        struct formula formula = {score, &e, ROWS};
        struct cell cells[ROWS];
        struct slope slopes[ROWS];
        struct logits logits = {
            e.a, ROWS, (int)e.width, cells, ROWS, 0, 1, random_floats(3 * ROWS), random_floats(ROWS), e.out};
        for (size_t row = 0; row < ROWS; row++) {
            cells[row] = (struct cell){(int)row, (int)e.width - 1};
            slopes[row] = (struct slope){.constant = e.dout[row]};
        }
        device->softmax(device, &logits);
        device->logprobs(device, &logits);
        assert_close(e.out, formula_value(&formula), ROWS);
        device->softmax_backward(device, &logits, slopes);
        assert_gradient(&formula, e.dout, e.plain_a, e.a, e.count);
    }
}

static void check_draws(struct device *device)
{
    static const struct {
        struct draw draw;
        int32_t column;
    } cases[] = {
        {{1, 0, 1, 0.09}, 0},    {{1, 0, 1, 0.11}, 1},    {{1, 0, 1, 0.69}, 2}, {{1, 0, 1, 0.999}, 3},
        {{0, 0, 1, 0.9}, 1},     {{1, 2, 1, 0.56}, 1},    {{1, 2, 1, 0.58}, 3}, {{1, 0, 0.75F, 0.5}, 2},
        {{0.5F, 0, 1, 0.55}, 1}, {{1e-8F, 0, 1, 0.9}, 1},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        float values[] = {logf(0.1F), logf(0.4F), logf(0.2F), logf(0.3F)};
        int32_t column;
        device->draw(device, &(struct logits){values, 1, 4}, &cases[i].draw, random_floats(4), &column);
        assert_int_equal(column, cases[i].column);
    }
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
    assert_close(&(float){(float)device->sum_of_squares(device, e.b, e.count)}, &squares, 1);
    device->adamw(
        device, &(struct adamw){e.a, e.b, e.out, e.dout, e.count, 0.5F, 0.9F, 0.8F, 0.1F, 0.2F, 0.25F, 0.99F, 3, 0.7F});
    assert_close(e.a, expected, e.count);
    assert_true(device->sum_of_squares(device, e.b, e.count) == 0);
}

TEST(the_norm_and_its_gradient_follow_the_formula)
{
    on_every_device(check_norm);
}

TEST(swiglu_and_its_gradients_follow_the_formula)
{
    on_every_device(check_swiglu);
}

TEST(a_gate_and_its_gradients_follow_the_formula)
{
    on_every_device(check_gate);
}

TEST(rope_turns_pairs_and_turns_them_back)
{
    on_every_device(check_rope);
}

TEST(logprobs_and_their_gradient_follow_the_formula)
{
    on_every_device(check_softmax);
}

TEST(a_draw_takes_the_column_that_its_number_falls_in)
{
    on_every_device(check_draws);
}

TEST(adamw_follows_the_formula_and_clears_the_gradient)
{
    on_every_device(check_adamw);
}

SUITE(rowwise, CASE(the_norm_and_its_gradient_follow_the_formula), CASE(swiglu_and_its_gradients_follow_the_formula),
      CASE(a_gate_and_its_gradients_follow_the_formula), CASE(rope_turns_pairs_and_turns_them_back),
      CASE(logprobs_and_their_gradient_follow_the_formula), CASE(a_draw_takes_the_column_that_its_number_falls_in),
      CASE(adamw_follows_the_formula_and_clears_the_gradient))
