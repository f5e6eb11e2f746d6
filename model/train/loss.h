/* The losses. Each is a plain sum over targets, of a function of the target's logprob. */
#pragma once

#include "model/train/datum.h"

#define LOSS_MAX_SETTINGS 2

struct loss {
    int kind; /* a row of the table in loss.c; stored in the journal */
    double settings[LOSS_MAX_SETTINGS];
};

/* What a request says about one loss, of its datums. */
struct train_request {
    struct loss loss;
    bool forward_only;
    int datum_count;
    struct datum *datums;
};

/* As submitted, shared or not. */
static inline int64_t train_request_token_count(const struct train_request *training)
{
    int64_t tokens = 0;
    for (int i = 0; i < training->datum_count; i++)
        tokens += training->datums[i].length;
    return tokens;
}

/* With its default settings. */
bool loss_find(const char *name, struct loss *out, struct error *err);
bool loss_set(struct loss *loss, const char *setting, double value, struct error *err);

/* Checks the whole request, and names the datum at fault. */
bool train_request_check(const struct train_request *training, const struct model_config *config, struct error *err);

struct loss_gradient loss_gradient_rule(const struct loss *loss, const struct datum *datum, size_t target,
                                        double sequence_log_ratio);

/* Some losses look at a datum as a whole: at the mean of our logprob less the sampler's, over its masked-in targets. */
bool loss_needs_sequence_log_ratio(const struct loss *loss);
double loss_sequence_log_ratio(const struct loss *loss, const struct datum *datum, const float *logprobs);

/* False if the target's term is zero whatever its logprob. */
bool loss_includes_target(const struct loss *loss, const struct datum *datum, size_t target);

/* What a request's loss is divided by to give a mean: the sizes of the weights of the targets that count. */
double loss_total_weight(const struct train_request *training);

struct loss_summary {
    double sum;
    /* The distance between the given logprobs and ours, over targets with an advantage. There may be none. */
    double mean_gap, largest_gap;
    bool has_gap;
};

/* `logprobs` holds those of every datum, end to end. */
struct loss_summary loss_summarize(const struct train_request *training, const float *logprobs);
