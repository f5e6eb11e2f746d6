/* Finds the cuBLASLt algorithms that are batch-invariant: those with which a row's bits do not depend on its batch.
 *
 * By default cuBLAS picks an algorithm by the number of rows, and promises nothing about the order of summation. So
 * each shape gets a reference: the first algorithm proposed for REFERENCE_ROWS whose own results are batch-invariant.
 * Each bucket of row counts then takes the first of its candidates that matches the reference, or else the reference.
 * To match, an algorithm must give each test row the reference's bits at every position in the batch, with both the
 * smallest and the largest row count of the bucket. Nothing is timed, so the same GPU and library always lead to the
 * same reference.
 *
 * For a quantized weight, the bits to match are those of our own grouped GEMM, and the reference must match them too.
 */
#include "kernels/cuda/linear/algorithms.h"

#define REFERENCE_ROWS 4096
#define MAX_REFERENCES 3
#define MIN_ROWS 16      /* the probe's tensors have at least this many rows */
#define ENOUGH_ROWS 1024 /* cutting a batch into calls of this many rows costs little */
#define MAX_TEST_WEIGHT_SIZE (512 * MIB)

/* No call has more rows than were probed, so the probe uses as many as it can afford: its input and output take up to 1
 * / MEMORY_DIVISOR of the device's memory. It also takes at most one row per MEMORY_PER_ROW of memory, which keeps it
 * quick on a small device even for narrow tensors. */
#define MEMORY_DIVISOR 64
#define MEMORY_PER_ROW (2 * MIB)

struct probe {
    struct device *device;
    struct blas_shape *shape;
    int max_rows;
    const void *weight;
    struct tensor in, out, expected;
    int *differs;
};

static bool try_multiply(const struct probe *probe, const cublasLtMatmulAlgo_t *algorithm, int first, int rows,
                         struct tensor out)
{
    return blas_try(cuda_of(probe->device), probe->shape, algorithm, probe->weight, tensor_rows(probe->in, first, rows),
                    tensor_rows(out, first, rows)) == CUBLAS_STATUS_SUCCESS;
}

/* Returns whether an algorithm matches the reference at this row count. With few rows, it takes several calls to cover
 * all the patterns. */
static bool matches_at(const struct probe *probe, const cublasLtMatmulAlgo_t *algorithm, int rows)
{
    struct device *device = probe->device;
    int done = 0, differs;
    for (; done < PROBE_PATTERNS; done += rows)
        if (!try_multiply(probe, algorithm, done, rows, probe->out))
            return false;
    device->zero(device, probe->differs, sizeof differs);
    probe_compare(device, tensor_rows(probe->out, 0, done), probe->expected, probe->differs);
    device->download(device, &differs, probe->differs, sizeof differs);
    return !differs;
}

static bool matches_bucket(const struct probe *probe, const cublasLtMatmulAlgo_t *algorithm, int min_rows, int max_rows)
{
    return matches_at(probe, algorithm, min_rows) && (max_rows == min_rows || matches_at(probe, algorithm, max_rows));
}

/* Chooses a bucket's algorithm. Returns false if not even the reference matches its own results in this bucket. */
static bool choose_for_bucket(const struct probe *probe, int bucket)
{
    struct blas_shape *shape = probe->shape;
    int min_rows = (1 << bucket) / 2 + 1, max_rows = MIN(1 << bucket, probe->max_rows);
    cublasLtMatmulAlgo_t candidates[MAX_CANDIDATES + 1];
    int count = blas_candidates(cuda_of(probe->device), shape, max_rows, candidates);
    candidates[count] = shape->reference;
    for (int i = 0; i <= count; i++) {
        if (matches_bucket(probe, &candidates[i], min_rows, max_rows)) {
            shape->algorithms[bucket] = candidates[i];
            shape->max_rows = max_rows;
            shape->tier = i < count && max_rows <= ENOUGH_ROWS ? TIER_ADMITTED : shape->tier;
            return true;
        }
    }
    return false;
}

/* Chooses every bucket's algorithm against this reference, and returns whether the reference is usable. How many
 * buckets lie beyond ENOUGH_ROWS depends on the free memory, so those affect neither the result nor the tier. */
static bool try_reference(const struct probe *probe, const cublasLtMatmulAlgo_t *reference)
{
    struct blas_shape *shape = probe->shape;
    shape->reference = *reference;
    shape->tier = TIER_PINNED;
    shape->max_rows = 0;
    if (!shape->quantized && !try_multiply(probe, reference, 0, MIN_ROWS, probe->expected))
        return false;
    for (int bucket = 0; shape->max_rows < probe->max_rows; bucket++)
        if (!choose_for_bucket(probe, bucket))
            return shape->max_rows >= ENOUGH_ROWS;
    return true;
}

static int max_probe_rows(const struct device *device, const struct blas_shape *shape)
{
    size_t row_size = tensor_extent(blas_in_of(shape, 1)) + tensor_extent(blas_out_of(shape, 1));
    size_t rows = device->memory / MAX(MEMORY_DIVISOR * row_size, MEMORY_PER_ROW);
    return (int)MIN(MAX(rows, MIN_ROWS), (size_t)1 << (BUCKETS - 1));
}

/* Places the tensors one after another in `memory`, and returns their total size. With NULL, it only measures. */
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
    int rows = max_probe_rows(device, shape);
    struct probe probe = {
        device, shape, rows, weight, blas_in_of(shape, rows), blas_out_of(shape, rows), blas_out_of(shape, MIN_ROWS)};

    /* Only the output head's weight exceeds the limit, and the probe then uses the real weight. That reveals the order
     * of summation even without cancellation, because the forward results are fp32 and the backward sums are very
     * long. */
    struct tensor test_weight = {NULL, DTYPE_BF16, shape->outputs, shape->inputs, packed_stride(shape->inputs)};
    if (weight && tensor_extent(test_weight) > MAX_TEST_WEIGHT_SIZE)
        test_weight.rows = 0;
    struct tensor flag = tensor_of_floats(NULL, 1);
    struct tensor *const tensors[] = {&probe.in, &probe.out, &probe.expected, &test_weight, &flag};
    char *memory = device->allocate(device, lay_out(tensors, COUNT_OF(tensors), NULL), err);
    if (!memory)
        return false;
    lay_out(tensors, COUNT_OF(tensors), memory);
    probe.weight = test_weight.rows > 0 ? test_weight.data : weight;
    probe.differs = flag.data;
    probe_fill_in(device, probe.in);
    probe_fill_weight(device, test_weight, shape->backward);
    if (shape->quantized)
        probe_multiply(device, (struct matrix){probe.weight, DTYPE_BF16, shape->outputs, shape->inputs},
                       shape->backward, tensor_rows(probe.in, 0, MIN_ROWS), probe.expected);

    cublasLtMatmulAlgo_t references[MAX_CANDIDATES];
    int count = blas_candidates(cuda_of(device), shape, REFERENCE_ROWS, references);
    bool found = false;
    for (int i = 0; !found && i < MIN(count, MAX_REFERENCES); i++)
        found = try_reference(&probe, &references[i]);
    shape->tier = found ? shape->tier : TIER_OWN;
    device->release(device, memory);
    return true;
}
