/* Checks of the operations that mix positions: attention, the convolution and the delta rule. */
#include "launcher/selftest/trial.h"

static struct attention make_attention(struct trial *trial, struct head_shape heads, const struct segment *segments,
                                       int count)
{
    int rows = segments[count - 1].first_row + segments[count - 1].rows;
    size_t queries = (size_t)rows * (size_t)heads.queries, keys = (size_t)rows * (size_t)heads.keys,
           size = (size_t)heads.size;
    struct attention op = {heads, segments, count, rows};
    op.q = trial_random(trial, queries * size);
    op.k = trial_random(trial, keys * size);
    op.v = trial_random(trial, keys * size);
    op.out = trial_random(trial, queries * size);
    op.log_sums = trial_zeros(trial, queries);
    op.workspace = trial_zeros(
        trial, CEIL_DIV(trial->device->attention_workspace(trial->device, &heads, rows, rows, true), sizeof(float)));
    return op;
}

static void attend(struct trial *trial, struct head_shape heads, const struct segment *segments, int count)
{
    struct attention op = make_attention(trial, heads, segments, count);
    size_t rows = (size_t)op.rows, queries = rows * (size_t)heads.queries * (size_t)heads.size,
           keys = rows * (size_t)heads.keys * (size_t)heads.size;
    float *dout = trial_random(trial, queries), *dq = trial_random(trial, queries), *dk = trial_random(trial, keys),
          *dv = trial_random(trial, keys);
    while (trial_repeats(trial, 7.0 * (double)(rows * queries))) {
        trial->device->attention(trial->device, &op);
        trial->device->attention_backward(trial->device, &op, dout, dq, dk, dv);
    }
    trial_keep(trial, op.out, queries, OPERANDS);
    trial_keep(trial, op.log_sums, rows * (size_t)heads.queries, FP32);
    trial_keep(trial, dq, queries, OPERANDS);
    trial_keep(trial, dk, keys, OPERANDS);
    trial_keep(trial, dv, keys, OPERANDS);
}

static void check_attention(struct trial *trial)
{
    /* A root, a branch from its middle, a branch of that, another of the root, and a second tree of one token. */
    static const struct segment forest[] = {
        {0, 70, 0, -1}, {70, 35, 50, 0}, {105, 3, 85, 1}, {108, 2, 9, 0}, {110, 1, 0, -1}};
    static const struct segment single = {0, 37, 0, -1};
    if (trial->large) {
        attend(trial, (struct head_shape){CEIL_DIV(trial->large, 512) * 4, CEIL_DIV(trial->large, 512), 128, 4},
               &(struct segment){0, trial->large / 2, 0, -1}, 1);
        return;
    }
    attend(trial, (struct head_shape){3, 2, 22, 3, 2}, forest, COUNT_OF(forest)); /* it starts inside a group */
    attend(trial, (struct head_shape){2, 1, 128, 2}, &single, 1);
    attend(trial, (struct head_shape){1, 1, 200, 1}, &single, 1);
}

/* Pages that lie anywhere, are filled in any steps and are moved meanwhile give the bits of one pass. */
static void check_pages(struct trial *trial)
{
    static const int steps[] = {1, 30, 1, 1, 40, 1, 5};
    int pages[] = {3, 0, 1};
    struct device *device = trial->device;
    struct head_shape heads = trial->large ? (struct head_shape){8, 2, 128, 4} : (struct head_shape){3, 2, 22, 3, 2};
    struct attention whole = make_attention(trial, heads, &(struct segment){0, 79, 0, -1}, 1), op = whole;
    size_t queries = (size_t)heads.queries * (size_t)heads.size, keys = (size_t)heads.keys * (size_t)heads.size;
    device->attention(device, &whole);
    struct kv_cache cache = {NULL, 2, heads.keys, heads.size, 5};
    struct segment part = {.parent = -1, .pages = pages};
    cache.data = trial_random(trial, (size_t)cache.pages * device->kv_page_size(&cache) / sizeof(float));
    op.cache = &cache;
    op.layer = 1;
    op.segments = &part;
    op.out = trial_zeros(trial, (size_t)whole.rows * queries);
    for (size_t i = 0; i < COUNT_OF(steps); part.position += steps[i++]) {
        op.rows = part.rows = steps[i];
        op.q = whole.q + (size_t)part.position * queries;
        op.k = whole.k + (size_t)part.position * keys;
        op.v = whole.v + (size_t)part.position * keys;
        device->attention(device, &op);
        trial_same_bits(trial, op.out, whole.out + (size_t)part.position * queries, (size_t)part.rows * queries);
        device->kv_copy_page(device, &cache, 7 - pages[0], pages[0]);
        pages[0] = 7 - pages[0];
    }
}

