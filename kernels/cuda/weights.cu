/* Random weights, made in the GPU's packing. */
#include "kernels/cuda/kernel.cuh"

void cuda_randomize(struct device *device, const struct matrix *packed, const struct random_matrix *random)
{
    const random_matrix part = *random;
    bf16 *to = (bf16 *)packed->data;
    int inputs = packed->inputs;
    size_t chunks = packed_stride(inputs) / CHUNK, count = (size_t)packed->outputs * chunks;
    for_each(device, count, count * CHUNK * sizeof(bf16), [=] __device__(size_t chunk) {
        uint32_t row = (uint32_t)(chunk / chunks);
        int first = (int)(chunk % chunks) * CHUNK;
        float items[CHUNK];
        UNROLLED
        for (int i = 0; i < CHUNK; i++)
            items[i] = first + i < inputs ? low_half(random_matrix_item(&part, row, (uint32_t)(first + i))) : 0;
        store_chunk(to + chunk * CHUNK, CHUNK, items);
    });
}
