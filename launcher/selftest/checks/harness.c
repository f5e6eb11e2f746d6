#include "launcher/selftest/checks/harness.h"

#include "base/clock.h"
#include "base/random.h"
#include "model/pass/scan_ranges.h"

#include <stdlib.h>

#define TIMED_SECONDS 0.1

static struct error failure;

/* Returns `memory`, or reports `failure` if it is NULL. */
static void *or_fatal(struct harness *h, void *memory)
{
    if (memory)
        return memory;
    h->fatal("%s", failure.message);
    abort();
}

struct harness_error harness_error(const struct harness *h, const struct harness *reference)
{
    const struct harness_result *actual = (struct harness_result *)h->results.data,
                                *expected = (struct harness_result *)reference->results.data;
    const double tolerances[] = {[EXACT] = 1e-30,
                                 [FP32] = 2e-5,
                                 [ACTIVATIONS] = h->device->activations == DTYPE_F32 ? 2e-5 : 1e-2,
                                 [FORMULA] = 1e-5};
    if (h->results.size != reference->results.size)
        return (struct harness_error){INFINITY, "the number of results"};
    struct harness_error worst = {0, "no result"};
    for (int index = 0; index < (int)(h->results.size / sizeof *actual); index++, actual++, expected++) {
        double largest = 1e-30, gap = actual->count == expected->count ? 0 : INFINITY;
        for (size_t i = 0; i < actual->count && isfinite(gap); i++) {
            double difference = fabs((double)actual->values[i] - expected->values[i]);
            gap = isnan(difference) ? INFINITY : fmax(gap, difference);
            largest = fmax(largest, fabsf(expected->values[i]));
        }
        double scale = actual->scale > 0 ? actual->scale : largest;
        double share = isfinite(gap) ? gap / (scale * tolerances[actual->precision]) : INFINITY;
        if (share > worst.share)
            worst = (struct harness_error){share, actual->where, index};
    }
    return worst;
}

void harness_end(struct harness *h)
{
    for (size_t i = 0; i < h->allocations.size / sizeof(void *); i++) {
        void *memory = ((void **)h->allocations.data)[i];
        if (h->unit_test)
            free(memory);
        else
            h->device->release(h->device, memory);
    }
    buffer_free(&h->allocations);
    buffer_free(&h->results);
    arena_free(&h->arena);
}

void *harness_host(struct harness *h, size_t count, size_t size)
{
    return or_fatal(h, arena_new(&h->arena, count, size, &failure));
}

/* The unit tests take a CPU's memory from the heap, with no header, so AddressSanitizer sees a step past either end. */
static void *allocate(struct harness *h, size_t size)
{
    void *memory =
        or_fatal(h, h->unit_test ? memory_new(size, 1, &failure) : h->device->allocate(h->device, size, &failure));
    return or_fatal(h, buffer_append(&h->allocations, &memory, sizeof memory, &failure) ? memory : NULL);
}

float *harness_zeros(struct harness *h, size_t count)
{
    return allocate(h, count * sizeof(float));
}

void *harness_nans(struct harness *h, size_t size)
{
    return harness_upload(h, memset(harness_host(h, size, 1), 0xff, size), size, 1);
}

void *harness_upload(struct harness *h, const void *host, size_t count, size_t size)
{
    void *memory = allocate(h, count * size);
    h->device->upload(h->device, memory, host, count * size);
    return memory;
}

float harness_random(struct harness *h)
{
    float value = (float)(1.99 * random_unit(1 + h->seed, h->draws++) - 1);
    return h->unit_test ? value : float_from_bits((uint32_t)bf16_from_float(value) << 16);
}

/* Returns the bits of an fp16 number of either sign. It is exact in bf16 and its size is in [1/8, 1/2), except in
 * the unit tests, where it uses the whole mantissa and its size is in [1/8, 2). */
static uint16_t random_fp16(struct harness *h)
{
    const uint16_t one_eighth = 0x3000, random_bits = h->unit_test ? 0x8fff : 0x87f8;
    return (uint16_t)(one_eighth | (random_at(1 + h->seed, h->draws++) & random_bits));
}

