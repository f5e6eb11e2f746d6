/* Checks of the operations on logits. */
#include "launcher/selftest/trial.h"

#define ROWS 5

/* The first of the cells belongs to no row, as in any chunk but a batch's first. */
static struct logits make_logits(struct trial *trial, struct tensor values, const int32_t first_cells[ROWS + 1],
                                 const struct cell *cells, int shards)
{
    int32_t *firsts = trial_host(trial, (size_t)values.rows + 1, sizeof *firsts);
    for (int row = 0; row <= values.rows; row++)
        firsts[row] = first_cells[MIN(row, ROWS)];
    struct logits logits = {values, .shards = shards, .cell_count = first_cells[ROWS] - 1};
    logits.cells = trial_list(trial, cells, (size_t)first_cells[ROWS], sizeof *cells);
    logits.first_cells = trial_list(trial, firsts, (size_t)values.rows + 1, sizeof *firsts);
    logits.partial_sums = trial_workspace(trial, logits_partial_sum_count(&logits) * sizeof(float));
    logits.logsumexps = trial_workspace(trial, (size_t)values.rows * sizeof(float));
    return logits;
}

static struct tensor logprobs_of(const struct logits *logits)
{
    return (struct tensor){&logits->cells[1].logprob, DTYPE_F32, logits->cell_count, 1, 2};
}

/* As the second of two parts. Row 1 has no cell, and row 2 has one twice and one of the other part. */
static void score(struct trial *trial, int width)
{
    static const int32_t first_cells[] = {1, 2, 2, 5, 6, 7};
    static const struct cell cells[] = {{0}, {103}, {800}, {95}, {800}, {100}, {4356}};
    static const struct loss_gradient loss_gradients[] = {{0},
                                                          {1},
                                                          {0, 0.5F},
                                                          {0, 0, 1, -9, 0, INFINITY},
                                                          {0, 0, 2, -11, 0, 1.2F},
                                                          {0, 0, 2, -11, 0, 1.2F, true},
                                                          {0, 0, -1, 0, 0.8F, 4, true}};
    struct device *device = trial->device;
    int rows = trial->large ? trial->large / 16 : ROWS;
    struct logits logits = make_logits(trial, trial_tensor(trial, DTYPE_F32, rows, width), first_cells, cells, 2);
    struct tensor dlogits = trial_activations(trial, rows, width);
    dlogits = device->activations == DTYPE_F32 ? logits.values : dlogits;
    logits.shard = 1;
    logits.first_token = 100;
    while (trial_repeats(trial, (double)tensor_bytes(logits.values)))
        device->logits.partial_sums(device, &logits);
    trial_keep(trial, tensor_of_floats(logits.partial_sums, (int)logits_partial_sum_count(&logits)), FP32);
    device->copy(device, logits.partial_sums, logits.partial_sums + 2 * (size_t)rows, 2 * (size_t)rows * sizeof(float));
    device->logits.logprobs(device, &logits);
    device->logits.backward(
        device, &logits, trial_list(trial, loss_gradients, COUNT_OF(loss_gradients), sizeof *loss_gradients), dlogits);
    trial_keep(trial, logprobs_of(&logits), FP32);
    trial_keep(trial, dlogits, ACTIVATIONS);
    trial_keep(trial, tensor_columns(dlogits, 4, 600), ACTIVATIONS); /* the small ones, away from every target */
}

static void check_softmax(struct trial *trial)
{
    score(trial, trial->large ? 32 * trial->large + 1 : 4701);
}

static void check_aligned_softmax(struct trial *trial)
{
    score(trial, trial->large ? 32 * trial->large : 8192);
}

/* What the parts of a replica would work out, each from its own columns. */
static void score_in_parts(struct trial *trial, const struct logits *whole)
{
    struct device *device = trial->device;
    size_t count = logits_partial_sum_count(whole);
    float *sums = trial_host(trial, count, sizeof *sums), *terms = trial_host(trial, count, sizeof *terms);
    struct logits shard = *whole;
    for (shard.shard = 0; shard.shard < shard.shards; shard.shard++) {
        shard.first_token = part_start(whole->values.width, shard.shard, shard.shards);
        shard.values =
            tensor_columns(whole->values, shard.first_token,
                           part_start(whole->values.width, shard.shard + 1, shard.shards) - shard.first_token);
        device->logits.partial_sums(device, &shard);
        device->download(device, terms, shard.partial_sums, count * sizeof *terms);
        for (size_t i = 0; i < count; i++)
            sums[i] += terms[i];
    }
    device->upload(device, shard.partial_sums, sums, count * sizeof *sums);
    device->logits.logprobs(device, &shard);
}

static void check_draws(struct trial *trial)
{
    static const struct choice choices[] = {
        {CHOICE_GIVEN},
        {CHOICE_DRAW, 0, 0, 1, 0.5},
        {CHOICE_DRAW, 1, 0, 1, 0.731},
        {CHOICE_BEST},
        {CHOICE_NEXT_BEST},
        {CHOICE_NEXT_BEST},
        {CHOICE_GIVEN},
        {CHOICE_DRAW, 0.3F, 20, 1, 0.12},
        {CHOICE_DRAW, 0.1F, 0, 0.6F, 0.999},
        {CHOICE_DRAW, 2, 300, 0.5F, 0},
    };
    static const int32_t first_cells[] = {1, 2, 7, 7, 9, COUNT_OF(choices)};
    struct cell cells[COUNT_OF(choices)] = {[6] = {700}};
    int32_t tokens[COUNT_OF(choices)];
    struct device *device = trial->device;
    int width = trial->large ? 32 * trial->large : 4701;
    struct logits logits = make_logits(trial, trial_tensor(trial, DTYPE_F32, ROWS, width), first_cells, cells, 3);
    device->logits.sample(device, &logits, trial_list(trial, choices, COUNT_OF(choices), sizeof *choices),
                          trial_workspace(trial, device->logits.sample_workspace(device, width)));
    device->download(device, cells, logits.cells, sizeof cells);
    for (size_t i = 0; i < COUNT_OF(cells); i++) {
        tokens[i] = cells[i].token;
        cells[i].logprob = NAN;
    }
    trial_keep_integers(trial, tokens, COUNT_OF(tokens));
    trial_keep(trial, logprobs_of(&logits), FP32);

    struct logits scored = make_logits(trial, logits.values, first_cells, cells, logits.shards);
    score_in_parts(trial, &scored);
    trial_same_bits(trial, logprobs_of(&scored), logprobs_of(&logits));
}

const struct check logit_checks[] = {
    {"softmax", "B", check_softmax},
    {"softmax-aligned", "B", check_aligned_softmax},
    {"draws", NULL, check_draws},
    {0},
};
