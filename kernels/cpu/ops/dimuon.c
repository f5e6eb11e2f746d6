/* The operations of the Dimuon optimizer. A task takes a part of one matrix, so the threads have work whether a batch
 * has many small matrices or one large one. */
#include "kernels/cpu/ops/matmul.h"

/* A task computes at most this rectangle of a product. */
#define PRODUCT_ROWS ((size_t)192)
#define PRODUCT_COLUMNS ((size_t)512)

#define SUMMED_COLUMNS ((size_t)512) /* of a task of sum_columns */

/* Task `index` of those that cut each matrix of a batch into parts of `unit` things, of which a matrix has `total`. */
struct part {
    size_t matrix, first, count;
};

static struct part part_of(size_t index, size_t total, size_t unit)
{
    size_t parts = CEIL_DIV(total, unit), first = index % parts * unit;
    return (struct part){index / parts, first, MIN(total - first, unit)};
}

/* Runs one iteration of the task for each such part. A part costs about `floats`. */
static void run_parts(struct device *device, struct matrix_batch batch, size_t total, size_t unit, size_t floats,
                      thread_pool_task *task, const void *argument)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)batch.count * CEIL_DIV(total, unit), rows_per_task(floats),
                    task, argument);
}

static void run_elements(struct device *device, struct matrix_batch batch, thread_pool_task *task, const void *argument)
{
    size_t total = matrix_batch_stride(batch);
    run_parts(device, batch, total, TASK_FLOATS, MIN(total, TASK_FLOATS), task, argument);
}

static float *matrix_of(struct matrix_batch batch, size_t matrix)
{
    return batch.data + matrix * matrix_batch_stride(batch);
}

/* These move the elements of a batch's matrix that are consecutive in the arrays, from number `element` there on. */

INLINE void store_placed(struct matrix_batch batch, struct matrix_places places, size_t matrix, size_t element,
                         size_t left, vec value)
{
    if (!places.transposed) {
        vec_store_partial(matrix_of(batch, matrix) + element, left, value);
        return;
    }
    float lanes[LANES];
    vec_store(lanes, value);
    for (size_t i = 0; i < MIN(left, LANES); i++)
        matrix_of(batch, matrix)[matrix_places_index(places, batch, element + i)] = lanes[i];
}

INLINE vec load_placed(struct matrix_batch batch, struct matrix_places places, size_t matrix, size_t element,
                       size_t left)
{
    if (!places.transposed)
        return vec_load_partial(matrix_of(batch, matrix) + element, left);
    float lanes[LANES] = {0};
    for (size_t i = 0; i < MIN(left, LANES); i++)
        lanes[i] = matrix_of(batch, matrix)[matrix_places_index(places, batch, element + i)];
    return vec_load(lanes);
}

static void momentum_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct momentum_update op = *(const struct momentum_update *)argument;
    for (size_t index = begin; index < end; index++) {
        struct part part = part_of(index, matrix_batch_stride(op.after), TASK_FLOATS);
        float *momentum = op.momentum + op.places.starts[part.matrix];
        float *gradient = op.gradient + op.places.starts[part.matrix];
        for (size_t i = part.first; i < part.first + part.count; i += LANES) {
            size_t left = part.first + part.count - i;
            vec before = vec_load_partial(momentum + i, left);
            vec clipped = vec_mul(vec_load_partial(gradient + i, left), vec_splat(op.gradient_scale));
            vec after = vec_fma(clipped, vec_splat(op.one_minus_beta1), vec_mul(before, vec_splat(op.beta1)));
            vec_store_partial(momentum + i, left, after);
            vec_store_partial(gradient + i, left, vec_zero());
            store_placed(op.before, op.places, part.matrix, i, left, before);
            store_placed(op.after, op.places, part.matrix, i, left, after);
        }
    }
}

static void update_momentum(struct device *device, const struct momentum_update *op)
{
    run_elements(device, op->after, momentum_task, op);
}

struct subtract_args {
    float *weights;
    struct matrix_places places;
    struct matrix_batch x;
};

static void subtract_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct subtract_args args = *(const struct subtract_args *)argument;
    for (size_t index = begin; index < end; index++) {
        struct part part = part_of(index, matrix_batch_stride(args.x), TASK_FLOATS);
        float *weights = args.weights + args.places.starts[part.matrix];
        for (size_t i = part.first; i < part.first + part.count; i += LANES) {
            size_t left = part.first + part.count - i;
            vec step = load_placed(args.x, args.places, part.matrix, i, left);
            vec_store_partial(weights + i, left, vec_sub(vec_load_partial(weights + i, left), step));
        }
    }
}

static void subtract(struct device *device, float *weights, struct matrix_places places, struct matrix_batch x)
{
    run_elements(device, x, subtract_task, &(struct subtract_args){weights, places, x});
}

/* The arguments of the operations that go through a batch by rows or by columns. Each uses some of them. */
struct line_args {
    struct matrix_batch x;
    struct line_scales scales;
    double *sums, *largest;
    struct line_squares squares;
    float norm;
};

