/* The SwiGLU activation of an MLP (`struct swiglu`), forward and backward, row by row. */
#include "kernels/cpu/ops/linear.h"

struct swiglu_args {
    const struct swiglu *op;
    struct tensor gate_up, dhidden, dscales;
};

static float scale_of(const struct swiglu *op, size_t row)
{
    float given = op->scales.data ? *tensor_floats(op->scales, row) : 1;
    return op->sigmoid ? sigmoid(given) : given;
}

static void forward_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct swiglu_args *args = argument;
    size_t width = (size_t)args->op->hidden.width;
    for (size_t row = begin; row < end; row++) {
        const float *gates = tensor_floats(args->gate_up, row), *ups = gates + width;
        float *hidden = tensor_floats(args->op->hidden, row);
        vec scale = vec_splat(scale_of(args->op, row));
        for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES) {
            vec gate = vec_load_partial(gates + i, left), up = vec_load_partial(ups + i, left);
            vec_store_partial(hidden + i, left, vec_mul(vec_mul(vec_mul(gate, vec_sigmoid(gate)), up), scale));
        }
    }
}

/* Recomputes one row of `hidden`, replaces its gate and up with their gradients, and returns its scale's gradient. */
static float row_backward(const struct swiglu_args *args, size_t row)
{
    size_t width = (size_t)args->op->hidden.width;
    const float *dhidden = tensor_floats(args->dhidden, row);
    float *gates = tensor_floats(args->gate_up, row), *ups = gates + width;
    float *hidden = tensor_floats(args->op->hidden, row);
    vec scale = vec_splat(scale_of(args->op, row)), dscale = vec_zero();
    for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES) {
        vec gate = vec_load_partial(gates + i, left), up = vec_load_partial(ups + i, left);
        vec s = vec_sigmoid(gate), silu = vec_mul(gate, s), unscaled = vec_mul(silu, up);
        vec dscaled = vec_load_partial(dhidden + i, left), dunscaled = vec_mul(dscaled, scale);
        dscale = vec_fma(dscaled, unscaled, dscale);
        vec_store_partial(hidden + i, left, vec_mul(unscaled, scale));
        vec_store_partial(gates + i, left, vec_mul(vec_mul(dunscaled, up), vec_silu_derivative(gate, s)));
        vec_store_partial(ups + i, left, vec_mul(dunscaled, silu));
    }
    return vec_sum(dscale);
}

static void backward_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct swiglu_args *args = argument;
    for (size_t row = begin; row < end; row++) {
        vec dscale = vec_splat(row_backward(args, row));
        if (args->op->sigmoid) {
            vec s = vec_sigmoid(vec_splat(*tensor_floats(args->op->scales, row)));
            dscale = vec_mul(dscale, vec_mul(s, vec_sub(vec_splat(1), s)));
        }
        if (args->dscales.data)
            vec_store_partial(tensor_floats(args->dscales, row), 1, dscale);
    }
}

static void for_rows(struct cpu *cpu, thread_pool_task *task, const struct swiglu_args *args)
{
    const struct swiglu *op = args->op;
    thread_pool_run(cpu->thread_pool, (size_t)(op->used_rows ? *op->used_rows : op->hidden.rows),
                    rows_per_task((size_t)op->hidden.width), task, args);
}

void swiglu_forward(struct cpu *cpu, const struct swiglu *op, struct tensor gate_up)
{
    for_rows(cpu, forward_task, &(struct swiglu_args){op, gate_up});
}

static void swiglu_backward(struct device *device, const struct swiglu *op, struct tensor gate_up,
                            struct tensor dhidden, struct tensor dscales)
{
    for_rows(cpu_of(device), backward_task, &(struct swiglu_args){op, gate_up, dhidden, dscales});
}

void swiglu_install(struct device *device)
{
    device->linear.swiglu_backward = swiglu_backward;
}
