/* Checks of the penalties and biases that change the logits before a draw. */
#include "launcher/selftest/checks/logit_rows.h"

/* The lists of penalties that each row has, as a set of bits. */
enum { BIASES = 1, PROMPT = 2, COMPLETION = 4 };
static const int lists_of_row[ROWS] = {BIASES | PROMPT | COMPLETION, 0, BIASES, COMPLETION, PROMPT | COMPLETION};

/* Makes random penalties, which have about one token in `rarity` in each list, and uploads the lists. Replaces the row
 * x with what they should make of it. */
static struct row_penalties make_penalties(struct harness *h, float *x, int width, int lists, float repetition,
                                           int rarity)
{
    struct logit_bias *biases = harness_host(h, width, sizeof *biases);
    int32_t *prompt = harness_host(h, width, sizeof *prompt);
    struct token_count *completion = harness_host(h, width, sizeof *completion);
    struct row_penalties row = {repetition, 2 * harness_random(h), 2 * harness_random(h)};
    for (int token = 0; token < width; token++) {
        bool listed[3];
        for (int i = 0; i < 3; i++)
            listed[i] = (lists >> i & 1) && (token == width - 1 || (harness_random(h) + 1) * (float)rarity < 2);
        if (listed[0]) {
            biases[row.bias_count] = (struct logit_bias){token, 3 * harness_random(h)};
            x[token] += biases[row.bias_count++].bias;
        }
        if (listed[1])
            prompt[row.prompt_count++] = token;
        if (listed[1] || listed[2])
            x[token] =
                fminf(fmaxf(x[token] > 0 ? x[token] / repetition : x[token] * repetition, -FLT_MAX / 2), FLT_MAX / 2);
        if (listed[2]) {
            completion[row.completion_count++] = (struct token_count){token, 1 + (token & 3), listed[1]};
            x[token] -= row.frequency * (float)(1 + (token & 3));
            x[token] -= row.presence;
        }
    }
    row.biases = harness_upload(h, biases, row.bias_count, sizeof *biases);
    row.prompt_tokens = harness_upload(h, prompt, row.prompt_count, sizeof *prompt);
    row.completion_tokens = harness_upload(h, completion, row.completion_count, sizeof *completion);
    return row;
}

/* Each row makes penalized draws, with the model's own best token between them. None may change a logprob. */
static void expect_penalized_draws(struct harness *h, struct tensor values, struct tensor penalized, const float *x,
                                   const float *expected)
{
    enum { GREEDY, OWN_BEST, ONLY_BEST, HOT, CELLS };
    struct choice choices[ROWS][CELLS];
    struct cell cells[ROWS][CELLS] = {{{0}}};
    int32_t first_cells[ROWS + 1] = {0};
    for (int row = 0; row < ROWS; row++) {
        bool has_penalties = lists_of_row[row] != 0;
        choices[row][GREEDY] = (struct choice){CHOICE_DRAW, 0, 0, 1, 0.5, 0, has_penalties};
        choices[row][OWN_BEST] = (struct choice){CHOICE_BEST};
        choices[row][ONLY_BEST] = (struct choice){CHOICE_DRAW, 1, 0, 1, 0.9, 1, has_penalties};
        choices[row][HOT] = (struct choice){CHOICE_DRAW, FLT_MAX, 9, 0.9F, 0.3, FLT_MIN, has_penalties};
        first_cells[row + 1] = first_cells[row] + CELLS;
    }
    struct logits logits = logit_rows_make(h, values, first_cells, cells[0], 2);
    logit_rows_sample(h, &logits, penalized, choices[0], (size_t)ROWS * CELLS);
    h->device->download(h->device, cells, logits.cells, sizeof cells);
    for (int row = 0, width = values.width; row < ROWS; row++, x += width, expected += width) {
        const struct cell *own = cells[row];
        int32_t best = logit_rows_next_best(expected, width, -1), ninth = best;
        for (int i = 1; i < 9; i++)
            ninth = logit_rows_next_best(expected, width, ninth);
        int32_t exact[CELLS] = {best, logit_rows_next_best(x, width, -1), true, true};
        int32_t actual[CELLS] = {own[GREEDY].token, own[OWN_BEST].token,
                                 expected[own[ONLY_BEST].token] == expected[best],
                                 expected[own[HOT].token] >= expected[ninth]};
        harness_record_integers(h, h->is_reference ? exact : actual, CELLS);
        logit_rows_expect_logprobs(h, x, width, own, CELLS);
    }
}

static void run_penalties(struct harness *h, int width, float repetition)
{
    size_t count = (size_t)ROWS * width;
    float *x = harness_host(h, count, sizeof *x), *expected = harness_host(h, count, sizeof *expected);
    for (size_t i = 0; i < count; i++)
        x[i] = expected[i] = 4 * harness_random(h);
    struct row_penalties rows[ROWS];
    for (int row = 0; row < ROWS; row++)
        rows[row] = make_penalties(h, expected + (size_t)row * width, width, lists_of_row[row], repetition, 3);
    struct tensor values = logit_rows_upload(h, x, width), penalized = harness_blank(h, DTYPE_F32, ROWS, width);
    h->device->logits.penalize(h->device, values, harness_upload(h, rows, ROWS, sizeof *rows), penalized);
    struct tensor exact = logit_rows_upload(h, expected, width);
    for (int row = 0; row < ROWS; row++)
        if (lists_of_row[row] != 0)
            harness_same_bits(h, tensor_rows(penalized, row, 1), tensor_rows(exact, row, 1));
    expect_penalized_draws(h, values, penalized, x, expected);
}

static void check_penalties(struct harness *h)
{
    run_penalties(h, 4701, 1.3F);
    run_penalties(h, 38, FLT_MIN);
    run_penalties(h, 38, FLT_MAX);
}

/* All rows share short lists, so nearly all the work is to copy them. */
static void check_penalties_aligned(struct harness *h)
{
    int rows = h->large ? h->large / 16 : ROWS, width = h->large ? 32 * h->large : 8192;
    struct row_penalties *each = harness_host(h, rows, sizeof *each);
    each[0] = make_penalties(h, harness_host(h, width, sizeof(float)), width, lists_of_row[0], 1.1F, 100);
    for (int row = 1; row < rows; row++)
        each[row] = each[0];
    const struct row_penalties *penalties = harness_upload(h, each, rows, sizeof *each);
    struct tensor values = harness_tensor(h, DTYPE_F32, rows, width),
                  penalized = harness_blank(h, DTYPE_F32, rows, width);
    while (harness_repeat(h, 2 * (double)tensor_bytes(values)))
        h->device->logits.penalize(h->device, values, penalties, penalized);
    harness_record(h, penalized, EXACT);
}

const struct check penalty_checks[] = {
    {"penalties", check_penalties},
    {"penalties-aligned", check_penalties_aligned, ALL_SHAPES, "B"},
    {0},
};
