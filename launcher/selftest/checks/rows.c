/* Checks of the operations in which every row or element is on its own: norms, embedding, copies and AdamW. */
#include "launcher/selftest/checks/formula.h"

/* The inputs are x and z. */
static void gated_norm_formula(const struct evaluation *e)
{
    const struct gated_norm *op = e->context;
    size_t count = (size_t)op->x.rows * op->x.width, size = op->size;
    bool gates_first = op->gate == SILU_THEN_NORM;
    for (size_t first = 0; first < count; first += size) {
        const double *x = e->in[0] + first, *z = e->in[1] + first;
        double *y = e->out + first;
        for (size_t i = 0; i < size; i++)
            y[i] = x[i] * (gates_first ? z[i] * formula_sigmoid(z[i]) : 1);
        formula_rms_norm(y, size, op->weight + (gates_first ? first % op->x.width : 0), op->epsilon, y);
        for (size_t i = 0; i < size && !gates_first; i++)
            y[i] *= (op->gate == NORM_THEN_SILU ? z[i] : 1) * formula_sigmoid(z[i]);
    }
}

/* The last row must get the same bits alone, and the backward pass must recompute the bits of y. */
static void run_gated_norm(struct harness *h, enum norm_gate gate, int rows, int heads, int size, float epsilon)
{
    struct device *device = h->device;
    struct gated_norm op = {.size = size, .gate = gate, .epsilon = epsilon};
    op.weight = harness_floats(h, (size_t)(gate == SILU_THEN_NORM ? heads : 1) * (size_t)size);
    op.x = harness_activations(h, rows, heads * size);
    op.z = harness_activations(h, rows, heads * size);
    op.y = harness_activations(h, rows, heads * size);
    struct tensor dy = harness_activations(h, rows, heads * size), y = op.y;
    struct formula formula = {
        gated_norm_formula, &op, y, formula_save(h, dy), {{op.x, dy}, {formula_save(h, op.z), op.z}}};
    struct gated_norm last = op;
    last.x = tensor_rows(op.x, rows - 1, 1);
    last.z = tensor_rows(op.z, rows - 1, 1);
    last.y = harness_activations(h, 1, heads * size);
    device->recurrence.gated_norm(device, &op);
    device->recurrence.gated_norm(device, &last);
    harness_record(h, y, ACTIVATIONS);
    harness_same_bits(h, last.y, tensor_rows(y, rows - 1, 1));

    op.y = harness_activations(h, rows, heads * size);
    while (harness_repeat(h, 6.0 * (double)tensor_bytes(op.x)))
        device->recurrence.gated_norm_backward(device, &op, dy);
    if (!h->large)
        harness_same_bits(h, op.y, y);
    harness_record(h, op.z, ACTIVATIONS);
    harness_record(h, dy, ACTIVATIONS);
    formula_check(h, &formula);
}

static void check_gated_norm(struct harness *h)
{
    if (h->large) {
        run_gated_norm(h, NORM_THEN_SILU, h->large, CEIL_DIV(h->large, 128), 128, 1e-4F);
        return;
    }
    run_gated_norm(h, NORM_THEN_SILU, 7, 3, 21, 1e-4F);
    run_gated_norm(h, NORM_THEN_SIGMOID, 7, 3, 21, 1e-4F);
}

static void check_gated_norm_aligned(struct harness *h)
{
    run_gated_norm(h, NORM_THEN_SILU, 20, 4, 128, 1e-4F);
    run_gated_norm(h, SILU_THEN_NORM, 20, 2, 512, 1e-4F);
}

static void check_mamba_norm(struct harness *h)
{
    if (h->large)
        run_gated_norm(h, SILU_THEN_NORM, h->large, CEIL_DIV(h->large, 512), 512, 1e-4F);
    else
        run_gated_norm(h, SILU_THEN_NORM, 7, 3, 277, 0.01F);
}

/* The inputs of both formulas are x and the branch, which may be left out. */
static void sum_formula(const struct evaluation *e)
{
    const struct norm *op = e->context;
    size_t width = op->x.width;
    for (size_t row = 0; row < (size_t)op->y.rows; row++)
        for (size_t i = 0, from = (op->index ? (size_t)op->index[row] : row) * width; i < width; i++)
            e->out[row * width + i] = e->in[0][from + i] + (e->in[1] ? e->in[1][from + i] : 0);
}

static void norm_formula(const struct evaluation *e)
{
    const struct norm *op = e->context;
    sum_formula(e);
    for (size_t row = 0, width = op->x.width; row < (size_t)op->y.rows; row++)
        formula_rms_norm(e->out + row * width, width, op->weight, op->epsilon, e->out + row * width);
}

