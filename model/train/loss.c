#include "model/train/loss.h"

#include "base/memory.h"
#include "base/text.h"

#include <float.h>
#include <math.h>

#define NEEDS(input) (1U << (input))
#define POLICY_INPUTS (NEEDS(INPUT_LOGPROBS) | NEEDS(INPUT_ADVANTAGES))

/* Indexes into a loss's settings. */
enum { CLIP_LOW, CLIP_HIGH };
enum { BETA };
enum { KL_COEFF, KL_ESTIMATOR };

enum { K1, K3 };
static const char *const kl_estimators[] = {[K1] = "k1", [K3] = "k3", NULL};

/* What the formulas know of a target: the trainer's logprob p, the sampler's logprob q, and the advantage. */
struct target {
    double p, q, advantage;
    double sequence_log_ratio;
    const double *settings;
    double baseline; /* see loss_baseline */
};

static double clipped(const struct target *target, double ratio)
{
    return fmin(fmax(ratio, target->settings[CLIP_LOW]), target->settings[CLIP_HIGH]);
}

/* Each loss has two functions. One returns a target's term of the loss. The other returns the rule for that term's
 * derivative by p, and must not read p, since the rule is made before the forward pass. */

static double cross_entropy(const struct target *target)
{
    return -target->p;
}

static struct loss_gradient cross_entropy_loss_gradient(const struct target *target)
{
    (void)target;
    return (struct loss_gradient){.constant = -1};
}

static double importance_sampling(const struct target *target)
{
    return -exp(target->p - target->q) * target->advantage;
}

static struct loss_gradient importance_sampling_loss_gradient(const struct target *target)
{
    return (struct loss_gradient){
        .weight = (float)-target->advantage, .reference = (float)target->q, .clip_high = INFINITY};
}

static double clipped_surrogate(const struct target *target, double ratio)
{
    return fmax(-ratio * target->advantage, -clipped(target, ratio) * target->advantage);
}

static double ppo(const struct target *target)
{
    return clipped_surrogate(target, exp(target->p - target->q));
}

/* Only the bound in the direction that the advantage pushes the ratio can cut off the gradient. */
static struct loss_gradient ppo_loss_gradient(const struct target *target)
{
    struct loss_gradient loss_gradient = importance_sampling_loss_gradient(target);
    if (target->advantage > 0)
        loss_gradient.clip_high = (float)target->settings[CLIP_HIGH];
    else
        loss_gradient.clip_low = (float)clipped(target, 0);
    return loss_gradient;
}

/* In GSPO, a token's ratio has the value of its sequence's ratio, and the gradient of the token's own logprob. */
static double gspo(const struct target *target)
{
    return clipped_surrogate(target, exp(target->sequence_log_ratio));
}

static struct loss_gradient gspo_loss_gradient(const struct target *target)
{
    double unclipped = -exp(target->sequence_log_ratio) * target->advantage;
    return (struct loss_gradient){.constant = gspo(target) > unclipped ? 0 : (float)unclipped};
}

static double cispo(const struct target *target)
{
    return -clipped(target, exp(target->p - target->q)) * target->advantage * target->p;
}

static struct loss_gradient cispo_loss_gradient(const struct target *target)
{
    struct loss_gradient loss_gradient = importance_sampling_loss_gradient(target);
    loss_gradient.clip_low = (float)target->settings[CLIP_LOW];
    loss_gradient.clip_high = (float)target->settings[CLIP_HIGH];
    loss_gradient.clamps = true;
    return loss_gradient;
}

static double dro(const struct target *target)
{
    double gap = target->p - target->q;
    return -target->advantage * target->p + target->settings[BETA] * gap * gap / 2;
}

static struct loss_gradient dro_loss_gradient(const struct target *target)
{
    return (struct loss_gradient){
        .constant = (float)-target->advantage, .linear = (float)target->settings[BETA], .reference = (float)target->q};
}

/* Score centering is REINFORCE less the score's expectation under the sampler, which keeps stale samples from dragging
 * the trainer towards their sampler. With p and q here the two whole distributions, and y the target, its main term is
 *
 *     -advantage * (log p(y) - sum over tokens v of q(v) log p(v))
 *
 * A summary has q for the sampler's likeliest tokens H, and for the rest together. Within the rest, q is taken to be
 * proportional to p, by the factor rho = q(rest) / p(rest). The sum then has the same gradient as either of these:
 *
 *     sum over H of (q(v) - rho p(v)) log p(v),    with the bracket held constant
 *     sum over H of q(v) log p(v) + q(rest) log p(rest)
 *
 * The first is the baseline in the loss that is reported. The second gives the gradient rules, since it needs no rho,
 * which is huge if p(rest) is tiny. */
