#include "model/lora/dimuon_overflow.h"

#include "base/progress.h"
#include "model/model.h"

#include <math.h>

#define MOMENTUM_LIMIT 1e38
#define ROUNDING 1.00001 /* more than the relative error of a step's arithmetic in fp32 */
#define CHUNK_FLOATS 16384

static double magnitude(double value)
{
    return isnan(value) ? INFINITY : fabs(value);
}

static double new_momentum(const struct momentum_update *update, double momentum, double gradient)
{
    return magnitude(update->beta1 * momentum + update->one_minus_beta1 * (update->gradient_scale * gradient));
}

/* Reads this rank's arrays, and makes the adapter's bounds tight. Returns the largest magnitude in the new momentum. */
static double measure_arrays(struct adapter *adapter, const struct momentum_update *update)
{
    struct device *device = adapter->device;
    struct adapter_bounds bounds = {0};
    double largest = 0;
    for (size_t start = 0; start < adapter->layout.count; start += CHUNK_FLOATS) {
        float weights[CHUNK_FLOATS], momentum[CHUNK_FLOATS], gradient[CHUNK_FLOATS];
        size_t count = MIN(adapter->layout.count - start, CHUNK_FLOATS);
        device->download(device, weights, adapter_weights(adapter) + start, count * sizeof(float));
        device->download(device, momentum, update->momentum + start, count * sizeof(float));
        device->download(device, gradient, update->gradient + start, count * sizeof(float));
        progress_advance();
        for (size_t i = 0; i < count; i++) {
            bounds.weights = MAX(bounds.weights, magnitude(weights[i]));
            bounds.first_moment = MAX(bounds.first_moment, magnitude(momentum[i]));
            largest = MAX(largest, new_momentum(update, momentum[i], gradient[i]));
        }
    }
    adapter->bounds = bounds;
    return largest;
}

static enum overflow overflow_of(double weight, double momentum)
{
    return momentum >= MOMENTUM_LIMIT ? OVERFLOW_IN_STATE
           : weight >= OVERFLOW_LIMIT ? OVERFLOW_IN_WEIGHTS
                                      : OVERFLOW_NONE;
}

enum overflow dimuon_overflow_check(struct adapter *adapter, const struct momentum_update *update, double gradient_norm,
                                    double step_norm)
{
    /* No element of a matrix is larger than its norm. */
    struct adapter_bounds *bounds = &adapter->bounds;
    double momentum = new_momentum(update, bounds->first_moment, gradient_norm) * ROUNDING;
    if (overflow_of(bounds->weights + step_norm, momentum) != OVERFLOW_NONE)
        momentum = measure_arrays(adapter, update);
    enum overflow own = overflow_of(bounds->weights + step_norm, momentum);
    enum overflow worst = collective_maximum(adapter->model->replica, (int)own);
    if (worst == OVERFLOW_NONE)
        *bounds = (struct adapter_bounds){(bounds->weights + step_norm) * ROUNDING, momentum * ROUNDING};
    return worst;
}