static struct norm make_norm(struct harness *h, int rows, int width)
{
    struct norm op = {harness_tensor(h, DTYPE_F32, rows, width), .epsilon = 0.01F};
    op.branch = harness_activations(h, rows, width);
    op.sum = harness_tensor(h, DTYPE_F32, rows, width);
    op.y = harness_activations(h, rows, width);
    op.weight = harness_floats(h, (size_t)width);
    return op;
}

/* Normalizing the sum again, as a backward pass does, must give the same bits. */
static void run_norm(struct harness *h, struct norm op)
{
    struct device *device = h->device;
    int rows = op.x.rows, width = op.x.width;
    struct norm again = {op.sum, .y = harness_activations(h, rows, width), .weight = op.weight, .epsilon = op.epsilon};
    struct tensor dy = harness_activations(h, rows, width), dx = harness_tensor(h, DTYPE_F32, rows, width);
    struct tensor dbranch = harness_activations(h, rows, width);
    struct tensor x = formula_save(h, op.x), branch = formula_save(h, op.branch);
    struct formula formula = {norm_formula, &op, op.y, formula_save(h, dy), {{x, dx, formula_save(h, dx)}, {branch}}};
    dbranch = device->activations == DTYPE_F32 ? dx : dbranch;
    while (harness_repeat(h, (double)(5 * tensor_bytes(dx) + 4 * tensor_bytes(dy)))) {
        device->rows.norm(device, &op);
        device->rows.norm_backward(device, &again, dy, dx, dbranch);
    }
    device->rows.norm(device, &again);
    harness_same_bits(h, again.y, op.y);
    harness_record(h, op.sum, EXACT);
    harness_record(h, op.y, ACTIVATIONS);
    harness_record(h, dx, FP32);
    harness_record(h, dbranch, ACTIVATIONS);
    formula_check(h, &(struct formula){sum_formula, &op, op.sum, .inputs = {{x}, {branch}}});
    formula_check(h, &formula);
}

/* Runs the start of a stream, a sum in place without a norm, and a norm of some rows as the unembedding takes them. */
static void run_partial_norms(struct harness *h, int width)
{
    struct device *device = h->device;
    struct norm op = make_norm(h, 5, width);
    struct tensor dx = op.x, dbranch = device->activations == DTYPE_F32 ? dx : op.branch;
    device->rows.norm(device, &(struct norm){.branch = op.branch, .sum = op.sum});
    device->rows.norm(device, &(struct norm){op.sum, op.y, op.sum});
    harness_record(h, op.sum, EXACT);
    op = (struct norm){op.sum, .y = tensor_rows(op.y, 0, 2), harness_upload(h, (int32_t[]){4, 1}, 2, sizeof(int32_t)),
                       op.weight, op.epsilon};
    struct tensor dy = harness_activations(h, 2, width);
    struct formula formula = {norm_formula, &op, op.y, formula_save(h, dy), {{op.x, dx, formula_save(h, dx)}}};
    device->rows.norm(device, &op);
    device->rows.norm_backward(device, &op, dy, dx, dbranch);
    harness_record(h, op.y, ACTIVATIONS);
    harness_record(h, dx, FP32);
    harness_record(h, tensor_rows(dbranch, 4, 1), ACTIVATIONS);
    formula_check(h, &formula);
}

/* Runs a norm from activations to activations, whose backward pass sets the gradient of x and keeps `dy`. */
static void run_norm_of_activations(struct harness *h, int rows, int width)
{
    struct norm op = {harness_activations(h, rows, width), .y = harness_activations(h, rows, width), .epsilon = 0.01F};
    op.weight = harness_floats(h, (size_t)width);
    struct tensor dy = harness_activations(h, rows, width), dx = harness_blank(h, dy.dtype, rows, width);
    h->device->rows.norm(h->device, &op);
    h->device->rows.norm_backward(h->device, &op, dy, (struct tensor){0}, dx);
    harness_record(h, op.y, ACTIVATIONS);
    harness_record(h, dx, ACTIVATIONS);
    formula_check(h, &(struct formula){norm_formula, &op, op.y, dy, {{op.x, dx}}});
}

static void check_norm(struct harness *h)
{
    run_norm(h, make_norm(h, h->large ? h->large : 5, h->large ? h->large : 2301));
    run_partial_norms(h, 18);
    run_norm_of_activations(h, 3, 301);
}