static double score_centered(const struct target *target)
{
    double gap = target->p - target->q, kl = target->settings[KL_ESTIMATOR] == K1 ? -gap : expm1(gap) - gap;
    double main_term = target->advantage != 0 ? -target->advantage * (target->p - target->baseline) : 0;
    return main_term + (target->settings[KL_COEFF] > 0 ? target->settings[KL_COEFF] * kl : 0);
}

static struct loss_gradient score_centered_loss_gradient(const struct target *target)
{
    double kl_coeff = target->settings[KL_COEFF];
    return (struct loss_gradient){.constant = (float)(-target->advantage - kl_coeff),
                                  .weight = target->settings[KL_ESTIMATOR] == K3 ? (float)kl_coeff : 0,
                                  .reference = (float)target->q,
                                  .clip_high = INFINITY};
}

static bool check_clip(const double *settings, struct error *err)
{
    return settings[CLIP_LOW] <= settings[CLIP_HIGH] ||
           fail(err, ERROR_USER,
                "clip_low_threshold (%g) is above clip_high_threshold (%g); both are bounds on the ratio",
                settings[CLIP_LOW], settings[CLIP_HIGH]);
}

static bool check_beta(const double *settings, struct error *err)
{
    return isfinite(settings[BETA]) || fail(err, ERROR_USER, "beta must be finite");
}

static bool check_kl(const double *settings, struct error *err)
{
    return (settings[KL_COEFF] >= 0 && settings[KL_COEFF] <= FLT_MAX) ||
           fail(err, ERROR_USER, "kl_coeff must be finite and not negative, not %g", settings[KL_COEFF]);
}

struct setting {
    const char *name;
    double default_value;
    const char *const *choices; /* the texts that it may be, or NULL for a number */
};

#define SCORE_CENTERING                                          \
    score_centered, score_centered_loss_gradient, POLICY_INPUTS, \
        .uses_records = true, .settings = {{"kl_coeff", 0.01}, {"kl_estimator", K1, kl_estimators}}, check_kl

/* The journal stores indexes into this table, so new losses go at the end. Every loss also accepts `weights`, which
 * multiply its terms. */
static const struct loss_kind {
    const char *name;
    double (*term)(const struct target *target);
    struct loss_gradient (*loss_gradient)(const struct target *target);
    unsigned inputs; /* the required loss inputs, as NEEDS bits */
    /* Whether a zero advantage makes a term zero, and whether a position may have several targets. */
    bool masked_by_advantage, allows_several_targets;
    bool uses_records;
    struct setting settings[LOSS_MAX_SETTINGS];
    bool (*check_settings)(const double *settings, struct error *err); /* may be NULL */
    const char *notice;
} kinds[] = {
    {"cross_entropy", cross_entropy, cross_entropy_loss_gradient, NEEDS(INPUT_WEIGHTS), .allows_several_targets = true},
    {"importance_sampling", importance_sampling, importance_sampling_loss_gradient, POLICY_INPUTS,
     .masked_by_advantage = true},
    {"ppo", ppo, ppo_loss_gradient, POLICY_INPUTS, .masked_by_advantage = true,
     .settings = {{"clip_low_threshold", 0.8}, {"clip_high_threshold", 1.2}}, check_clip},
    {"cispo", cispo, cispo_loss_gradient, POLICY_INPUTS, .masked_by_advantage = true,
     .settings = {{"clip_low_threshold", 0}, {"clip_high_threshold", 4}}, check_clip},
    {"dro", dro, dro_loss_gradient, POLICY_INPUTS, .settings = {{"beta", 0.05}}, check_beta},
    {"gspo", gspo, gspo_loss_gradient, POLICY_INPUTS | NEEDS(INPUT_RATIO_MASK), .masked_by_advantage = true,
     .settings = {{"clip_low_threshold", 1 - 3e-4}, {"clip_high_threshold", 1 + 4e-4}}, check_clip},
    {"stable_reinforce", SCORE_CENTERING,
     "hosted Tinker has not published the main term of stable_reinforce; this server computes score centering "
     "(arXiv 2609.20807) in its place, so results may differ from the hosted service's"},
    {"score_centered", SCORE_CENTERING},
};

