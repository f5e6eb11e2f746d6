/* Many small matrix products in one launch, on tensor cores: those of LoRA factors, and those of experts, whose numbers
 * of rows only the device knows. */
#pragma once

#include "kernels/cuda/kernel.cuh"

/* Element (i, k) is data[i * stride + k * step], for a row i of the left factor or a column i of the right one. */
struct operand {
    const void *data;
    size_t stride, step;
    size_t expert_stride;
};

/* c = base + bias + scale a b', for some rows of the batch. Pointers are to the batch's first row. */
struct product {
    operand a, b;
    float *c;
    size_t c_stride, c_expert_stride;
    int first_row, rows;
    int columns, extent; /* the extent is the depth, unless the rows are: it is then the height of c */
    float scale;
};

/* What the products of a launch have in common. */
struct products {
    const product *each; /* on the host, until they are run */
    int count;
    bool b_is_bf16, sums_over_rows, accumulates;
    const float *base, *bias; /* NULL for none */
    size_t base_stride;

    /* The depth is cut into slices, whose results are this many floats apart. */
    int slices;
    size_t slice_stride;

    /* Filled in from the routing. */
    const int *starts;
    int experts, routed_rows;
};

/* With a routing, each product is one for every expert, on the places of its rows. Experts that share a c add to it in
 * their order. */
void products_run(struct device *device, products all, const struct routing *routing);
