#include "launcher/selftest/trial.h"

#include "base/clock.h"
#include "base/random.h"

#define TIMED_SECONDS 0.1

struct result {
    const float *values;
    size_t count;
    enum precision precision;
};

static struct error failure;

static void *needed(void *memory)
{
    if (!memory)
        world_fail("%s", failure.message);
    return memory;
}

void trial_begin(struct trial *trial)
{
    size_t side = (size_t)MAX(trial->large, 1024);
    struct demand demand = {.entries = 4 * side, .lows = 512 * side, .width = 64 * (int)side};
    if (!trial->device->reserve(trial->device, &demand, &failure))
        needed(NULL);
}

void trial_end(struct trial *trial)
{
    for (size_t i = 0; i < trial->allocations.size / sizeof(void *); i++)
        trial->device->release(trial->device, ((void **)trial->allocations.data)[i]);
    buffer_free(&trial->allocations);
    buffer_free(&trial->results);
    arena_free(&trial->arena);
}

double trial_error(const struct trial *trial, const struct trial *reference)
{
    const struct result *actual = (struct result *)trial->results.data,
                        *expected = (struct result *)reference->results.data;
    const double tolerances[] = {
        [EXACT] = 1e-30, [FP32] = 2e-5, [OPERANDS] = trial->device->operands == DTYPE_F32 ? 2e-5 : 1e-2};
    double worst = trial->results.size == reference->results.size ? 0 : INFINITY;
    for (size_t left = trial->results.size / sizeof *actual; left > 0 && isfinite(worst);
         left--, actual++, expected++) {
        double largest = 1e-30, gap = actual->count == expected->count ? 0 : INFINITY;
        for (size_t i = 0; i < actual->count && isfinite(gap); i++) {
            double difference = fabs((double)actual->values[i] - expected->values[i]);
            gap = isnan(difference) ? INFINITY : fmax(gap, difference);
            largest = fmax(largest, fabsf(expected->values[i]));
        }
        worst = fmax(worst, gap / (largest * tolerances[actual->precision]));
    }
    return worst;
}

void *trial_host(struct trial *trial, size_t count, size_t size)
{
    return needed(arena_new(&trial->arena, count, size, &failure));
}

float *trial_zeros(struct trial *trial, size_t count)
{
    void *memory = needed(trial->device->allocate(trial->device, count * sizeof(float), &failure));
    return buffer_append(&trial->allocations, &memory, sizeof memory, &failure) ? memory : needed(NULL);
}

float *trial_copy(struct trial *trial, const float *host, size_t count)
{
    float *values = trial_zeros(trial, count);
    trial->device->upload(trial->device, values, host, count * sizeof *host);
    return values;
}

float trial_number(struct trial *trial)
{
    return float_from_bits((uint32_t)bf16_from_float((float)(1.99 * random_unit(1, trial->draws++) - 1)) << 16);
}

float *trial_random(struct trial *trial, size_t count)
{
    float *values = trial_zeros(trial, count), part[4096];
    for (size_t first = 0; first < count; first += COUNT_OF(part)) {
        for (size_t i = 0; i < MIN(count - first, COUNT_OF(part)); i++)
            part[i] = trial_number(trial);
        trial->device->upload(trial->device, values + first, part, MIN(count - first, COUNT_OF(part)) * sizeof *part);
    }
    return values;
}

struct matrix trial_matrix(struct trial *trial, enum dtype dtype, int outputs, int inputs, int experts)
{
    size_t count = (size_t)outputs * (size_t)inputs;
    void *plain = trial_host(trial, count, dtype_size(dtype));
    struct matrix matrix = {plain, dtype, outputs, inputs};
    matrix.expert_stride = ROUND_UP(trial->device->packed_size(&matrix), 256);
    char *packed = trial_host(trial, (size_t)experts, matrix.expert_stride);
    for (size_t expert = 0; expert < (size_t)experts; expert++) {
        for (size_t i = 0; i < count; i++) {
            if (dtype == DTYPE_F32)
                ((float *)plain)[i] = trial_number(trial);
            else if (dtype == DTYPE_BF16)
                ((uint16_t *)plain)[i] = bf16_from_float(trial_number(trial));
            else
                ((uint16_t *)plain)[i] = (uint16_t)(0x3000 | (random_at(1, trial->draws++) & 0x87f8));
        }
        trial->device->pack(&matrix, (size_t)inputs, packed + expert * matrix.expert_stride);
    }
    matrix.data = trial_copy(trial, (float *)packed, (size_t)experts * matrix.expert_stride / sizeof(float));
    return matrix;
}

static float *fetch(struct trial *trial, const float *values, size_t count)
{
    float *host = trial_host(trial, count, sizeof *host);
    trial->device->download(trial->device, host, values, count * sizeof *host);
    return host;
}

static void keep(struct trial *trial, struct result result)
{
    if (!buffer_append(&trial->results, &result, sizeof result, &failure))
        needed(NULL);
}

void trial_keep(struct trial *trial, const float *values, size_t count, enum precision precision)
{
    if (!trial->large)
        keep(trial, (struct result){fetch(trial, values, count), count, precision});
}

void trial_keep_integers(struct trial *trial, const int32_t *host, size_t count)
{
    float *values = trial_host(trial, count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)host[i];
    keep(trial, (struct result){values, count, EXACT});
}

void trial_same_bits(struct trial *trial, const float *a, const float *b, size_t count)
{
    trial->bits_differ =
        memcmp(fetch(trial, a, count), fetch(trial, b, count), count * sizeof *a) != 0 || trial->bits_differ;
}

/* The first time round warms up. Ranks agree on when to stop. */
bool trial_repeats(struct trial *trial, double work)
{
    int done = trial->repeats++;
    if (done > 0 && trial->large)
        trial->device->wait(trial->device);
    if (done == 1)
        trial->started = clock_now();
    double seconds = clock_now() - trial->started;
    if (done == 0 || (trial->large && (done == 1 || collective_minimum(trial->ranks, seconds < TIMED_SECONDS))))
        return true;
    trial->seconds += seconds / MAX(done - 1, 1);
    trial->work += work;
    trial->repeats = 0;
    return false;
}
