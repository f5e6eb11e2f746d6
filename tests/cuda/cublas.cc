/* The part of cuBLASLt that the module uses: column-major bf16 products with fp32 sums.
 *
 * Most of its algorithms have a fault that the module's probe must find: their order of summing is not the others', or
 * follows the number of rows or a row's position. The sound ones refuse some numbers of rows that the probe does not
 * try. STAND_IN_CUBLAS says which are proposed:
 *
 *     admitted   a sound one for any number of rows, behind faulty ones (the default)
 *     pinned     a sound one only for thousands of rows
 *     faulty     only those that do not agree with themselves
 *     none       the heuristic fails */
#include "tests/cuda/stand_in.h"

#include <algorithm>
#include <cstring>
#include <cublasLt.h>
#include <string>
#include <unistd.h>
#include <vector>

#define QUICK __attribute__((no_sanitize("address", "undefined")))

namespace
{

struct layout {
    cudaDataType type;
    int64_t rows, columns, pitch;
};
static_assert(sizeof(layout) <= sizeof(cublasLtMatrixLayoutOpaque_t));

/* An algorithm's words. */
enum { KIND, TILE };

enum kind {
    FAILED,      /* the heuristic lists it, but not as a success */
    SPLIT,       /* it splits its sums, although that was not wished for, and so must not be called */
    SOUND,       /* it sums from the start */
    OTHER_ORDER, /* it agrees with itself, but not with a sound one */
    BY_SIZE,     /* it is sound up to 16 rows */
    BY_POSITION, /* it is sound but for the last rows, where they do not fill a tile of 4 */
};

constexpr int64_t MANY_ROWS = 4096, REFUSED_MULTIPLES = 7;

std::vector<kind> proposals_for(int64_t rows)
{
    const char *setting = getenv("STAND_IN_CUBLAS");
    std::string mode = setting ? setting : "admitted";
    if (mode == "admitted" && rows < MANY_ROWS)
        return {FAILED, SPLIT, rows < 8 ? OTHER_ORDER : rows < 32 ? BY_POSITION : BY_SIZE, SOUND};
    if (mode == "admitted")
        return {FAILED, SPLIT, SOUND};
    if (mode == "pinned")
        return rows < MANY_ROWS ? std::vector{OTHER_ORDER} : std::vector{BY_POSITION, SOUND};
    if (mode == "faulty")
        return {BY_SIZE, BY_POSITION};
    if (mode != "none")
        stand_in::refuse("STAND_IN_CUBLAS must be admitted, pinned, faulty or none");
    return {};
}

/* A sum starts at this depth, and goes round. */
int64_t start_of(kind algorithm, int64_t row, int64_t rows, int64_t depth)
{
    bool differs = algorithm == OTHER_ORDER || (algorithm == BY_SIZE && rows > 16) ||
                   (algorithm == BY_POSITION && rows > 4 && row >= rows / 4 * 4);
    return differs ? depth / 3 : 0;
}

template <class Value> cublasStatus_t take(Value &field, const void *value, size_t size)
{
    if (size != sizeof field)
        return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(&field, value, size);
    return CUBLAS_STATUS_SUCCESS;
}

bool fits(bool transposed, const layout &a, const layout &b, const layout &d)
{
    return a.type == CUDA_R_16BF && b.type == CUDA_R_16BF && (d.type == CUDA_R_32F || d.type == CUDA_R_16BF) &&
           (transposed ? a.columns : a.rows) == d.rows && (transposed ? a.rows : a.columns) == b.rows &&
           b.columns == d.columns;
}

void require(const void *matrix, const layout &shape)
{
    size_t item = shape.type == CUDA_R_32F ? 4 : 2;
    if ((uintptr_t)matrix % 16 != 0 || shape.pitch * item % 16 != 0)
        stand_in::refuse("the algorithm was chosen for columns that are aligned to 16 bytes");
    stand_in::require_device_memory(matrix, ((shape.columns - 1) * shape.pitch + shape.rows) * item);
}

QUICK float widened(uint16_t bits)
{
    return __builtin_bit_cast(float, (uint32_t)bits << 16);
}

QUICK uint16_t narrowed(float value)
{
    uint32_t bits = __builtin_bit_cast(uint32_t, value);
    return value != value ? 0x7fff : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* To [depth][width], so that the innermost loop of the product runs along memory. */
QUICK void widen(const uint16_t *a, const layout &shape, bool transposed, float *to)
{
    for (int64_t column = 0; column < shape.columns; column++)
        for (int64_t row = 0; row < shape.rows; row++)
            to[transposed ? row * shape.columns + column : column * shape.rows + row] =
                widened(a[column * shape.pitch + row]);
}

QUICK void multiply(const float *__restrict a, const uint16_t *b, int64_t depth, int64_t start, float *__restrict sums,
                    int64_t width)
{
    memset(sums, 0, width * sizeof *sums);
    for (int64_t done = 0, k = start; done < depth; done++, k = k + 1 < depth ? k + 1 : 0) {
        float factor = widened(b[k]);
        for (int64_t i = 0; i < width; i++)
            sums[i] += a[k * width + i] * factor;
    }
}

QUICK void store(const float *sums, void *d, const layout &shape, int64_t column)
{
    if (shape.type == CUDA_R_32F)
        memcpy((float *)d + column * shape.pitch, sums, shape.rows * sizeof *sums);
    for (int64_t i = 0; shape.type == CUDA_R_16BF && i < shape.rows; i++)
        ((uint16_t *)d)[column * shape.pitch + i] = narrowed(sums[i]);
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
    return name == CUBLASLT_MATMUL_DESC_TRANSA ? take(*(int32_t *)operation, value, size) : CUBLAS_STATUS_NOT_SUPPORTED;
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
    return take(*(int32_t *)value, &setting, size);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void *alpha, const void *a,
                              cublasLtMatrixLayout_t a_layout, const void *b, cublasLtMatrixLayout_t b_layout,
                              const void *beta, const void *, cublasLtMatrixLayout_t, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *algorithm, void *workspace,
                              size_t workspace_size, cudaStream_t stream)
{
    const layout left = *(layout *)a_layout, right = *(layout *)b_layout, out = *(layout *)d_layout;
    const bool transposed = *(int32_t *)operation == CUBLAS_OP_T;
    if (!fits(transposed, left, right, out) || *(const float *)alpha != 1 || *(const float *)beta != 0 || !algorithm ||
        algorithm->data[KIND] < SOUND)
        stand_in::refuse("cublasLtMatmul was given operands or an algorithm that the module must never give it");
    const kind chosen = (kind)algorithm->data[KIND];
    if (chosen == SOUND && out.columns % REFUSED_MULTIPLES == 0)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    require(a, left);
    require(b, right);
    require(d, out);
    stand_in::require_device_memory(workspace, workspace_size);
    stand_in::enqueue(stream, [=] {
        std::vector<float> weights(left.rows * left.columns), sums(out.rows);
        widen((const uint16_t *)a, left, transposed, weights.data());
        for (int64_t column = 0; column < out.columns; column++) {
            multiply(weights.data(), (const uint16_t *)b + column * right.pitch, right.rows,
                     start_of(chosen, column, out.columns, right.rows), sums.data(), out.rows);
            store(sums.data(), d, out, column);
        }
    });
    return CUBLAS_STATUS_SUCCESS;
}
