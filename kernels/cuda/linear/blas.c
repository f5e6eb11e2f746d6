/* The calls to cuBLASLt, each with an algorithm that probe.c has admitted for its shape and its number of rows.
 *
 * cuBLAS is column-major, so it sees each row-major matrix as its transpose. Given W' and in', it computes
 * out' = W in'. */
#include "base/text.h"
#include "kernels/cuda/linear/algorithms.h"

#include <stdlib.h>

#define WORKSPACE_SIZE (4 * MIB) /* small, since split-K is never used */
#define ALIGNMENT 16             /* in bytes, of every row of every operand */

/* The memory plan's allowance for libraries covers this much scratch. A larger quantized weight is never widened. */
#define MAX_SCRATCH_SIZE (256 * MIB)

struct blas {
    cublasLtHandle_t handle;
    void *workspace, *scratch;
    size_t scratch_size;
    struct blas_shape *shapes;
};

struct problem {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t weight, in, out;
};

static void check(const struct cuda *cuda, cublasStatus_t status, const char *call)
{
    char message[512];
    if (status == CUBLAS_STATUS_SUCCESS)
        return;
    text_format(message, sizeof message, "cuBLAS has failed: %s, at %s", cublasLtGetStatusString(status), call);
    cuda->fatal(message);
}
#define CHECK_BLAS(cuda, call) check(cuda, call, #call)

struct blas *blas_create(struct device *device, struct error *err)
{
    struct blas *blas = memory_new(1, sizeof *blas, err);
    if (!blas)
        return NULL;
    cublasStatus_t status = cublasLtCreate(&blas->handle);
    if (status != CUBLAS_STATUS_SUCCESS) {
        error_set(err, ERROR_SERVER, "cannot start cuBLAS: %s", cublasLtGetStatusString(status));
        free(blas);
        return NULL;
    }
    blas->workspace = device->allocate(device, WORKSPACE_SIZE, err);
    if (blas->workspace)
        return blas;
    blas_destroy(device, blas);
    return NULL;
}

void blas_destroy(struct device *device, struct blas *blas)
{
    if (!blas)
        return;
    for (struct blas_shape *shape = blas->shapes, *next; shape; shape = next) {
        next = shape->next;
        free(shape);
    }
    device->release(device, blas->workspace);
    device->release(device, blas->scratch);
    CHECK_BLAS(cuda_of(device), cublasLtDestroy(blas->handle));
    free(blas);
}

static void init_layout(const struct cuda *cuda, cublasLtMatrixLayout_t layout, struct tensor tensor)
{
    CHECK_BLAS(cuda, cublasLtMatrixLayoutInit(layout, tensor.dtype == DTYPE_F32 ? CUDA_R_32F : CUDA_R_16BF,
                                              (uint64_t)tensor.width, (uint64_t)tensor.rows, (int64_t)tensor.stride));
}

static void init_problem(const struct cuda *cuda, const struct blas_shape *shape, struct tensor in, struct tensor out,
                         struct problem *problem)
{
    int32_t transposition = shape->backward ? CUBLAS_OP_N : CUBLAS_OP_T;
    CHECK_BLAS(cuda, cublasLtMatmulDescInit(&problem->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    CHECK_BLAS(cuda, cublasLtMatmulDescSetAttribute(&problem->operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposition,
                                                    sizeof transposition));
    init_layout(cuda, &problem->weight,
                (struct tensor){NULL, DTYPE_BF16, shape->outputs, shape->inputs, packed_stride(shape->inputs)});
    init_layout(cuda, &problem->in, in);
    init_layout(cuda, &problem->out, out);
}

static void init_preferences(const struct cuda *cuda, cublasLtMatmulPreference_t preferences)
{
    static const struct {
        cublasLtMatmulPreferenceAttributes_t name;
        uint32_t value;
    } settings[] = {
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_NONE},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, ALIGNMENT},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, ALIGNMENT},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, ALIGNMENT},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, ALIGNMENT},
    };
    uint64_t workspace = WORKSPACE_SIZE;
    CHECK_BLAS(cuda, cublasLtMatmulPreferenceInit(preferences));
    CHECK_BLAS(cuda, cublasLtMatmulPreferenceSetAttribute(preferences, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                          &workspace, sizeof workspace));
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        CHECK_BLAS(cuda, cublasLtMatmulPreferenceSetAttribute(preferences, settings[i].name, &settings[i].value,
                                                              sizeof settings[i].value));
}