/* A tree that forks twice in one place and again a row later, and a second tree. Or else one long stretch. */
static struct recurrence make_recurrence(struct trial *trial, size_t slot_floats)
{
    static const struct stretch stretches[] = {{0, 9, -1, 0},  {9, 1, 0, 1},   {10, 6, 1, -1}, {16, 2, 1, -1},
                                               {18, 5, 0, -1}, {23, 1, 0, -1}, {24, 7, -1, -1}};
    static const int trees[] = {0, 6, 7}, one_tree[] = {0, 1};
    struct stretch *single = trial_host(trial, 1, sizeof *single);
    *single = (struct stretch){0, trial->large / 2, -1, -1};
    float *slots = trial_random(trial, 2 * slot_floats);
    return trial->large ? (struct recurrence){single, one_tree, 1, single->rows, slots, 2, slot_floats}
                        : (struct recurrence){stretches, trees, 2, 31, slots, 2, slot_floats};
}

#define DECODED_ROWS 16 /* the first, which follow each other in either recurrence */

/* The same rows one at a time, through a slot. */
static struct recurrence as_decoded(struct trial *trial, struct recurrence recurrence)
{
    static const int trees[] = {0, DECODED_ROWS};
    struct stretch *stretches = trial_host(trial, DECODED_ROWS, sizeof *stretches);
    for (int row = 0; row < DECODED_ROWS; row++)
        stretches[row] = (struct stretch){row, 1, row > 0 ? 1 : -1, 1};
    return (struct recurrence){stretches, trees, 1, DECODED_ROWS, recurrence.slots, 2, recurrence.slot_stride};
}

static void check_convolution(struct trial *trial)
{
    size_t channels = trial->large ? (size_t)trial->large : 37;
    struct convolution op = {make_recurrence(trial, (CONVOLUTION_TAPS - 1) * channels), (int)channels};
    size_t count = (size_t)op.recurrence.rows * channels;
    op.weights = trial_random(trial, CONVOLUTION_TAPS * channels);
    op.sums = trial_zeros(trial, count);
    float *x = trial_random(trial, count), *y = trial_random(trial, count), *dy = trial_random(trial, count),
          *dx = trial_random(trial, count);
    while (trial_repeats(trial, 24.0 * (double)count)) {
        trial->device->convolve(trial->device, &op, x, y);
        trial->device->convolve_backward(trial->device, &op, dy, dx);
    }
    trial_keep(trial, y, count, FP32);
    trial_keep(trial, dx, count, FP32);
    op.recurrence = as_decoded(trial, op.recurrence);
    trial->device->convolve(trial->device, &op, x, dx);
    trial_same_bits(trial, dx, y, DECODED_ROWS * channels);
}

static void check_delta_rule(struct trial *trial)
{
    struct head_shape heads = trial->large ? (struct head_shape){trial->large / 128, trial->large / 256, 128, 2}
                                           : (struct head_shape){3, 2, 18, 3, 2};
    int value_size = trial->large ? 128 : 21;
    struct delta_rule op = {make_recurrence(trial, delta_state_floats(&heads, value_size)), heads, value_size};
    size_t rows = (size_t)op.recurrence.rows, gates = rows * (size_t)heads.queries, size = (size_t)heads.size;
    size_t keys = rows * (size_t)heads.keys * size, values = gates * (size_t)value_size;
    op.rates = trial_random(trial, (size_t)heads.queries);
    op.biases = trial_random(trial, (size_t)heads.queries);
    op.q = trial_random(trial, keys);
    op.k = trial_random(trial, keys);
    op.v = trial_random(trial, values);
    op.a = trial_random(trial, gates);
    op.b = trial_random(trial, gates);
    op.out = trial_zeros(trial, values);
    op.surprises = trial_zeros(trial, values);
    op.decays = trial_zeros(trial, gates);
    op.strengths = trial_zeros(trial, gates);
    struct delta_gradients d = {trial_random(trial, values)};
    float **gradients[] = {&d.q, &d.k, &d.v, &d.a, &d.b, &d.head_q, &d.head_k};
    const size_t counts[] = {keys, keys, values, gates, gates, gates * size, gates * size};
    for (size_t i = 0; i < COUNT_OF(gradients); i++)
        *gradients[i] = trial_random(trial, counts[i]);
    while (trial_repeats(trial, 28.0 * (double)(values * size))) {
        trial->device->delta_rule(trial->device, &op);
        trial->device->delta_rule_backward(trial->device, &op, &d);
    }
    trial_keep(trial, op.out, values, FP32);
    for (size_t i = 0; i < COUNT_OF(gradients); i++)
        trial_keep(trial, *gradients[i], counts[i], FP32);
    const float *together = op.out;
    op.out = d.v;
    op.recurrence = as_decoded(trial, op.recurrence);
    trial->device->delta_rule(trial->device, &op);
    trial_same_bits(trial, op.out, together, DECODED_ROWS * values / rows);
}

const struct check sequence_checks[] = {
    {"attention", "FLOP", check_attention},
    {"pages", NULL, check_pages},
    {"convolution", "B", check_convolution},
    {"delta-rule", "FLOP", check_delta_rule},
    {0},
};
