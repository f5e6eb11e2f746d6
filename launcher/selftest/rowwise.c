/* Checks of the operations on rows and elements. */
#include "launcher/selftest/trial.h"

struct table {
    size_t rows, width, count;
    float *a, *b, *out;
};

static struct table make_table(struct trial *trial, size_t width)
{
    struct table table = {trial->large ? (size_t)trial->large : 5, trial->large ? (size_t)trial->large : width};
    table.count = table.rows * table.width;
    table.a = trial_random(trial, table.count);
    table.b = trial_random(trial, table.count);
    table.out = trial_random(trial, table.count);
    return table;
}

static bool moves(struct trial *trial, const struct table *table, int tensors)
{
    return trial_repeats(trial, (double)(table->count * sizeof(float)) * tensors);
}

static void check_norm(struct trial *trial)
{
    for (int weighted = 0; weighted < 2; weighted++) {
        struct table t = make_table(trial, weighted ? 301 : 18);
        struct norm op = {t.a, weighted ? trial_random(trial, t.width) : NULL, t.rows, (int)t.width, 0.01F};
        while (moves(trial, &t, 5)) {
            trial->device->norm(trial->device, &op, t.out);
            trial->device->norm_backward(trial->device, &op, t.b, t.b);
        }
        trial_keep(trial, t.out, t.count, FP32);
        trial_keep(trial, t.b, t.count, FP32);
    }
}

static void check_rope(struct trial *trial)
{
    static const float frequencies[] = {1, 0.1F, 0.01F};
    struct table t = make_table(trial, 32);
    int32_t *positions = trial_host(trial, t.rows, sizeof *positions);
    for (size_t row = 0; row < t.rows; row++)
        positions[row] = (int32_t)(row * row * row * row % 65536) * 99;
    trial->device->rope_angles(trial->device, positions, (int)t.rows, frequencies, 6, t.out);
    trial->device->rope(trial->device, &(struct rope){t.a, (int)t.rows, (int)t.width / 16, 16, 6, t.out}, false);
    trial->device->rope(trial->device, &(struct rope){t.b, (int)t.rows, (int)t.width / 16, 16, 6, t.out}, true);
    trial_keep(trial, t.a, t.count, FP32);
    trial_keep(trial, t.b, t.count, FP32);
}

static void check_gates(struct trial *trial)
{
    struct device *device = trial->device;
    struct table t = make_table(trial, 41);
    const struct gate ops[] = {
        {t.a, t.b, t.count, 1, true}, {t.a, t.b, t.rows, (int)t.width, true}, {t.a, t.b, t.rows, (int)t.width, false}};
    float *dgates = trial_zeros(trial, t.count);
    for (size_t i = 0; i < COUNT_OF(ops); i++) {
        device->gate(device, &ops[i], t.out);
        device->gate_backward(device, &ops[i], t.out, dgates);
        trial_keep(trial, t.out, t.count, FP32);
        trial_keep(trial, dgates, ops[i].rows, FP32);
    }
    while (moves(trial, &t, 3))
        device->swiglu(device, t.a, t.b, t.count, t.out);
    device->swiglu_backward(device, t.a, t.b, t.out, t.count);
    trial_keep(trial, t.a, t.count, FP32);
    trial_keep(trial, t.b, t.count, FP32);
}

static void check_moves(struct trial *trial)
{
    struct device *device = trial->device;
    struct table t = make_table(trial, 33);
    device->gather(device, t.a, (int[]){4, 0, 4}, 3, (int)t.width, t.b);
    device->scatter(device, t.b, (int[]){3, 1}, 2, (int)t.width, t.a);
    device->copy_rows(device, t.a + 2, 7, t.out + 1, 11, 6, 3);
    while (moves(trial, &t, 3))
        device->add(device, t.a, t.b, t.count, t.out);
    trial_keep(trial, t.out, t.count, EXACT);
}

/* As the second of two parts. Row 1 has no cell, and row 2 has one twice and one of the other part. */
static void check_softmax(struct trial *trial)
{
    static const struct cell cells[] = {{0, 3}, {2, 700}, {2, -5}, {2, 700}, {3, 0}, {4, 256}};
    static const struct slope slopes[] = {{1},
                                          {0, 0.5F},
                                          {0, 0, 1, -7, 0, INFINITY},
                                          {0, 0, 2, -9, 0, 1.2F},
                                          {0, 0, 2, -9, 0, 1.2F, true},
                                          {0, 0, -1, 0, 0.8F, 4, true}};
    struct device *device = trial->device;
    struct table t = make_table(trial, 701);
    struct logits logits = {
        t.a, (int)t.rows, (int)t.width, cells, COUNT_OF(cells), 1, 2, t.b, trial_zeros(trial, t.rows), t.out};
    while (moves(trial, &t, 1))
        device->softmax(device, &logits);
    trial_keep(trial, logits.totals, logits_total_count(&logits), FP32);
    device->copy(device, logits.totals, logits.totals + 2 * t.rows, 2 * t.rows * sizeof(float));
    device->logprobs(device, &logits);
    device->softmax_backward(device, &logits, slopes);
    trial_keep(trial, logits.logprobs, COUNT_OF(cells), FP32);
    trial_keep(trial, t.a, t.count, FP32);
}

static void check_draws(struct trial *trial)
{
    static const struct draw draws[] = {
        {0, 0, 1, 0.5}, {1, 0, 1, 0.731}, {0.3F, 20, 1, 0.12}, {0.1F, 0, 0.6F, 0.999}, {2, 300, 0.5F, 0}};
    struct table t = make_table(trial, 701);
    struct logits logits = {t.a, COUNT_OF(draws), 701};
    int32_t columns[COUNT_OF(draws) * 6];
    trial->device->draw(trial->device, &logits, draws, t.out, columns);
    trial_keep_integers(trial, columns, COUNT_OF(draws));
    trial->device->rank(trial->device, &logits, 6, columns);
    trial_keep_integers(trial, columns, COUNT_OF(columns));
}

static void check_adamw(struct trial *trial)
{
    struct table t = make_table(trial, 901);
    float *second = trial_zeros(trial, t.count),
          squares = (float)trial->device->sum_of_squares(trial->device, t.b, t.count);
    trial->device->gate(trial->device, &(struct gate){t.a, t.a, t.count, 1, false}, second);
    while (moves(trial, &t, 8))
        trial->device->adamw(trial->device, &(struct adamw){t.a, t.b, t.out, second, t.count, 0.5F, 0.9F, 0.8F, 0.1F,
                                                            0.2F, 0.25F, 0.99F, 3, 0.7F});
    const float *results[] = {t.a, t.b, t.out, second};
    for (size_t i = 0; i < COUNT_OF(results); i++)
        trial_keep(trial, results[i], t.count, FP32);
    trial_keep(trial, trial_copy(trial, &squares, 1), 1, FP32);
}

const struct check rowwise_checks[] = {

    {"norm", "B", check_norm},
    {"rope", NULL, check_rope},
    {"gates", "B", check_gates},
    {"moves", "B", check_moves},
    {"softmax", "B", check_softmax},
    {"draws", NULL, check_draws},
    {"adamw", "B", check_adamw},

    {0},
};
