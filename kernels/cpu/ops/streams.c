/* Gated residual streams (kernels/ops/streams.h). Each row is handled by one thread. */
#include "kernels/cpu/ops/recurrence.h"

struct stream_args {
    const struct stream_read *op;
    const struct residual *sum;
    struct tensor given, first, second; /* going backward: the gradient that is given, and up to two that are found */
    void (*run_row)(const struct stream_args *args, size_t row);
};

static void rows_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct stream_args *args = argument;
    for (size_t row = begin; row < end; row++)
        args->run_row(args, row);
}

static void run_rows(struct device *device, struct tensor shape, struct stream_args args)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)shape.rows, rows_per_task((size_t)shape.width), rows_task,
                    &args);
}

static size_t source_row(const struct stream_read *op, size_t row)
{
    return op->index ? (size_t)op->index[row] : row;
}

/* Returns half of the factor with which a stream gets the branch. */
static float half_gate(const struct residual *sum, size_t row, size_t stream)
{
    return sum->gates.data ? sigmoid(tensor_floats(sum->gates, row)[stream] / (float)sum->gates.width) : 0.5F;
}

static void add_branch(const struct residual *sum, size_t row, size_t stream, float *out)
{
    size_t size = (size_t)sum->branch.width;
    const float *branch = tensor_floats(sum->branch, row);
    const float *x = sum->stream.data ? tensor_floats(sum->stream, row) + stream * size : NULL;
    vec gate = vec_splat(2 * half_gate(sum, row, stream));
    for (size_t i = 0, left = size; i < size; i += LANES, left -= LANES) {
        vec before = x ? vec_load_partial(x + i, left) : vec_zero();
        vec_store_partial(out + i, left, vec_fma(gate, vec_load_partial(branch + i, left), before));
    }
}

static void norm_row(const struct stream_args *args, size_t row)
{
    const struct stream_read *op = args->op;
    size_t size = (size_t)(op->x.width / op->count);
    for (size_t stream = 0; stream < (size_t)op->count; stream++) {
        float *x = tensor_floats(op->x, source_row(op, row)) + stream * size;
        if (args->sum->branch.data)
            add_branch(args->sum, row, stream, x);
        if (!op->normed.data)
            continue;
        const float *weight = op->weight + stream * size;
        float *normed = tensor_floats(op->normed, row) + stream * size;
        vec scale = vec_splat(head_inverse_rms(x, size, op->epsilon));
        for (size_t i = 0, left = size; i < size; i += LANES, left -= LANES) {
            vec scaled = vec_mul(vec_load_partial(x + i, left), scale);
            vec_store_partial(normed + i, left, vec_mul(scaled, vec_load_partial(weight + i, left)));
        }
    }
}

static void norm(struct device *device, const struct residual *input, const struct stream_read *op)
{
    run_rows(device, op->normed.data ? op->normed : op->x, (struct stream_args){op, input, .run_row = norm_row});
}

static vec inverse_count(const struct stream_read *op)
{
    return vec_splat(1 / (float)op->count);
}

/* It serves both directions. */
static void activate_row(const struct stream_args *args, size_t row)
{
    const struct stream_read *op = args->op;
    float *bottleneck = tensor_floats(op->bottleneck, row);
    for (size_t i = 0, width = (size_t)op->down.width, left = width; i < width; i += LANES, left -= LANES) {
        vec x = vec_mul(vec_load_partial(tensor_floats(op->down, row) + i, left), inverse_count(op));
        if (args->first.data) {
            vec derivative = vec_mul(vec_silu_derivative(x, vec_sigmoid(x)), inverse_count(op));
            vec_store_partial(tensor_floats(args->first, row) + i, left,
                              vec_mul(vec_load_partial(bottleneck + i, left), derivative));
        } else {
            vec_store_partial(bottleneck + i, left, vec_mul(x, vec_sigmoid(x)));
        }
    }
}

static void activate_backward(struct device *device, const struct stream_read *op, struct tensor ddown)
{
    run_rows(device, op->down, (struct stream_args){op, .first = ddown, .run_row = activate_row});
}

static void activate(struct device *device, const struct stream_read *op)
{
    activate_backward(device, op, (struct tensor){0});
}

