/* Checks of the operations on logits: logprobs, the gradient of a loss, and sampling. */
#include "launcher/selftest/checks/logit_rows.h"

/* From the logits to the cells' logprobs. The second input, if any, is another shard's logits, in which every cell's
 * logit counts as 0. */
static void logprobs_formula(const struct evaluation *e)
{
    const struct logits *logits = e->context;
    size_t width = logits->values.width;
    double *out = e->out;
    for (size_t row = 0; row < (size_t)logits->values.rows; row++) {
        double sum = 0;
        for (size_t i = row * width; i < (row + 1) * width; i++)
            sum += exp(e->in[0][i]) + (e->in[1] ? exp(e->in[1][i]) : 0);
        for (int cell = logits->first_cells[row]; cell < logits->first_cells[row + 1]; cell++) {
            size_t column = logits->cells[cell].token - logits->first_token;
            *out++ = (column < width ? e->in[0][row * width + column] : 0) - log(sum);
        }
    }
}

/* The logits are the only shard, or the second of two that have the same values. `loss_gradients` is on the host, and
 * the rows' cells begin at `first_cell`. Returns the gradient of the logits. */
static struct tensor run_softmax(struct harness *h, const struct logits *logits, int first_cell,
                                 const struct loss_gradient *loss_gradients)
{
    struct device *device = h->device;
    struct tensor values = formula_save(h, logits->values), logprobs = logit_rows_logprobs(logits, first_cell);
    struct tensor dlogits = harness_activations(h, values.rows, values.width);
    dlogits = device->activations == DTYPE_F32 ? logits->values : dlogits;
    while (harness_repeat(h, (double)tensor_bytes(values)))
        device->logits.partial_sums(device, logits);
    harness_record(h, tensor_of_floats(logits->partial_sums, (int)logits_partial_sum_count(logits)), FP32);
    size_t shard_sums = 2 * (size_t)values.rows;
    if (logits->shard == 1)
        device->copy(device, logits->partial_sums, logits->partial_sums + shard_sums, shard_sums * sizeof(float));
    device->logits.logprobs(device, logits);
    device->logits.backward(
        device, logits, harness_upload(h, loss_gradients, first_cell + logprobs.rows, sizeof *loss_gradients), dlogits);
    harness_record(h, logprobs, FP32);
    harness_record(h, dlogits, ACTIVATIONS);

    float *dout = harness_download(h, logprobs);
    for (int i = 0; i < logprobs.rows; i++)
        dout[i] = (float)logit_rows_loss_derivative(&loss_gradients[first_cell + i], dout[i]);
    formula_check(h, &(struct formula){logprobs_formula,
                                       logits,
                                       logprobs,
                                       tensor_of_floats(dout, logprobs.rows),
                                       {{values, dlogits}, {logits->shard == 1 ? values : (struct tensor){0}}}});
    return dlogits;
}

/* Row 1 has no cell, and row 2 has one twice and one of the other shard. */
static void run_second_shard(struct harness *h, int width)
{
    static const int32_t first_cells[] = {1, 2, 2, 5, 6, 7};
    static const struct cell cells[] = {{0}, {103}, {800}, {95}, {800}, {100}, {4356}};
    /* Each is {constant, linear, weight, reference, clip_low, clip_high, clamps}. */
    static const struct loss_gradient loss_gradients[] = {{0},
                                                          {1},
                                                          {0, 0.5F},
                                                          {0, 0, 1, -9, 0, INFINITY},
                                                          {0, 0, 2, -11, 0, 1.2F},
                                                          {0, 0, 2, -11, 0, 1.2F, true},
                                                          {0, 0, -1, 0, 0.8F, 4, true}};
    struct tensor values = harness_tensor(h, DTYPE_F32, h->large ? h->large / 16 : ROWS, width);
    struct logits logits = logit_rows_make(h, values, first_cells, cells, 2);
    logits.shard = 1;
    logits.first_token = 100;
    struct tensor dlogits = run_softmax(h, &logits, 1, loss_gradients);
    harness_record(h, tensor_columns(dlogits, 4, 600), ACTIVATIONS); /* the small ones, away from every target */
}

static void check_softmax(struct harness *h)
{
    run_second_shard(h, h->large ? 32 * h->large + 1 : 4701);
}

static void check_softmax_aligned(struct harness *h)
{
    run_second_shard(h, h->large ? 32 * h->large : 8192);
}

/* Each row has one cell, for its last column. */
static void check_softmax_edges(struct harness *h)
{
    static const int widths[] = {2, 16, 38, 4100};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        struct cell cells[ROWS];
        struct loss_gradient loss_gradients[ROWS];
        for (int row = 0; row < ROWS; row++) {
            cells[row] = (struct cell){widths[i] - 1};
            loss_gradients[row] = (struct loss_gradient){.constant = harness_random(h)};
        }
        struct tensor values = harness_scaled(h, ROWS, widths[i], 8);
        struct logits logits = logit_rows_make(h, values, (int32_t[]){0, 1, 2, 3, 4, 5}, cells, 1);
        run_softmax(h, &logits, 0, loss_gradients);
    }
}

