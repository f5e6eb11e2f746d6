/* The short causal convolution before a delta rule. A task takes a vector of channels through one tree. */
#include "kernels/cpu/ops/ops.h"

#define EARLIER (CONVOLUTION_TAPS - 1)

struct job {
    const struct convolution *op;
    const float *from;
    float *to;
};

struct lanes {
    const struct stretch *first, *end;
    size_t channels, channel, left;
    vec weights[CONVOLUTION_TAPS];
};

static struct lanes lanes_of(const struct convolution *op, size_t task)
{
    size_t channels = (size_t)op->channels, tree = task / CEIL_DIV(channels, LANES),
           channel = task % CEIL_DIV(channels, LANES) * LANES;
    const struct recurrence *recurrence = &op->recurrence;
    struct lanes lanes = {recurrence->stretches + recurrence->trees[tree],
                          recurrence->stretches + recurrence->trees[tree + 1], channels, channel, channels - channel};
    for (size_t tap = 0; tap < CONVOLUTION_TAPS; tap++) {
        float weights[LANES];
        for (size_t i = 0; i < LANES; i++)
            weights[i] = i < lanes.left ? op->weights[(channel + i) * CONVOLUTION_TAPS + tap] : 0;
        lanes.weights[tap] = vec_load(weights);
    }
    return lanes;
}

static float *in_slot(const struct convolution *op, const struct lanes *lanes, int slot, size_t row)
{
    return op->recurrence.slots + (size_t)slot * op->recurrence.slot_stride + row * lanes->channels + lanes->channel;
}

INLINE void load_window(const struct convolution *op, const struct lanes *lanes, int slot, vec window[CONVOLUTION_TAPS])
{
    for (size_t i = 0; i < EARLIER; i++)
        window[i] = slot < 0 ? vec_zero() : vec_load_some(in_slot(op, lanes, slot, i), lanes->left);
}

static void forward_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct job *job = context;
    for (size_t task = begin; task < end; task++) {
        struct lanes lanes = lanes_of(job->op, task);
        for (const struct stretch *stretch = lanes.first; stretch < lanes.end; stretch++) {
            vec window[CONVOLUTION_TAPS];
            load_window(job->op, &lanes, stretch->from, window);
            for (int row = stretch->first_row; row < stretch->first_row + stretch->rows; row++) {
                size_t index = (size_t)row * lanes.channels + lanes.channel;
                vec sum = vec_zero();
                window[EARLIER] = vec_load_some(job->from + index, lanes.left);
                for (size_t tap = 0; tap < CONVOLUTION_TAPS; tap++)
                    sum = vec_fma(lanes.weights[tap], window[tap], sum);
                for (size_t i = 0; i < EARLIER; i++)
                    window[i] = window[i + 1];
                vec_store_some(job->op->sums + index, lanes.left, sum);
                vec_store_some(job->to + index, lanes.left, vec_mul(sum, vec_sigmoid(sum)));
            }
            for (size_t i = 0; stretch->to >= 0 && i < EARLIER; i++)
                vec_store_some(in_slot(job->op, &lanes, stretch->to, i), lanes.left, window[i]);
        }
    }
}

/* The window holds what later rows have added to the gradients of the rows in it. */
static void backward_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct job *job = context;
    for (size_t task = begin; task < end; task++) {
        struct lanes lanes = lanes_of(job->op, task);
        while (lanes.end > lanes.first) {
            const struct stretch *stretch = --lanes.end;
            vec window[CONVOLUTION_TAPS], others[CONVOLUTION_TAPS];
            load_window(job->op, &lanes, stretch->to, window);
            for (int row = stretch->first_row + stretch->rows - 1; row >= stretch->first_row; row--) {
                size_t index = (size_t)row * lanes.channels + lanes.channel;
                vec sum = vec_load_some(job->op->sums + index, lanes.left);
                vec dsum = vec_mul(vec_load_some(job->from + index, lanes.left), vec_silu_slope(sum, vec_sigmoid(sum)));
                for (int tap = EARLIER; tap >= 0; tap--)
                    window[tap] = vec_fma(lanes.weights[tap], dsum, tap > 0 ? window[tap - 1] : vec_zero());
                vec_store_some(job->to + index, lanes.left, window[EARLIER]);
            }
            load_window(job->op, &lanes, stretch->from, others);
            for (size_t i = 0; stretch->from >= 0 && i < EARLIER; i++)
                vec_store_some(in_slot(job->op, &lanes, stretch->from, i), lanes.left, vec_add(others[i], window[i]));
        }
    }
}

static void for_lanes(struct device *device, pool_task *task, const struct job *job)
{
    const struct recurrence *recurrence = &job->op->recurrence;
    size_t count = (size_t)recurrence->tree_count * CEIL_DIV((size_t)job->op->channels, LANES);
    size_t mean_rows = CEIL_DIV((size_t)recurrence->rows, (size_t)recurrence->tree_count);
    pool_run(cpu_of(device)->pool, count, MAX(rows_per_task((mean_rows + LANES) * LANES), 16), task, job);
}

static void convolve(struct device *device, const struct convolution *op, const float *x, float *y)
{
    for_lanes(device, forward_task, &(struct job){op, x, y});
}

static void convolve_backward(struct device *device, const struct convolution *op, const float *dy, float *dx)
{
    recurrence_clear(device, &op->recurrence);
    for_lanes(device, backward_task, &(struct job){op, dy, dx});
}

void convolution_install(struct device *device)
{
    device->convolve = convolve;
    device->convolve_backward = convolve_backward;
}