/* Returns one of an algorithm's 32-bit attributes, or -1 if the algorithm does not have it. */
static int32_t algorithm_attribute(const cublasLtMatmulAlgo_t *algorithm, cublasLtMatmulAlgoConfigAttributes_t name)
{
    int32_t value = 0;
    size_t size;
    cublasStatus_t status = cublasLtMatmulAlgoConfigGetAttribute(algorithm, name, &value, sizeof value, &size);
    return status == CUBLAS_STATUS_SUCCESS ? value : -1;
}

int blas_candidates(const struct cuda *cuda, const struct blas_shape *shape, int rows,
                    cublasLtMatmulAlgo_t out[MAX_CANDIDATES])
{
    struct problem problem;
    cublasLtMatmulPreferenceOpaque_t preferences;
    cublasLtMatmulHeuristicResult_t proposals[MAX_CANDIDATES] = {0};
    int proposed = 0, count = 0;
    init_problem(cuda, shape, blas_in_of(shape, rows), blas_out_of(shape, rows), &problem);
    init_preferences(cuda, &preferences);
    if (cublasLtMatmulAlgoGetHeuristic(cuda->blas->handle, &problem.operation, &problem.weight, &problem.in,
                                       &problem.out, &problem.out, &preferences, MAX_CANDIDATES, proposals,
                                       &proposed) != CUBLAS_STATUS_SUCCESS)
        return 0;
    for (int i = 0; i < proposed; i++) {
        if (proposals[i].state != CUBLAS_STATUS_SUCCESS)
            continue;
        int32_t splits = algorithm_attribute(&proposals[i].algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
        if (splits == 0 || splits == 1)
            out[count++] = proposals[i].algo;
    }
    return count;
}

cublasStatus_t blas_try(const struct cuda *cuda, const struct blas_shape *shape, const cublasLtMatmulAlgo_t *algorithm,
                        const void *weight, struct tensor in, struct tensor out)
{
    const float one = 1, zero = 0;
    struct problem problem;
    init_problem(cuda, shape, in, out, &problem);
    return cublasLtMatmul(cuda->blas->handle, &problem.operation, &one, weight, &problem.weight, in.data, &problem.in,
                          &zero, out.data, &problem.out, out.data, &problem.out, algorithm, cuda->blas->workspace,
                          WORKSPACE_SIZE, cuda->stream);
}

static bool is_quantized(struct matrix weight)
{
    return weight.quantization.format != FORMAT_PLAIN;
}

static const struct blas_shape *find_shape(const struct blas *blas, struct matrix weight, bool backward,
                                           enum dtype result)
{
    const struct blas_shape *shape = blas->shapes;
    while (shape &&
           !(shape->outputs == weight.outputs && shape->inputs == weight.inputs && shape->backward == backward &&
             shape->result == result && shape->quantized == is_quantized(weight)))
        shape = shape->next;
    return shape;
}

static bool reserve_scratch(struct device *device, size_t size, struct error *err)
{
    struct blas *blas = cuda_of(device)->blas;
    if (size <= blas->scratch_size)
        return true;
    void *larger = device->allocate(device, size, err);
    if (!larger)
        return false;
    device->release(device, blas->scratch);
    blas->scratch = larger;
    blas->scratch_size = size;
    return true;
}

bool blas_prepare(struct device *device, struct matrix weight, bool backward, enum dtype result, struct error *err)
{
    struct blas *blas = cuda_of(device)->blas;
    size_t widened =
        is_quantized(weight) ? (size_t)weight.outputs * packed_stride(weight.inputs) * sizeof(uint16_t) : 0;
    if (weight.outputs == 0 || weight.inputs == 0 || widened > MAX_SCRATCH_SIZE ||
        find_shape(blas, weight, backward, result))
        return true;
    struct blas_shape *shape = memory_new(1, sizeof *shape, err);
    if (!shape)
        return false;
    *shape = (struct blas_shape){weight.outputs, weight.inputs,        backward,
                                 result,         is_quantized(weight), .next = blas->shapes};
    if (!probe_shape(device, shape, shape->quantized ? NULL : weight.data, err) ||
        (shape->tier != TIER_OWN && !reserve_scratch(device, widened, err))) {
        free(shape);
        return false;
    }
    blas->shapes = shape;
    return true;
}

void *blas_scratch(struct device *device, struct matrix weight, bool backward, enum dtype result)
{
    const struct blas *blas = cuda_of(device)->blas;
    const struct blas_shape *shape = find_shape(blas, weight, backward, result);
    return shape && shape->tier != TIER_OWN ? blas->scratch : NULL;
}

static bool rows_are_aligned(struct tensor tensor)
{
    return (uintptr_t)tensor.data % ALIGNMENT == 0 && tensor.stride % ROW_ALIGNMENT == 0;
}

static int bucket_of(int rows)
{
    int bucket = 0;
    while (1 << bucket < rows)
        bucket++;
    return bucket;
}

/* Multiplies as many of the first rows as one call allows, and returns how many. If the bucket's algorithm refuses this
 * number of rows, which the probe may not have tried, the next smaller bucket takes its maximum, which the probe has
 * tried. */
static int multiply_first_rows(const struct cuda *cuda, const struct blas_shape *shape, const void *weight,
                               struct tensor in, struct tensor out)
{
    int rows = MIN(in.rows, shape->max_rows), bucket = bucket_of(rows);
    cublasStatus_t status =
        blas_try(cuda, shape, &shape->algorithms[bucket], weight, tensor_rows(in, 0, rows), tensor_rows(out, 0, rows));
    if (status != CUBLAS_STATUS_SUCCESS && bucket > 0) {
        rows = 1 << --bucket;
        status = blas_try(cuda, shape, &shape->algorithms[bucket], weight, tensor_rows(in, 0, rows),
                          tensor_rows(out, 0, rows));
    }
    check(cuda, status, "cublasLtMatmul");
    return rows;
}

bool blas_multiply(struct device *device, struct matrix weight, bool backward, struct tensor in, struct tensor out)
{
    const struct cuda *cuda = cuda_of(device);
    const struct blas_shape *shape = find_shape(cuda->blas, weight, backward, out.dtype);
    if (!shape || shape->tier == TIER_OWN || !rows_are_aligned(in) || !rows_are_aligned(out))
        return false;
    for (int done = 0; done < in.rows;)
        done += multiply_first_rows(cuda, shape, weight.data, tensor_rows(in, done, in.rows - done),
                                    tensor_rows(out, done, in.rows - done));
    return true;
}

/* Returns a hash of what decides the bits of a shape's results: its dimensions and its reference algorithm. */
static uint64_t shape_hash(const struct blas_shape *shape)
{
    static const cublasLtMatmulAlgoConfigAttributes_t names[] = {CUBLASLT_ALGO_CONFIG_ID, CUBLASLT_ALGO_CONFIG_TILE_ID,
                                                                 CUBLASLT_ALGO_CONFIG_STAGES_ID,
                                                                 CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION};
    int32_t words[4 + COUNT_OF(names)] = {shape->outputs, shape->inputs, shape->backward, (int32_t)shape->result};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        words[4 + i] = shape->tier == TIER_OWN ? -2 : algorithm_attribute(&shape->reference, names[i]);
    uint64_t hash = 0xcbf29ce484222325; /* FNV-1a, by words */
    for (size_t i = 0; i < COUNT_OF(words); i++)
        hash = (hash ^ (uint32_t)words[i]) * 0x100000001b3;
    return hash;
}

void blas_describe(const struct cuda *cuda, char *text, size_t size)
{
    int counts[TIER_COUNT] = {0};
    uint64_t hash = 0;
    for (const struct blas_shape *shape = cuda->blas->shapes; shape; shape = shape->next) {
        counts[shape->tier]++;
        hash += shape_hash(shape);
    }
    size_t version = cublasLtGetVersion();
    text_format(text, size, "cuBLASLt %zu.%zu.%zu (shapes: %d admitted, %d pinned, %d on our kernel; choices %016llx)",
                version / 10000, version / 100 % 100, version % 100, counts[TIER_ADMITTED], counts[TIER_PINNED],
                counts[TIER_OWN], (unsigned long long)hash);
}
