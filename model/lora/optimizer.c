#include "model/lora/optimizer.h"

#include "base/memory.h"

#include <float.h>
#include <math.h>

const struct adam_settings adam_defaults = {.learning_rate = 1e-4, .beta1 = 0.9, .beta2 = 0.95, .epsilon = 1e-12};

bool adam_check(const struct adam_settings *settings, struct error *err)
{
    const struct {
        const char *name;
        double value, minimum, limit;
        const char *rule;
    } checks[] = {
        {"learning_rate", settings->learning_rate, 0, FLT_MAX, "finite and not negative"},
        {"beta1", settings->beta1, 0, 1, "at least 0 and below 1"},
        {"beta2", settings->beta2, 0, 1, "at least 0 and below 1"},
        /* B starts at zero, so A's first gradient is zero, and an eps of zero would divide 0 by 0. */
        {"eps", settings->epsilon, FLT_MIN, FLT_MAX, "finite and positive in fp32"},
        {"weight_decay", settings->weight_decay, 0, FLT_MAX, "finite and not negative"},
        {"grad_clip_norm", settings->clip_norm, 0, INFINITY, "finite and not negative"},
    };
    for (size_t i = 0; i < COUNT_OF(checks); i++)
        if (!(checks[i].value >= checks[i].minimum && checks[i].value < checks[i].limit))
            return fail(err, ERROR_USER, "%s must be %s, not %g", checks[i].name, checks[i].rule, checks[i].value);
    return true;
}

void optimizer_discard_gradient(struct adapter *adapter)
{
    adapter->device->zero(adapter->device, adapter_array(adapter, ADAPTER_GRADIENT),
                          adapter->parameter_count * sizeof(float));
}

void optimizer_reduce_gradient(struct adapter *adapter, struct communicator *workers, bool is_destination)
{
    tensors_sum(workers, adapter_array(adapter, ADAPTER_GRADIENT), DTYPE_F32, adapter->parameter_count);
    tensors_barrier(workers);
    if (!is_destination)
        optimizer_discard_gradient(adapter);
}

static struct adamw adamw_of(const struct adapter *adapter, const struct optimizer_step *step, double norm)
{
    const struct adam_settings *settings = &step->settings;
    return (struct adamw){
        .weights = adapter_array(adapter, ADAPTER_WEIGHTS),
        .gradient = adapter_array(adapter, ADAPTER_GRADIENT),
        .first_moment = adapter_array(adapter, ADAPTER_FIRST_MOMENT),
        .second_moment = adapter_array(adapter, ADAPTER_SECOND_MOMENT),
        .count = adapter->parameter_count,
        .gradient_scale = settings->clip_norm > 0 ? (float)fmin(settings->clip_norm / (norm + 1e-6), 1) : 1,
        .beta1 = (float)settings->beta1,
        .beta2 = (float)settings->beta2,
        .one_minus_beta1 = (float)(1 - settings->beta1),
        .one_minus_beta2 = (float)(1 - settings->beta2),
        .epsilon = (float)settings->epsilon,
        .decay = (float)(1 - settings->learning_rate * settings->weight_decay),
        .step_size = (float)(settings->learning_rate / (1 - pow(settings->beta1, (double)step->number))),
        .sqrt_bias_correction = (float)sqrt(1 - pow(settings->beta2, (double)step->number)),
    };
}

struct step_outcome optimizer_step(struct adapter *adapter, const struct optimizer_step *step,
                                   struct communicator *workers)
{
    struct device *device = adapter->device;
    float *gradient = adapter_array(adapter, ADAPTER_GRADIENT);
    tensors_sum(workers, gradient, DTYPE_F32, adapter->parameter_count);
    double norm = sqrt(device->rows.sum_of_squares(device, gradient, adapter->parameter_count));
    struct adamw adamw = adamw_of(adapter, step, norm);
    enum overflow overflow =
        isfinite(norm) && !step->unchecked ? overflow_check_step(adapter, &adamw, norm) : OVERFLOW_NONE;
    if (!isfinite(norm) || overflow != OVERFLOW_NONE) {
        optimizer_discard_gradient(adapter);
    } else {
        device->rows.adamw(device, &adamw);
        (step->unchecked ? adapter_note_overwritten : adapter_update_compute_weights)(adapter);
    }
    return (struct step_outcome){norm, overflow};
}

bool step_outcome_check(const struct step_outcome *outcome, struct error *err)
{
    if (!isfinite(outcome->gradient_norm))
        return fail(err, ERROR_USER, "the gradient is not finite, and was discarded; the weights are unchanged");
    if (outcome->overflow == OVERFLOW_IN_MOMENTS)
        return fail(err, ERROR_USER,
                    "the gradient, of norm %.3g, would overflow Adam's moments, and was discarded; the weights are "
                    "unchanged: scale the loss down, or set grad_clip_norm",
                    outcome->gradient_norm);
    return outcome->overflow == OVERFLOW_NONE ||
           fail(err, ERROR_USER,
                "the step would overflow the weights, so its gradient was discarded; the weights are unchanged: check "
                "learning_rate, weight_decay and eps");
}
