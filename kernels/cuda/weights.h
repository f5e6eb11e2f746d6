/* The GPU's layout of packed weights.
 *
 * A plain matrix is bf16 and row-major, and its rows are padded by zeros.
 *
 * A quantized matrix is cut into "strips" of CODE_TILE outputs, and a strip into "code tiles" of CODE_TILE inputs. One
 * warp widens a code tile, with a lane for each output. A strip is
 *
 *     codes     [code tiles][chunks][CODE_TILE outputs][CHUNK_BYTES]    4-bit codes have one chunk, and 8-bit codes two
 *     scales    [groups][CODE_TILE outputs]                             of the type that the files have
 *
 * so that a warp's loads are contiguous. The last strip and the last code tile are padded by zeros. In each 32-bit word
 * of codes, the low half has the even inputs and the high half the odd ones, as in a register of two bf16 numbers. */
#pragma once

#include "base/memory.h"
#include "kernels/device.h"

#define CODE_TILE 32
#define CHUNK_BYTES 16

/* Returns the row stride, in elements, of a plain matrix. */
static inline HOST_DEVICE size_t packed_stride(int inputs)
{
    return tensor_stride(inputs);
}

/* Unlike format_traits, this needs no table in the device's memory. */
static inline HOST_DEVICE int code_bits(enum format format)
{
    return format == FORMAT_FP8 ? 8 : 4;
}

/* The sizes of a quantized matrix's strips. */
struct strip_layout {
    struct quantization quantization;
    size_t code_bytes, bytes;
};

static inline struct strip_layout strip_layout_of(const struct matrix *matrix)
{
    struct strip_layout layout = {matrix->quantization, 0, 0};
    if (layout.quantization.format == FORMAT_PLAIN)
        return layout;
    size_t groups = (size_t)quantization_groups(layout.quantization, matrix->inputs);
    layout.code_bytes =
        ROUND_UP((size_t)matrix->inputs, CODE_TILE) * CODE_TILE * (size_t)code_bits(layout.quantization.format) / 8;
    layout.bytes = layout.code_bytes + groups * CODE_TILE * scale_size(layout.quantization.scale_type);
    return layout;
}

/* These two functions return offsets in bytes from the start of a quantized matrix: of the word that holds an element's
 * code, and of an output's scale for a group. */
static inline HOST_DEVICE size_t code_word_offset(const struct strip_layout *layout, unsigned output, unsigned input)
{
    unsigned byte = input * (unsigned)code_bits(layout->quantization.format) / 32 * 4;
    return output / CODE_TILE * layout->bytes +
           (size_t)(byte / CHUNK_BYTES * CODE_TILE + output % CODE_TILE) * CHUNK_BYTES + byte % CHUNK_BYTES;
}

static inline HOST_DEVICE size_t scale_offset(const struct strip_layout *layout, unsigned output, unsigned group)
{
    return output / CODE_TILE * layout->bytes + layout->code_bytes +
           (group * CODE_TILE + output % CODE_TILE) * scale_size(layout->quantization.scale_type);
}

/* Reorders a word whose codes are in the order of their inputs, from the lowest bits up, into the packed order. */
static inline HOST_DEVICE uint32_t code_word_reorder(enum format format, uint32_t word)
{
    if (code_bits(format) == 4)
        word = (word & 0xf00ff00f) | (word & 0x00f000f0) << 4 | (word >> 4 & 0x00f000f0);
    return (word & 0xff0000ff) | (word & 0xff00) << 8 | (word >> 8 & 0xff00);
}

/* These implement the device's functions of the same names. */
size_t cuda_packed_size(const struct matrix *shape);
void cuda_pack(const struct matrix *shape, const struct matrix_source *source, void *host);
void cuda_randomize(struct device *device, const struct matrix *packed, const struct random_matrix *random);
