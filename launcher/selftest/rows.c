/* Checks of the operations on the residual stream and on flat arrays. */
#include "launcher/selftest/trial.h"

static struct norm make_norm(struct trial *trial, int rows, int width)
{
    return (struct norm){
        .x = trial_tensor(trial, DTYPE_F32, rows, width),
        .branch = trial_activations(trial, rows, width),
        .sum = trial_tensor(trial, DTYPE_F32, rows, width),
        .y = trial_activations(trial, rows, width),
        .weight = trial_random(trial, (size_t)width),
        .epsilon = 0.01F,
    };
}

static void normalize(struct trial *trial, int rows, int width)
{
    struct device *device = trial->device;
    struct norm op = make_norm(trial, rows, width);
    struct norm again = {op.sum, .y = trial_activations(trial, rows, width), .weight = op.weight,
                         .epsilon = op.epsilon};
    struct tensor dy = trial_activations(trial, rows, width), dx = trial_tensor(trial, DTYPE_F32, rows, width);
    struct tensor dbranch = trial_activations(trial, rows, width);
    dbranch = device->activations == DTYPE_F32 ? dx : dbranch;
    while (trial_repeats(trial, (double)(5 * tensor_bytes(dx) + 4 * tensor_bytes(dy)))) {
        device->rows.norm(device, &op);
        device->rows.norm_backward(device, &again, dy, dx, dbranch);
    }
    device->rows.norm(device, &again);
    trial_same_bits(trial, again.y, op.y);
    trial_keep(trial, op.sum, EXACT);
    trial_keep(trial, op.y, ACTIVATIONS);
    trial_keep(trial, dx, FP32);
    trial_keep(trial, dbranch, ACTIVATIONS);
}

/* The start of a stream, a sum in place without a norm, and some of its rows as the unembedding takes them. */
static void normalize_in_part(struct trial *trial)
{
    struct device *device = trial->device;
    struct norm op = make_norm(trial, 5, 18);
    struct tensor dx = op.x, dbranch = device->activations == DTYPE_F32 ? dx : op.branch;
    device->rows.norm(device, &(struct norm){.branch = op.branch, .sum = op.sum});
    device->rows.norm(device, &(struct norm){op.sum, op.y, op.sum});
    trial_keep(trial, op.sum, EXACT);
    op = (struct norm){op.sum, .y = tensor_rows(op.y, 0, 2), trial_list(trial, (int32_t[]){4, 1}, 2, sizeof(int32_t)),
                       op.weight, op.epsilon};
    device->rows.norm(device, &op);
    device->rows.norm_backward(device, &op, trial_activations(trial, 2, 18), dx, dbranch);
    trial_keep(trial, op.y, ACTIVATIONS);
    trial_keep(trial, dx, FP32);
    trial_keep(trial, tensor_rows(dbranch, 4, 1), ACTIVATIONS);
}

static void check_norm(struct trial *trial)
{
    normalize(trial, trial->large ? trial->large : 5, trial->large ? trial->large : 2301);
    normalize_in_part(trial);
}

static void check_aligned_norm(struct trial *trial)
{
    normalize(trial, trial->large ? trial->large : 8, 4096);
}

static void check_embedding(struct trial *trial)
{
    struct matrix table = {NULL, DTYPE_BF16, 37, 21};
    trial_matrices(trial, &table, 1, 1);
    struct tensor out = trial_activations(trial, 4, 21);
    trial->device->rows.embed(trial->device, &table, trial_list(trial, (int32_t[]){99, 136, 100, 137}, 4, 4), 100, out);
    trial_keep(trial, out, EXACT);
}

static void check_copies(struct trial *trial)
{
    struct device *device = trial->device;
    int rows = trial->large ? trial->large : 5, width = trial->large ? trial->large : 33;
    for (int i = 0; i < 2; i++) {
        enum dtype dtype = i ? device->activations : DTYPE_F32;
        struct tensor from = trial_tensor(trial, dtype, rows, width), to = trial_tensor(trial, dtype, rows, 2 * width);
        while (trial_repeats(trial, 2.0 * (double)tensor_bytes(from)))
            device->rows.copy(device, tensor_columns(to, width, width), from);
        trial_keep(trial, to, EXACT);
    }
}

/* A device that has no use for rounding or for adding terms is given the results that they should have. */
static void check_rounding(struct trial *trial)
{
    enum { LENGTH = 21, TERMS = 3, OWN = 1 };
    struct device *device = trial->device;
    float terms[TERMS][LENGTH], sums[LENGTH] = {0}, rounded[LENGTH];
    for (int i = 0; i < LENGTH; i++) {
        for (int term = 0; term < TERMS; term++)
            sums[i] += terms[term][i] = ldexpf(trial_number(trial), (i + term) % 3 * 11);
        rounded[i] = float_from_bits((uint32_t)bf16_from_float(sums[i]) << 16);
    }
    struct tensor sum = tensor_of_floats(trial_copy(trial, device->rows.add_terms ? terms[OWN] : sums, LENGTH), LENGTH);
    struct tensor narrow = tensor_of_floats(trial_copy(trial, rounded, LENGTH), LENGTH);
    memset(terms[OWN], 0xff, sizeof terms[OWN]);
    if (device->rows.add_terms)
        device->rows.add_terms(device, &(struct terms){DTYPE_F32, LENGTH, trial_list(trial, terms, 1, sizeof terms),
                                                       LENGTH, TERMS, OWN, sum.data});
    if (device->rows.round) {
        narrow.dtype = device->activations;
        device->rows.round(device, narrow.data, sum.data, LENGTH);
    }
    trial_keep(trial, sum, EXACT);
    trial_keep(trial, narrow, EXACT);
}

static void check_adamw(struct trial *trial)
{
    struct device *device = trial->device;
    size_t count = trial->large ? (size_t)trial->large * (size_t)trial->large : 4505;
    float *second = trial_host(trial, count, sizeof *second);
    for (size_t i = 0; i < count; i++)
        second[i] = fabsf(trial_number(trial));
    struct adamw op = {.count = count, 0.5F, 0.9F, 0.8F, 0.1F, 0.2F, 0.25F, 0.99F, 3, 0.7F};
    op.weights = trial_random(trial, count);
    op.gradient = trial_random(trial, count);
    op.first_moment = trial_random(trial, count);
    op.second_moment = trial_copy(trial, second, count);
    float squares = (float)device->rows.sum_of_squares(device, op.gradient, count);
    while (trial_repeats(trial, 8.0 * (double)(count * sizeof(float))))
        device->rows.adamw(device, &op);
    float *results[] = {op.weights, op.gradient, op.first_moment, op.second_moment};
    for (size_t i = 0; i < COUNT_OF(results); i++)
        trial_keep(trial, tensor_of_floats(results[i], (int)count), FP32);
    trial_keep(trial, tensor_of_floats(trial_copy(trial, &squares, 1), 1), FP32);
}

const struct check row_checks[] = {
    {"norm", "B", check_norm},
    {"norm-aligned", "B", check_aligned_norm},
    {"embedding", NULL, check_embedding},
    {"moves", "B", check_copies},
    {"rounding", NULL, check_rounding},
    {"adamw", "B", check_adamw},
    {0},
};
