#include "tests/unit/kernels/tensors.h"

#include <math.h>

#define ROWS ((size_t)5)

struct example {
    size_t width;
    double *logits;
};

/* The logprob of each row's last column. */
static void score(const void *context, double *out)
{
    const struct example *e = context;
    for (const double *x = e->logits; x < e->logits + ROWS * e->width; x += e->width) {
        double sum = 0;
        for (size_t i = 0; i < e->width; i++)
            sum += exp(x[i]);
        *out++ = x[e->width - 1] - log(sum);
    }
}

static struct logits make_logits(struct tensor values, struct cell *cells, const int32_t *first_cells)
{
    struct logits logits = {values, .shards = 1, cells, first_cells, first_cells[values.rows]};
    logits.partial_sums = random_floats(logits_partial_sum_count(&logits));
    logits.logsumexps = random_floats((size_t)values.rows);
    return logits;
}

static void check_softmax(struct device *device)
{
    static const size_t widths[] = {2, 16, 38, 4100};
    for (const size_t *width = widths; width < widths + COUNT_OF(widths); width++) {
        float *values = random_floats(ROWS * *width), *dout = random_floats(ROWS), logprobs[ROWS];
        for (size_t i = 0; i < ROWS * *width; i++)
            values[i] *= 8;
        struct example e = {*width, as_doubles(values, ROWS * *width)};
        struct formula formula = {score, &e, ROWS};
        struct cell cells[ROWS];
        struct loss_gradient loss_gradients[ROWS];
        for (size_t row = 0; row < ROWS; row++) {
            cells[row] = (struct cell){(int)*width - 1};
            loss_gradients[row] = (struct loss_gradient){.constant = dout[row]};
        }
        struct logits logits = make_logits((struct tensor){values, DTYPE_F32, ROWS, (int)*width, *width}, cells,
                                           (int32_t[]){0, 1, 2, 3, 4, 5});
        device->logits.partial_sums(device, &logits);
        device->logits.logprobs(device, &logits);
        for (size_t row = 0; row < ROWS; row++)
            logprobs[row] = cells[row].logprob;
        assert_close(logprobs, formula_value(&formula), ROWS);
        device->logits.backward(device, &logits, loss_gradients, logits.values);
        assert_gradient(&formula, dout, e.logits, values, ROWS * *width);
    }
}

/* From one row, whose logprobs are checked too. */
static void choose(struct device *device, const struct choice *choices, struct cell *cells, int count)
{
    static const double chances[] = {0.1, 0.4, 0.2, 0.3};
    float values[COUNT_OF(chances)];
    for (size_t i = 0; i < COUNT_OF(chances); i++)
        values[i] = (float)log(chances[i]) + 1;
    struct logits logits = make_logits(tensor_of_floats(values, COUNT_OF(values)), cells, (int32_t[]){0, count});
    device->logits.sample(device, &logits, choices,
                          unit_new(device->logits.sample_workspace(device, COUNT_OF(values)), 1));
    for (int i = 0; i < count; i++)
        assert_close(&cells[i].logprob, &(double){log(chances[cells[i].token])}, 1);
}

static void check_draws(struct device *device)
{
    static const struct {
        struct choice draw;
        int32_t column;
    } cases[] = {
        {{CHOICE_DRAW, 1, 0, 1, 0.09}, 0},    {{CHOICE_DRAW, 1, 0, 1, 0.11}, 1},
        {{CHOICE_DRAW, 1, 0, 1, 0.69}, 2},    {{CHOICE_DRAW, 1, 0, 1, 0.999}, 3},
        {{CHOICE_DRAW, 0, 0, 1, 0.9}, 1},     {{CHOICE_DRAW, 1, 2, 1, 0.56}, 1},
        {{CHOICE_DRAW, 1, 2, 1, 0.58}, 3},    {{CHOICE_DRAW, 1, 0, 0.75F, 0.5}, 2},
        {{CHOICE_DRAW, 0.5F, 0, 1, 0.55}, 1}, {{CHOICE_DRAW, 1e-8F, 0, 1, 0.9}, 1},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct cell cell = {0};
        choose(device, &cases[i].draw, &cell, 1);
        assert_int_equal(cell.token, cases[i].column);
    }
}

static void check_ranking(struct device *device)
{
    struct cell cells[4] = {{2}};
    choose(device, (struct choice[]){{CHOICE_GIVEN}, {CHOICE_BEST}, {CHOICE_NEXT_BEST}, {CHOICE_NEXT_BEST}}, cells, 4);
    assert_true(cells[0].token == 2 && cells[1].token == 1 && cells[2].token == 3 && cells[3].token == 2);
}

TEST(logprobs_and_their_gradient_follow_the_formula)
{
    on_every_device(check_softmax);
}

TEST(a_draw_takes_the_column_that_its_number_falls_in)
{
    on_every_device(check_draws);
}

TEST(the_best_tokens_come_in_order)
{
    on_every_device(check_ranking);
}

SUITE(logits, CASE(logprobs_and_their_gradient_follow_the_formula),
      CASE(a_draw_takes_the_column_that_its_number_falls_in), CASE(the_best_tokens_come_in_order))