bool loss_find(const char *name, struct loss *out, struct error *err)
{
    char known[256] = "";
    for (int kind = 0; kind < (int)COUNT_OF(kinds); kind++) {
        if (text_equal(name, kinds[kind].name)) {
            out->kind = kind;
            for (int i = 0; i < LOSS_MAX_SETTINGS; i++)
                out->settings[i] = kinds[kind].settings[i].default_value;
            return true;
        }
        text_append(known, sizeof known, "%s%s", kind ? ", " : "", kinds[kind].name);
    }
    return fail(err, ERROR_USER, "the loss \"%.100s\" is not supported; these are: %s", name, known);
}

const char *loss_name(const struct loss *loss)
{
    return kinds[loss->kind].name;
}

const char *loss_notice(const struct loss *loss)
{
    return kinds[loss->kind].notice;
}

bool loss_uses_records(const struct loss *loss)
{
    return (size_t)loss->kind < COUNT_OF(kinds) && kinds[loss->kind].uses_records;
}

static bool read_setting(const struct setting *setting, double number, const char *text, double *out, struct error *err)
{
    if (!setting->choices) {
        *out = number;
        return (!text && !isnan(number)) || fail(err, ERROR_USER, "%s must be a number", setting->name);
    }
    char known[256] = "";
    for (int i = 0; setting->choices[i]; i++) {
        *out = i;
        if (text_equal(text, setting->choices[i]))
            return true;
        text_append(known, sizeof known, "%s\"%s\"", i ? " or " : "", setting->choices[i]);
    }
    return fail(err, ERROR_USER, "%s must be %s", setting->name, known);
}

bool loss_set(struct loss *loss, const char *setting, double number, const char *text, struct error *err)
{
    const struct loss_kind *kind = &kinds[loss->kind];
    char known[256] = "";
    for (int i = 0; i < LOSS_MAX_SETTINGS && kind->settings[i].name; i++) {
        if (text_equal(setting, kind->settings[i].name))
            return read_setting(&kind->settings[i], number, text, &loss->settings[i], err) ||
                   fail_within(err, "loss_fn_config");
        text_append(known, sizeof known, "%s%s", i ? ", " : "", kind->settings[i].name);
    }
    return fail(err, ERROR_USER, "loss_fn_config: %s has no setting \"%.100s\"; it has: %s", kind->name, setting,
                known[0] ? known : "none");
}

static bool check_inputs(const struct loss_kind *kind, const struct datum *datum, struct error *err)
{
    for (enum loss_input input = 0; input < INPUT_COUNT; input++)
        if (kind->inputs & NEEDS(input) && !datum->inputs[input])
            return fail(err, ERROR_USER, "loss_fn_inputs lacks %s, which %s needs", loss_input_names[input],
                        kind->name);
    return datum->width == 0 || kind->allows_several_targets ||
           fail(err, ERROR_USER, "%s takes one target for each position, not a row of them", kind->name);
}

bool train_request_check(const struct train_request *training, const struct model_config *config, struct error *err)
{
    const struct loss_kind *kind = &kinds[training->loss.kind];
    if (kind->check_settings && !kind->check_settings(training->loss.settings, err))
        return fail_within(err, "loss_fn_config");
    if (training->datum_count == 0)
        return fail(err, ERROR_USER, "the request has no data");
    for (int i = 0; i < training->datum_count; i++)
        if (!datum_check(&training->datums[i], config, err) || !check_inputs(kind, &training->datums[i], err))
            return fail_within(err, "datum %d", i);
    return true;
}

static double input_at(const struct datum *datum, enum loss_input input, size_t target, double default_value)
{
    return datum->inputs[input] ? datum->inputs[input][target] : default_value;
}

bool loss_includes_target(const struct loss *loss, const struct datum *datum, size_t target)
{
    if (input_at(datum, INPUT_WEIGHTS, target, 1) == 0)
        return false;
    if (input_at(datum, INPUT_ADVANTAGES, target, 0) != 0)
        return true;
    return kinds[loss->kind].uses_records ? datum->sampled[target] && loss->settings[KL_COEFF] > 0
                                          : !kinds[loss->kind].masked_by_advantage;
}

