/* Checks of the operations of the Dimuon optimizer, each by itself. tests/e2e/test_dimuon.py checks the whole rule. */
#include "launcher/selftest/checks/formula.h"

#define RANKS 2 /* that a batch's columns are split among, in the check of the scales */

static struct matrix_batch random_batch(struct harness *h, int count, int rows, int columns)
{
    struct matrix_batch batch = {NULL, count, rows, columns};
    batch.data = harness_floats(h, matrix_batch_floats(batch));
    return batch;
}

static struct matrix_batch blank_batch(struct harness *h, int count, int rows, int columns)
{
    struct matrix_batch batch = {NULL, count, rows, columns};
    batch.data = harness_nans(h, matrix_batch_floats(batch) * sizeof(float));
    return batch;
}

/* Returns a tensor with a row for each matrix. */
static struct tensor tensor_of(struct matrix_batch batch)
{
    return (struct tensor){batch.data, DTYPE_F32, batch.count, (int)matrix_batch_stride(batch),
                           matrix_batch_stride(batch)};
}

static struct matrix_batch last_of(struct matrix_batch batch)
{
    return (struct matrix_batch){tensor_floats(tensor_of(batch), (size_t)batch.count - 1), 1, batch.rows,
                                 batch.columns};
}

/* Returns the index in the arrays of a batch's element. */
static size_t place_of(const struct momentum_update *op, size_t index)
{
    size_t rows = (size_t)op->after.rows, columns = (size_t)op->after.columns;
    size_t column = index % columns, row = index / columns % rows;
    return op->places.starts[index / columns / rows] +
           (op->places.transposed ? column * rows + row : row * columns + column);
}

/* From the momentum and the gradient to the batch of the new momentum. */
static void momentum_formula(const struct evaluation *e)
{
    const struct momentum_update *op = e->context;
    for (size_t i = 0; i < matrix_batch_floats(op->after); i++)
        e->out[i] = op->beta1 * e->in[0][place_of(op, i)] +
                    (double)op->one_minus_beta1 * op->gradient_scale * e->in[1][place_of(op, i)];
}

/* From an array and a batch to the array with the batch subtracted from its matrices. The context has their places. */
static void subtract_formula(const struct evaluation *e)
{
    const struct momentum_update *op = e->context;
    memcpy(e->out, e->in[0], (op->places.starts[0] + matrix_batch_stride(op->after)) * sizeof *e->out);
    for (size_t i = 0; i < matrix_batch_floats(op->after); i++)
        e->out[place_of(op, i)] -= e->in[1][i];
}

/* The arrays have the matrices in reverse order, each after `gap` elements that must stay as they are. */
static void run_momentum(struct harness *h, int count, int rows, int columns, bool transposed, int gap)
{
    struct momentum_update op = {.gradient_scale = 0.5F, .beta1 = 0.75F, .one_minus_beta1 = 0.25F};
    op.before = blank_batch(h, count, rows, columns);
    op.after = blank_batch(h, count, rows, columns);
    size_t *starts = harness_host(h, (size_t)count, sizeof *starts);
    int spacing = gap + rows * columns, length = count * spacing;
    for (int i = 0; i < count; i++)
        starts[i] = (size_t)(count - 1 - i) * (size_t)spacing + (size_t)gap;
    op.places = (struct matrix_places){harness_upload(h, starts, (size_t)count, sizeof *starts), transposed};
    op.momentum = harness_floats(h, (size_t)length);
    op.gradient = harness_floats(h, (size_t)length);
    struct tensor momentum = tensor_of_floats(op.momentum, length), gradient = tensor_of_floats(op.gradient, length);
    struct tensor old_momentum = formula_save(h, momentum), old_gradient = formula_save(h, gradient);
    while (harness_repeat(h, 6.0 * (double)tensor_bytes(tensor_of(op.after))))
        h->device->dimuon.update_momentum(h->device, &op);
    harness_record(h, momentum, FP32);
    harness_record(h, gradient, EXACT);
    harness_record(h, tensor_of(op.before), EXACT);
    harness_record(h, tensor_of(op.after), FP32);
    formula_check(
        h, &(struct formula){momentum_formula, &op, tensor_of(op.after), .inputs = {{old_momentum}, {old_gradient}}});

    /* The new momentum minus `after`, and the old one minus `before`, are both zeros between unchanged gaps. */
    struct tensor new_momentum = formula_save(h, momentum);
    h->device->dimuon.subtract(h->device, op.momentum, op.places, op.after);
    harness_record(h, momentum, EXACT);
    formula_check(
        h, &(struct formula){subtract_formula, &op, momentum, .inputs = {{new_momentum}, {tensor_of(op.after)}}});
    formula_check(
        h, &(struct formula){subtract_formula, &op, momentum, .inputs = {{old_momentum}, {tensor_of(op.before)}}});
}

