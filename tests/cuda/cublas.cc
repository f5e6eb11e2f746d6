/* The part of cuBLASLt that the module uses: column-major batches of bf16 products with fp32 results. */
#include "tests/cuda/stand_in.h"

#include <cstring>
#include <cublasLt.h>

namespace
{

struct layout {
    cudaDataType type;
    int32_t batch;
    int64_t rows, columns, pitch, stride;
};
static_assert(sizeof(layout) <= sizeof(cublasLtMatrixLayoutOpaque_t));

/* The first word of an algorithm is the number of splits, and the second the depth at which its sums start. */
enum { SPLITS, START };

template <class Value> cublasStatus_t take(Value &field, const void *value, size_t size)
{
    if (size != sizeof field)
        return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(&field, value, size);
    return CUBLAS_STATUS_SUCCESS;
}

bool fits(cublasLtMatmulDesc_t operation, const layout &a, const layout &b, const layout &d)
{
    bool transposed = *(int32_t *)operation == CUBLAS_OP_T;
    return a.type == CUDA_R_16BF && b.type == CUDA_R_16BF && d.type == CUDA_R_32F && a.batch == d.batch &&
           b.batch == d.batch && (transposed ? a.columns : a.rows) == d.rows &&
           (transposed ? a.rows : a.columns) == b.rows && b.columns == d.columns && a.pitch % 8 == 0 &&
           b.pitch % 8 == 0 && d.pitch % 4 == 0;
}

void require(const void *matrix, const layout &shape, size_t item)
{
    if ((uintptr_t)matrix % 256 != 0 || shape.stride * item % 256 != 0)
        stand_in::refuse("the algorithm was chosen for matrices that are aligned to 256 bytes");
    stand_in::require_device_memory(
        matrix, ((shape.batch - 1) * shape.stride + (shape.columns - 1) * shape.pitch + shape.rows) * item);
}

__attribute__((no_sanitize("address", "undefined"))) void multiply(const uint16_t *a, int64_t row_step,
                                                                   int64_t depth_step, const uint16_t *b, int64_t depth,
                                                                   int64_t start, float *d, int64_t rows)
{
    memset(d, 0, rows * sizeof *d);
    for (int64_t i = 0, k = start % depth; i < depth; i++, k = (k + 1) % depth) {
        float factor = __builtin_bit_cast(float, (uint32_t)b[k] << 16);
        for (int64_t row = 0; factor != 0 && row < rows; row++)
            d[row] += __builtin_bit_cast(float, (uint32_t)a[row * row_step + k * depth_step] << 16) * factor;
    }
}

} // namespace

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
    *(layout *)out = {type, 1, (int64_t)rows, (int64_t)columns, pitch, 0};
    return pitch >= (int64_t)rows ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t out, cublasLtMatrixLayoutAttribute_t name,
                                                const void *value, size_t size)
{
    if (name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)
        return take(((layout *)out)->batch, value, size);
    return name == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET ? take(((layout *)out)->stride, value, size)
                                                               : CUBLAS_STATUS_NOT_SUPPORTED;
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

/* The first candidate has failed, and the second splits its sums although that was not wished for. */
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int *count)
{
    *count = std::min(wanted, 3);
    for (int i = 0; i < *count; i++) {
        results[i] = {.state = i > 0 ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED};
        results[i].algo.data[SPLITS] = i == 1 ? 4 : i / 2;
        results[i].algo.data[START] = ((layout *)d)->columns * ((layout *)d)->batch % 1009;
    }
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t *algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t name, void *value, size_t size,
                                                    size_t *written)
{
    *written = size;
    return name == CUBLASLT_ALGO_CONFIG_SPLITK_NUM ? take(*(int32_t *)value, &algorithm->data[SPLITS], size)
                                                   : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
                                       cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                       const cublasLtMatmulAlgo_t *, cublasLtMatmulHeuristicResult_t *)
{
    return fits(operation, *(layout *)a, *(layout *)b, *(layout *)d) ? CUBLAS_STATUS_SUCCESS
                                                                     : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void *alpha, const void *a,
                              cublasLtMatrixLayout_t a_layout, const void *b, cublasLtMatrixLayout_t b_layout,
                              const void *beta, const void *, cublasLtMatrixLayout_t, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *algorithm, void *workspace,
                              size_t workspace_size, cudaStream_t stream)
{
    layout left = *(layout *)a_layout, right = *(layout *)b_layout, out = *(layout *)d_layout;
    if (!fits(operation, left, right, out) || *(const float *)alpha != 1 || *(const float *)beta != 0 || !algorithm ||
        algorithm->data[SPLITS] != 1)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    require(a, left, 2);
    require(b, right, 2);
    require(d, out, 4);
    require(workspace, {.batch = 1, .rows = (int64_t)workspace_size, .columns = 1}, 1);
    bool transposed = *(int32_t *)operation == CUBLAS_OP_T;
    int64_t start = (int64_t)algorithm->data[START];
    stand_in::enqueue(stream, [=] {
        for (int64_t tile = 0; tile < out.batch; tile++)
            for (int64_t column = 0; column < out.columns; column++)
                multiply((const uint16_t *)a + tile * left.stride, transposed ? left.pitch : 1,
                         transposed ? 1 : left.pitch, (const uint16_t *)b + tile * right.stride + column * right.pitch,
                         right.rows, start, (float *)d + tile * out.stride + column * out.pitch, out.rows);
    });
    return CUBLAS_STATUS_SUCCESS;
}
