/* Checks of summaries, which list the likeliest tokens of a softmax: sampling them, and training on them. */
#include "launcher/selftest/checks/logit_rows.h"

/* Likewise, with a rule for each cell. An element's scale is the size of its terms, which may cancel. */
static void expect_gradient(struct harness *h, const float *x, struct tensor dlogits, const struct cell *cells,
                            const struct loss_gradient *rules, int count)
{
    int width = dlogits.width;
    double *exact = harness_host(h, width, sizeof *exact), *scales = harness_host(h, width, sizeof *scales);
    double total = logit_rows_mass(NULL, x, width), gradient_sum = 0, gradient_sizes = 0;
    for (int i = 0; i < count; i++) {
        double mass = logit_rows_mass(&cells[i], x, width),
               gradient = logit_rows_loss_derivative(&rules[i], log(mass / total));
        gradient_sum += gradient;
        gradient_sizes += fabs(gradient);
        bool rest = cells[i].token == CELL_REST;
        for (int token = rest ? 0 : cells[i].token; token < (rest ? width : cells[i].token + 1); token++) {
            double term = logit_rows_cell_stands_for(&cells[i], token) ? gradient * exp((double)x[token]) / mass : 0;
            exact[token] += term;
            scales[token] += fabs(term);
        }
    }
    for (int token = 0; token < width; token++) {
        exact[token] -= gradient_sum * exp((double)x[token]) / total;
        scales[token] += gradient_sizes * exp((double)x[token]) / total;
    }
    logit_rows_expect_each(h, harness_download(h, dlogits), exact, scales, width, ACTIVATIONS, HARNESS_WHERE);
}

/* Returns token number i of summary 'A', 'B' or 'C'. A lists consecutive tokens from a third of the vocabulary on, and
 * B is A shifted by five. C is spread over the vocabulary, and ends with its last token. */
static int listed_token(char summary, int i, int width)
{
    if (summary == 'C')
        return width - 1 - (SUMMARY_TOKENS - 1 - i) * (width / SUMMARY_TOKENS);
    return (width / 3 + i + (summary == 'B' ? 5 : 0)) % width;
}

/* Trains on summaries. In rows 3 and 4, the tokens that A does not list have a probability of about 1e-60. */
static void run_summaries(struct harness *h, int width, int shards)
{
    /* A capital is a summary. 'a' is a cell for a token that A lists, and 'x' for one that it does not. */
    static const char *const layouts[ROWS] = {"xA", "a", "aAxxAABCxBa", "xA", "BAaxC"};
    struct cell cells[12 * SUMMARY_CELLS] = {{0}};
    struct loss_gradient rules[COUNT_OF(cells)] = {{0}};
    int32_t first_cells[ROWS + 1] = {1};
    float *x = harness_host(h, (size_t)ROWS * width, sizeof *x);
    for (int row = 0, cell = 1; row < ROWS; first_cells[++row] = cell) {
        for (int token = 0; token < width; token++)
            x[row * width + token] = 4 * harness_random(h) - (row >= 3 ? 140.0F : 0);
        for (int i = 0; i < SUMMARY_TOKENS; i++)
            x[row * width + listed_token('A', i, width)] = 4 * harness_random(h);
        for (const char *kind = layouts[row]; *kind; kind++) {
            bool summary = *kind < 'a';
            for (int i = 0; summary && i < SUMMARY_TOKENS; i++)
                cells[cell++].token = listed_token(*kind, i, width);
            cells[cell++].token = summary ? CELL_REST : listed_token('A', *kind == 'a' ? 2 : SUMMARY_TOKENS, width);
        }
    }
    for (int cell = 0; cell < first_cells[ROWS]; cell++)
        rules[cell].constant = harness_random(h) * (cells[cell].token == CELL_REST ? 8.0F : 1);

    struct device *device = h->device;
    struct logits logits = logit_rows_make(h, logit_rows_upload(h, x, width), first_cells, cells, shards);
    struct tensor dlogits =
        device->activations == DTYPE_F32 ? logits.values : harness_blank(h, device->activations, ROWS, width);
    logit_rows_score_in_shards(h, &logits);
    for (int index = 0; index < shards; index++) {
        struct logits shard = logit_rows_shard(logits, index);
        device->logits.backward(device, &shard, harness_upload(h, rules, COUNT_OF(rules), sizeof *rules),
                                tensor_columns(dlogits, shard.first_token, shard.values.width));
    }
    device->download(device, cells, logits.cells, first_cells[ROWS] * sizeof *cells);
    for (int row = 0; row < ROWS; row++) {
        int first = first_cells[row], count = first_cells[row + 1] - first;
        logit_rows_expect_logprobs(h, x + (size_t)row * width, width, cells + first, count);
        expect_gradient(h, x + (size_t)row * width, tensor_rows(dlogits, row, 1), cells + first, rules + first, count);
    }
}

/* With 33 tokens, the rest is one token. With 90, A lists all of the second shard. */
static void check_summaries(struct harness *h)
{
    run_summaries(h, SUMMARY_CELLS, 1);
    run_summaries(h, 90, 3);
    run_summaries(h, 8403, 2);
}

