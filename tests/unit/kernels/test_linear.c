#include "tests/unit/kernels/tensors.h"

#define PARTS 2

/* A group of two projections of one size, whose later rows have an adapter. */
struct example {
    struct lora loras[PARTS];
    struct lora_span span;
    struct linear op;
    size_t rows, inputs, outputs, rank; /* the outputs are one part's */
    double *x, *weights[PARTS], *a[PARTS], *b[PARTS];
};

static struct factor make_factor(size_t rank, size_t width, double **plain)
{
    struct factor factor = {random_floats(rank * width), unit_new(rank * width, sizeof(float)), width};
    *plain = as_doubles(factor.values, rank * width);
    return factor;
}

static struct example *make_example(struct device *device, enum dtype dtype, const int shape[4])
{
    struct example *e = unit_new(1, sizeof *e);
    int rows = shape[0], rank = shape[3], padded_rank = ROUND_UP(rank, ROW_ALIGNMENT);
    *e = (struct example){.rows = rows, .inputs = shape[1], .outputs = shape[2], .rank = rank};
    e->span = (struct lora_span){rows / 3, rows - rows / 3, rank, 0.25F, e->loras};
    e->op = (struct linear){
        .part_count = PARTS,
        .spans = {&e->span, 1, padded_rank},
        .x = random_tensor(e->rows, e->inputs),
        .y = random_tensor(e->rows, PARTS * e->outputs),
        .intermediate = random_tensor(e->rows, PARTS * (size_t)padded_rank),
    };
    for (int part = 0; part < PARTS; part++) {
        struct matrix weight =
            random_weight(device, (struct matrix){NULL, dtype, shape[2], shape[1]}, 1, &e->weights[part]);
        e->op.parts[part] = (struct linear_part){weight, random_floats(e->outputs), part};
        e->loras[part].a = make_factor(rank, e->inputs, &e->a[part]);
        e->loras[part].b = make_factor(rank, e->outputs, &e->b[part]);
    }
    e->x = as_doubles(e->op.x.data, e->rows * e->inputs);
    return e;
}

static void project_row(const struct example *e, size_t row, int part, double *y)
{
    const double *x = e->x + row * e->inputs;
    for (size_t out = 0; out < e->outputs; out++)
        y[out] = dot(x, e->weights[part] + out * e->inputs, e->inputs) + e->op.parts[part].bias[out];
    for (size_t r = 0; r < e->rank && row >= (size_t)e->span.first_row; r++) {
        double intermediate = e->span.scale * dot(x, e->a[part] + r * e->inputs, e->inputs);
        for (size_t out = 0; out < e->outputs; out++)
            y[out] += intermediate * e->b[part][r * e->outputs + out];
    }
}

static void project(const void *context, double *y)
{
    const struct example *e = context;
    for (size_t row = 0; row < e->rows; row++)
        for (int part = 0; part < PARTS; part++, y += e->outputs)
            project_row(e, row, part, y);
}

/* Rows, inputs, outputs and rank, on both sides of every tile and block. */
static const int shapes[][4] = {{1, 1, 1, 1},     {1, 70, 130, 16},  {5, 33, 15, 3},   {24, 16, 64, 32},
                                {25, 401, 17, 5}, {31, 20, 531, 17}, {40, 390, 400, 2}};

static void check_formula(struct device *device)
{
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        struct example *e = make_example(device, i % 3, shapes[i]);
        struct formula formula = {project, e, e->rows * PARTS * e->outputs};
        device->linear.forward(device, &e->op);
        assert_close(e->op.y.data, formula_value(&formula), formula.outputs);

        struct linear_gradients d = {random_tensor(e->rows, e->op.y.width),
                                     random_tensor(e->rows, e->op.intermediate.width),
                                     random_tensor(e->rows, e->inputs)};
        device->linear.backward(device, &e->op, &d);
        device->linear.lora_gradients(device, &e->op, &d);
        int part = (int)i % PARTS;
        assert_gradient(&formula, d.y.data, e->x, d.x.data, e->rows * e->inputs);
        assert_gradient(&formula, d.y.data, e->a[part], e->loras[part].a.gradient, e->rank * e->inputs);
        assert_gradient(&formula, d.y.data, e->b[part], e->loras[part].b.gradient, e->rank * e->outputs);
    }
}

