/* Generates random weights directly in the layout of weights.h. Each thread computes one vector, word of codes or scale
 * at a time. */
#include "kernels/cuda/kernel.cuh"

static void randomize_plain(struct device *device, const struct matrix *packed, random_matrix spec)
{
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

static void randomize_quantized(struct device *device, const struct matrix *packed, random_matrix spec)
{
    const strip_layout layout = strip_layout_of(packed);
    const enum format format = layout.quantization.format;
    uint8_t *to = (uint8_t *)packed->data;
    const unsigned outputs = packed->outputs, inputs = packed->inputs, bits = code_bits(format), per_word = 32 / bits;
    const size_t words = (size_t)outputs * CEIL_DIV(inputs, per_word);
    for_each(device, words, words * sizeof(uint32_t), [=] __device__(size_t index) {
        const unsigned output = (unsigned)(index % outputs), first = (unsigned)(index / outputs) * per_word;
        uint32_t word = 0;
        for (unsigned i = 0; i < MIN(per_word, inputs - first); i++)
            word |= random_matrix_code(&spec, format, output, first + i) << i * bits;
        *(uint32_t *)(to + code_word_offset(&layout, output, first)) = code_word_reorder(format, word);
    });
    const size_t scales = (size_t)outputs * quantization_groups(layout.quantization, packed->inputs);
    const size_t size = scale_size(layout.quantization.scale_type);
    for_each(device, scales, scales * size, [=] __device__(size_t index) {
        const unsigned output = (unsigned)(index % outputs), group = (unsigned)(index / outputs);
        const uint32_t scale = random_matrix_scale(&spec, layout.quantization, output, (int)group);
        for (size_t byte = 0; byte < size; byte++)
            to[scale_offset(&layout, output, group) + byte] = (uint8_t)(scale >> 8 * byte);
    });
}

void cuda_randomize(struct device *device, const struct matrix *packed, const struct random_matrix *random)
{
    (packed->quantization.format == FORMAT_PLAIN ? randomize_plain : randomize_quantized)(device, packed, *random);
}
