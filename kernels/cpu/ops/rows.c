/* The embedding, the fused residual addition and RMS norm, and copies (kernels/ops/rows.h). Each row is handled by one
 * thread. */
#include "kernels/cpu/ops/ops.h"

struct embed_args {
    const struct matrix *table;
    const int32_t *tokens;
    int first;
    float scale;
    struct tensor out;
};

/* The table is packed in panels like any weight, so the elements of one of its rows are LANES apart. */
static void embed_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct embed_args *args = argument;
    const struct matrix *table = args->table;
    size_t width = (size_t)table->inputs;
    for (size_t i = begin; i < end; i++) {
        float *out = tensor_floats(args->out, i);
        int row = args->tokens[i] - args->first;
        if (row < 0 || row >= table->outputs) {
            memset(out, 0, width * sizeof *out);
            continue;
        }
        size_t start = (size_t)row / LANES * width * LANES + (size_t)row % LANES;
        for (size_t k = 0; k < width; k++)
            out[k] = args->scale * dtype_read(table->dtype, table->data, start + k * LANES);
    }
}

static void embed(struct device *device, const struct matrix *table, const int32_t *tokens, int first, float scale,
                  struct tensor out)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)out.rows, 4, embed_task,
                    &(struct embed_args){table, tokens, first, scale, out});
}

static size_t source_row(const struct norm *op, size_t row)
{
    return op->index ? (size_t)op->index[row] : row;
}

static float inverse_rms(const float *x, size_t width, float epsilon)
{
    return 1 / sqrtf(row_dot(x, x, width) / (float)width + epsilon);
}

/* Adds the branch, if any, to one row of the residual stream, and returns the row to normalize. */
static const float *add_branch(const struct norm *op, size_t row)
{
    if (!op->branch.data)
        return tensor_floats(op->x, source_row(op, row));
    float *sum = tensor_floats(op->sum, row);
    if (op->x.data)
        row_add(tensor_floats(op->x, row), tensor_floats(op->branch, row), (size_t)op->sum.width, sum);
    else
        memcpy(sum, tensor_floats(op->branch, row), (size_t)op->sum.width * sizeof *sum);
    return sum;
}

static void norm_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct norm *op = argument;
    size_t width = (size_t)op->y.width;
    for (size_t row = begin; row < end; row++) {
        const float *x = add_branch(op, row);
        if (!op->y.data)
            continue;
        float *y = tensor_floats(op->y, row);
        vec scale = vec_splat(inverse_rms(x, width, op->epsilon));
        for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES) {
            vec normed = vec_mul(vec_load_partial(x + i, left), scale);
            vec_store_partial(y + i, left, vec_mul(normed, vec_load_partial(op->weight + i, left)));
        }
    }
}

static void norm(struct device *device, const struct norm *op)
{
    struct tensor shape = op->y.data ? op->y : op->sum;
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)shape.rows, rows_per_task((size_t)shape.width), norm_task, op);
}

struct norm_backward_args {
    const struct norm *op;
    struct tensor dy, dx;
    bool accumulates;
};

/* With g = weight * dy and s = 1 / rms(x), the gradient of x is s g - x s^3 mean(g x). */
static void norm_backward_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct norm_backward_args *args = argument;
    const struct norm *op = args->op;
    size_t width = (size_t)args->dy.width;
    for (size_t row = begin; row < end; row++) {
        const float *x = tensor_floats(op->x, source_row(op, row));
        float *dy = tensor_floats(args->dy, row), *dx = tensor_floats(args->dx, source_row(op, row));
        float *g = args->accumulates ? dy : dx;
        for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES)
            vec_store_partial(g + i, left,
                              vec_mul(vec_load_partial(dy + i, left), vec_load_partial(op->weight + i, left)));
        float s = inverse_rms(x, width, op->epsilon);
        vec x_factor = vec_splat(-s * s * s * row_dot(g, x, width) / (float)width);
        for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES) {
            vec scaled = vec_mul(vec_load_partial(g + i, left), vec_splat(s));
            vec gradient = vec_fma(vec_load_partial(x + i, left), x_factor, scaled);
            vec_store_partial(dx + i, left,
                              args->accumulates ? vec_add(vec_load_partial(dx + i, left), gradient) : gradient);
        }
    }
}

static void norm_backward(struct device *device, const struct norm *op, struct tensor dy, struct tensor dx,
                          struct tensor dbranch)
{
    /* Activations are fp32, so `dbranch` aliases `dx` if there is one. */
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)dy.rows, rows_per_task((size_t)dy.width), norm_backward_task,
                    &(struct norm_backward_args){op, dy, dbranch, dx.data != NULL});
}

static void copy(struct device *device, struct tensor to, struct tensor from)
{
    (void)device;
    for (size_t row = 0; row < (size_t)to.rows; row++)
        memcpy(tensor_floats(to, row), tensor_floats(from, row), (size_t)to.width * sizeof(float));
}

void rows_install(struct device *device)
{
    device->rows.embed = embed;
    device->rows.norm = norm;
    device->rows.norm_backward = norm_backward;
    device->rows.copy = copy;
}
