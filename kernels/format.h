/* The formats of frozen weights. A quantized weight is a small "code", and stands for
 *
 *     format_widen(code) * scale,  rounded to fp32
 *
 * where the weights of a block share the scale. Weights stay quantized in memory, and are widened inside the product.
 * Activations are never quantized, so results stay batch-invariant. */
#pragma once

#include "kernels/dtype.h"

enum format {
    FORMAT_PLAIN, /* not quantized: the elements have a dtype */
    FORMAT_FP8,   /* E4M3: a sign, 4 bits of exponent and 3 of mantissa, with no infinities */
    FORMAT_MXFP4, /* E2M1: a sign, 2 bits of exponent and 1 of mantissa */
    FORMAT_INT4,  /* an integer from -8 to 7, plus 8 */
};

/* The first three equal the dtypes. An E8M0 scale is one byte, which stands for 2^(byte - 127). */
enum scale_type { SCALE_F32 = DTYPE_F32, SCALE_BF16 = DTYPE_BF16, SCALE_F16 = DTYPE_F16, SCALE_E8M0 };

/* The inputs that share a scale (a "group") are a multiple of this many. */
#define GROUP_MULTIPLE 32

/* An FP8 scale must be smaller than this, so that a kernel may multiply it by 2^120. Real ones are far below 1. */
#define FP8_SCALE_LIMIT 256

struct format_traits {
    const char *name;
    int bits; /* of a code; of two 4-bit codes in a byte, files have the first in the low half */

    /* The usual shape of a block and type of scale. A model may have others. */
    int block_outputs, block_inputs;
    enum scale_type scale_type;
};

static inline HOST_DEVICE struct format_traits format_traits(enum format format)
{
    static const struct format_traits table[] = {
        {"plain", 0, 0, 0, SCALE_F32},
        {"FP8", 8, 128, 128, SCALE_F32},
        {"MXFP4", 4, 1, 32, SCALE_E8M0},
        {"INT4", 4, 1, 128, SCALE_BF16},
    };
    return table[format];
}

/* How a packed matrix is quantized: all zeros if it is not. Each output has a scale of its own for each group of
 * inputs, whatever the height of the blocks in the files. A rank's slice may start and end inside a group, so input i
 * belongs to group (offset + i) / group. */
struct quantization {
    enum format format;
    enum scale_type scale_type;
    int group;  /* a multiple of GROUP_MULTIPLE */
    int offset; /* less than `group` */
};

/* Returns how many scales each output has. */
static inline HOST_DEVICE int quantization_groups(struct quantization quantization, int inputs)
{
    return (quantization.offset + inputs + quantization.group - 1) / quantization.group;
}

/* Returns the value of a code, before it is scaled. It is exact in bf16 and in fp16. Weights that are not finite are
 * refused when they are loaded, so kernels need not handle FP8's two NaNs, nor E8M0's one. */
static inline HOST_DEVICE float format_widen(enum format format, uint32_t code)
{
    if (format == FORMAT_INT4)
        return (float)((int)code - 8);
    if (format == FORMAT_MXFP4)
        return float_from_f16((uint16_t)((code & 8) << 12 | (code & 7) << 9)) * 0x1p14F;
    if ((code & 0x7f) == 0x7f)
        return float_from_bits(0x7fc00000);
    return float_from_f16((uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7)) * 0x1p8F;
}

static inline HOST_DEVICE size_t scale_size(enum scale_type type)
{
    return type == SCALE_E8M0 ? 1 : dtype_size((enum dtype)type);
}

/* Returns scale `index` of an array, which need not be aligned. The lowest E8M0 scale, 2^-127, is flushed to zero. */
static inline HOST_DEVICE float scale_read(enum scale_type type, const void *scales, size_t index)
{
    if (type == SCALE_E8M0)
        return float_from_bits((uint32_t)((const uint8_t *)scales)[index] << 23);
    return dtype_read((enum dtype)type, scales, index);
}
