/* The gated RMS norm that follows the delta rule (`struct gated_norm`). Each head of each row is independent. The
 * backward pass recomputes y, so one function serves both directions. */
#include "kernels/cpu/ops/recurrence.h"

struct gated_norm_args {
    const struct gated_norm *op;
    struct tensor dy; /* omitted in the forward pass */
};

INLINE void run_head(const struct gated_norm_args *args, size_t row, size_t first, bool backward)
{
    const struct gated_norm *op = args->op;
    const float *x = tensor_floats(op->x, row) + first, *weights = op->weight;
    float *z = tensor_floats(op->z, row) + first, *y = tensor_floats(op->y, row) + first;
    float *dy = backward ? tensor_floats(args->dy, row) + first : NULL;
    size_t size = (size_t)op->size;
    float scale = head_inverse_rms(x, size, op->epsilon);
    for (size_t i = 0, left = size; i < size; i += LANES, left -= LANES) {
        vec weight = vec_load_partial(weights + i, left), gate = vec_load_partial(z + i, left);
        vec normed = vec_mul(vec_mul(vec_load_partial(x + i, left), vec_splat(scale)), weight);
        vec gate_value = vec_sigmoid(gate), silu = vec_mul(gate, gate_value);
        vec_store_partial(y + i, left, vec_mul(silu, normed));
        if (backward) {
            vec given = vec_load_partial(dy + i, left);
            vec_store_partial(z + i, left, vec_mul(vec_mul(given, normed), vec_silu_derivative(gate, gate_value)));
            vec_store_partial(dy + i, left, vec_mul(vec_mul(given, silu), weight));
        }
    }
    if (backward)
        head_norm_backward(x, size, scale, dy);
}

static void heads_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct gated_norm_args *args = argument;
    size_t size = (size_t)args->op->size, heads = (size_t)args->op->x.width / size;
    for (size_t i = begin; i < end; i++) {
        if (args->dy.data)
            run_head(args, i / heads, i % heads * size, true);
        else
            run_head(args, i / heads, i % heads * size, false);
    }
}

static void run_heads(struct device *device, const struct gated_norm *op, struct tensor dy)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->x.rows * (size_t)(op->x.width / op->size),
                    rows_per_task((size_t)op->size), heads_task, &(struct gated_norm_args){op, dy});
}

static void gated_norm(struct device *device, const struct gated_norm *op)
{
    run_heads(device, op, (struct tensor){0});
}

void gated_norm_install(struct recurrence_ops *ops)
{
    ops->gated_norm = gated_norm;
    ops->gated_norm_backward = run_heads;
}