/* `scale` applies to fp32 alone. */
static void randomize(struct harness *h, enum dtype dtype, void *host, size_t count, float scale)
{
    for (size_t i = 0; i < count; i++) {
        if (dtype == DTYPE_F32)
            ((float *)host)[i] = scale * harness_random(h);
        else if (dtype == DTYPE_BF16)
            ((uint16_t *)host)[i] = bf16_from_float(harness_random(h));
        else
            ((uint16_t *)host)[i] = random_fp16(h);
    }
}

float *harness_floats(struct harness *h, size_t count)
{
    float *host = harness_host(h, count, sizeof *host);
    randomize(h, DTYPE_F32, host, count, 1);
    return harness_upload(h, host, count, sizeof *host);
}

static struct tensor random_tensor(struct harness *h, enum dtype dtype, int rows, int width, float scale)
{
    struct tensor tensor = {NULL, dtype, rows, width, h->stride(width)};
    tensor.data = memset(harness_host(h, tensor_extent(tensor), 1), 0xff, tensor_extent(tensor));
    for (int row = 0; row < rows; row++)
        randomize(h, dtype, tensor_rows(tensor, row, 1).data, (size_t)width, scale);
    tensor.data = harness_upload(h, tensor.data, tensor_extent(tensor), 1);
    return tensor;
}

struct tensor harness_tensor(struct harness *h, enum dtype dtype, int rows, int width)
{
    return random_tensor(h, dtype, rows, width, 1);
}

struct tensor harness_activations(struct harness *h, int rows, int width)
{
    return random_tensor(h, h->device->activations, rows, width, 1);
}

struct tensor harness_scaled(struct harness *h, int rows, int width, float scale)
{
    return random_tensor(h, DTYPE_F32, rows, width, scale);
}

struct tensor harness_blank(struct harness *h, enum dtype dtype, int rows, int width)
{
    struct tensor tensor = {NULL, dtype, rows, width, h->stride(width)};
    tensor.data = harness_nans(h, tensor_extent(tensor));
    return tensor;
}

struct tensor harness_copy(struct harness *h, struct tensor from, int padding)
{
    struct tensor copy = harness_blank(h, from.dtype, from.rows + padding, from.width);
    h->device->copy(h->device, copy.data, from.data, tensor_extent(from));
    return copy;
}

void harness_matrices(struct harness *h, struct matrix *matrices, struct tensor *plain, int count, int experts)
{
    size_t size = 0, offset = 0;
    for (struct matrix *matrix = matrices; matrix < matrices + count; matrix++) {
        matrix->expert_stride = h->device->packed_size(matrix);
        size += (size_t)experts * matrix->expert_stride;
    }
    char *packed = harness_host(h, size, 1), *on_device = allocate(h, size);
    for (struct matrix *matrix = matrices; matrix < matrices + count; matrix++, plain++) {
        *plain = (struct tensor){NULL, matrix->dtype, experts * matrix->outputs, matrix->inputs, matrix->inputs};
        plain->data = harness_host(h, tensor_extent(*plain), 1);
        randomize(h, plain->dtype, plain->data, (size_t)plain->rows * plain->stride, 1);
        struct matrix source = *matrix;
        matrix->data = on_device + offset;
        for (int expert = 0; expert < experts; expert++, offset += matrix->expert_stride) {
            source.data = tensor_rows(*plain, expert * matrix->outputs, 1).data;
            h->device->pack(&source, plain->stride, packed + offset);
        }
    }
    h->device->upload(h->device, on_device, packed, size);
}

int forest_rows(struct forest forest)
{
    return forest.segments[forest.count - 1].first_row + forest.segments[forest.count - 1].rows;
}