TEST(a_group_of_projections_and_its_gradients_follow_the_formula)
{
    on_every_device(check_formula);
}

/* From the gate and up projections as they were stored. */
struct activation {
    size_t rows, width;
    double *gate_up, *switches;
};

static void activate(const void *context, double *hidden)
{
    const struct activation *a = context;
    for (size_t row = 0; row < a->rows; row++) {
        const double *gates = a->gate_up + 2 * row * a->width, *ups = gates + a->width;
        for (size_t i = 0; i < a->width; i++)
            *hidden++ = gates[i] * logistic(gates[i]) * ups[i] * logistic(a->switches[row]);
    }
}

static void check_swiglu(struct device *device)
{
    struct example *e = make_example(device, DTYPE_BF16, (int[]){7, 9, 37, 3});
    struct swiglu *op = &e->op.activation;
    *op = (struct swiglu){random_tensor(e->rows, e->outputs), random_tensor(e->rows, 1), .sigmoid = true};
    e->op.keeps_y = true;
    device->linear.forward(device, &e->op);
    size_t count = e->rows * e->outputs;
    struct activation plain = {e->rows, e->outputs, as_doubles(e->op.y.data, 2 * count),
                               as_doubles(op->scales.data, e->rows)};
    struct formula formula = {activate, &plain, count};
    assert_close(op->hidden.data, formula_value(&formula), count);

    struct tensor dhidden = random_tensor(e->rows, e->outputs), dscales = random_tensor(e->rows, 1);
    op->hidden = random_tensor(e->rows, e->outputs);
    device->linear.swiglu_backward(device, op, e->op.y, dhidden, dscales);
    assert_close(op->hidden.data, formula_value(&formula), count);
    assert_gradient(&formula, dhidden.data, plain.gate_up, e->op.y.data, 2 * count);
    assert_gradient(&formula, dhidden.data, plain.switches, dscales.data, e->rows);
}

TEST(swiglu_and_its_gradients_follow_the_formula)
{
    on_every_device(check_swiglu);
}

static void check_invariance(struct device *device)
{
    for (enum dtype dtype = DTYPE_F32; dtype <= DTYPE_F16; dtype++) {
        struct example *e = make_example(device, dtype, (int[]){61, 790, 83, 7});
        struct linear part = e->op;
        device->linear.forward(device, &e->op);
        int first = e->span.first_row;
        e->span.first_row = 0;
        for (int rows = 1; rows < 40; rows += 1 + rows / 3) {
            e->span.rows = rows;
            part.x = tensor_rows(e->op.x, first, rows);
            part.y = random_tensor(rows, e->op.y.width);
            device->linear.forward(device, &part);
            assert_memory_equal(part.y.data, tensor_floats(e->op.y, first), tensor_bytes(part.y));
        }
    }
}

TEST(a_rows_bits_do_not_depend_on_the_number_of_rows)
{
    on_every_device(check_invariance);
}

static void check_embedding(struct device *device)
{
    const size_t width = 21;
    double *plain, *zeros = unit_new(width, sizeof *zeros);
    struct matrix table = random_weight(device, (struct matrix){NULL, DTYPE_BF16, 37, (int)width}, 1, &plain);
    struct tensor out = random_tensor(3, width);
    device->rows.embed(device, &table, (int32_t[]){99, 136, 137}, 100, out);
    assert_close(tensor_floats(out, 0), zeros, width);
    assert_close(tensor_floats(out, 1), plain + 36 * width, width);
    assert_close(tensor_floats(out, 2), zeros, width);
}

TEST(a_token_outside_the_slice_embeds_as_zeros)
{
    on_every_device(check_embedding);
}

SUITE(linear, CASE(a_group_of_projections_and_its_gradients_follow_the_formula),
      CASE(swiglu_and_its_gradients_follow_the_formula), CASE(a_rows_bits_do_not_depend_on_the_number_of_rows),
      CASE(a_token_outside_the_slice_embeds_as_zeros))
