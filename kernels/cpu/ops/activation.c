/* The activation of an MLP (`struct activation`), forward and backward, row by row. */
#include "kernels/cpu/ops/linear.h"

struct activation_args {
    const struct activation *op;
    struct tensor gate_up, dhidden, dscales;
};

/* The two factors of a GLU, and their derivatives with respect to gate and up. */
struct glu_factors {
    vec gate, up, gate_derivative, up_derivative;
};

INLINE struct glu_factors glu_factors(struct glu glu, vec gate, vec up)
{
    const vec one = vec_splat(1), alpha = vec_splat(glu.alpha), limit = vec_splat(glu.limit);
    const vec lower_limit = vec_splat(-glu.limit);
    vec g = vec_min(limit, gate), beta_g = vec_mul(vec_splat(glu.beta), g), z = vec_mul(g, vec_fma(beta_g, g, alpha));
    /* With the cube, a gate of only -10 would give a subnormal, which is slow in the matmul that follows. */
    vec s = vec_zero_if_below(z, vec_splat(glu.beta != 0 ? -60 : -INFINITY), vec_sigmoid(z));
    vec gated = vec_mul(g, s), dz = vec_fma(vec_mul(vec_splat(3), beta_g), g, alpha);
    return (struct glu_factors){
        gated,
        vec_add(vec_max(lower_limit, vec_min(limit, up)), vec_splat(glu.up_offset)),
        vec_zero_if_below(limit, gate, vec_fma(vec_mul(gated, dz), vec_sub(one, s), s)),
        vec_zero_if_below(limit, up, vec_zero_if_below(up, lower_limit, one)),
    };
}

static float scale_of(const struct activation *op, size_t row)
{
    float given = op->scales.data ? *tensor_floats(op->scales, row) : 1;
    return op->sigmoid ? sigmoid(given) : given;
}

static void glu_forward(struct glu glu, const float *gates, size_t width, vec scale, float *hidden)
{
    for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES) {
        struct glu_factors f =
            glu_factors(glu, vec_load_partial(gates + i, left), vec_load_partial(gates + width + i, left));
        vec_store_partial(hidden + i, left, vec_mul(vec_mul(f.gate, f.up), scale));
    }
}

static void squared_relu_forward(const float *ups, size_t width, vec scale, float *hidden)
{
    for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES) {
        vec relu = vec_max(vec_zero(), vec_load_partial(ups + i, left));
        vec_store_partial(hidden + i, left, vec_mul(vec_mul(relu, relu), scale));
    }
}

/* Returns x Phi(x), where Phi is the normal distribution function, as max(x, 0) - |x| Phi(-|x|). The polynomial is a
 * minimax fit of log(2 Phi(-a)) for a from 0 to 6, which gives Phi to within 2e-8 before rounding. Beyond 6, Phi(-a) is
 * below 1e-9 and counts as zero. */
INLINE vec vec_gelu(vec x)
{
    static const float coefficients[] = {-1.61726018e-6F, 2.33721003e-5F, -1.11743677e-4F, -1.33001173e-4F,
                                         4.94010653e-3F,  -0.0364136063F, -0.318291962F,   -0.797885895F};
    const vec limit = vec_splat(6);
    vec magnitude = vec_max(x, vec_sub(vec_zero(), x)), a = vec_min(limit, magnitude), sum = vec_splat(coefficients[0]);
    UNROLLED_IN_FULL
    for (size_t i = 1; i < sizeof coefficients / sizeof *coefficients; i++)
        sum = vec_fma(sum, a, vec_splat(coefficients[i]));
    vec twice_tail = vec_zero_if_below(limit, magnitude, vec_exp(vec_mul(sum, a)));
    return vec_fma(vec_mul(a, vec_splat(-0.5F)), twice_tail, vec_max(vec_zero(), x));
}

static void gelu_forward(struct activation_function function, const float *ups, size_t width, vec scale, float *hidden)
{
    struct glu glu = activation_glu(function);
    for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES) {
        vec up = vec_load_partial(ups + i, left);
        vec gelu = function.kind == ACTIVATION_GELU ? vec_gelu(up) : glu_factors(glu, up, up).gate;
        vec_store_partial(hidden + i, left, vec_mul(gelu, scale));
    }
}