static void mix_row(const struct stream_args *args, size_t row)
{
    const struct stream_read *op = args->op;
    const float *normed = tensor_floats(op->normed, row), *up = tensor_floats(op->up, row);
    for (size_t i = 0, size = (size_t)op->y.width, left = size; i < size; i += LANES, left -= LANES) {
        vec sum = vec_zero();
        for (size_t at = i; at < (size_t)op->up.width; at += size)
            sum = vec_fma(vec_sigmoid(vec_load_partial(up + at, left)), vec_load_partial(normed + at, left), sum);
        vec_store_partial(tensor_floats(op->y, row) + i, left, vec_mul(sum, inverse_count(op)));
    }
}

static void mix(struct device *device, const struct stream_read *op)
{
    run_rows(device, op->up, (struct stream_args){op, .run_row = mix_row});
}

static void mix_backward_row(const struct stream_args *args, size_t row)
{
    const struct stream_read *op = args->op;
    float *normed = tensor_floats(op->normed, row);
    for (size_t i = 0, size = (size_t)args->given.width, left = size; i < size; i += LANES, left -= LANES) {
        vec dterm = vec_mul(vec_load_partial(tensor_floats(args->given, row) + i, left), inverse_count(op));
        for (size_t at = i; at < (size_t)op->up.width; at += size) {
            vec gate = vec_sigmoid(vec_load_partial(tensor_floats(op->up, row) + at, left));
            vec dgate = vec_mul(dterm, vec_load_partial(normed + at, left));
            vec_store_partial(normed + at, left, vec_mul(dgate, vec_mul(gate, vec_sub(vec_splat(1), gate))));
        }
    }
}

static void mix_backward(struct device *device, const struct stream_read *op, struct tensor dy)
{
    run_rows(device, op->up, (struct stream_args){op, .given = dy, .run_row = mix_backward_row});
}

static void norm_backward_row(const struct stream_args *args, size_t row)
{
    const struct stream_read *op = args->op;
    const float *dy = tensor_floats(args->given, row);
    for (size_t first = 0, size = (size_t)args->given.width; first < (size_t)op->x.width; first += size) {
        const float *x = tensor_floats(op->x, source_row(op, row)) + first, *up = tensor_floats(op->up, row) + first;
        float *g = tensor_floats(op->normed, row) + first,
              *dx = tensor_floats(args->first, source_row(op, row)) + first;
        for (size_t i = 0, left = size; i < size; i += LANES, left -= LANES) {
            vec gate = vec_mul(vec_sigmoid(vec_load_partial(up + i, left)), inverse_count(op));
            vec dnormed = vec_fma(vec_load_partial(dy + i, left), gate, vec_load_partial(g + i, left));
            vec_store_partial(g + i, left, vec_mul(dnormed, vec_load_partial(op->weight + first + i, left)));
        }
        head_norm_backward(x, size, head_inverse_rms(x, size, op->epsilon), g);
        row_add(dx, g, size, dx);
    }
}

static void norm_backward(struct device *device, const struct stream_read *op, struct tensor dy, struct tensor dx)
{
    run_rows(device, op->up, (struct stream_args){op, .given = dy, .first = dx, .run_row = norm_backward_row});
}

static void sum_backward_row(const struct stream_args *args, size_t row)
{
    const struct residual *sum = args->sum;
    size_t size = (size_t)sum->branch.width, count = (size_t)sum->gates.width;
    float *dbranch = tensor_floats(args->first, row), *dgates = tensor_floats(args->second, row);
    for (size_t stream = 0; stream < count; stream++) {
        const float *dsum = tensor_floats(args->given, row) + stream * size;
        float half = half_gate(sum, row, stream);
        dgates[stream] = row_dot(dsum, tensor_floats(sum->branch, row), size) * 2 * half * (1 - half) / (float)count;
        for (size_t i = 0, left = size; i < size; i += LANES, left -= LANES) {
            vec before = stream > 0 ? vec_load_partial(dbranch + i, left) : vec_zero();
            vec_store_partial(dbranch + i, left,
                              vec_fma(vec_load_partial(dsum + i, left), vec_splat(2 * half), before));
        }
    }
}

static void sum_backward(struct device *device, const struct residual *sum, struct tensor dsum, struct tensor dbranch,
                         struct tensor dgates)
{
    run_rows(device, dsum, (struct stream_args){NULL, sum, dsum, dbranch, dgates, sum_backward_row});
}

void streams_install(struct device *device)
{
    device->streams =
        (struct stream_ops){norm, activate, mix, mix_backward, activate_backward, norm_backward, sum_backward};
}