/* Runs one iteration of the task for each row of the batch. */
static void run_rows(struct device *device, thread_pool_task *task, const struct line_args *args)
{
    run_parts(device, args->x, (size_t)args->x.rows, 1, (size_t)args->x.columns, task, args);
}

static void sum_rows_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct line_args *args = argument;
    size_t columns = (size_t)args->x.columns;
    for (size_t row = begin; row < end; row++) {
        const float *x = args->x.data + row * columns;
        const float *scales = args->scales.rows ? args->scales.columns + row / (size_t)args->x.rows * columns : NULL;
        double sums[LANES] = {0}, total = 0, row_scale = scales ? args->scales.rows[row] : 1;
        for (size_t i = 0; i < columns; i += LANES) {
            float values[LANES], column_scales[LANES];
            vec_store(values, vec_load_partial(x + i, columns - i));
            vec_store(column_scales, scales ? vec_load_partial(scales + i, columns - i) : vec_splat(1));
            for (int lane = 0; lane < LANES; lane++) {
                double scaled = (double)values[lane] * column_scales[lane];
                sums[lane] += scaled * scaled;
            }
        }
        for (int lane = 0; lane < LANES; lane++)
            total += sums[lane];
        args->sums[row] = total * row_scale * row_scale;
    }
}

static void sum_rows(struct device *device, struct matrix_batch x, struct line_scales scales, double *sums)
{
    run_rows(device, sum_rows_task, &(struct line_args){x, scales, sums});
}

static void sum_columns_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct line_args *args = argument;
    size_t columns = (size_t)args->x.columns;
    for (size_t index = begin; index < end; index++) {
        struct part part = part_of(index, columns, SUMMED_COLUMNS);
        const float *x = matrix_of(args->x, part.matrix) + part.first;
        double *sums = args->sums + part.matrix * columns + part.first;
        memset(sums, 0, part.count * sizeof *sums);
        for (int row = args->x.rows; row > 0; row--, x += columns)
            for (size_t i = 0; i < part.count; i++)
                sums[i] += (double)x[i] * x[i];
    }
}

static void largest_column_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct line_args *args = argument;
    size_t columns = (size_t)args->x.columns;
    for (size_t matrix = begin; matrix < end; matrix++) {
        double largest = 0;
        for (size_t i = matrix * columns; i < (matrix + 1) * columns; i++)
            largest = MAX(largest, args->sums[i]);
        args->largest[matrix] = largest;
    }
}

static void sum_columns(struct device *device, struct matrix_batch x, double *sums, double *largest)
{
    struct line_args args = {x, .sums = sums, .largest = largest};
    size_t columns = (size_t)x.columns;
    run_parts(device, x, columns, SUMMED_COLUMNS, (size_t)x.rows * MIN(columns, SUMMED_COLUMNS), sum_columns_task,
              &args);
    run_parts(device, x, 1, 1, columns, largest_column_task, &args);
}

static void find_scales_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct line_args *args = argument;
    size_t rows = (size_t)args->x.rows, columns = (size_t)args->x.columns;
    for (size_t matrix = begin; matrix < end; matrix++) {
        double largest_row = 0, largest_column = rank_arrays_max(args->squares.largest_columns, matrix);
        for (size_t i = matrix * rows; i < (matrix + 1) * rows; i++)
            largest_row = fmax(largest_row, rank_arrays_sum(args->squares.rows, i));
        for (size_t i = matrix * rows; i < (matrix + 1) * rows; i++)
            args->scales.rows[i] = dimuon_line_scale(rank_arrays_sum(args->squares.rows, i), largest_row);
        for (size_t i = matrix * columns; i < (matrix + 1) * columns; i++)
            args->scales.columns[i] = dimuon_line_scale(args->squares.columns[i], largest_column);
    }
}

static void find_scales(struct device *device, struct matrix_batch x, const struct line_squares *squares,
                        struct line_scales out)
{
    run_parts(device, x, 1, 1, (size_t)x.rows + (size_t)x.columns, find_scales_task,
              &(struct line_args){x, out, .squares = *squares});
}

static void normalize_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct line_args *args = argument;
    size_t rows = (size_t)args->x.rows, columns = (size_t)args->x.columns;
    float root = 0;
    for (size_t row = begin; row < end; row++) {
        size_t matrix = row / rows;
        if (row == begin || row % rows == 0) {
            double squares = 0;
            for (size_t i = matrix * rows; i < (matrix + 1) * rows; i++)
                squares += rank_arrays_sum(args->squares.rows, i);
            root = dimuon_root_multiplier(squares, args->norm);
        }
        float *x = args->x.data + row * columns;
        const float *scales = args->scales.columns + matrix * columns;
        vec row_scale = vec_splat(args->scales.rows[row] * root);
        for (size_t i = 0; i < columns; i += LANES) {
            vec column_scale = vec_mul(vec_load_partial(scales + i, columns - i), vec_splat(root));
            vec_store_partial(x + i, columns - i,
                              vec_mul(vec_mul(vec_load_partial(x + i, columns - i), row_scale), column_scale));
        }
    }
}

