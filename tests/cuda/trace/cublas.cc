/* The recording version of the part of cuBLASLt that the module uses. It has one algorithm, and counts a GEMM as one
 * kernel that reads or writes each matrix once. */
#include "tests/cuda/trace/recorder.h"

#include <cstring>
#include <cublasLt.h>

namespace
{

/* The layout of a column-major matrix. */
struct layout {
    size_t element_size, rows, columns, pitch;
};
static_assert(sizeof(layout) <= sizeof(cublasLtMatrixLayoutOpaque_t));

size_t bytes_of(const void *matrix, cublasLtMatrixLayout_t described)
{
    const layout &shape = *(const layout *)described;
    recorder_require_memory(matrix, ((shape.columns - 1) * shape.pitch + shape.rows) * shape.element_size);
    return shape.columns * shape.rows * shape.element_size;
}

} // namespace

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t out, size_t, cudaDataType type, uint64_t rows,
                                                 uint64_t columns, int64_t pitch)
{
    *(layout *)out = {type == CUDA_R_32F ? 4U : 2U, rows, columns, (size_t)pitch};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void *, const void *a,
                              cublasLtMatrixLayout_t a_layout, const void *b, cublasLtMatrixLayout_t b_layout,
                              const void *beta, const void *c, cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *, void *, size_t,
                              cudaStream_t)
{
    size_t added = *(const float *)beta != 0 ? bytes_of(c, c_layout) : 0;
    recorder_add_kernel("cublasLtMatmul",
                        bytes_of(a, a_layout) + bytes_of(b, b_layout) + added + bytes_of(d, d_layout));
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t results[], int *count)
{
    results[0] = {};
    *count = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t *, cublasLtMatmulAlgoConfigAttributes_t,
                                                    void *value, size_t size, size_t *written)
{
    memset(value, 0, *written = size);
    return CUBLAS_STATUS_SUCCESS;
}

size_t cublasLtGetVersion()
{
    return CUBLAS_VERSION;
}

const char *cublasLtGetStatusString(cublasStatus_t)
{
    return "cuBLAS would not accept this";
}

/* These calls have nothing to record. */
#define SUCCEEDS(call)                \
    cublasStatus_t call               \
    {                                 \
        return CUBLAS_STATUS_SUCCESS; \
    }
SUCCEEDS(cublasLtCreate(cublasLtHandle_t *))
SUCCEEDS(cublasLtDestroy(cublasLtHandle_t))
SUCCEEDS(cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t, size_t, cublasComputeType_t, cudaDataType_t))
SUCCEEDS(cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, const void *, size_t))
SUCCEEDS(cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t, size_t))
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t,
                                              const void *, size_t))
