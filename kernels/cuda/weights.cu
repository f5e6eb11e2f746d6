/* Generates random weights directly in the GPU's packed layout. Each thread computes one vector at a time. */
#include "kernels/cuda/kernel.cuh"

void cuda_randomize(struct device *device, const struct matrix *packed, const struct random_matrix *random)
{
    const random_matrix spec = *random;
    bf16 *to = (bf16 *)packed->data;
    int inputs = packed->inputs;
    size_t vectors_per_row = packed_stride(inputs) / VEC, count = (size_t)packed->outputs * vectors_per_row;
    for_each(device, count, count * VEC * sizeof(bf16), [=] __device__(size_t index) {
        uint32_t row = (uint32_t)(index / vectors_per_row);
        int first = (int)(index % vectors_per_row) * VEC;
        float values[VEC];
        UNROLLED
        for (int i = 0; i < VEC; i++)
            values[i] = first + i < inputs ? low_to_float(random_matrix_element(&spec, row, (uint32_t)(first + i))) : 0;
        store_vector(to + index * VEC, VEC, values);
    });
}
