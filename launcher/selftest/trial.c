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
        world_abort("%s", failure.message);
    return memory;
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
        [EXACT] = 1e-30, [FP32] = 2e-5, [ACTIVATIONS] = trial->device->activations == DTYPE_F32 ? 2e-5 : 1e-2};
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

void *trial_list(struct trial *trial, const void *host, size_t count, size_t size)
{
    void *list = needed(trial->device->allocate(trial->device, count * size, &failure));
    trial->device->upload(trial->device, list, host, count * size);
    return buffer_append(&trial->allocations, &list, sizeof list, &failure) ? list : needed(NULL);
}

float *trial_copy(struct trial *trial, const float *host, size_t count)
{
    return trial_list(trial, host, count, sizeof *host);
}

void *trial_workspace(struct trial *trial, size_t size)
{
    return trial_list(trial, memset(trial_host(trial, size, 1), 0xff, size), size, 1);
}

struct batch_description *trial_batch(struct trial *trial, const struct segment *segments, int count, int padding)
{
    int end = segments[count - 1].first_row + segments[count - 1].rows;
    struct batch_description *batch = trial_host(trial, 1, sizeof *batch);
    *batch = (struct batch_description){end + padding, count + padding, .paged = segments[0].pages != NULL};
    struct segment *listed = trial_host(trial, (size_t)batch->segment_count, sizeof *listed);
    int32_t *positions = trial_host(trial, (size_t)batch->rows, sizeof *positions);
    int32_t *owners = trial_host(trial, (size_t)batch->rows, sizeof *owners);
    for (int i = 0; i < count; i++) {
        struct segment *segment = memcpy(&listed[i], &segments[i], sizeof *segment);
        int reach = segment->position + segment->rows;
        for (int parent = segment->parent; parent >= 0; parent = listed[parent].parent)
            listed[parent].descendants++;
        for (int row = 0; row < segment->rows; row++) {
            positions[segment->first_row + row] = segment->position + row;
            owners[segment->first_row + row] = i;
        }
        if (batch->paged)
            segment->pages = trial_list(trial, segment->pages, (size_t)CEIL_DIV(reach, KV_PAGE), sizeof(void *));
        batch->max_segment_rows = MAX(batch->max_segment_rows, segment->rows);
        batch->max_context = MAX(batch->max_context, reach);
        batch->attended_positions += (size_t)reach;
    }
    for (int i = 0; i < padding; i++) {
        listed[count + i] = (struct segment){end, .parent = -1};
        owners[end + i] = -1;
    }
    batch->segments = trial_list(trial, listed, (size_t)batch->segment_count, sizeof *listed);
    batch->positions = trial_list(trial, positions, (size_t)batch->rows, sizeof *positions);
    batch->row_segments = trial_list(trial, owners, (size_t)batch->rows, sizeof *owners);
    return batch;
}

float trial_number(struct trial *trial)
{
    return float_from_bits((uint32_t)bf16_from_float((float)(1.99 * random_unit(1, trial->draws++) - 1)) << 16);
}

static void randomize(struct trial *trial, enum dtype dtype, void *host, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (dtype == DTYPE_F32)
            ((float *)host)[i] = trial_number(trial);
        else if (dtype == DTYPE_BF16)
            ((uint16_t *)host)[i] = bf16_from_float(trial_number(trial));
        else
            ((uint16_t *)host)[i] = (uint16_t)(0x3000 | (random_at(1, trial->draws++) & 0x87f8));
    }
}

float *trial_random(struct trial *trial, size_t count)
{
    float *host = trial_host(trial, count, sizeof *host);
    randomize(trial, DTYPE_F32, host, count);
    return trial_copy(trial, host, count);
}

struct tensor trial_tensor(struct trial *trial, enum dtype dtype, int rows, int width)
{
    struct tensor tensor = {NULL, dtype, rows, width, tensor_stride(width)};
    tensor.data = memset(trial_host(trial, tensor_extent(tensor), 1), 0xff, tensor_extent(tensor));
    for (int row = 0; row < rows; row++)
        randomize(trial, dtype, tensor_rows(tensor, row, 1).data, (size_t)width);
    tensor.data = trial_list(trial, tensor.data, tensor_extent(tensor), 1);
    return tensor;
}

struct tensor trial_activations(struct trial *trial, int rows, int width)
{
    return trial_tensor(trial, trial->device->activations, rows, width);
}

void trial_matrices(struct trial *trial, struct matrix *matrices, int count, int experts)
{
    size_t size = 0, offset = 0;
    for (struct matrix *matrix = matrices; matrix < matrices + count; matrix++) {
        matrix->expert_stride = trial->device->packed_size(matrix);
        size += (size_t)experts * matrix->expert_stride;
    }
    char *packed = trial_host(trial, size, 1);
    for (struct matrix *matrix = matrices; matrix < matrices + count; matrix++) {
        size_t items = (size_t)matrix->outputs * (size_t)matrix->inputs;
        void *plain = trial_host(trial, items, dtype_size(matrix->dtype));
        matrix->data = plain;
        for (int expert = 0; expert < experts; expert++, offset += matrix->expert_stride) {
            randomize(trial, matrix->dtype, plain, items);
            trial->device->pack(matrix, (size_t)matrix->inputs, packed + offset);
        }
    }
    const char *next = trial_list(trial, packed, size, 1);
    for (struct matrix *matrix = matrices; matrix < matrices + count; next += (size_t)experts * matrix++->expert_stride)
        matrix->data = next;
}

/* As floats on the host, without the gaps between the rows. */
static float *fetch(struct trial *trial, struct tensor tensor)
{
    size_t rows = (size_t)tensor.rows, width = (size_t)tensor.width;
    size_t size = rows > 0 ? ((rows - 1) * tensor.stride + width) * dtype_size(tensor.dtype) : 0;
    void *stored = trial_host(trial, size, 1);
    float *values = trial_host(trial, rows * width, sizeof *values);
    trial->device->download(trial->device, stored, tensor.data, size);
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < width; i++)
            values[row * width + i] = dtype_read(tensor.dtype, stored, row * tensor.stride + i);
    return values;
}

static void keep(struct trial *trial, struct result result)
{
    if (!buffer_append(&trial->results, &result, sizeof result, &failure))
        needed(NULL);
}

void trial_keep(struct trial *trial, struct tensor values, enum precision precision)
{
    if (!trial->large)
        keep(trial, (struct result){fetch(trial, values), (size_t)values.rows * (size_t)values.width, precision});
}

void trial_keep_integers(struct trial *trial, const int32_t *host, size_t count)
{
    float *values = trial_host(trial, count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)host[i];
    keep(trial, (struct result){values, count, EXACT});
}

void trial_same_bits(struct trial *trial, struct tensor a, struct tensor b)
{
    size_t size = (size_t)a.rows * (size_t)a.width * sizeof(float);
    trial->bits_differ = memcmp(fetch(trial, a), fetch(trial, b), size) != 0 || trial->bits_differ;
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