static void check_summaries_aligned(struct harness *h)
{
    run_summaries(h, 8192, 1);
}

/* The cells of a sampled token with its three likeliest alternatives and a summary. */
enum { FIRST_ALTERNATIVE = 1, FIRST_LISTED = 4, SAMPLED_CELLS = FIRST_LISTED + SUMMARY_CELLS };

/* Samples a token and its summary from each row, and downloads the cells. */
static struct logits sample_summaries(struct harness *h, const float *x, int width, int shards,
                                      struct cell cells[ROWS * SAMPLED_CELLS])
{
    struct choice choices[ROWS * SAMPLED_CELLS];
    int32_t first_cells[ROWS + 1] = {0};
    for (int row = 0; row < ROWS; row++) {
        struct choice *own = &choices[first_cells[row]];
        for (int i = 0; i < SAMPLED_CELLS; i++)
            own[i] = (struct choice){i == FIRST_ALTERNATIVE || i == FIRST_LISTED ? CHOICE_BEST : CHOICE_NEXT_BEST};
        own[0] = (struct choice){CHOICE_DRAW, 1, 0, 1, 0.4};
        own[SAMPLED_CELLS - 1].kind = CHOICE_REST;
        first_cells[row + 1] = first_cells[row] + SAMPLED_CELLS;
    }
    memset(cells, 0, COUNT_OF(choices) * sizeof *cells);
    struct logits logits = logit_rows_make(h, logit_rows_upload(h, x, width), first_cells, cells, shards);
    logit_rows_sample(h, &logits, (struct tensor){0}, choices, COUNT_OF(choices));
    h->device->download(h->device, cells, logits.cells, COUNT_OF(choices) * sizeof *cells);
    return logits;
}

/* The rows are random, all equal, full of ties, rising, and peaked so that the rest has a probability of about 1e-60.
 */
static void run_sampled_summaries(struct harness *h, int width, int shards)
{
    float *x = harness_host(h, (size_t)ROWS * width, sizeof *x);
    for (int token = 0; token < width; token++) {
        const float rows[ROWS] = {4 * harness_random(h), 1, roundf(2 * harness_random(h)), 0.001F * (float)token,
                                  harness_random(h) - 140};
        for (int row = 0; row < ROWS; row++)
            x[row * width + token] = rows[row];
    }
    for (int i = 0; i < SUMMARY_TOKENS; i++)
        x[(ROWS - 1) * width + listed_token('A', i, width)] = harness_random(h);
    struct cell cells[ROWS * SAMPLED_CELLS];
    struct logits logits = sample_summaries(h, x, width, shards, cells);
    for (int row = 0; row < ROWS; row++) {
        const struct cell *own = &cells[(size_t)row * SAMPLED_CELLS];
        for (int i = FIRST_ALTERNATIVE, token = -1; i < SAMPLED_CELLS; i++) {
            token = i == SAMPLED_CELLS - 1
                        ? CELL_REST
                        : logit_rows_next_best(x + (size_t)row * width, width, i == FIRST_LISTED ? -1 : token);
            harness_record_integers(h, h->is_reference ? &token : &own[i].token, 1);
        }
        logit_rows_expect_logprobs(h, x + (size_t)row * width, width, own, SAMPLED_CELLS);
    }

    for (size_t i = 0; i < COUNT_OF(cells); i++)
        cells[i].logprob = NAN;
    struct logits scored = logits;
    scored.cells = harness_upload(h, cells, COUNT_OF(cells), sizeof *cells);
    logit_rows_score_in_shards(h, &scored);
    harness_same_bits(h, logit_rows_logprobs(&scored, 0), logit_rows_logprobs(&logits, 0));
}

/* Devices may order NaNs as they like, but a summary must still list different tokens of the vocabulary. */
static void run_summaries_of_nans(struct harness *h, int width)
{
    static const int periods[ROWS] = {1, 2, 7, 40, 300};
    float *x = harness_host(h, (size_t)ROWS * width, sizeof *x);
    for (int i = 0; i < ROWS * width; i++)
        x[i] = i % periods[i / width] == 0 ? copysignf(NAN, harness_random(h)) : harness_random(h);
    struct cell cells[ROWS * SAMPLED_CELLS];
    sample_summaries(h, x, width, 2, cells);
    for (int row = 0; row < ROWS; row++) {
        const struct cell *rest = &cells[(row + 1) * SAMPLED_CELLS - 1];
        int32_t unlisted = 0;
        for (int token = 0; token < width; token++)
            unlisted += logit_rows_cell_stands_for(rest, token);
        harness_record_integers(h, h->is_reference ? &(int32_t){width - SUMMARY_TOKENS} : &unlisted, 1);
    }
}

static void check_sampled_summaries(struct harness *h)
{
    run_sampled_summaries(h, 90, 3);
    run_sampled_summaries(h, 8403, 2);
    run_summaries_of_nans(h, 700);
}

const struct check summary_checks[] = {
    {"summaries", check_summaries},
    {"summaries-aligned", check_summaries_aligned},
    {"sampled-summaries", check_sampled_summaries},
    {0},
};