static void forward_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct activation_args *args = argument;
    const struct activation *op = args->op;
    size_t width = (size_t)op->hidden.width;
    for (size_t row = begin; row < end; row++) {
        float *gate_up = tensor_floats(args->gate_up, row), *hidden = tensor_floats(op->hidden, row);
        vec scale = vec_splat(scale_of(op, row));
        if (activation_is_gated(op->function))
            glu_forward(activation_glu(op->function), gate_up, width, scale, hidden);
        else if (activation_is_gelu(op->function))
            gelu_forward(op->function, gate_up, width, scale, hidden);
        else
            squared_relu_forward(gate_up, width, scale, hidden);
    }
}

/* These two recompute one row of `hidden`, replace its inputs with their gradients, and return its scale's gradient. */
static float glu_backward(const struct activation_args *args, size_t row)
{
    struct glu glu = activation_glu(args->op->function);
    size_t width = (size_t)args->op->hidden.width;
    const float *dhidden = tensor_floats(args->dhidden, row);
    float *gates = tensor_floats(args->gate_up, row), *ups = gates + width;
    float *hidden = tensor_floats(args->op->hidden, row);
    vec scale = vec_splat(scale_of(args->op, row)), dscale = vec_zero();
    for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES) {
        struct glu_factors f = glu_factors(glu, vec_load_partial(gates + i, left), vec_load_partial(ups + i, left));
        vec unscaled = vec_mul(f.gate, f.up);
        vec dscaled = vec_load_partial(dhidden + i, left), dunscaled = vec_mul(dscaled, scale);
        dscale = vec_fma(dscaled, unscaled, dscale);
        vec_store_partial(hidden + i, left, vec_mul(unscaled, scale));
        vec_store_partial(gates + i, left, vec_mul(vec_mul(dunscaled, f.up), f.gate_derivative));
        vec_store_partial(ups + i, left, vec_mul(vec_mul(dunscaled, f.gate), f.up_derivative));
    }
    return vec_sum(dscale);
}

static float squared_relu_backward(const struct activation_args *args, size_t row)
{
    size_t width = (size_t)args->op->hidden.width;
    const float *dhidden = tensor_floats(args->dhidden, row);
    float *ups = tensor_floats(args->gate_up, row), *hidden = tensor_floats(args->op->hidden, row);
    vec scale = vec_splat(scale_of(args->op, row)), dscale = vec_zero();
    for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES) {
        vec relu = vec_max(vec_zero(), vec_load_partial(ups + i, left)), unscaled = vec_mul(relu, relu);
        vec dscaled = vec_load_partial(dhidden + i, left);
        dscale = vec_fma(dscaled, unscaled, dscale);
        vec_store_partial(hidden + i, left, vec_mul(unscaled, scale));
        vec_store_partial(ups + i, left, vec_mul(vec_mul(dscaled, scale), vec_add(relu, relu)));
    }
    return vec_sum(dscale);
}

static void backward_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct activation_args *args = argument;
    bool gated = activation_is_gated(args->op->function);
    for (size_t row = begin; row < end; row++) {
        vec dscale = vec_splat(gated ? glu_backward(args, row) : squared_relu_backward(args, row));
        if (args->op->sigmoid) {
            vec s = vec_sigmoid(vec_splat(*tensor_floats(args->op->scales, row)));
            dscale = vec_mul(dscale, vec_mul(s, vec_sub(vec_splat(1), s)));
        }
        if (args->dscales.data)
            vec_store_partial(tensor_floats(args->dscales, row), 1, dscale);
    }
}

static void for_rows(struct cpu *cpu, thread_pool_task *task, const struct activation_args *args)
{
    const struct activation *op = args->op;
    thread_pool_run(cpu->thread_pool, (size_t)(op->used_rows ? *op->used_rows : op->hidden.rows),
                    rows_per_task((size_t)op->hidden.width), task, args);
}

void activation_forward(struct cpu *cpu, const struct activation *op, struct tensor gate_up)
{
    for_rows(cpu, forward_task, &(struct activation_args){op, gate_up});
}

static void activation_backward(struct device *device, const struct activation *op, struct tensor gate_up,
                                struct tensor dhidden, struct tensor dscales)
{
    for_rows(cpu_of(device), backward_task, &(struct activation_args){op, gate_up, dhidden, dscales});
}

void activation_install(struct device *device)
{
    device->linear.activation_backward = activation_backward;
}
