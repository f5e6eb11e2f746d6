#include "model/files/stored_matrix.h"

#include "base/memory.h"
#include "base/text.h"
#include "model/files/tensor_names.h"

#include <math.h>
#include <pthread.h>

#define FLOAT_SCALES (1 << STORED_F32 | 1 << STORED_BF16 | 1 << STORED_F16)
#define E8M0_SCALES (1 << STORED_E8M0 | 1 << STORED_U8)

/* How the files store each quantized format. */
static const struct {
    const char *codes_suffix, *scales_suffix;
    struct stored_types codes, scales;
    size_t codes_per_item, bytes_per_item; /* an item is what the dimension after the rows counts */
    size_t last_dimension;                 /* of the codes, if an item has a dimension of its own */
} layouts[] = {
    [FORMAT_FP8] = {"", "_scale_inv", {1 << STORED_E4M3, "FP8 (E4M3)"}, {FLOAT_SCALES | E8M0_SCALES, "floats"}, 1, 1},
    [FORMAT_MXFP4] = {"_blocks", "_scales", {1 << STORED_U8, "bytes"}, {E8M0_SCALES, "bytes (E8M0)"}, 32, 16, 16},
    [FORMAT_INT4] = {"_packed", "_scale", {1 << STORED_I32, "int32"}, {FLOAT_SCALES, "floats"}, 8, 4},
};

struct name {
    char text[TENSOR_NAME_SIZE + 16];
};

static struct name with_suffix(const char *name, const char *suffix)
{
    struct name result;
    text_format(result.text, sizeof result.text, "%s%s", name, suffix);
    return result;
}

/* Either of a format's two tensors gives it away, so that the other is named if it is missing. */
static enum format format_in_files(const struct safetensors *files, const char *name)
{
    if (safetensors_has(files, with_suffix(name, layouts[FORMAT_FP8].scales_suffix).text))
        return FORMAT_FP8;
    if (safetensors_has(files, name))
        return safetensors_type(files, name) == STORED_E4M3 ? FORMAT_FP8 : FORMAT_PLAIN;
    for (enum format format = FORMAT_MXFP4; format < COUNT_OF(layouts); format++)
        if (safetensors_has(files, with_suffix(name, layouts[format].codes_suffix).text) ||
            safetensors_has(files, with_suffix(name, layouts[format].scales_suffix).text))
            return format;
    return FORMAT_PLAIN;
}

bool stored_matrix_exists(const struct safetensors *files, const char *name)
{
    return safetensors_has(files, name) || format_in_files(files, name) != FORMAT_PLAIN;
}

/* Files that are known only by their index have no data. */
static const uint8_t *advance(const uint8_t *data, size_t bytes)
{
    return data ? data + bytes : NULL;
}

static bool find_plain(const struct safetensors *files, const char *name, struct stored_shape shape, int expert,
                       struct matrix_source *out, struct error *err)
{
    size_t rows = (size_t)(shape.inputs_first ? shape.columns : shape.rows);
    size_t columns = (size_t)(shape.inputs_first ? shape.rows : shape.columns);
    struct stored_tensor tensor = {rows * (size_t)MAX(shape.experts, 1), columns};
    if (!safetensors_read(files, name, STORED_FLOATS, &tensor, err))
        return false;
    *out = (struct matrix_source){.dtype = (enum dtype)tensor.type, .region.transposed = shape.inputs_first};
    out->row_bytes = columns * dtype_size(out->dtype);
    out->data = advance(tensor.data, (size_t)expert * rows * out->row_bytes);
    return true;
}

/* Packing hides up to seven columns, so compressed-tensors also stores the matrix's shape. */
static bool check_unpacked_shape(const struct safetensors *files, const char *name, struct stored_shape shape,
                                 struct error *err)
{
    struct name stored = with_suffix(name, "_shape");
    struct stored_tensor tensor = {0, 2};
    if (shape.experts > 0 || !safetensors_has(files, stored.text))
        return true;
    if (!safetensors_read(files, stored.text, (struct stored_types){1 << STORED_I32 | 1 << STORED_I64, "integers"},
                          &tensor, err))
        return false;
    const int32_t narrow[] = {shape.rows, shape.columns};
    const int64_t wide[] = {shape.rows, shape.columns};
    return !tensor.data ||
           (tensor.type == STORED_I32 ? memcmp(tensor.data, narrow, sizeof narrow)
                                      : memcmp(tensor.data, wide, sizeof wide)) == 0 ||
           fail(err, ERROR_USER, "%s: %s does not hold %d and %d, as config.json says it should", tensor.path,
                stored.text, shape.rows, shape.columns);
}

static bool find_quantized(const struct safetensors *files, const struct quantization_config *quantization,
                           const char *name, struct stored_shape shape, int expert, struct matrix_source *out,
                           struct error *err)
{
    enum format format = quantization->format;
    size_t rows = (size_t)MAX(shape.rows, 1), columns = (size_t)shape.columns, copies = (size_t)MAX(shape.experts, 1);
    size_t blocks_down = CEIL_DIV(rows, (size_t)quantization->block_rows);
    struct stored_tensor codes = {shape.rows > 0 ? copies * rows : 0, CEIL_DIV(columns, layouts[format].codes_per_item),
                                  layouts[format].last_dimension};
    struct stored_tensor scales = {shape.rows > 0 ? copies * blocks_down : 0,
                                   CEIL_DIV(columns, (size_t)quantization->block_columns)};
    if (!safetensors_read(files, with_suffix(name, layouts[format].codes_suffix).text, layouts[format].codes, &codes,
                          err) ||
        !safetensors_read(files, with_suffix(name, layouts[format].scales_suffix).text, layouts[format].scales, &scales,
                          err))
        return false;
    *out = (struct matrix_source){
        .row_bytes = codes.columns * layouts[format].bytes_per_item,
        .dtype = DTYPE_BF16,
        .format = format,
        .scale_type = 1 << scales.type & E8M0_SCALES ? SCALE_E8M0 : (enum scale_type)scales.type,
        .scales_per_row = scales.columns,
        .block_rows = (uint32_t)quantization->block_rows,
        .block_columns = (uint32_t)quantization->block_columns,
    };
    out->data = advance(codes.data, (size_t)expert * rows * out->row_bytes);
    out->scales = advance(scales.data, (size_t)expert * blocks_down * scales.columns * scale_size(out->scale_type));
    return format != FORMAT_INT4 || check_unpacked_shape(files, name, shape, err);
}

