/* The loss functions, and the training request that names one. Each loss is a plain sum of one term for each target.
 * A term depends on that target's logprob. In gspo it also depends on the others of its datum, and in score centering
 * on the logprobs of the tokens that the sampler found likeliest there. docs/losses.md has the formulas. */
#pragma once

#include "kernels/loss_gradient.h"
#include "model/train/datum.h"

#define LOSS_MAX_SETTINGS 2

struct loss {
    int kind; /* a row of the table in loss.c; stored in the journal */
    /* The values of loss_fn_config, in the order of that row's settings. A text is its index among the choices. */
    double settings[LOSS_MAX_SETTINGS];
};

/* A forward or forward_backward request: datums, and the loss to compute on them. */
struct train_request {
    struct loss loss;
    bool forward_only;
    int datum_count;
    struct datum *datums;
    uint64_t vision_fingerprint; /* if it has images: that of the model for which they were checked and counted */
};

static inline bool train_request_has_images(const struct train_request *training)
{
    for (int i = 0; i < training->datum_count; i++)
        if (training->datums[i].images.count > 0)
            return true;
    return false;
}

/* Returns the number of tokens as submitted, which counts a shared prefix once for each datum. */
static inline int64_t train_request_token_count(const struct train_request *training)
{
    int64_t tokens = 0;
    for (int i = 0; i < training->datum_count; i++)
        tokens += training->datums[i].length;
    return tokens;
}

static inline size_t train_request_output_count(const struct train_request *training)
{
    size_t outputs = 0;
    for (int i = 0; i < training->datum_count; i++)
        outputs += datum_output_count(&training->datums[i]);
    return outputs;
}

/* Sets `out` to the loss of that name with its default settings, or fails with the list of names. */
bool loss_find(const char *name, struct loss *out, struct error *err);

const char *loss_name(const struct loss *loss);

/* Returns what a user of the loss should be told about it, or NULL. */
const char *loss_notice(const struct loss *loss);

/* Returns whether the loss needs what samplers record with record_stability_info. */
bool loss_uses_records(const struct loss *loss);

/* Sets one value of loss_fn_config, to `text` or, if that is NULL, to `number`. Fails if the loss has no such setting,
 * or the value is not of its type. */
bool loss_set(struct loss *loss, const char *setting, double number, const char *text, struct error *err);

/* Checks the loss's settings and every datum. An error names the datum at fault. */
bool train_request_check(const struct train_request *training, const struct model_config *config, struct error *err);

/* Returns the rule by which the device computes the loss's derivative by one target's logprob. */
struct loss_gradient loss_gradient_rule(const struct loss *loss, const struct datum *datum, size_t target,
                                        double sequence_log_ratio);

/* Sets the rules for the SUMMARY_CELLS cells of a target's summary. */
void loss_summary_gradient_rules(const struct datum *datum, size_t target, const struct cell *summary,
                                 struct loss_gradient *out);

/* Returns what score centering subtracts from a target's logprob, given the sampler's summary and the same cells under
 * the trainer's distribution. */
float loss_baseline(const struct cell *sampler, const struct cell *trainer);

/* A sequence-level loss (gspo) needs each datum's log ratio: the mean of the trainer's logprob minus the sampler's,
 * weighted by sequence_ratio_mask. For any other loss, loss_sequence_log_ratio returns 0. */
bool loss_needs_sequence_log_ratio(const struct loss *loss);
double loss_sequence_log_ratio(const struct loss *loss, const struct datum *datum, const float *logprobs);

/* Returns false if the target's term of the loss is zero whatever its logprob. */
bool loss_includes_target(const struct loss *loss, const struct datum *datum, size_t target);

/* Returns the sum of the absolute weights of the targets that the loss includes. Dividing the loss by it gives a
 * mean. */
double loss_total_weight(const struct train_request *training);

struct loss_metrics {
    double sum;
    /* The gap is the absolute difference between the sampler's logprob and the trainer's, for each target with a
     * nonzero advantage. `has_gap` is false if the loss takes no logprobs from the sampler. */
    double mean_gap, max_gap;
    bool has_gap;
};

/* Computes a request's loss on the host. `outputs` holds those of every datum, end to end: see datum_output_count. */
struct loss_metrics loss_measure(const struct train_request *training, const float *outputs);
