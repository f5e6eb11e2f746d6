#include "model/lora/adamw_overflow.h"

#include "base/log.h"
#include "base/progress.h"
#include "model/model.h"

#include <math.h>

#define SQUARED_LIMIT (OVERFLOW_LIMIT * OVERFLOW_LIMIT)
#define ROUNDING 1.00001 /* more than the relative error of a step's arithmetic in fp32 */
#define CHUNK_FLOATS 16384

static double ratio_bound(const struct adapter_bounds *after, const struct adamw *step)
{
    return after->first_moment / step->epsilon * ROUNDING;
}

/* Returns bounds that hold after the step. No element of the gradient is larger than its norm. */
static struct adapter_bounds advance(struct adapter_bounds before, const struct adamw *step, double norm)
{
    double gradient = norm * step->gradient_scale;
    struct adapter_bounds after = {
        .first_moment = (step->beta1 * before.first_moment + step->one_minus_beta1 * gradient) * ROUNDING,
        .second_moment = (step->beta2 * before.second_moment + step->one_minus_beta2 * gradient * gradient) * ROUNDING,
    };
    after.weights = (fabsf(step->decay) * before.weights + step->step_size * ratio_bound(&after, step)) * ROUNDING;
    return after;
}

/* These comparisons are false for NaN. */

static bool moments_are_in_range(double first, double second)
{
    return fabs(first) < OVERFLOW_LIMIT && second >= 0 && second < SQUARED_LIMIT;
}

/* `ratio` is the first moment over the root of the second. It has to be finite even if the learning rate is zero. */
static bool update_is_in_range(double weight, double ratio)
{
    return fabs(weight) < OVERFLOW_LIMIT && fabs(ratio) < SQUARED_LIMIT;
}

/* What trying a step on the parameters has shown so far. */
struct trial {
    struct adapter_bounds before;
    bool moments_overflow, weights_overflow;
    size_t reset_count;
};

/* Follows the formula of kernels/ops/rows.h's adamw. */
static void try_parameter(struct trial *trial, const struct adamw *step, float weight, float first, float second,
                          float gradient)
{
    trial->before.weights = MAX(trial->before.weights, isnan(weight) ? INFINITY : fabsf(weight));
    trial->before.first_moment = MAX(trial->before.first_moment, fabsf(first));
    trial->before.second_moment = MAX(trial->before.second_moment, second);
    gradient *= step->gradient_scale;
    first = gradient * step->one_minus_beta1 + first * step->beta1;
    second = gradient * step->one_minus_beta2 * gradient + second * step->beta2;
    float ratio = first / (sqrtf(second) / step->sqrt_bias_correction + step->epsilon);
    trial->moments_overflow |= !moments_are_in_range(first, second);
    trial->weights_overflow |= !update_is_in_range(weight * step->decay - ratio * step->step_size, ratio);
}

static void try_chunk(struct trial *trial, struct adapter *adapter, const struct adamw *step, size_t start,
                      size_t count)
{
    struct device *device = adapter->device;
    float weights[CHUNK_FLOATS], first[CHUNK_FLOATS], second[CHUNK_FLOATS], gradient[CHUNK_FLOATS];
    device->download(device, weights, step->weights + start, count * sizeof(float));
    device->download(device, first, step->first_moment + start, count * sizeof(float));
    device->download(device, second, step->second_moment + start, count * sizeof(float));
    device->download(device, gradient, step->gradient + start, count * sizeof(float));
    progress_advance();
    size_t reset_before = trial->reset_count;
    for (size_t i = 0; i < count; i++) {
        if (!moments_are_in_range(first[i], second[i])) {
            first[i] = second[i] = 0;
            trial->reset_count++;
        }
        try_parameter(trial, step, weights[i], first[i], second[i], gradient[i]);
    }
    if (trial->reset_count == reset_before)
        return;
    device->upload(device, step->first_moment + start, first, count * sizeof(float));
    device->upload(device, step->second_moment + start, second, count * sizeof(float));
}

static bool bounds_prove_safety(struct adapter_bounds before, const struct adamw *step, double norm)
{
    struct adapter_bounds after = advance(before, step, norm);
    return moments_are_in_range(before.first_moment, before.second_moment) &&
           moments_are_in_range(after.first_moment, after.second_moment) &&
           update_is_in_range(after.weights, ratio_bound(&after, step));
}

/* Tries the step on each of this rank's parameters, which also makes the adapter's bounds tight. */
static enum overflow try_step(struct adapter *adapter, const struct adamw *step)
{
    struct trial trial = {0};
    for (size_t start = 0; start < step->count; start += CHUNK_FLOATS)
        try_chunk(&trial, adapter, step, start, MIN(step->count - start, CHUNK_FLOATS));
    if (trial.reset_count > 0)
        log_warning("Adam's moments of %zu parameters had overflowed under an earlier version, and start again at zero",
                    trial.reset_count);
    adapter->bounds = trial.before;
    return trial.moments_overflow ? OVERFLOW_IN_STATE : trial.weights_overflow ? OVERFLOW_IN_WEIGHTS : OVERFLOW_NONE;
}

enum overflow adamw_overflow_check(struct adapter *adapter, const struct adamw *step, double norm)
{
    enum overflow own = bounds_prove_safety(adapter->bounds, step, norm) ? OVERFLOW_NONE : try_step(adapter, step);
    enum overflow worst = collective_maximum(adapter->model->replica, (int)own);
    if (worst == OVERFLOW_NONE)
        adapter->bounds = advance(adapter->bounds, step, norm);
    return worst;
}
