#include "model/lora/adamw.h"

#include "model/lora/adamw_overflow.h"

#include <float.h>
#include <math.h>

enum { LEARNING_RATE, BETA1, BETA2, EPSILON, WEIGHT_DECAY, CLIP_NORM };
enum { FIRST_MOMENT, SECOND_MOMENT, MOMENTS };

static struct adamw adamw_of(const struct adapter *adapter, const struct optimizer_step *step, double norm)
{
    const double *settings = step->settings.values;
    return (struct adamw){
        .weights = adapter_weights(adapter),
        .gradient = adapter->gradient,
        .first_moment = adapter_state(adapter, FIRST_MOMENT),
        .second_moment = adapter_state(adapter, SECOND_MOMENT),
        .count = adapter->layout.count,
        .gradient_scale = optimizer_clip_scale(settings[CLIP_NORM], norm),
        .beta1 = (float)settings[BETA1],
        .beta2 = (float)settings[BETA2],
        .one_minus_beta1 = (float)(1 - settings[BETA1]),
        .one_minus_beta2 = (float)(1 - settings[BETA2]),
        .epsilon = (float)settings[EPSILON],
        .decay = (float)(1 - settings[LEARNING_RATE] * settings[WEIGHT_DECAY]),
        .step_size = (float)(settings[LEARNING_RATE] / (1 - pow(settings[BETA1], (double)step->number))),
        .sqrt_bias_correction = (float)sqrt(1 - pow(settings[BETA2], (double)step->number)),
    };
}

static enum overflow take_step(struct adapter *adapter, const struct optimizer_step *step, double norm)
{
    struct adamw adamw = adamw_of(adapter, step, norm);
    enum overflow overflow = step->unchecked ? OVERFLOW_NONE : adamw_overflow_check(adapter, &adamw, norm);
    if (overflow == OVERFLOW_NONE && adamw.count > 0)
        adapter->device->rows.adamw(adapter->device, &adamw);
    return overflow;
}

const struct optimizer_kind adamw_optimizer = {
    .name = "adamw",
    .state_name = "Adam's moments",
    .step_sizes = "learning_rate, weight_decay and eps",
    .settings =
        {
            [LEARNING_RATE] = {"learning_rate", 1e-4, 0, FLT_MAX, "finite and not negative"},
            [BETA1] = {"beta1", 0.9, 0, 1, "at least 0 and below 1"},
            [BETA2] = {"beta2", 0.95, 0, 1, "at least 0 and below 1"},
            /* B starts at zero, so A's first gradient is zero, and an eps of zero would divide 0 by 0. */
            [EPSILON] = {"eps", 1e-12, FLT_MIN, FLT_MAX, "finite and positive in fp32"},
            [WEIGHT_DECAY] = {"weight_decay", 0, 0, FLT_MAX, "finite and not negative"},
            [CLIP_NORM] = {"grad_clip_norm", 0, 0, INFINITY, "finite and not negative"},
        },
    .state_arrays = MOMENTS,
    .step = take_step,
};
