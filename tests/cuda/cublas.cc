/* The stand-in for the part of cuBLASLt that the module uses: column-major bf16 GEMMs with fp32 accumulation.
 *
 * Most of its algorithms have a fault that the module's probe must find: their order of summation differs from the
 * others', or depends on the number of rows or on a row's position. The batch-invariant algorithm refuses some row
 * counts that the probe does not try. STAND_IN_CUBLAS selects which algorithms are proposed:
 *
 *     admitted   the invariant one for any number of rows, after faulty ones (the default)
 *     pinned     the invariant one only for thousands of rows
 *     mma        an invariant one that sums as a chain of mma does, after one that does not
 *     faulty     only those that are not batch-invariant
 *     none       the heuristic fails */
#include "tests/cuda/stand_in.h"

#include <algorithm>
#include <cstring>
#include <cublasLt.h>
#include <string>
#include <unistd.h>
#include <vector>

#define NO_SANITIZE __attribute__((no_sanitize("address", "undefined")))

namespace
{

struct layout {
    cudaDataType type;
    int64_t rows, columns, pitch;
};
static_assert(sizeof(layout) <= sizeof(cublasLtMatrixLayoutOpaque_t));

/* Indexes into the data of a cublasLtMatmulAlgo_t. */
enum { KIND, TILE };

enum kind {
    FAILED,      /* listed by the heuristic, but with an error status */
    SPLIT,       /* uses split-K against the stated preference, and so must not be called */
    INVARIANT,   /* always sums from k = 0 */
    OTHER_ORDER, /* batch-invariant, but in another order than INVARIANT */
    BY_SIZE,     /* matches INVARIANT only up to 16 rows */
    BY_POSITION, /* matches INVARIANT except in the last rows, if they do not fill a tile of 4 */
    LIKE_MMA,    /* batch-invariant, in the order of the stand-in's mma */
};

constexpr int64_t MANY_ROWS = 4096, REFUSED_MULTIPLES = 7;

std::vector<kind> proposals_for(int64_t rows)
{
    const char *setting = getenv("STAND_IN_CUBLAS");
    std::string mode = setting ? setting : "admitted";
    if (mode == "admitted" && rows < MANY_ROWS)
        return {FAILED, SPLIT, rows < 8 ? OTHER_ORDER : rows < 32 ? BY_POSITION : BY_SIZE, INVARIANT};
    if (mode == "admitted")
        return {FAILED, SPLIT, INVARIANT};
    if (mode == "pinned")
        return rows < MANY_ROWS ? std::vector{OTHER_ORDER} : std::vector{BY_POSITION, INVARIANT};
    if (mode == "mma")
        return {INVARIANT, LIKE_MMA};
    if (mode == "faulty")
        return {BY_SIZE, BY_POSITION};
    if (mode != "none")
        stand_in::refuse("STAND_IN_CUBLAS must be admitted, pinned, mma, faulty or none");
    return {};
}

/* Returns the k at which a row's sum starts. The sum wraps around at the end. */
int64_t first_k(kind algorithm, int64_t row, int64_t rows, int64_t k_size)
{
    bool differs = algorithm == OTHER_ORDER || (algorithm == BY_SIZE && rows > 16) ||
                   (algorithm == BY_POSITION && rows > 4 && row >= rows / 4 * 4);
    return differs ? k_size / 3 : 0;
}

template <class Value> cublasStatus_t copy_attribute(Value &field, const void *value, size_t size)
{
    if (size != sizeof field)
        return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(&field, value, size);
    return CUBLAS_STATUS_SUCCESS;
}

bool shapes_match(bool transposed, const layout &a, const layout &b, const layout &d)
{
    return a.type == CUDA_R_16BF && b.type == CUDA_R_16BF && (d.type == CUDA_R_32F || d.type == CUDA_R_16BF) &&
           (transposed ? a.columns : a.rows) == d.rows && (transposed ? a.rows : a.columns) == b.rows &&
           b.columns == d.columns;
}

void require_operand(const void *matrix, const layout &shape)
{
    size_t element_size = shape.type == CUDA_R_32F ? 4 : 2;
    if ((uintptr_t)matrix % 16 != 0 || shape.pitch * element_size % 16 != 0)
        stand_in::refuse("the algorithm was chosen for columns that are aligned to 16 bytes");
    stand_in::require_device_memory(matrix, ((shape.columns - 1) * shape.pitch + shape.rows) * element_size);
}

NO_SANITIZE float bf16_to_float(uint16_t bits)
{
    return __builtin_bit_cast(float, (uint32_t)bits << 16);
}

NO_SANITIZE uint16_t float_to_bf16(float value)
{
    uint32_t bits = __builtin_bit_cast(uint32_t, value);
    return value != value ? 0x7fff : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Converts A to fp32 in the layout [k][width], so that the GEMM's innermost loop is contiguous. */
NO_SANITIZE void convert_weights(const uint16_t *a, const layout &shape, bool transposed, float *to)
{
    for (int64_t column = 0; column < shape.columns; column++)
        for (int64_t row = 0; row < shape.rows; row++)
            to[transposed ? row * shape.columns + column : column * shape.rows + row] =
                bf16_to_float(a[column * shape.pitch + row]);
}

NO_SANITIZE void multiply(const float *__restrict a, const uint16_t *b, int64_t k_size, int64_t start,
                          float *__restrict sums, int64_t width)
{
    memset(sums, 0, width * sizeof *sums);
    for (int64_t done = 0, k = start; done < k_size; done++, k = k + 1 < k_size ? k + 1 : 0) {
        float factor = bf16_to_float(b[k]);
        for (int64_t i = 0; i < width; i++)
            sums[i] += a[k * width + i] * factor;
    }
}

/* Follows multiply_warp in instructions.cc. */
NO_SANITIZE void multiply_like_mma(const float *a, const uint16_t *b, int64_t k_size, float *sums, int64_t width)
{
    for (int64_t i = 0; i < width; i++) {
        sums[i] = 0;
        for (int64_t first = 0; first < k_size; first += 16) {
            float sum = 0;
            for (int pair = 0; pair < 8; pair++) {
                const int64_t k = first + pair / 2 * 2 + pair % 2 * 8;
                sum += (k < k_size ? a[k * width + i] * bf16_to_float(b[k]) : 0) +
                       (k + 1 < k_size ? a[(k + 1) * width + i] * bf16_to_float(b[k + 1]) : 0);
            }
            sums[i] += sum;
        }
    }
}

NO_SANITIZE void store(const float *sums, void *d, const layout &shape, int64_t column)
{
    if (shape.type == CUDA_R_32F)
        memcpy((float *)d + column * shape.pitch, sums, shape.rows * sizeof *sums);
    for (int64_t i = 0; shape.type == CUDA_R_16BF && i < shape.rows; i++)
        ((uint16_t *)d)[column * shape.pitch + i] = float_to_bf16(sums[i]);
}

} // namespace

size_t cublasLtGetVersion()
{
    const char *upgrade = getenv("STAND_IN_CUBLAS_UPGRADE");
    return CUBLAS_VERSION + (upgrade && access(upgrade, F_OK) == 0 ? 100 : 0);
}

const char *cublasLtGetStatusString(cublasStatus_t)
{
    return "the stand-in does not accept this";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle)
{
    *handle = (cublasLtHandle_t)handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t)
{
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t out, size_t, cudaDataType type, uint64_t rows,
                                                 uint64_t columns, int64_t pitch)
{
    *(layout *)out = {type, (int64_t)rows, (int64_t)columns, pitch};
    return rows > 0 && columns > 0 && pitch >= (int64_t)rows ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t operation, size_t, cublasComputeType_t type,
                                               cudaDataType_t scale)
{
    *(int32_t *)operation = CUBLAS_OP_N;
    return type == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name,
                                              const void *value, size_t size)
{
    return name == CUBLASLT_MATMUL_DESC_TRANSA ? copy_attribute(*(int32_t *)operation, value, size)
                                               : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t, size_t)
{
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t,
                                                    cublasLtMatmulPreferenceAttributes_t name, const void *,
                                                    size_t size)
{
    return size == (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4) ? CUBLAS_STATUS_SUCCESS
                                                                              : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int *count)
{
    std::vector<kind> proposals = proposals_for(((layout *)d)->columns);
    *count = std::min(wanted, (int)proposals.size());
    for (int i = 0; i < *count; i++) {
        results[i] = {.state = proposals[i] == FAILED ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS};
        results[i].algo.data[KIND] = proposals[i];
        results[i].algo.data[TILE] = ((layout *)d)->columns;
    }
    return proposals.empty() ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t *algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t name, void *value, size_t size,
                                                    size_t *written)
{
    int32_t setting = name == CUBLASLT_ALGO_CONFIG_SPLITK_NUM ? (algorithm->data[KIND] == SPLIT ? 4 : 1)
                      : name == CUBLASLT_ALGO_CONFIG_ID       ? (int32_t)algorithm->data[KIND]
                      : name == CUBLASLT_ALGO_CONFIG_TILE_ID  ? (int32_t)algorithm->data[TILE]
                                                              : 0;
    *written = size;
    return copy_attribute(*(int32_t *)value, &setting, size);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void *alpha, const void *a,
                              cublasLtMatrixLayout_t a_layout, const void *b, cublasLtMatrixLayout_t b_layout,
                              const void *beta, const void *, cublasLtMatrixLayout_t, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *algorithm, void *workspace,
                              size_t workspace_size, cudaStream_t stream)
{
    const layout a_shape = *(layout *)a_layout, b_shape = *(layout *)b_layout, out = *(layout *)d_layout;
    const bool transposed = *(int32_t *)operation == CUBLAS_OP_T;
    if (!shapes_match(transposed, a_shape, b_shape, out) || *(const float *)alpha != 1 || *(const float *)beta != 0 ||
        !algorithm || algorithm->data[KIND] < INVARIANT)
        stand_in::refuse("cublasLtMatmul was given operands or an algorithm that the module must never give it");
    const kind chosen = (kind)algorithm->data[KIND];
    if (chosen == INVARIANT && out.columns % REFUSED_MULTIPLES == 0)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    require_operand(a, a_shape);
    require_operand(b, b_shape);
    require_operand(d, out);
    stand_in::require_device_memory(workspace, workspace_size);
    stand_in::enqueue(stream, [=] {
        std::vector<float> weights(a_shape.rows * a_shape.columns), sums(out.rows);
        convert_weights((const uint16_t *)a, a_shape, transposed, weights.data());
        for (int64_t column = 0; column < out.columns; column++) {
            const uint16_t *factors = (const uint16_t *)b + column * b_shape.pitch;
            if (chosen == LIKE_MMA)
                multiply_like_mma(weights.data(), factors, b_shape.rows, sums.data(), out.rows);
            else
                multiply(weights.data(), factors, b_shape.rows, first_k(chosen, column, out.columns, b_shape.rows),
                         sums.data(), out.rows);
            store(sums.data(), d, out, column);
        }
    });
    return CUBLAS_STATUS_SUCCESS;
}
