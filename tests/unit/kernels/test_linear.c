#include "tests/unit/kernels/tensors.h"

#include <string.h>

/* A projection whose later rows have an adapter. */
struct example {
    struct matrix weight;
    struct lora_span span;
    struct linear op;
    size_t rows, inputs, outputs, rank;
    double *plain_weight, *x, *a, *b;
};

static void make_weight(struct example *example, struct device *device, enum dtype dtype)
{
    size_t count = example->inputs * example->outputs;
    float *values = random_floats(count);
    uint16_t *halves = unit_new(count, sizeof *halves);
    for (size_t i = 0; i < count; i++)
        halves[i] = (uint16_t)((dtype == DTYPE_BF16 ? unit_between(0x3e00, 0x3f80) : unit_between(0x3000, 0x3c00)) |
                               unit_between(0, 1) << 15);
    struct matrix source = {dtype == DTYPE_F32 ? (void *)values : halves, dtype, (int)example->outputs,
                            (int)example->inputs};
    example->plain_weight = unit_new(count, sizeof(double));
    for (size_t i = 0; i < count; i++)
        example->plain_weight[i] = dtype_read(dtype, source.data, i);

    void *packed = unit_new(device->packed_size(&source), 1);
    device->pack(&source, example->inputs, packed);
    example->weight = source;
    example->weight.data = packed;
}

static struct factor make_factor(size_t rank, size_t width, double **plain)
{
    struct factor factor = {random_floats(rank * width), unit_new(rank * width, sizeof(float)), width};
    *plain = as_doubles(factor.values, rank * width);
    return factor;
}

static struct example *make_example(struct device *device, enum dtype dtype, const int shape[4])
{
    struct example *example = unit_new(1, sizeof *example);
    int rows = shape[0], rank = shape[3];
    *example = (struct example){.rows = rows, .inputs = shape[1], .outputs = shape[2], .rank = rank};
    make_weight(example, device, dtype);
    example->span = (struct lora_span){rows / 3, rows - rows / 3, rank, 0.25F};
    example->span.a = make_factor(rank, example->inputs, &example->a);
    example->span.b = make_factor(rank, example->outputs, &example->b);
    example->op = (struct linear){
        .weight = &example->weight,
        .bias = random_floats(example->outputs),
        .spans = &example->span,
        .span_count = 1,
        .rows = rows,
        .x = random_floats(example->rows * example->inputs),
        .low = unit_new(example->rows * (rank + 1), sizeof(float)),
        .low_stride = rank + 1,
    };
    example->x = as_doubles(example->op.x, example->rows * example->inputs);
    return example;
}

static double dot(const double *a, const double *b, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static void project(const void *context, double *y)
{
    const struct example *e = context;
    for (size_t row = 0; row < e->rows; row++, y += e->outputs) {
        const double *x = e->x + row * e->inputs;
        for (size_t out = 0; out < e->outputs; out++)
            y[out] = dot(x, e->plain_weight + out * e->inputs, e->inputs) + e->op.bias[out];
        for (size_t r = 0; r < e->rank && row >= (size_t)e->span.first_row; r++) {
            double low = e->span.scale * dot(x, e->a + r * e->inputs, e->inputs);
            for (size_t out = 0; out < e->outputs; out++)
                y[out] += low * e->b[r * e->outputs + out];
        }
    }
}

/* Rows, inputs, outputs and rank, on both sides of every tile and block. */
static const int shapes[][4] = {{1, 1, 1, 1},     {1, 70, 130, 16},  {5, 33, 15, 3},   {24, 16, 64, 32},
                                {25, 401, 17, 5}, {31, 20, 531, 17}, {40, 390, 400, 2}};

static void check_formula(struct device *device)
{
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        struct example *e = make_example(device, i % 3, shapes[i]);
        struct formula formula = {project, e, e->rows * e->outputs};
        float *y = random_floats(formula.outputs), *dy = random_floats(formula.outputs),
              *dx = random_floats(e->rows * e->inputs);
        device->linear(device, &e->op, y);
        assert_close(y, formula_value(&formula), formula.outputs);

        device->linear_backward(device, &e->op, dy, random_floats(e->rows * e->op.low_stride), dx, false);
        assert_gradient(&formula, dy, e->x, dx, e->rows * e->inputs);
        assert_gradient(&formula, dy, e->a, e->span.a.gradient, e->rank * e->inputs);
        assert_gradient(&formula, dy, e->b, e->span.b.gradient, e->rank * e->outputs);
    }
}

TEST(a_projection_and_its_gradients_follow_the_formula)
{
    on_every_device(check_formula);
}

static void check_invariance(struct device *device)
{
    for (enum dtype dtype = DTYPE_F32; dtype <= DTYPE_F16; dtype++) {
        struct example *e = make_example(device, dtype, (int[]){61, 790, 83, 7});
        float *whole = random_floats(e->rows * e->outputs), *part = random_floats(e->rows * e->outputs);
        device->linear(device, &e->op, whole);
        int first = e->span.first_row;
        e->op.x += first * e->inputs;
        e->span.first_row = 0;
        for (int rows = 1; rows < 40; rows += 1 + rows / 3) {
            e->op.rows = e->span.rows = rows;
            device->linear(device, &e->op, part);
            assert_memory_equal(part, whole + first * e->outputs, rows * e->outputs * sizeof *part);
        }
    }
}

TEST(a_rows_bits_do_not_depend_on_the_number_of_rows)
{
    on_every_device(check_invariance);
}

static void check_embedding(struct device *device)
{
    struct example *e = make_example(device, DTYPE_BF16, (int[]){3, 21, 37, 1});
    float *out = random_floats(3 * e->inputs);
    double *zeros = unit_new(e->inputs, sizeof *zeros);
    device->embed(device, &e->weight, (int32_t[]){99, 136, 137}, 3, 100, out);
    assert_close(out, zeros, e->inputs);
    assert_close(out + e->inputs, e->plain_weight + 36 * e->inputs, e->inputs);
    assert_close(out + 2 * e->inputs, zeros, e->inputs);
}

TEST(a_token_outside_the_slice_embeds_as_zeros)
{
    on_every_device(check_embedding);
}

SUITE(linear, CASE(a_projection_and_its_gradients_follow_the_formula),
      CASE(a_rows_bits_do_not_depend_on_the_number_of_rows), CASE(a_token_outside_the_slice_embeds_as_zeros))
