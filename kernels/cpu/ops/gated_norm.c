/* The gated RMS norm that follows a scan (`struct gated_norm`). Each group of each row is independent. The backward
 * pass recomputes y, so one function serves both directions. */
#include "kernels/cpu/ops/recurrence.h"

struct gated_norm_args {
    const struct gated_norm *op;
    struct tensor dy; /* omitted in the forward pass */
};

/* One group of one row. */
struct group {
    const float *x, *weights;
    float *z, *y, *dy;
    size_t size;
    float epsilon;
};

INLINE void norm_then_gate(struct group g, bool is_silu, bool backward)
{
    float scale = head_inverse_rms(g.x, g.size, g.epsilon);
    for (size_t i = 0, left = g.size; i < g.size; i += LANES, left -= LANES) {
        vec weight = vec_load_partial(g.weights + i, left), z = vec_load_partial(g.z + i, left);
        vec normed = vec_mul(vec_mul(vec_load_partial(g.x + i, left), vec_splat(scale)), weight);
        vec gate_value = vec_sigmoid(z), gate = is_silu ? vec_mul(z, gate_value) : gate_value;
        vec_store_partial(g.y + i, left, vec_mul(gate, normed));
        if (backward) {
            vec given = vec_load_partial(g.dy + i, left);
            vec derivative = is_silu ? vec_silu_derivative(z, gate_value) : vec_mul(gate, vec_sub(vec_splat(1), gate));
            vec_store_partial(g.z + i, left, vec_mul(vec_mul(given, normed), derivative));
            vec_store_partial(g.dy + i, left, vec_mul(vec_mul(given, gate), weight));
        }
    }
    if (backward)
        head_norm_backward(g.x, g.size, scale, g.dy);
}

/* Until the last loop, y holds silu(z) * x. */
INLINE void gate_then_norm(struct group g, bool backward)
{
    for (size_t i = 0, left = g.size; i < g.size; i += LANES, left -= LANES) {
        vec z = vec_load_partial(g.z + i, left);
        vec_store_partial(g.y + i, left, vec_mul(vec_mul(z, vec_sigmoid(z)), vec_load_partial(g.x + i, left)));
        if (backward)
            vec_store_partial(g.dy + i, left,
                              vec_mul(vec_load_partial(g.dy + i, left), vec_load_partial(g.weights + i, left)));
    }
    float scale = head_inverse_rms(g.y, g.size, g.epsilon);
    if (backward)
        head_norm_backward(g.y, g.size, scale, g.dy);
    for (size_t i = 0, left = g.size; i < g.size; i += LANES, left -= LANES) {
        vec normed = vec_mul(vec_load_partial(g.y + i, left), vec_splat(scale));
        vec_store_partial(g.y + i, left, vec_mul(normed, vec_load_partial(g.weights + i, left)));
        if (backward) {
            vec z = vec_load_partial(g.z + i, left), gate_value = vec_sigmoid(z);
            vec dgated = vec_load_partial(g.dy + i, left), dgate = vec_mul(dgated, vec_load_partial(g.x + i, left));
            vec_store_partial(g.z + i, left, vec_mul(dgate, vec_silu_derivative(z, gate_value)));
            vec_store_partial(g.dy + i, left, vec_mul(dgated, vec_mul(z, gate_value)));
        }
    }
}

INLINE void run_group(const struct gated_norm_args *args, size_t row, size_t first, bool backward)
{
    const struct gated_norm *op = args->op;
    struct group group = {
        .x = tensor_floats(op->x, row) + first,
        .weights = op->weight + (op->gate == SILU_THEN_NORM ? first : 0),
        .z = tensor_floats(op->z, row) + first,
        .y = tensor_floats(op->y, row) + first,
        .dy = backward ? tensor_floats(args->dy, row) + first : NULL,
        .size = (size_t)op->size,
        .epsilon = op->epsilon,
    };
    if (op->gate == SILU_THEN_NORM)
        gate_then_norm(group, backward);
    else
        norm_then_gate(group, op->gate == NORM_THEN_SILU, backward);
}

static void groups_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct gated_norm_args *args = argument;
    size_t size = (size_t)args->op->size, groups = (size_t)args->op->x.width / size;
    for (size_t i = begin; i < end; i++) {
        if (args->dy.data)
            run_group(args, i / groups, i % groups * size, true);
        else
            run_group(args, i / groups, i % groups * size, false);
    }
}

static void run_groups(struct device *device, const struct gated_norm *op, struct tensor dy)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->x.rows * (size_t)(op->x.width / op->size),
                    rows_per_task((size_t)op->size), groups_task, &(struct gated_norm_args){op, dy});
}

static void gated_norm(struct device *device, const struct gated_norm *op)
{
    run_groups(device, op, (struct tensor){0});
}

void gated_norm_install(struct recurrence_ops *ops)
{
    ops->gated_norm = gated_norm;
    ops->gated_norm_backward = run_groups;
}
