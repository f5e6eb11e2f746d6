/* The optimizer's two loops over an adapter: the gradient's sum of squares, for its norm, and the AdamW update. */
#include "kernels/cpu/ops/ops.h"

/* The sum of squares is split into at most this many parts, which are then added in order. The split depends only on
 * the length, so the thread count does not change the result. */
#define SUM_PARTS 256

struct squares_args {
    const float *x;
    size_t grain;
    double *parts;
};

/* Sums in double precision, because the square of a large but finite gradient overflows fp32. */
static void squares_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct squares_args *args = argument;
    double sums[LANES] = {0}, total = 0;
    for (size_t i = begin; i < end; i += LANES) {
        float lanes[LANES];
        vec_store(lanes, vec_load_partial(args->x + i, end - i));
        for (int lane = 0; lane < LANES; lane++)
            sums[lane] += (double)lanes[lane] * lanes[lane];
    }
    for (int lane = 0; lane < LANES; lane++)
        total += sums[lane];
    args->parts[begin / args->grain] = total;
}

static double sum_of_squares(struct device *device, const float *x, size_t count)
{
    double parts[SUM_PARTS] = {0}, total = 0;
    struct squares_args args = {x, MAX(CEIL_DIV(count, SUM_PARTS), TASK_FLOATS), parts};
    thread_pool_run(cpu_of(device)->thread_pool, count, args.grain, squares_task, &args);
    for (int i = 0; i < SUM_PARTS; i++)
        total += parts[i];
    return total;
}

static void adamw_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct adamw op = *(const struct adamw *)argument;
    for (size_t i = begin; i < end; i += LANES) {
        size_t left = end - i;
        vec gradient = vec_mul(vec_load_partial(op.gradient + i, left), vec_splat(op.gradient_scale));
        vec first = vec_mul(vec_load_partial(op.first_moment + i, left), vec_splat(op.beta1));
        vec second = vec_mul(vec_load_partial(op.second_moment + i, left), vec_splat(op.beta2));
        first = vec_fma(gradient, vec_splat(op.one_minus_beta1), first);
        second = vec_fma(vec_mul(gradient, vec_splat(op.one_minus_beta2)), gradient, second);
        vec denominator = vec_add(vec_div(vec_sqrt(second), vec_splat(op.sqrt_bias_correction)), vec_splat(op.epsilon));
        vec decayed = vec_mul(vec_load_partial(op.weights + i, left), vec_splat(op.decay));
        vec_store_partial(op.weights + i, left,
                          vec_fma(vec_div(first, denominator), vec_splat(-op.step_size), decayed));
        vec_store_partial(op.first_moment + i, left, first);
        vec_store_partial(op.second_moment + i, left, second);
        vec_store_partial(op.gradient + i, left, vec_zero());
    }
}

static void adamw(struct device *device, const struct adamw *op)
{
    thread_pool_run(cpu_of(device)->thread_pool, op->count, TASK_FLOATS, adamw_task, op);
}

void adamw_install(struct device *device)
{
    device->rows.sum_of_squares = sum_of_squares;
    device->rows.adamw = adamw;
}
