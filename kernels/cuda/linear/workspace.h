/* The tensors in the workspace of a projection, which the kernels share with kernels/cuda/planning.c. */
#pragma once

#include "base/memory.h"
#include "kernels/device.h"

/* Returns the weights of all the op's parts as one matrix. */
static inline struct matrix blas_matrix_of(const struct linear *op)
{
    struct matrix all = op->parts[0].weight;
    for (int i = 1; i < op->part_count; i++)
        all.outputs += op->parts[i].weight.outputs;
    return all;
}

static inline struct tensor workspace_tensor(const struct linear *op, int rows, int width)
{
    struct tensor tensor = {op->workspace, DTYPE_BF16, rows, width, tensor_stride(width)};
    return tensor;
}

/* Returns the workspace tensor for the experts' results, in permuted rows, before they are summed into the batch's
 * rows. */
static inline struct tensor expert_results_of(const struct linear *op)
{
    struct matrix all = blas_matrix_of(op);
    return workspace_tensor(op, routing_max_permuted_rows(op->routing), op->combines ? all.outputs : all.inputs);
}

/* Returns the workspace tensor for `intermediate`, or its gradient, summed into the batch's rows. */
static inline struct tensor summed_intermediate_of(const struct linear *op)
{
    struct tensor none = {NULL};
    return op->routing ? workspace_tensor(op, op->routing->batch->rows, op->part_count * op->spans.rank) : none;
}