/* A sampled token must get the bits of the logprob that training would give it. */
static void check_draws(struct harness *h)
{
    /* A draw is {CHOICE_DRAW, temperature, top k, top p, its random number, min p}. */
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
        {CHOICE_DRAW, 0.7F, 0, 1, 0.41, 0.9F},
    };
    static const int32_t first_cells[] = {1, 2, 7, 7, 9, COUNT_OF(choices)};
    struct cell cells[COUNT_OF(choices)] = {[6] = {700}};
    int32_t tokens[COUNT_OF(choices)];
    struct tensor values = harness_tensor(h, DTYPE_F32, ROWS, h->large ? 32 * h->large : 4701);
    struct logits logits = logit_rows_make(h, values, first_cells, cells, 3);
    logit_rows_sample(h, &logits, (struct tensor){0}, choices, COUNT_OF(choices));
    h->device->download(h->device, cells, logits.cells, sizeof cells);
    for (size_t i = 0; i < COUNT_OF(cells); i++) {
        tokens[i] = cells[i].token;
        cells[i].logprob = NAN;
    }
    harness_record_integers(h, tokens, COUNT_OF(tokens));
    harness_record(h, logit_rows_logprobs(&logits, 1), FP32);
    formula_check(h,
                  &(struct formula){logprobs_formula, &logits, logit_rows_logprobs(&logits, 1), .inputs = {{values}}});

    struct logits scored = logit_rows_make(h, values, first_cells, cells, logits.shards);
    logit_rows_score_in_shards(h, &scored);
    harness_same_bits(h, logit_rows_logprobs(&scored, 1), logit_rows_logprobs(&logits, 1));
}

/* Chooses from one row of four tokens with known probabilities. A first choice that is given is of token 2. */
static void expect_tokens(struct harness *h, const struct choice *choices, const int32_t *tokens, int count)
{
    static const double probabilities[] = {0.1, 0.4, 0.2, 0.3};
    struct tensor values = harness_blank(h, DTYPE_F32, 1, COUNT_OF(probabilities));
    for (int i = 0; i < values.width; i++)
        tensor_floats(values, 0)[i] = (float)log(probabilities[i]) + 1;
    struct cell cells[COUNT_OF(probabilities)] = {{choices->kind == CHOICE_GIVEN ? 2 : 0}};
    struct logits logits = logit_rows_make(h, values, (int32_t[ROWS + 1]){0, count}, cells, 1);
    logit_rows_sample(h, &logits, (struct tensor){0}, choices, (size_t)count);
    for (int i = 0; i < count; i++) {
        harness_record_integers(h, h->is_reference ? &tokens[i] : &logits.cells[i].token, 1);
        formula_expect(h, tensor_of_floats(&logits.cells[i].logprob, 1),
                       tensor_of_floats(&(float){(float)log(probabilities[tokens[i]])}, 1), FORMULA);
    }
}

/* A draw takes the token in whose interval its number falls, and the best tokens come in order. */
static void check_draw_edges(struct harness *h)
{
    static const struct {
        struct choice draw;
        int32_t token;
    } draws[] = {
        {{CHOICE_DRAW, 1, 0, 1, 0.09}, 0},
        {{CHOICE_DRAW, 1, 0, 1, 0.11}, 1},
        {{CHOICE_DRAW, 1, 0, 1, 0.69}, 2},
        {{CHOICE_DRAW, 1, 0, 1, 0.999}, 3},
        {{CHOICE_DRAW, 0, 0, 1, 0.9}, 1},
        {{CHOICE_DRAW, 1, 2, 1, 0.56}, 1},
        {{CHOICE_DRAW, 1, 2, 1, 0.58}, 3},
        {{CHOICE_DRAW, 1, 0, 0.75F, 0.5}, 2},
        {{CHOICE_DRAW, 0.5F, 0, 1, 0.55}, 1},
        {{CHOICE_DRAW, 1e-8F, 0, 1, 0.9}, 1},
        {{CHOICE_DRAW, 1, 0, 1, 0, 0.24F}, 0},
        {{CHOICE_DRAW, 1, 0, 1, 0, 0.26F}, 1},
        {{CHOICE_DRAW, 1, 0, 1, 0.58, 0.6F}, 3},
        {{CHOICE_DRAW, 1, 0, 1, 0.999, 1}, 1},
        {{CHOICE_DRAW, 0.5F, 0, 1, 0.999, 0.6F}, 1},
        {{CHOICE_DRAW, 1, 0, 0.55F, 0.999, 0.6F}, 3},
    };
    static const struct choice ranking[] = {{CHOICE_GIVEN}, {CHOICE_BEST}, {CHOICE_NEXT_BEST}, {CHOICE_NEXT_BEST}};
    for (size_t i = 0; i < COUNT_OF(draws); i++)
        expect_tokens(h, &draws[i].draw, &draws[i].token, 1);
    expect_tokens(h, ranking, (int32_t[]){2, 1, 3, 2}, COUNT_OF(ranking));
}

const struct check logit_checks[] = {
    {"softmax", check_softmax, ALL_SHAPES, "B"},
    {"softmax-aligned", check_softmax_aligned, ALL_SHAPES, "B"},
    {"softmax-edges", check_softmax_edges, UNIT_TESTS_ONLY},
    {"draws", check_draws, ALL_SHAPES},
    {"draw-edges", check_draw_edges, UNIT_TESTS_ONLY},
    {0},
};