static void check_momentum(struct harness *h)
{
    if (h->large) {
        run_momentum(h, h->large / 32, 32, h->large, false, 0);
        return;
    }
    run_momentum(h, 3, 5, 37, false, 3);
    run_momentum(h, 2, 7, 10, true, 2);
}

/* Returns a random batch whose rows and columns differ widely in size, times `magnitude`. Matrix `zero` is all zeros.
 */
static struct matrix_batch uneven_batch(struct harness *h, struct matrix_batch shape, float magnitude, int zero)
{
    size_t count = matrix_batch_floats(shape), columns = (size_t)shape.columns;
    float *host = harness_host(h, count, sizeof *host);
    for (size_t i = 0; i < count; i++)
        if (i / matrix_batch_stride(shape) != (size_t)zero)
            host[i] = ldexpf(magnitude * harness_random(h), -(int)(i / columns % 4 + i % columns % 5) * 2);
    shape.data = harness_upload(h, host, count, sizeof *host);
    return shape;
}

struct scaling_case {
    struct matrix_batch shape; /* of each rank's columns */
    float norm;
};

static double line_scale_formula(const double *squares, size_t count, size_t index)
{
    double largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = fmax(largest, squares[i]);
    return largest > 0 ? pow(squares[index] / largest + 1e-4, -0.25) : 1;
}

/* From each rank's columns of the batch that gives the scales, and then of the batch to normalize, to the first rank's
 * columns of the result. */
static void scaling_formula(const struct evaluation *e)
{
    const struct scaling_case *c = e->context;
    size_t rows = (size_t)c->shape.rows, own = (size_t)c->shape.columns, columns = RANKS * own;
    for (size_t first = 0; first < matrix_batch_floats(c->shape); first += rows * own) {
        double *row_squares = harness_host(e->h, rows, sizeof(double)), squares = 0;
        double *column_squares = harness_host(e->h, columns, sizeof(double));
        double *row_scales = harness_host(e->h, rows, sizeof(double));
        for (size_t row = 0; row < rows; row++) {
            for (size_t column = 0; column < columns; column++) {
                double value = e->in[column / own][first + row * own + column % own];
                row_squares[row] += value * value;
                column_squares[column] += value * value;
            }
        }
        for (size_t row = 0; row < rows; row++)
            row_scales[row] = line_scale_formula(row_squares, rows, row);
        for (size_t column = 0; column < columns; column++) {
            double column_scale = line_scale_formula(column_squares, columns, column);
            for (size_t row = 0; row < rows; row++) {
                size_t index = first + row * own + column % own;
                double scaled = e->in[RANKS + column / own][index] * row_scales[row] * column_scale;
                squares += scaled * scaled;
                if (column < own)
                    e->out[index] = scaled;
            }
        }
        for (size_t i = first; i < first + rows * own && squares > 0; i++)
            e->out[i] *= c->norm / sqrt(squares);
    }
}

/* Takes the scales from one batch and normalizes another with them, with the one device as each rank in turn. The
 * second matrix of the one and the third of the other are zero. */
