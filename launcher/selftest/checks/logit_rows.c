#include "launcher/selftest/checks/logit_rows.h"

struct logits logit_rows_make(struct harness *h, struct tensor values, const int32_t first_cells[ROWS + 1],
                              const struct cell *cells, int shards)
{
    int32_t *firsts = harness_host(h, (size_t)values.rows + 1, sizeof *firsts);
    for (int row = 0; row <= values.rows; row++)
        firsts[row] = first_cells[MIN(row, ROWS)];
    struct logits logits = {values, .shards = shards, .cell_count = firsts[values.rows] - firsts[0]};
    logits.cells = harness_upload(h, cells, (size_t)firsts[values.rows], sizeof *cells);
    logits.first_cells = harness_upload(h, firsts, (size_t)values.rows + 1, sizeof *firsts);
    logits.partial_sums = harness_nans(h, logits_partial_sum_count(&logits) * sizeof(float));
    logits.logsumexps = harness_nans(h, (size_t)values.rows * sizeof(float));
    return logits;
}

struct tensor logit_rows_logprobs(const struct logits *logits, int first_cell)
{
    return (struct tensor){&logits->cells[first_cell].logprob, DTYPE_F32, logits->cell_count, 1, 2};
}

struct logits logit_rows_shard(struct logits whole, int shard)
{
    int end = shard_start(whole.values.width, shard + 1, whole.shards);
    whole.shard = shard;
    whole.first_token = shard_start(whole.values.width, shard, whole.shards);
    whole.values = tensor_columns(whole.values, whole.first_token, end - whole.first_token);
    return whole;
}

void logit_rows_score_in_shards(struct harness *h, const struct logits *whole)
{
    struct device *device = h->device;
    size_t count = logits_partial_sum_count(whole);
    float *sums = harness_host(h, count, sizeof *sums), *terms = harness_host(h, count, sizeof *terms);
    struct logits shard = *whole;
    for (int index = 0; index < whole->shards; index++) {
        shard = logit_rows_shard(*whole, index);
        device->logits.partial_sums(device, &shard);
        device->download(device, terms, shard.partial_sums, count * sizeof *terms);
        for (size_t i = 0; i < count; i++)
            sums[i] += terms[i];
    }
    device->upload(device, shard.partial_sums, sums, count * sizeof *sums);
    device->logits.logprobs(device, &shard);
}

void logit_rows_sample(struct harness *h, const struct logits *logits, struct tensor penalized,
                       const struct choice *choices, size_t count)
{
    h->device->logits.sample(h->device, logits, penalized, harness_upload(h, choices, count, sizeof *choices),
                             harness_nans(h, h->device->logits.sample_workspace(h->device, logits->values.width)));
}

struct tensor logit_rows_upload(struct harness *h, const float *x, int width)
{
    struct tensor values = harness_blank(h, DTYPE_F32, ROWS, width);
    for (int row = 0; row < ROWS; row++)
        h->device->upload(h->device, tensor_floats(values, row), x + (size_t)row * width, width * sizeof *x);
    return values;
}

bool logit_rows_cell_stands_for(const struct cell *cell, int token)
{
    for (int i = 1; cell->token == CELL_REST && i <= SUMMARY_TOKENS; i++)
        if (cell[-i].token == token)
            return false;
    return cell->token == CELL_REST || cell->token == token;
}

double logit_rows_mass(const struct cell *cell, const float *x, int width)
{
    if (cell && cell->token != CELL_REST)
        return exp((double)x[cell->token]);
    double mass = 0;
    for (int token = 0; token < width; token++)
        mass += !cell || logit_rows_cell_stands_for(cell, token) ? exp((double)x[token]) : 0;
    return mass;
}

void logit_rows_expect_each(struct harness *h, float *actual, const double *exact, const double *scales, int count,
                            enum precision precision, const char *where)
{
    for (int i = 0; i < count; i++)
        actual[i] = (float)((h->is_reference ? exact[i] : actual[i]) / fmax(scales[i], 1e-30));
    harness_add_result(h, (struct harness_result){actual, (size_t)count, precision, where, 1});
}

void logit_rows_expect_logprobs(struct harness *h, const float *x, int width, const struct cell *cells, int count)
{
    float *actual = harness_host(h, count, sizeof *actual);
    double *exact = harness_host(h, count, sizeof *exact), *scales = harness_host(h, count, sizeof *scales);
    double total = logit_rows_mass(NULL, x, width);
    for (int i = 0; i < count; i++) {
        actual[i] = cells[i].logprob;
        exact[i] = log(logit_rows_mass(&cells[i], x, width) / total);
        scales[i] = 0.1 * (1 + fabs(exact[i]));
    }
    logit_rows_expect_each(h, actual, exact, scales, count, FORMULA, HARNESS_WHERE);
}

int logit_rows_next_best(const float *x, int width, int previous)
{
    int best = -1;
    for (int token = 0; token < width; token++) {
        bool after = previous < 0 || x[token] < x[previous] || (x[token] == x[previous] && token > previous);
        best = after && (best < 0 || x[token] > x[best]) ? token : best;
    }
    return best;
}

double logit_rows_loss_derivative(const struct loss_gradient *rule, double logprob)
{
    double ratio = exp(logprob - rule->reference), clipped = MIN(MAX(ratio, rule->clip_low), rule->clip_high);
    return rule->constant + rule->linear * (logprob - rule->reference) +
           (rule->clamps || clipped == ratio ? rule->weight * clipped : 0);
}
