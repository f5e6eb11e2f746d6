/* A region says where a matrix of [outputs][inputs] lies within a stored tensor of [rows][columns]. The matrix may be a
 * rank's slice, one expert or head of a stack, or one of two interleaved projections. */
#pragma once

#include "kernels/dtype.h"

struct region {
    uint32_t row, column; /* of the matrix's first element */
    bool interleaved;     /* its outputs are every second one of the stored tensor's */
    bool transposed;      /* its outputs are stored as columns, and its inputs as rows */
};

/* Returns the region that starts at one element of this one. */
static inline HOST_DEVICE struct region region_at(struct region region, uint32_t output, uint32_t input)
{
    output *= region.interleaved ? 2 : 1;
    region.row += region.transposed ? input : output;
    region.column += region.transposed ? output : input;
    return region;
}