const struct batch_description *harness_batch(struct harness *h, struct forest forest)
{
    int end = forest_rows(forest);
    struct batch_description *batch = harness_host(h, 1, sizeof *batch);
    *batch = (struct batch_description){end + forest.padding, forest.count + forest.padding,
                                        .paged = forest.segments[0].pages != NULL};
    struct segment *segments = harness_host(h, (size_t)batch->segment_count, sizeof *segments);
    int32_t *positions = harness_host(h, (size_t)batch->rows, sizeof *positions);
    int32_t *row_segments = harness_host(h, (size_t)batch->rows, sizeof *row_segments);
    for (int i = 0; i < forest.count; i++) {
        struct segment *segment = memcpy(&segments[i], &forest.segments[i], sizeof *segment);
        int context = segment->position + segment->rows;
        for (int parent = segment->parent; parent >= 0; parent = segments[parent].parent)
            segments[parent].descendants++;
        for (int row = 0; row < segment->rows; row++) {
            positions[segment->first_row + row] = segment->position + row;
            row_segments[segment->first_row + row] = i;
        }
        if (batch->paged)
            segment->pages = harness_upload(h, segment->pages, (size_t)CEIL_DIV(context, KV_PAGE), sizeof(void *));
        batch->max_segment_rows = MAX(batch->max_segment_rows, segment->rows);
        batch->max_context = MAX(batch->max_context, context);
        batch->attended_positions += (size_t)context;
    }
    for (int i = 0; i < forest.padding; i++) {
        segments[forest.count + i] = (struct segment){end, .parent = -1};
        row_segments[end + i] = -1;
    }
    batch->segments = harness_upload(h, segments, (size_t)batch->segment_count, sizeof *segments);
    batch->positions = harness_upload(h, positions, (size_t)batch->rows, sizeof *positions);
    batch->row_segments = harness_upload(h, row_segments, (size_t)batch->rows, sizeof *row_segments);
    return batch;
}

/* As in a pass, a first call without memory measures the lists, and must give the counts that the second gives. The
 * lists start as bytes of 0x7f, because both 0 and -1 are valid entries. */
struct recurrence harness_scan_ranges(struct harness *h, struct forest forest)
{
    struct batch batch = {forest_rows(forest), forest.count, forest.segments,
                          .paged = forest.segments[0].state != NULL};
    struct batch_description description = {batch.rows + forest.padding, forest.count + forest.padding};
    struct list_writer lists = {0};
    struct recurrence counted = scan_ranges_describe(&batch, &description, &lists);
    size_t size = lists.host.used;
    lists = (struct list_writer){{memset(harness_host(h, size, 1), 0x7f, size)}, allocate(h, size)};
    struct recurrence listed = scan_ranges_describe(&batch, &description, &lists);
    if (counted.chunk_count != listed.chunk_count || counted.slot_count != listed.slot_count)
        h->fatal("the counts of scan ranges depend on whether the lists have memory");
    h->device->upload(h->device, lists.device, lists.host.base, size);
    return listed;
}

float *harness_download(struct harness *h, struct tensor tensor)
{
    size_t rows = (size_t)tensor.rows, width = (size_t)tensor.width;
    size_t size = rows > 0 ? ((rows - 1) * tensor.stride + width) * dtype_size(tensor.dtype) : 0;
    void *stored = harness_host(h, size, 1);
    float *values = harness_host(h, rows * width, sizeof *values);
    h->device->download(h->device, stored, tensor.data, size);
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < width; i++)
            values[row * width + i] = dtype_read(tensor.dtype, stored, row * tensor.stride + i);
    return values;
}

void harness_add_result(struct harness *h, struct harness_result result)
{
    if (!buffer_append(&h->results, &result, sizeof result, &failure))
        or_fatal(h, NULL);
}

void harness_record_at(const char *where, struct harness *h, struct tensor values, enum precision precision)
{
    size_t count = (size_t)values.rows * (size_t)values.width;
    if (!h->large)
        harness_add_result(h, (struct harness_result){harness_download(h, values), count, precision, where});
}

void harness_record_integers_at(const char *where, struct harness *h, const int32_t *host, size_t count)
{
    float *values = harness_host(h, count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)host[i];
    harness_add_result(h, (struct harness_result){values, count, EXACT, where});
}

void harness_same_bits_at(const char *where, struct harness *h, struct tensor a, struct tensor b)
{
    if (memcmp(harness_download(h, a), harness_download(h, b), (size_t)a.rows * (size_t)a.width * sizeof(float)) != 0)
        h->bits_differ = where;
}

/* The first iteration warms up and is not timed. The ranks agree on when to stop. */
bool harness_repeat(struct harness *h, double work)
{
    int done = h->repeats++;
    if (done > 0 && h->large)
        h->device->wait(h->device);
    if (done == 1)
        h->started = clock_now();
    double seconds = clock_now() - h->started;
    if (done == 0 || (h->large && (done == 1 || h->collective_minimum(h->ranks, seconds < TIMED_SECONDS))))
        return true;
    h->seconds += seconds / MAX(done - 1, 1);
    h->work += work;
    h->repeats = 0;
    return false;
}
