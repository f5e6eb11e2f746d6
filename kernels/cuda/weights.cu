/* Random weights, made in the GPU's packing. */
#include "kernels/cuda/kernel.cuh"

void cuda_randomize(struct device *device, const struct matrix *packed, const struct random_matrix *random)
{
    const random_matrix part = *random;
    uint16_t *to = (uint16_t *)packed->data;
    size_t inputs = (size_t)packed->inputs, stride = ROUND_UP(inputs, PADDING);
    for_each(device, (size_t)packed->outputs * inputs, [=] __device__(size_t item) {
        size_t row = item / inputs, column = item % inputs;
        to[row * stride + column] = random_matrix_item(&part, (uint32_t)row, (uint32_t)column);
    });
}
