/* A matrix in host memory, as a model's files store it, from which a device packs its weights. In the functions,
 * `output` and `input` count from the start of the region. */
#pragma once

#include "kernels/format.h"
#include "kernels/region.h"

struct matrix_source {
    const uint8_t *data; /* the stored tensor's elements or codes, row-major; it need not be aligned */
    size_t row_bytes;
    enum dtype dtype; /* if the format is plain */
    struct region region;

    /* A quantized tensor has a scale for each block of block_rows x block_columns, row-major too. */
    enum format format;
    enum scale_type scale_type;
    const uint8_t *scales;
    size_t scales_per_row;
    uint32_t block_rows, block_columns;
};

/* Returns the quantization of a matrix that keeps the source's codes and scales. It must not be transposed. */
static inline struct quantization source_quantization(const struct matrix_source *source)
{
    struct quantization result = {source->format, source->scale_type, (int)source->block_columns, 0};
    result.offset = source->format == FORMAT_PLAIN ? 0 : (int)(source->region.column % source->block_columns);
    return result;
}

/* Returns the start of the stored row that holds an output of a source that is not transposed. The region's first input
 * is element `region.column` of that row. */
static inline const uint8_t *source_output(const struct matrix_source *source, size_t output)
{
    return source->data + region_at(source->region, (uint32_t)output, 0).row * source->row_bytes;
}

static inline uint32_t source_code(const struct matrix_source *source, size_t output, size_t input)
{
    struct region at = region_at(source->region, (uint32_t)output, (uint32_t)input);
    const uint8_t *row = source->data + at.row * source->row_bytes;
    return format_traits(source->format).bits == 8 ? row[at.column] : row[at.column / 2] >> at.column % 2 * 4 & 15;
}

/* Returns the address of an element's scale. Unless the source is transposed, those of the later groups follow it. */
static inline const uint8_t *source_scale(const struct matrix_source *source, size_t output, size_t input)
{
    struct region at = region_at(source->region, (uint32_t)output, (uint32_t)input);
    size_t index = at.row / source->block_rows * source->scales_per_row + at.column / source->block_columns;
    return source->scales + index * scale_size(source->scale_type);
}

/* Returns one element of any source, widened. */
static inline float source_element(const struct matrix_source *source, size_t output, size_t input)
{
    if (source->format != FORMAT_PLAIN)
        return format_widen(source->format, source_code(source, output, input)) *
               scale_read(source->scale_type, source_scale(source, output, input), 0);
    struct region at = region_at(source->region, (uint32_t)output, (uint32_t)input);
    return dtype_read(source->dtype, source->data + at.row * source->row_bytes, at.column);
}

/* Returns whether each output is an array of `dtype`, so that it can be copied as it is. */
static inline bool source_has_rows_of(const struct matrix_source *source, enum dtype dtype)
{
    return source->format == FORMAT_PLAIN && !source->region.transposed && source->dtype == dtype;
}
