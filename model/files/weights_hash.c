#include "model/files/weights_hash.h"

#include "base/random.h"
#include "base/thread_pool.h"
#include "model/files/load_progress.h"
#include "model/files/stored_matrix.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <xxhash.h>

#define GRAIN_ELEMENTS ((size_t)1 << 20) /* what a thread hashes at a time */
#define GRAINS_PER_THREAD 64             /* between two reports of progress */

/* The hash of the weights is the sum of the hashes of their rows, so any number of ranks and threads can share the
 * work. A row is hashed as fp32, with a seed that says which row of which tensor it is. `random` is the same tensor of
 * the random weights, whose seed stands for the tensor's usual name.
 *
 * A row that equals that of the random weights has the hash 0. So random weights need not be generated on the host to
 * be hashed, and still have the fingerprint of files that hold the same values. */
static uint64_t hash_row(const float *values, const struct planned_tensor *random, size_t row)
{
    size_t count = (size_t)random->shape.inputs, equal = 0;
    while (equal < count && values[equal] == load_plan_read_element(random, row, equal))
        equal++;
    struct region start = region_at(random->random.region, (uint32_t)row, 0);
    uint64_t seed = (uint64_t)random->random.seed << 32 | start.row;
    seed = start.transposed ? random_at(seed, start.column) : seed;
    return equal == count ? 0 : XXH3_64bits_withSeed(values, count * sizeof *values, seed);
}

static bool fail_out_of_range(const struct safetensors *files, const struct planned_tensor *tensor, struct error *err)
{
    const char *name = safetensors_name_at(files, tensor->source.data);
    return fail(err, ERROR_USER,
                "%s: %s or its scales hold a NaN or a huge number: delete the file and download it again",
                safetensors_path(files, name), name);
}

/* The elements of all tensors are numbered in the order of the plan. A row goes with its first element. */
struct hasher {
    const struct planned_tensor *tensors, *twins;
    size_t *starts; /* [tensor count + 1]: the number of each tensor's first element, and then the total */
    size_t tensor_count, longest_row;
    float *rows;  /* one for each thread */
    size_t first; /* the element at which the current loop starts */
    _Atomic uint64_t sum;
    _Atomic size_t damaged; /* the index of a tensor with a value out of range, or `tensor_count` */
};

static size_t tensor_at(const struct hasher *hasher, size_t element)
{
    size_t low = 0;
    for (size_t high = hasher->tensor_count; high - low > 1;) {
        size_t middle = (low + high) / 2;
        *(hasher->starts[middle] <= element ? &low : &high) = middle;
    }
    return low;
}

static void hash_elements(const void *argument, size_t begin, size_t end, int thread)
{
    struct hasher *hasher = *(struct hasher *const *)argument;
    float *values = hasher->rows + (size_t)thread * hasher->longest_row;
    uint64_t sum = 0;
    begin += hasher->first;
    end += hasher->first;
    for (size_t i = tensor_at(hasher, begin); hasher->starts[i] < end; i++) {
        const struct planned_tensor *tensor = &hasher->tensors[i];
        size_t inputs = (size_t)tensor->shape.inputs, start = hasher->starts[i];
        size_t end_row = CEIL_DIV(MIN(end, hasher->starts[i + 1]) - start, inputs);
        for (size_t row = CEIL_DIV(MAX(begin, start) - start, inputs); row < end_row; row++) {
            if (!stored_matrix_read_row(&tensor->source, row, inputs, values))
                hasher->damaged = i;
            sum += hash_row(values, &hasher->twins[i], row);
        }
    }
    hasher->sum += sum;
}

static bool hasher_init(struct hasher *hasher, const struct load_plan *stored, const struct load_plan *random,
                        size_t threads, struct error *err)
{
    size_t count = (size_t)(load_plan_end(stored) - load_plan_begin(stored));
    *hasher = (struct hasher){load_plan_begin(stored), load_plan_begin(random),
                              memory_new(count + 1, sizeof(size_t), err), count, .damaged = count};
    for (size_t i = 0; hasher->starts && i < count; i++) {
        const struct matrix *shape = &hasher->tensors[i].shape;
        hasher->starts[i + 1] = hasher->starts[i] + (size_t)shape->outputs * (size_t)shape->inputs;
        hasher->longest_row = MAX(hasher->longest_row, (size_t)shape->inputs);
    }
    hasher->rows = hasher->starts ? memory_new(threads * hasher->longest_row, sizeof(float), err) : NULL;
    return hasher->rows != NULL;
}

/* Returns about how many bytes of the files the tensors take. */
static size_t stored_size(const struct hasher *hasher)
{
    size_t bits = 0;
    for (size_t i = 0; i < hasher->tensor_count; i++) {
        const struct matrix *shape = &hasher->tensors[i].shape;
        size_t element = shape->quantization.format == FORMAT_PLAIN
                             ? 8 * dtype_size(shape->dtype)
                             : (size_t)format_traits(shape->quantization.format).bits;
        bits += (hasher->starts[i + 1] - hasher->starts[i]) * element;
    }
    return bits / 8;
}

static void hash_range(struct hasher *hasher, struct thread_pool *pool, size_t share, size_t shares)
{
    size_t total = hasher->starts[hasher->tensor_count], each = CEIL_DIV(total, shares);
    size_t begin = MIN(share * each, total), end = MIN(begin + each, total);
    size_t step = (size_t)thread_pool_threads(pool) * GRAINS_PER_THREAD * GRAIN_ELEMENTS;

    /* The first rank's progress stands for that of all, since they have equal shares. */
    struct load_progress progress = load_progress_start("hashing", stored_size(hasher), share > 0);
    for (hasher->first = begin; hasher->first < end && hasher->damaged == hasher->tensor_count; hasher->first += step) {
        size_t count = MIN(step, end - hasher->first);
        thread_pool_run(pool, count, GRAIN_ELEMENTS, hash_elements, &hasher);
        double fraction = (double)(hasher->first + count - begin) / (double)(end - begin);
        load_progress_add(&progress, (size_t)(fraction * (double)progress.total) - progress.done);
    }
}

bool weights_hash_share(const struct load_plan *stored, const struct load_plan *random,
                        const struct weights_source *source, size_t share, size_t shares, uint64_t *out,
                        struct error *err)
{
    struct hasher hasher = {0};
    struct thread_pool *pool = weights_source_threads(source, err);
    bool ok = pool && hasher_init(&hasher, stored, random, (size_t)thread_pool_threads(pool), err);
    if (ok)
        hash_range(&hasher, pool, share, shares);
    *out = hasher.sum;
    ok = ok && (hasher.damaged == hasher.tensor_count ||
                fail_out_of_range(stored->files, &hasher.tensors[hasher.damaged], err));
    thread_pool_destroy(pool);
    free(hasher.starts);
    free(hasher.rows);
    return ok;
}

/* Random weights that are quantized have other values than those that hash_row compares with. */
uint64_t weights_hash_random(const struct load_plan *random)
{
    uint64_t sum = 0;
    for (const struct planned_tensor *tensor = load_plan_begin(random); tensor < load_plan_end(random); tensor++) {
        const struct quantization *quantization = &tensor->shape.quantization;
        if (quantization->format != FORMAT_PLAIN)
            sum += random_at(tensor->random.seed, (uint64_t)quantization->group << 8 | quantization->format);
    }
    return sum;
}
