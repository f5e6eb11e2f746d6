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

/* The first stored rows and the last stored columns are not the matrix's, as with a rank's slice. */
enum { ROWS_BEFORE = 3, COLUMNS_AFTER = 5, FP8_BLOCK_ROWS = 7 };

/* Every second group of FP8 has only the smallest codes, which would otherwise be lost among the others. */
static void draw_scale(struct harness *h, const struct matrix_source *source, size_t group, uint8_t *scale)
{
    float size = source->format != FORMAT_FP8 ? 0.125F : group % 2 ? 32 : 0x1p-8F;
    float value =
        size * (h->unit_test ? 1 + harness_random(h) / 2 : (float)(4 + random_at(h->seed, h->draws++) % 4) / 8);
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits = source->scale_type == SCALE_F32    ? bits
           : source->scale_type == SCALE_BF16 ? bits >> 16
           : source->scale_type == SCALE_F16  ? (bits >> 13) - (112 << 10)
                                              : (bits >> 23) - (uint32_t)(bits >> 21 & 1);
    memcpy(scale, &bits, scale_size(source->scale_type));
}

/* Returns random codes and scales as files store them, for `outputs` rows of a quantized shape. */
static struct matrix_source draw_quantized(struct harness *h, const struct matrix *shape, int outputs)
{
    struct quantization quantization = shape->quantization;
    bool is_fp8 = quantization.format == FORMAT_FP8;
    size_t rows = (size_t)outputs + ROWS_BEFORE, group = (size_t)quantization.group;
    size_t first_column = group + (size_t)quantization.offset;
    size_t groups = CEIL_DIV(first_column + (size_t)shape->inputs + COLUMNS_AFTER, group);
    struct matrix_source source = {
        .row_bytes = groups * group * (size_t)format_traits(quantization.format).bits / 8,
        .region = {ROWS_BEFORE, (uint32_t)first_column},
        .format = quantization.format,
        .scale_type = quantization.scale_type,
        .scales_per_row = groups,
        .block_rows = is_fp8 ? FP8_BLOCK_ROWS : 1,
        .block_columns = (uint32_t)group,
    };
    uint8_t *codes = harness_host(h, rows, source.row_bytes);
    for (size_t i = 0; i < rows * source.row_bytes; i++) {
        codes[i] = (uint8_t)random_at(1 + h->seed, h->draws++);
        if (is_fp8 && (i % source.row_bytes / group % 2 || (codes[i] & 0x7f) == 0x7f))
            codes[i] &= 0x8f;
    }
    size_t size = scale_size(source.scale_type), count = CEIL_DIV(rows, source.block_rows) * groups;
    uint8_t *scales = harness_host(h, count, size);
    for (size_t i = 0; i < count; i++)
        draw_scale(h, &source, i % groups, scales + i * size);
    source.data = codes;
    source.scales = scales;
    return source;
}

/* Draws `rows` rows of a shape, and sets `plain` to their values. */
static struct matrix_source draw_matrix(struct harness *h, const struct matrix *shape, int rows, struct tensor *plain)
{
    bool quantized = shape->quantization.format != FORMAT_PLAIN;
    *plain = (struct tensor){NULL, quantized ? DTYPE_F32 : shape->dtype, rows, shape->inputs, shape->inputs};
    plain->data = harness_host(h, tensor_extent(*plain), 1);
    if (!quantized) {
        randomize(h, plain->dtype, plain->data, (size_t)rows * plain->stride, 1);
        return (struct matrix_source){plain->data, plain->stride * dtype_size(plain->dtype), plain->dtype};
    }
    struct matrix_source source = draw_quantized(h, shape, rows);
    for (size_t row = 0; row < (size_t)rows; row++)
        for (size_t i = 0; i < plain->stride; i++)
            tensor_floats(*plain, row)[i] = source_element(&source, row, i);
    return source;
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
        struct matrix_source source = draw_matrix(h, matrix, experts * matrix->outputs, plain);
        matrix->data = on_device + offset;
        for (int expert = 0; expert < experts; expert++, offset += matrix->expert_stride) {
            h->device->pack(matrix, &source, packed + offset);
            source.region = region_at(source.region, (uint32_t)matrix->outputs, 0);
        }
    }
    h->device->upload(h->device, on_device, packed, size);
}

int forest_rows(struct forest forest)
{
    return forest.segments[forest.count - 1].first_row + forest.segments[forest.count - 1].rows;
}

int forest_row_before(struct forest forest, int row)
{
    const struct segment *segment = forest.segments;
    while (row >= segment->first_row + segment->rows)
        segment++;
    if (row > segment->first_row)
        return row - 1;
    if (segment->parent < 0)
        return -1;
    const struct segment *parent = &forest.segments[segment->parent];
    return parent->first_row + segment->position - 1 - parent->position;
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
struct recurrence harness_chunk_scan_ranges(struct harness *h, struct forest forest, int first_row)
{
    struct batch batch = {forest_rows(forest), forest.count, forest.chunk_rows, forest.segments,
                          .paged = forest.segments[0].state != NULL};
    int padding = forest.chunk_rows > 0 ? 0 : forest.padding;
    struct list_writer lists = {0};
    struct recurrence counted =
        scan_ranges_describe(&batch, scan_ranges_find_cuts(&batch, &lists), first_row, padding, &lists);
    size_t size = lists.host.used;
    lists = (struct list_writer){{memset(harness_host(h, size, 1), 0x7f, size)}, allocate(h, size)};
    struct recurrence listed =
        scan_ranges_describe(&batch, scan_ranges_find_cuts(&batch, &lists), first_row, padding, &lists);
    if (counted.chunk_count != listed.chunk_count || counted.slot_count != listed.slot_count)
        h->fatal("the counts of scan ranges depend on whether the lists have memory");
    h->device->upload(h->device, lists.device, lists.host.base, size);
    return listed;
}

struct recurrence harness_scan_ranges(struct harness *h, struct forest forest)
{
    forest.chunk_rows = 0;
    return harness_chunk_scan_ranges(h, forest, 0);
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
