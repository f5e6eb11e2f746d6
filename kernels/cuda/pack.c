/* Packs weights on the host, into the layout of weights.h. */
#include "kernels/cuda/weights.h"

size_t cuda_packed_size(const struct matrix *shape)
{
    if (shape->quantization.format == FORMAT_PLAIN)
        return (size_t)shape->outputs * packed_stride(shape->inputs) * sizeof(uint16_t);
    return CEIL_DIV((size_t)shape->outputs, CODE_TILE) * strip_layout_of(shape).bytes;
}

static void pack_plain(const struct matrix *shape, const struct matrix_source *source, uint16_t *to)
{
    size_t inputs = (size_t)shape->inputs;
    bool copies = source_has_rows_of(source, DTYPE_BF16);
    for (size_t row = 0; row < (size_t)shape->outputs; row++, to += packed_stride(shape->inputs)) {
        if (copies)
            memcpy(to, source_output(source, row) + source->region.column * sizeof *to, inputs * sizeof *to);
        for (size_t i = 0; !copies && i < inputs; i++)
            to[i] = bf16_from_float(source_element(source, row, i));
    }
}

/* Packs one output's codes: by whole chunks if they start at a byte of the source, and the rest one by one. */
static void pack_codes(const struct strip_layout *layout, const struct matrix_source *source, unsigned output,
                       unsigned inputs, uint8_t *to)
{
    const enum format format = layout->quantization.format;
    const unsigned bits = (unsigned)code_bits(format), per_chunk = CHUNK_BYTES * 8 / bits, per_word = 32 / bits;
    const size_t first_bit = (size_t)source->region.column * bits;
    const uint8_t *from = source_output(source, output) + first_bit / 8;
    for (unsigned first = 0; first < inputs; first += per_chunk, from += CHUNK_BYTES) {
        uint32_t words[CHUNK_BYTES / 4] = {0};
        if (first_bit % 8 == 0 && first + per_chunk <= inputs)
            memcpy(words, from, sizeof words);
        else
            for (unsigned i = 0; i < MIN(per_chunk, inputs - first); i++)
                words[i / per_word] |= source_code(source, output, first + i) << i % per_word * bits;
        for (size_t i = 0; i < COUNT_OF(words); i++)
            words[i] = code_word_reorder(format, words[i]);
        memcpy(to + code_word_offset(layout, output, first), words, sizeof words);
    }
}

static void pack_quantized(const struct matrix *shape, const struct matrix_source *source, uint8_t *to)
{
    const struct strip_layout layout = strip_layout_of(shape);
    const size_t size = scale_size(shape->quantization.scale_type);
    const unsigned groups = (unsigned)quantization_groups(shape->quantization, shape->inputs);
    for (unsigned output = 0; shape->inputs > 0 && output < (unsigned)shape->outputs; output++) {
        pack_codes(&layout, source, output, (unsigned)shape->inputs, to);
        const uint8_t *from = source_scale(source, output, 0);
        uint8_t *scale = to + scale_offset(&layout, output, 0);
        for (unsigned group = 0; group < groups; group++, scale += CODE_TILE * size)
            for (size_t byte = 0; byte < size; byte++)
                scale[byte] = *from++;
    }
}

void cuda_pack(const struct matrix *shape, const struct matrix_source *source, void *host)
{
    memset(host, 0, cuda_packed_size(shape));
    if (shape->quantization.format == FORMAT_PLAIN)
        pack_plain(shape, source, host);
    else
        pack_quantized(shape, source, host);
}