static void normalize(struct device *device, struct matrix_batch x, struct line_scales scales,
                      struct rank_arrays row_squares, float norm)
{
    run_rows(device, normalize_task, &(struct line_args){x, scales, .squares.rows = row_squares, .norm = norm});
}

struct product_args {
    struct cpu *cpu;
    struct matrix_batch a, b, out;
    int gram_terms;                      /* if not 0, b is a', and `out` has this many matrices for each of a's */
    const struct polynomial *polynomial; /* if not NULL, the product is the square in this polynomial of a */
};

static void finish_polynomial(const struct polynomial *polynomial, const float *x, float *square, size_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        vec linear = vec_mul(vec_load_partial(x + i, count - i), vec_splat(polynomial->linear));
        vec_store_partial(square + i, count - i,
                          vec_fma(vec_load_partial(square + i, count - i), vec_splat(polynomial->quadratic), linear));
    }
}

static void multiply_rectangle(const struct product_args *args, struct part rows, struct part columns, int thread)
{
    size_t depth = (size_t)args->a.columns, width = (size_t)args->out.columns;
    float *out = matrix_of(args->out, rows.matrix) + rows.first * width + columns.first;
    struct matmul matmul = {rows.count, columns.count, depth, .c = out, .c_stride = width, .mode = MATMUL_SET};
    if (args->gram_terms > 0) {
        struct part term = part_of(rows.matrix, depth, GRAM_COLUMNS);
        const float *x = matrix_of(args->a, term.matrix) + term.first;
        matmul.depth = term.count;
        matmul.a = matmul_a_rows(x + rows.first * depth, depth);
        matmul.b = matmul_b_transposed(matmul_b_rows(x + columns.first * depth, depth));
    } else {
        matmul.a = matmul_a_rows(matrix_of(args->a, rows.matrix) + rows.first * depth, depth);
        matmul.b = matmul_b_rows(matrix_of(args->b, rows.matrix) + columns.first, width);
    }
    matmul_in_task(args->cpu, &matmul, thread);
    for (size_t i = 0; args->polynomial && i < rows.count; i++) {
        size_t row = rows.first + i;
        finish_polynomial(args->polynomial, matmul.a.data + i * depth + columns.first, out + i * width, columns.count);
        if (row >= columns.first && row < columns.first + columns.count)
            out[i * width + row - columns.first] += args->polynomial->constant;
    }
}

static void product_task(const void *argument, size_t begin, size_t end, int thread)
{
    const struct product_args *args = argument;
    for (size_t index = begin; index < end; index++) {
        struct part columns = part_of(index, (size_t)args->out.columns, PRODUCT_COLUMNS);
        multiply_rectangle(args, part_of(columns.matrix, (size_t)args->out.rows, PRODUCT_ROWS), columns, thread);
    }
}

static void run_product(struct device *device, struct product_args args)
{
    size_t rows = (size_t)args.out.rows, columns = (size_t)args.out.columns;
    size_t rectangles = CEIL_DIV(rows, PRODUCT_ROWS) * CEIL_DIV(columns, PRODUCT_COLUMNS);
    args.cpu = cpu_of(device);
    run_parts(device, args.out, rectangles, 1, rows * (columns + (size_t)args.a.columns), product_task, &args);
}

static void add_gram_terms_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct product_args *args = argument;
    size_t terms = (size_t)args->gram_terms;
    for (size_t index = begin; index < end; index++) {
        struct part part = part_of(index, matrix_batch_stride(args->out), TASK_FLOATS);
        float *out = matrix_of(args->out, part.matrix) + part.first;
        const float *sum = matrix_of(args->a, part.matrix * terms) + part.first;
        for (size_t term = 1; term < terms; term++, sum = out)
            row_add(sum, matrix_of(args->a, part.matrix * terms + term) + part.first, part.count, out);
    }
}

static void gram(struct device *device, struct matrix_batch x, struct matrix_batch out, void *workspace)
{
    int count = gram_terms(x);
    struct matrix_batch terms = {count > 1 ? workspace : out.data, x.count * count, x.rows, x.rows};
    run_product(device, (struct product_args){.a = x, .out = terms, .gram_terms = count});
    if (count > 1)
        run_elements(device, out, add_gram_terms_task,
                     &(struct product_args){.a = terms, .out = out, .gram_terms = count});
}

static void multiply(struct device *device, struct matrix_batch a, struct matrix_batch b, struct matrix_batch out)
{
    run_product(device, (struct product_args){.a = a, .b = b, .out = out});
}

static void polynomial(struct device *device, struct matrix_batch x, struct polynomial coefficients,
                       struct matrix_batch out)
{
    run_product(device, (struct product_args){.a = x, .b = x, .out = out, .polynomial = &coefficients});
}

void dimuon_install(struct device *device)
{
    device->dimuon = (struct dimuon_ops){update_momentum, subtract, sum_rows, sum_columns, find_scales,
                                         normalize,       gram,     multiply, polynomial};
}