static void check_norm_aligned(struct harness *h)
{
    run_norm(h, make_norm(h, h->large ? h->large : 8, 4096));
    run_norm_of_activations(h, 4, 1024);
}

/* A token outside the table's shard embeds as zeros. */
static void check_embedding(struct harness *h)
{
    enum { FIRST = 100, WIDTH = 21 };
    static const int32_t tokens[] = {99, 136, 100, 137};
    struct matrix table = {NULL, DTYPE_BF16, 37, WIDTH};
    struct tensor plain, zeros = tensor_of_floats(harness_zeros(h, WIDTH), WIDTH);
    harness_matrices(h, &table, &plain, 1, 1);
    struct tensor out = harness_activations(h, COUNT_OF(tokens), WIDTH);
    h->device->rows.embed(h->device, &table, harness_upload(h, tokens, 1, sizeof tokens), FIRST, 1, out);
    harness_record(h, out, EXACT);
    for (int i = 0; i < out.rows; i++) {
        int row = tokens[i] - FIRST;
        formula_expect(h, tensor_rows(out, i, 1), row >= 0 && row < plain.rows ? tensor_rows(plain, row, 1) : zeros,
                       EXACT);
    }
    h->device->rows.embed(h->device, &table, harness_upload(h, tokens, 1, sizeof tokens), FIRST, 5.3F, out);
    harness_record(h, out, ACTIVATIONS);
}

static void check_copies(struct harness *h)
{
    int rows = h->large ? h->large : 5, width = h->large ? h->large : 33;
    for (int i = 0; i < 2; i++) {
        enum dtype dtype = i ? h->device->activations : DTYPE_F32;
        struct tensor from = harness_tensor(h, dtype, rows, width), to = harness_tensor(h, dtype, rows, 2 * width);
        while (harness_repeat(h, 2.0 * (double)tensor_bytes(from)))
            h->device->rows.copy(h->device, tensor_columns(to, width, width), from);
        harness_record(h, to, EXACT);
        formula_expect(h, tensor_columns(to, width, width), from, EXACT);
    }
}

/* A device that lacks `round` or `add_terms`, as the reference does, is given the results that they should have. */
static void check_rounding(struct harness *h)
{
    enum { LENGTH = 21, TERMS = 3, OWN = 1 };
    struct device *device = h->device;
    float terms[TERMS][LENGTH], sums[LENGTH] = {0}, rounded[LENGTH];
    for (int i = 0; i < LENGTH; i++) {
        for (int term = 0; term < TERMS; term++)
            sums[i] += terms[term][i] = ldexpf(harness_random(h), (i + term) % 3 * 11);
        rounded[i] = float_from_bits((uint32_t)bf16_from_float(sums[i]) << 16);
    }
    float *sum = harness_upload(h, device->rows.add_terms ? terms[OWN] : sums, 1, sizeof sums);
    struct tensor converted = tensor_of_floats(harness_upload(h, rounded, 1, sizeof rounded), LENGTH);
    memset(terms[OWN], 0xff, sizeof terms[OWN]);
    if (device->rows.add_terms)
        device->rows.add_terms(device, &(struct terms){DTYPE_F32, LENGTH, harness_upload(h, terms, 1, sizeof terms),
                                                       LENGTH, TERMS, OWN, sum});
    if (device->rows.round) {
        converted.dtype = device->activations;
        device->rows.round(device, converted.data, sum, LENGTH);
    }
    harness_record(h, tensor_of_floats(sum, LENGTH), EXACT);
    harness_record(h, converted, EXACT);
}

/* From the weights, the gradient and the two moments to the new weights. */
static void adamw_formula(const struct evaluation *e)
{
    const struct adamw *op = e->context;
    for (size_t i = 0; i < op->count; i++) {
        double g = op->gradient_scale * e->in[1][i];
        double first = op->beta1 * e->in[2][i] + op->one_minus_beta1 * g;
        double second = op->beta2 * e->in[3][i] + op->one_minus_beta2 * g * g;
        e->out[i] =
            op->decay * e->in[0][i] - op->step_size * first / (sqrt(second) / op->sqrt_bias_correction + op->epsilon);
    }
}

static void sum_of_squares_formula(const struct evaluation *e)
{
    const struct adamw *op = e->context;
    *e->out = formula_dot(e->in[0], e->in[0], op->count);
}

static struct tensor gradient_squares(struct harness *h, const struct adamw *op)
{
    float squares = (float)h->device->rows.sum_of_squares(h->device, op->gradient, op->count);
    return tensor_of_floats(harness_upload(h, &squares, 1, sizeof squares), 1);
}