bool stored_matrix_find(const struct safetensors *files, const struct quantization_config *quantization,
                        const char *name, struct stored_shape shape, int expert, struct matrix_source *out,
                        struct error *err)
{
    enum format format = format_in_files(files, name);
    if (format == FORMAT_PLAIN)
        return find_plain(files, name, shape, expert, out, err);
    if (format != quantization->format)
        return fail(err, ERROR_USER, "%s: %s is stored as %s, but config.json has no quantization_config for that",
                    safetensors_path(files, with_suffix(name, layouts[format].codes_suffix).text), name,
                    format_traits(format).name);
    return find_quantized(files, quantization, name, shape, expert, out, err);
}

bool stored_matrix_find_with_scale(const struct safetensors *files, const char *name, const char *scale_name,
                                   struct stored_shape shape, struct matrix_source *out, struct error *err)
{
    struct stored_tensor codes = {(size_t)shape.rows, (size_t)shape.columns}, scale = {0, 1};
    if (!safetensors_read(files, name, layouts[FORMAT_FP8].codes, &codes, err) ||
        !safetensors_read(files, scale_name, STORED_FLOATS, &scale, err))
        return false;
    *out = (struct matrix_source){
        .data = codes.data,
        .row_bytes = codes.columns,
        .dtype = DTYPE_BF16,
        .format = FORMAT_FP8,
        .scale_type = (enum scale_type)scale.type,
        .scales = scale.data,
        .scales_per_row = 1,
        .block_rows = (uint32_t)shape.rows,
        .block_columns = (uint32_t)shape.columns,
    };
    return true;
}

/* The values of the codes in each byte, since a fingerprint reads every weight of a model. */
static float byte_values[COUNT_OF(layouts)][256][2];

static void fill_byte_values(void)
{
    for (enum format format = FORMAT_FP8; format < COUNT_OF(layouts); format++) {
        for (uint32_t byte = 0; byte < 256; byte++) {
            byte_values[format][byte][0] = format_widen(format, format_traits(format).bits == 8 ? byte : byte & 15);
            byte_values[format][byte][1] = format_widen(format, byte >> 4);
        }
    }
}

/* The region must start at the start of a stored row. */
static void read_quantized_row(const struct matrix_source *source, size_t output, size_t count, float *out)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_byte_values);
    const uint8_t *codes = source_output(source, output), *scales = source_scale(source, output, 0);
    float(*values)[2] = byte_values[source->format];
    if (format_traits(source->format).bits == 8) {
        for (size_t i = 0; i < count; i++)
            out[i] = values[codes[i]][0];
    } else {
        for (size_t i = 0; i < count / 2; i++)
            memcpy(out + 2 * i, values[codes[i]], sizeof *values);
        if (count % 2)
            out[count - 1] = values[codes[count / 2]][0];
    }
    for (size_t first = 0, group = 0; first < count; first += source->block_columns, group++) {
        float scale = scale_read(source->scale_type, scales, group);
        for (size_t i = first, end = MIN(first + source->block_columns, count); i < end; i++)
            out[i] *= scale;
    }
}

/* Each branch has a constant type, so that the compiler vectorizes it. */
static void read_plain_row(const struct matrix_source *source, size_t output, size_t count, float *out)
{
    const uint8_t *data = source_output(source, output);
    if (source->dtype == DTYPE_BF16)
        for (size_t i = 0; i < count; i++)
            out[i] = dtype_read(DTYPE_BF16, data, i);
    else if (source->dtype == DTYPE_F16)
        for (size_t i = 0; i < count; i++)
            out[i] = dtype_read(DTYPE_F16, data, i);
    else
        memcpy(out, data, count * sizeof *out);
}

static bool is_in_range(const struct matrix_source *source, size_t output, size_t count, const float *values)
{
    int ok = 1;
    for (size_t i = 0; i < count; i++)
        ok &= fabsf(values[i]) < INFINITY;
    size_t step = source->region.transposed ? 1 : source->block_columns;
    for (size_t i = 0; source->format == FORMAT_FP8 && i < count; i += step)
        ok &= fabsf(scale_read(source->scale_type, source_scale(source, output, i), 0)) < FP8_SCALE_LIMIT;
    return ok;
}

bool stored_matrix_read_row(const struct matrix_source *source, size_t output, size_t count, float *out)
{
    if (source->region.transposed || source->region.column > 0)
        for (size_t i = 0; i < count; i++)
            out[i] = source_element(source, output, i);
    else
        (source->format == FORMAT_PLAIN ? read_plain_row : read_quantized_row)(source, output, count, out);
    return source->format == FORMAT_PLAIN || is_in_range(source, output, count, out);
}