static void run_scaling(struct harness *h, int count, int rows, int columns, float old_magnitude, float magnitude)
{
    const struct dimuon_ops *ops = &h->device->dimuon;
    struct scaling_case c = {{NULL, count, rows, columns}, 3};
    size_t all_rows = (size_t)count * (size_t)rows, all_columns = (size_t)count * (size_t)columns;
    size_t stride = all_rows + (size_t)count;
    double *sums = harness_nans(h, RANKS * stride * sizeof *sums);
    double *column_sums = harness_nans(h, RANKS * all_columns * sizeof *sums);
    struct rank_arrays row_squares = {sums, stride, RANKS}, largest = {sums + all_rows, stride, RANKS};
    struct matrix_batch old[RANKS], x[RANKS];
    struct line_scales scales[RANKS];
    struct formula formula = {scaling_formula, &c};
    for (int rank = 0; rank < RANKS; rank++) {
        old[rank] = uneven_batch(h, c.shape, old_magnitude * (float)(1 + rank), 1);
        x[rank] = uneven_batch(h, c.shape, magnitude, 2);
        scales[rank].rows = harness_nans(h, all_rows * sizeof(float));
        scales[rank].columns = harness_nans(h, all_columns * sizeof(float));
        formula.inputs[rank].value = tensor_of(old[rank]);
        formula.inputs[RANKS + rank].value = formula_save(h, tensor_of(x[rank]));
    }
    while (harness_repeat(h, (3.0 * RANKS + 2) * (double)tensor_bytes(tensor_of(x[0])))) {
        for (size_t rank = 0; rank < RANKS; rank++) {
            ops->sum_rows(h->device, old[rank], (struct line_scales){0}, sums + rank * stride);
            ops->sum_columns(h->device, old[rank], column_sums + rank * all_columns, sums + rank * stride + all_rows);
        }
        for (size_t rank = 0; rank < RANKS; rank++)
            ops->find_scales(h->device, c.shape,
                             &(struct line_squares){row_squares, largest, column_sums + rank * all_columns},
                             scales[rank]);
        for (size_t rank = 0; rank < RANKS; rank++)
            ops->sum_rows(h->device, x[rank], scales[rank], sums + rank * stride);
        ops->normalize(h->device, x[0], scales[0], row_squares, c.norm);
    }
    harness_record(h, tensor_of_floats(scales[0].rows, (int)all_rows), FP32);
    harness_record(h, tensor_of_floats(scales[0].columns, (int)all_columns), FP32);
    harness_record(h, formula.out = tensor_of(x[0]), FP32);
    formula_check(h, &formula);
}

static void check_scaling(struct harness *h)
{
    if (h->large) {
        run_scaling(h, h->large / 32, 32, h->large, 1, 1);
        return;
    }
    run_scaling(h, 4, 35, 21, 1, 1);
    run_scaling(h, 1, 2, 2100, 1, 1);
    run_scaling(h, 3, 3, 9, 1e-30F, 3e38F);
    run_scaling(h, 3, 3, 9, 1e38F, 1e-41F);
}

struct product_case {
    struct matrix_batch a, out;
    bool transposed;              /* b is a' */
    struct polynomial polynomial; /* its square is a b */
};

static void product_formula(const struct evaluation *e)
{
    const struct product_case *c = e->context;
    size_t rows = (size_t)c->a.rows, depth = (size_t)c->a.columns, columns = (size_t)c->out.columns;
    double *b_column = harness_host(e->h, depth, sizeof *b_column);
    for (size_t i = 0; i < (size_t)c->out.count * columns; i++) {
        size_t matrix = i / columns, column = i % columns;
        for (size_t k = 0; k < depth; k++)
            b_column[k] =
                e->in[1][matrix * depth * columns + (c->transposed ? column * depth + k : k * columns + column)];
        for (size_t row = 0; row < rows; row++) {
            const double *a_row = e->in[0] + (matrix * rows + row) * depth;
            e->out[(matrix * rows + row) * columns + column] =
                c->polynomial.quadratic * formula_dot(a_row, b_column, depth) +
                (c->polynomial.linear != 0 ? c->polynomial.linear * a_row[column] : 0) +
                (row == column ? c->polynomial.constant : 0);
        }
    }
}