/* The weights are in [-scale, scale). */
static void run_adamw(struct harness *h, int count, float scale)
{
    float *second = harness_host(h, (size_t)count, sizeof *second);
    float *weights = harness_host(h, (size_t)count, sizeof *weights);
    for (int i = 0; i < count; i++)
        second[i] = fabsf(harness_random(h));
    for (int i = 0; i < count; i++)
        weights[i] = scale * harness_random(h);
    struct adamw op = {
        .count = (size_t)count,
        .gradient_scale = 0.5F,
        .beta1 = 0.9F,
        .beta2 = 0.8F,
        .one_minus_beta1 = 0.1F,
        .one_minus_beta2 = 0.2F,
        .epsilon = 0.25F,
        .decay = 0.99F,
        .step_size = 3,
        .sqrt_bias_correction = 0.7F,
    };
    op.weights = harness_upload(h, weights, op.count, sizeof *weights);
    op.gradient = harness_floats(h, op.count);
    op.first_moment = harness_floats(h, op.count);
    op.second_moment = harness_upload(h, second, op.count, sizeof *second);
    float *arrays[] = {op.weights, op.gradient, op.first_moment, op.second_moment};
    struct formula formula = {adamw_formula, &op, tensor_of_floats(op.weights, count)};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        formula.inputs[i].value = formula_save(h, tensor_of_floats(arrays[i], count));
    struct tensor squares = gradient_squares(h, &op);
    while (harness_repeat(h, 8.0 * (double)(op.count * sizeof(float))))
        h->device->rows.adamw(h->device, &op);
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        harness_record(h, tensor_of_floats(arrays[i], count), FP32);
    harness_record(h, squares, FP32);
    formula_check(h, &formula);
    formula_check(h, &(struct formula){sum_of_squares_formula, &op, squares, .inputs = {formula.inputs[1]}});
    if (h->unit_test) { /* the step has cleared the gradient */
        float *zeros = harness_zeros(h, op.count);
        formula_expect(h, tensor_of_floats(op.gradient, count), tensor_of_floats(zeros, count), EXACT);
        formula_expect(h, gradient_squares(h, &op), tensor_of_floats(zeros, 1), EXACT);
    }
}

static void check_adamw(struct harness *h)
{
    run_adamw(h, h->large ? h->large * h->large : 4505, 1);
}

/* Each chosen row is held to the formula on its own, so that one with larger elements cannot hide another's error. */
static void run_chosen_rows(struct harness *h, int width)
{
    static const int32_t index[] = {3, 1};
    struct norm op = {harness_scaled(h, 5, width, 8), .epsilon = 0.5F};
    op.y = harness_blank(h, DTYPE_F32, COUNT_OF(index), width);
    op.index = harness_upload(h, index, 1, sizeof index);
    op.weight = harness_floats(h, (size_t)width);
    h->device->rows.norm(h->device, &op);
    for (int i = 0; i < op.y.rows; i++) {
        struct norm row = op;
        row.y = tensor_rows(op.y, i, 1);
        row.index = &index[i];
        formula_check(h, &(struct formula){norm_formula, &row, row.y, .inputs = {{op.x}}});
    }
}

/* The epsilons are large, so that a small mistake in their use shows. */
static void check_row_edges(struct harness *h)
{
    static const int widths[] = {2, 16, 38, 4100};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        struct norm op = make_norm(h, 5, widths[i]);
        op.x = op.branch = op.sum = harness_scaled(h, 5, widths[i], 4);
        op.epsilon = 0.5F;
        run_norm(h, op);
    }
    run_partial_norms(h, 38);
    run_chosen_rows(h, 38);
    run_gated_norm(h, NORM_THEN_SILU, 24, 3, 21, 0.01F);
    run_adamw(h, 5 * 4101, 8);
}

const struct check row_checks[] = {
    {"gated-norm", check_gated_norm, ALL_SHAPES, "B"},
    {"gated-norm-aligned", check_gated_norm_aligned},
    {"mamba-norm", check_mamba_norm, ALL_SHAPES, "B"},
    {"norm", check_norm, ALL_SHAPES, "B"},
    {"norm-aligned", check_norm_aligned, ALL_SHAPES, "B"},
    {"embedding", check_embedding},
    {"moves", check_copies, ALL_SHAPES, "B"},
    {"rounding", check_rounding},
    {"adamw", check_adamw, ALL_SHAPES, "B"},
    {"row-edges", check_row_edges, UNIT_TESTS_ONLY},
    {0},
};