bool loss_needs_sequence_log_ratio(const struct loss *loss)
{
    return kinds[loss->kind].inputs & NEEDS(INPUT_RATIO_MASK);
}

double loss_sequence_log_ratio(const struct loss *loss, const struct datum *datum, const float *logprobs)
{
    double sum = 0, weight = 0;
    for (size_t target = 0; loss_needs_sequence_log_ratio(loss) && target < datum_target_count(datum); target++) {
        double mask = input_at(datum, INPUT_RATIO_MASK, target, 0);
        sum += mask * (logprobs[target] - input_at(datum, INPUT_LOGPROBS, target, 0));
        weight += mask;
    }
    return weight != 0 ? sum / weight : 0;
}

static struct target target_of(const struct loss *loss, const struct datum *datum, size_t target, float logprob,
                               double sequence_log_ratio)
{
    return (struct target){logprob, input_at(datum, INPUT_LOGPROBS, target, 0),
                           input_at(datum, INPUT_ADVANTAGES, target, 0), sequence_log_ratio, loss->settings};
}

struct loss_gradient loss_gradient_rule(const struct loss *loss, const struct datum *datum, size_t target,
                                        double sequence_log_ratio)
{
    if (!loss_includes_target(loss, datum, target))
        return (struct loss_gradient){0};
    struct target values = target_of(loss, datum, target, NAN, sequence_log_ratio);
    struct loss_gradient loss_gradient = kinds[loss->kind].loss_gradient(&values);
    float weight = (float)input_at(datum, INPUT_WEIGHTS, target, 1);
    loss_gradient.constant *= weight;
    loss_gradient.linear *= weight;
    loss_gradient.weight *= weight;
    return loss_gradient;
}

void loss_summary_gradient_rules(const struct datum *datum, size_t target, const struct cell *summary,
                                 struct loss_gradient *out)
{
    double scale = input_at(datum, INPUT_WEIGHTS, target, 1) * input_at(datum, INPUT_ADVANTAGES, target, 0);
    for (int i = 0; i < SUMMARY_CELLS; i++)
        out[i] = (struct loss_gradient){.constant = (float)(scale * exp((double)summary[i].logprob))};
}

float loss_baseline(const struct cell *sampler, const struct cell *trainer)
{
    double log_rho = (double)sampler[SUMMARY_TOKENS].logprob - trainer[SUMMARY_TOKENS].logprob, sum = 0;
    for (int i = 0; i < SUMMARY_TOKENS; i++)
        sum += (exp((double)sampler[i].logprob) - exp(log_rho + trainer[i].logprob)) * trainer[i].logprob;
    return (float)sum;
}

double loss_total_weight(const struct train_request *training)
{
    double total = 0;
    for (const struct datum *datum = training->datums; datum < training->datums + training->datum_count; datum++)
        for (size_t target = 0; target < datum_target_count(datum); target++)
            if (loss_includes_target(&training->loss, datum, target))
                total += fabs(input_at(datum, INPUT_WEIGHTS, target, 1));
    return total;
}

struct loss_metrics loss_measure(const struct train_request *training, const float *outputs)
{
    const struct loss *loss = &training->loss;
    struct loss_metrics metrics = {.has_gap = kinds[loss->kind].inputs & NEEDS(INPUT_LOGPROBS)};
    double compared = 0;
    for (const struct datum *datum = training->datums; datum < training->datums + training->datum_count;
         outputs += datum_output_count(datum++)) {
        double sequence_log_ratio = loss_sequence_log_ratio(loss, datum, outputs);
        const float *baselines = outputs + datum_target_count(datum);
        for (size_t target = 0; target < datum_target_count(datum); target++) {
            struct target values = target_of(loss, datum, target, outputs[target], sequence_log_ratio);
            values.baseline = datum_needs_summary(datum, target) ? *baselines++ : 0;
            if (loss_includes_target(loss, datum, target))
                metrics.sum += input_at(datum, INPUT_WEIGHTS, target, 1) * kinds[loss->kind].term(&values);
            if (!metrics.has_gap || values.advantage == 0)
                continue;
            double gap = fabs(values.p - values.q);
            metrics.mean_gap += (gap - metrics.mean_gap) / ++compared;
            metrics.max_gap = fmax(metrics.max_gap, gap);
        }
    }
    return metrics;
}
