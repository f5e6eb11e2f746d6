/* Finds the algorithms of cuBLASLt with which a row's bits do not depend on its batch.
 *
 * Left to itself, cuBLAS picks an algorithm by the number of rows, and it promises nothing about the order of their
 * sums. So each shape has a reference: the first algorithm proposed for a fixed number of rows that agrees with itself.
 * Each bucket of rows then takes the first of its own candidates that has the reference's bits, or else the reference.
 * To have them, an algorithm must give the same rows the same bits at every position, in both the fewest and the most
 * rows of the bucket. Nothing is timed, so the same GPU and library always lead to the same reference. */
#include "kernels/cuda/linear/algorithms.h"

#define REFERENCE_ROWS 4096
#define MOST_REFERENCES 3
#define LEAST_ROWS 16    /* in the probe's tensors */
#define ENOUGH_ROWS 1024 /* cutting a batch into calls of so many rows costs little */
#define LARGEST_OWN_WEIGHT (512 * MIB)

/* A call has as many rows as were probed at most, so the probe's tensors take up to one part in so many of the memory.
 * A small device gets few rows even for narrow tensors, which keeps the probe quick there. */
#define MEMORY_SHARE 64
#define MEMORY_FOR_EACH_ROW (2 * MIB)

struct probe {
    struct device *device;
    struct blas_shape *shape;
    int most_rows;
    const void *weight;
    struct tensor in, out, expected;
    int *differs;
};

static bool computes(const struct probe *probe, const cublasLtMatmulAlgo_t *algorithm, int first, int rows,
                     struct tensor out)
{
    return blas_try(cuda_of(probe->device), probe->shape, algorithm, probe->weight, tensor_rows(probe->in, first, rows),
                    tensor_rows(out, first, rows)) == CUBLAS_STATUS_SUCCESS;
}

/* With few rows it takes several calls to cover all the patterns. */
static bool agrees_at(const struct probe *probe, const cublasLtMatmulAlgo_t *algorithm, int rows)
{
    struct device *device = probe->device;
    int done = 0, differs;
    for (; done < PROBE_PATTERNS; done += rows)
        if (!computes(probe, algorithm, done, rows, probe->out))
            return false;
    device->zero(device, probe->differs, sizeof differs);
    probe_compare(device, tensor_rows(probe->out, 0, done), probe->expected, probe->differs);
    device->download(device, &differs, probe->differs, sizeof differs);
    return !differs;
}

static bool agrees(const struct probe *probe, const cublasLtMatmulAlgo_t *algorithm, int fewest, int most)
{
    return agrees_at(probe, algorithm, fewest) && (most == fewest || agrees_at(probe, algorithm, most));
}

static bool fill_bucket(const struct probe *probe, int bucket)
{
    struct blas_shape *shape = probe->shape;
    int fewest = (1 << bucket) / 2 + 1, most = MIN(1 << bucket, probe->most_rows);
    cublasLtMatmulAlgo_t candidates[MOST_CANDIDATES + 1];
    int count = blas_candidates(cuda_of(probe->device), shape, most, candidates);
    candidates[count] = shape->reference;
    for (int i = 0; i <= count; i++) {
        if (agrees(probe, &candidates[i], fewest, most)) {
            shape->algorithms[bucket] = candidates[i];
            shape->most_rows = most;
            shape->tier = i < count && most <= ENOUGH_ROWS ? TIER_ADMITTED : shape->tier;
            return true;
        }
    }
    return false;
}

/* Buckets beyond ENOUGH_ROWS, of which there are more with more memory, have no say in what is decided here. */
static bool try_reference(const struct probe *probe, const cublasLtMatmulAlgo_t *reference)
{
    struct blas_shape *shape = probe->shape;
    shape->reference = *reference;
    shape->tier = TIER_PINNED;
    shape->most_rows = 0;
    if (!computes(probe, reference, 0, LEAST_ROWS, probe->expected))
        return false;
    for (int bucket = 0; shape->most_rows < probe->most_rows; bucket++)
        if (!fill_bucket(probe, bucket))
            return shape->most_rows >= ENOUGH_ROWS;
    return true;
}

static int most_rows_of(const struct device *device, const struct blas_shape *shape)
{
    size_t row_size = tensor_extent(blas_in_of(shape, 1)) + tensor_extent(blas_out_of(shape, 1));
    size_t rows = device->memory / MAX(MEMORY_SHARE * row_size, MEMORY_FOR_EACH_ROW);
    return (int)MIN(MAX(rows, LEAST_ROWS), (size_t)1 << (BUCKETS - 1));
}

/* Returns the size. `memory` is NULL while it is added up. */
static size_t lay_out(struct tensor *const *tensors, size_t count, char *memory)
{
    size_t size = 0;
    for (size_t i = 0; i < count; i++) {
        tensors[i]->data = memory ? memory + size : NULL;
        size += ROUND_UP(tensor_extent(*tensors[i]), 256);
    }
    return size;
}

bool probe_shape(struct device *device, struct blas_shape *shape, const void *weight, struct error *err)
{
    int rows = most_rows_of(device, shape);
    struct probe probe = {
        device, shape, rows, weight, blas_in_of(shape, rows), blas_out_of(shape, rows), blas_out_of(shape, LEAST_ROWS)};

    /* Only a vocabulary is larger. Going forward its results are fp32, and going backward its sums are so deep that
     * their order shows without cancelling. */
    struct tensor own_weight = {NULL, DTYPE_BF16, shape->outputs, shape->inputs, packed_stride(shape->inputs)};
    if (weight && tensor_extent(own_weight) > LARGEST_OWN_WEIGHT)
        own_weight.rows = 0;
    struct tensor flag = tensor_of_floats(NULL, 1);
    struct tensor *const tensors[] = {&probe.in, &probe.out, &probe.expected, &own_weight, &flag};
    char *memory = device->allocate(device, lay_out(tensors, COUNT_OF(tensors), NULL), err);
    if (!memory)
        return false;
    lay_out(tensors, COUNT_OF(tensors), memory);
    probe.weight = own_weight.rows > 0 ? own_weight.data : weight;
    probe.differs = flag.data;
    probe_fill_in(device, probe.in);
    probe_fill_weight(device, own_weight, shape->backward);

    cublasLtMatmulAlgo_t references[MOST_CANDIDATES];
    int count = blas_candidates(cuda_of(device), shape, REFERENCE_ROWS, references);
    bool found = false;
    for (int i = 0; !found && i < MIN(count, MOST_REFERENCES); i++)
        found = try_reference(&probe, &references[i]);
    shape->tier = found ? shape->tier : TIER_OWN;
    device->release(device, memory);
    return true;
}
