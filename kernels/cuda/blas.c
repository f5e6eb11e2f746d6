/* The products with frozen weights, through cuBLASLt.
 *
 * Left to itself it picks an algorithm by the number of rows, and a token's bits would follow its batch. So the rows
 * always come as a batch of tiles of one size, and each shape keeps the one algorithm that was chosen for a fixed
 * number of tiles, among those that do not split a sum.
 *
 * cuBLAS is column-major, so it sees every matrix transposed: out' = W in', where it holds W' and in'. */
#include "base/text.h"
#include "kernels/cuda/state.h"

#include <cublasLt.h>
#include <stdlib.h>

#define WORKSPACE (32 * MIB)
#define USUAL_TILES 16
#define SHAPES 64
#define CANDIDATES 16

struct shape {
    int outputs, inputs;
    bool backward;
    cublasLtMatmulAlgo_t algorithm;
};

struct blas {
    cublasLtHandle_t handle;
    void *workspace;
    struct shape shapes[SHAPES];
    size_t shape_count; /* past SHAPES the oldest are replaced, and chosen again in the same way */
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
    blas->workspace = device->allocate(device, WORKSPACE, err);
    if (blas->workspace)
        return blas;
    blas_destroy(device, blas);
    return NULL;
}

void blas_destroy(struct device *device, struct blas *blas)
{
    if (!blas)
        return;
    device->release(device, blas->workspace);
    CHECK_BLAS(cuda_of(device), cublasLtDestroy(blas->handle));
    free(blas);
}

static void lay_out(const struct cuda *cuda, cublasLtMatrixLayout_t layout, cudaDataType type, int rows, int columns,
                    int32_t tiles, int64_t stride)
{
    CHECK_BLAS(cuda, cublasLtMatrixLayoutInit(layout, type, (uint64_t)rows, (uint64_t)columns, rows));
    CHECK_BLAS(cuda,
               cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &tiles, sizeof tiles));
    CHECK_BLAS(cuda, cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride,
                                                      sizeof stride));
}

static void pose(const struct cuda *cuda, const struct shape *shape, int tiles, struct problem *problem)
{
    int depth = shape->backward ? shape->outputs : shape->inputs,
        width = shape->backward ? shape->inputs : shape->outputs;
    int32_t transposition = shape->backward ? CUBLAS_OP_N : CUBLAS_OP_T;
    CHECK_BLAS(cuda, cublasLtMatmulDescInit(&problem->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    CHECK_BLAS(cuda, cublasLtMatmulDescSetAttribute(&problem->operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposition,
                                                    sizeof transposition));
    lay_out(cuda, &problem->weight, CUDA_R_16BF, shape->inputs, shape->outputs, tiles, 0);
    lay_out(cuda, &problem->in, CUDA_R_16BF, depth, ROW_TILE, tiles, (int64_t)depth * ROW_TILE);
    lay_out(cuda, &problem->out, CUDA_R_32F, width, ROW_TILE, tiles, (int64_t)width * ROW_TILE);
}

static bool serves(const struct cuda *cuda, const struct shape *shape, const cublasLtMatmulHeuristicResult_t *candidate)
{
    int32_t splits = 0;
    size_t size;
    struct problem single;
    cublasLtMatmulHeuristicResult_t checked;
    if (candidate->state != CUBLAS_STATUS_SUCCESS)
        return false;
    pose(cuda, shape, 1, &single);
    CHECK_BLAS(cuda, cublasLtMatmulAlgoConfigGetAttribute(&candidate->algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits,
                                                          sizeof splits, &size));
    return (splits == 0 || splits == 1) &&
           cublasLtMatmulAlgoCheck(cuda->blas->handle, &single.operation, &single.weight, &single.in, &single.out,
                                   &single.out, &candidate->algo, &checked) == CUBLAS_STATUS_SUCCESS;
}

static void choose(const struct cuda *cuda, struct shape *shape)
{
    struct problem usual;
    cublasLtMatmulPreferenceOpaque_t wishes;
    cublasLtMatmulHeuristicResult_t candidates[CANDIDATES];
    uint64_t workspace = WORKSPACE;
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_NONE;
    int count = 0;
    pose(cuda, shape, USUAL_TILES, &usual);
    CHECK_BLAS(cuda, cublasLtMatmulPreferenceInit(&wishes));
    CHECK_BLAS(cuda, cublasLtMatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace,
                                                          sizeof workspace));
    CHECK_BLAS(cuda, cublasLtMatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                                          &reductions, sizeof reductions));
    CHECK_BLAS(cuda, cublasLtMatmulAlgoGetHeuristic(cuda->blas->handle, &usual.operation, &usual.weight, &usual.in,
                                                    &usual.out, &usual.out, &wishes, CANDIDATES, candidates, &count));
    for (int i = 0; i < count; i++) {
        if (serves(cuda, shape, &candidates[i])) {
            shape->algorithm = candidates[i].algo;
            return;
        }
    }
    cuda->fatal("cuBLAS offers no algorithm that keeps each sum in one piece");
}

static const struct shape *find_shape(struct cuda *cuda, struct shape wanted)
{
    struct blas *blas = cuda->blas;
    for (const struct shape *shape = blas->shapes; shape < blas->shapes + MIN(blas->shape_count, SHAPES); shape++)
        if (shape->outputs == wanted.outputs && shape->inputs == wanted.inputs && shape->backward == wanted.backward)
            return shape;
    struct shape *shape = &blas->shapes[blas->shape_count++ % SHAPES];
    *shape = wanted;
    choose(cuda, shape);
    return shape;
}

void blas_multiply(struct cuda *cuda, const struct matrix *weight, bool backward, const void *in, int tiles, float *out)
{
    const float one = 1, zero = 0;
    const struct shape *shape = find_shape(
        cuda, (struct shape){ROUND_UP(weight->outputs, PADDING), ROUND_UP(weight->inputs, PADDING), backward});
    struct problem problem;
    pose(cuda, shape, tiles, &problem);
    CHECK_BLAS(cuda, cublasLtMatmul(cuda->blas->handle, &problem.operation, &one, weight->data, &problem.weight, in,
                                    &problem.in, &zero, out, &problem.out, out, &problem.out, &shape->algorithm,
                                    cuda->blas->workspace, WORKSPACE, cuda->stream));
}