static void record_product(struct harness *h, struct product_case c, struct matrix_batch b)
{
    harness_record(h, tensor_of(c.out), FP32);
    formula_check(
        h, &(struct formula){product_formula, &c, tensor_of(c.out), .inputs = {{tensor_of(c.a)}, {tensor_of(b)}}});
}

/* The last matrix is also computed in a batch of its own. */
static void run_products(struct harness *h, int count, int rows, int columns)
{
    const struct dimuon_ops *ops = &h->device->dimuon;
    const struct polynomial plain = {.quadratic = 1}, coefficients = {3, -2, 0.5F};
    struct matrix_batch x = random_batch(h, count, rows, columns);
    struct matrix_batch square = random_batch(h, count, rows, rows);
    struct matrix_batch gram = blank_batch(h, count, rows, rows), value = blank_batch(h, count, rows, rows);
    struct matrix_batch product = blank_batch(h, count, rows, columns);
    void *workspace = gram_workspace(x) > 0 ? harness_nans(h, gram_workspace(x)) : NULL;
    while (harness_repeat(h, 2.0 * (double)matrix_batch_floats(square) * (2.0 * columns + rows))) {
        ops->gram(h->device, x, gram, workspace);
        ops->polynomial(h->device, square, coefficients, value);
        ops->multiply(h->device, square, x, product);
    }
    record_product(h, (struct product_case){x, gram, true, plain}, x);
    record_product(h, (struct product_case){square, value, false, coefficients}, square);
    record_product(h, (struct product_case){square, product, false, plain}, x);
    if (count == 1)
        return;
    struct matrix_batch gram_alone = blank_batch(h, 1, rows, rows), product_alone = blank_batch(h, 1, rows, columns);
    ops->gram(h->device, last_of(x), gram_alone, workspace);
    ops->multiply(h->device, last_of(square), last_of(x), product_alone);
    harness_same_bits(h, tensor_of(gram_alone), tensor_of(last_of(gram)));
    harness_same_bits(h, tensor_of(product_alone), tensor_of(last_of(product)));
}

static void check_products(struct harness *h)
{
    if (h->large) {
        run_products(h, h->large / 32, 32, h->large);
        return;
    }
    run_products(h, 2, 37, 70);
    run_products(h, 2, 3, 2 * GRAM_COLUMNS + 5);
    run_products(h, 3, 1, 1);
}

static void check_aligned(struct harness *h)
{
    run_momentum(h, 3, 32, 64, false, 0);
    run_scaling(h, 3, 32, 128, 1, 1);
    run_products(h, 1, 32, GRAM_COLUMNS + 64);
}

/* Matrices that the CPU cuts into several tasks. */
static void check_edges(struct harness *h)
{
    run_momentum(h, 2, 9, 2001, false, 1);
    run_momentum(h, 2, 9, 2001, true, 1);
    run_scaling(h, 4, 29, 700, 1, 1);
    run_products(h, 1, 130, GRAM_COLUMNS + 1);

    struct matrix_batch x = random_batch(h, 1, 515, 3), gram = blank_batch(h, 1, 515, 515);
    h->device->dimuon.gram(h->device, x, gram, NULL);
    record_product(h, (struct product_case){x, gram, true, {.quadratic = 1}}, x);
    run_products(h, 1, 194, 7);
}

const struct check dimuon_checks[] = {
    {"dimuon-momentum", check_momentum, ALL_SHAPES, "B"},    {"dimuon-scales", check_scaling, ALL_SHAPES, "B"},
    {"dimuon-products", check_products, ALL_SHAPES, "FLOP"}, {"dimuon-aligned", check_aligned},
    {"dimuon-edges", check_edges, UNIT_TESTS_ONLY},          {0},
};
