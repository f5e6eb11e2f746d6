/* With very few rows, weights are widened in registers, at four or five instructions for a register of them. With more,
 * they are widened once into the level 1 cache, and the fp32 kernel multiplies by them there. */
#include "kernels/cpu/ops/quantized.h"

#include "kernels/cpu/weights.h"

#define MAX_REGISTER_ROWS 6
#define MAX_TILE_PANELS 2
#define CHUNK_PANELS 4 /* a chunk is what is widened into the cache at a time */
#define CHUNK_INPUTS 64
#define PREFETCH_BYTES 1024

/* What is needed to read a range of places of any panel. */
struct reader {
    size_t first, end; /* the places */
    size_t group, first_group_end;
    size_t scales, codes; /* where the first place's scales and step are within a panel */
    size_t panel_bytes, scales_bytes;
    enum scale_type scale_type;
    float factor;        /* turns the result of widen_input, times the scale, into the weight */
    int8_t integers[16]; /* the values of 4-bit codes, doubled so that all are whole */
};

INLINE struct reader reader_of(const struct matrix *weight, size_t first_input, size_t inputs)
{
    const struct quantization *quantization = &weight->quantization;
    size_t first = (size_t)quantization->offset + first_input, group = (size_t)quantization->group;
    struct reader reader = {
        .first = first,
        .end = first + inputs,
        .group = group,
        .first_group_end = (first / group + 1) * group,
        .scales = panel_scales_offset(quantization, first / group),
        .codes = panel_step_offset(quantization, first),
        .panel_bytes = panel_bytes(weight),
        .scales_bytes = LANES * scale_size(quantization->scale_type),
        .scale_type = quantization->scale_type,
        .factor = quantization->format == FORMAT_FP8 ? E4M3_FACTOR : 0x1p-25F,
    };
    UNROLLED_IN_FULL
    for (uint32_t code = 0; code < 16; code++)
        reader.integers[code] = (int8_t)(quantization->format == FORMAT_INT4 ? 2 * format_widen(FORMAT_INT4, code)
                                                                             : 2 * format_widen(FORMAT_MXFP4, code));
    return reader;
}

INLINE vec load_scales(const struct reader *reader, const uint8_t *from)
{
    enum scale_type type = reader->scale_type;
    vec scales = type == SCALE_E8M0 ? vec_load_e8m0(from) : vec_load_as((enum dtype)type, from, 0);
    return vec_mul(scales, vec_splat(reader->factor));
}

/* Returns the unscaled weights of one input of a step. The inputs must be taken in order, since four of them share the
 * same `bytes`. */
INLINE vec widen_input(const int bits, const struct reader *reader, const uint8_t *step, const size_t input, vec *bytes)
{
    if (input == 0 || (bits == 8 && input == 4))
        __builtin_prefetch(step + input * LANES + PREFETCH_BYTES);
    if (input % 4 == 0)
        *bytes = bits == 8 ? vec_load((const float *)(step + input * LANES))
                           : vec_look_up_nibbles(reader->integers, step, input > 0);
    return bits == 8 ? vec_from_e4m3(*bytes, input % 4) : vec_from_byte(*bytes, input % 4);
}

INLINE void widen_panel(const int bits, const struct reader *reader, const uint8_t *panel, float *to)
{
    const uint8_t *scales = panel + reader->scales, *step = panel + reader->codes;
    size_t place = reader->first / STEP_INPUTS * STEP_INPUTS;
    for (size_t group_end = reader->first_group_end; place < reader->end; group_end += reader->group) {
        vec scale = load_scales(reader, scales), bytes = vec_zero();
        for (; place < MIN(group_end, reader->end); place += STEP_INPUTS, step += STEP_INPUTS * LANES * bits / 8) {
            float edge[STEP_INPUTS * LANES];
            size_t first = MAX(place, reader->first), count = MIN(place + STEP_INPUTS, reader->end) - first;
            float *out = count == STEP_INPUTS ? to : edge;
            UNROLLED_IN_FULL
            for (size_t i = 0; i < STEP_INPUTS; i++)
                vec_store(out + i * LANES, vec_mul(widen_input(bits, reader, step, i, &bytes), scale));
            if (count < STEP_INPUTS)
                memcpy(to, edge + (first - place) * LANES, count * LANES * sizeof *to);
            to += count * LANES;
        }
        scales = step;
        step += reader->scales_bytes;
    }
}

void quantized_widen(const struct matrix *weight, struct quantized_block block, float *to, size_t panel_floats)
{
    struct reader reader = reader_of(weight, block.first_input, block.inputs);
    for (size_t i = 0; i < block.panels; i++) {
        const uint8_t *panel = (const uint8_t *)weight->data + (block.first_panel + i) * reader.panel_bytes;
        if (format_traits(weight->quantization.format).bits == 8)
            widen_panel(8, &reader, panel, to + i * panel_floats);
        else
            widen_panel(4, &reader, panel, to + i * panel_floats);
    }
}

/* Computes the terms of the inputs [first, end). The chains start at input 0, and otherwise continue from c. */
static void multiply_in_cache(const struct matmul *matmul, size_t first_panel, size_t first, size_t end)
{
    _Alignas(64) float chunk[CHUNK_PANELS][CHUNK_INPUTS * LANES];
    for (size_t column = 0; column < matmul->columns; column += (size_t)CHUNK_PANELS * LANES) {
        struct matmul part = *matmul;
        part.columns = MIN(matmul->columns - column, (size_t)CHUNK_PANELS * LANES);
        part.b = matmul_b_panels(chunk, DTYPE_F32, CHUNK_INPUTS);
        part.c += column;
        struct quantized_block block = {first_panel + column / LANES, CEIL_DIV(part.columns, LANES), first};
        for (; block.first_input < end; block.first_input += block.inputs) {
            part.depth = block.inputs = MIN(end - block.first_input, CHUNK_INPUTS);
            part.a.data = matmul->a.data + block.first_input;
            part.mode = block.first_input == 0 ? MATMUL_SET : MATMUL_CONTINUE;
            quantized_widen(matmul->b.quantized, block, chunk[0], COUNT_OF(chunk[0]));
            matmul_serial(&part);
        }
    }
}

/* Computes `rows` rows of `panels` panels, over the reader's places, which are whole steps. `a` is at the first of
 * them. The three sizes are constants at each call. */
INLINE void tile(const int bits, const size_t rows, const size_t panels, const struct reader *reader,
                 const struct matmul *matmul, const float *a, const uint8_t *panel, size_t column)
{
    const size_t row_stride = matmul->a.row_stride, left = matmul->columns - column;
    const size_t panel_bytes = left > LANES ? reader->panel_bytes : 0; /* a missing panel repeats the first */
    vec sums[MAX_REGISTER_ROWS][MAX_TILE_PANELS], scale[MAX_TILE_PANELS], bytes[MAX_TILE_PANELS] = {0};
    UNROLLED
    for (size_t r = 0; r < rows; r++) {
        UNROLLED
        for (size_t p = 0; p < panels; p++) {
            const float *c = matmul->c + r * matmul->c_stride + column + p * LANES;
            sums[r][p] = a > matmul->a.data && left > p * LANES ? vec_load_partial(c, left - p * LANES) : vec_zero();
        }
    }
    const uint8_t *scales = panel + reader->scales, *step = panel + reader->codes;
    for (size_t place = reader->first, group_end = reader->first_group_end; place < reader->end;
         group_end += reader->group, scales = step, step += reader->scales_bytes) {
        UNROLLED
        for (size_t p = 0; p < panels; p++)
            scale[p] = load_scales(reader, scales + p * panel_bytes);
        for (size_t end = MIN(group_end, reader->end); place < end;
             place += STEP_INPUTS, a += STEP_INPUTS, step += STEP_INPUTS * LANES * bits / 8) {
            UNROLLED_IN_FULL
            for (size_t i = 0; i < STEP_INPUTS; i++) {
                UNROLLED
                for (size_t p = 0; p < panels; p++) {
                    vec weights = vec_mul(widen_input(bits, reader, step + p * panel_bytes, i, &bytes[p]), scale[p]);
                    UNROLLED
                    for (size_t r = 0; r < rows; r++)
                        sums[r][p] = vec_fma(vec_splat(a[r * row_stride + i]), weights, sums[r][p]);
                }
            }
        }
    }
    UNROLLED
    for (size_t r = 0; r < rows; r++) {
        UNROLLED
        for (size_t p = 0; p < panels; p++)
            if (left > p * LANES)
                vec_store_partial(matmul->c + r * matmul->c_stride + column + p * LANES, left - p * LANES, sums[r][p]);
    }
}

/* Like multiply_in_cache, for inputs that are whole steps. */
INLINE void multiply_in_registers(const int bits, const size_t rows, const struct matmul *matmul, size_t first_panel,
                                  size_t first, size_t end)
{
    /* One row needs two panels to keep enough independent multiply-adds in flight. */
    const size_t panels = rows * MAX_TILE_PANELS * 3 <= ACCUMULATORS ? MAX_TILE_PANELS : 1;
    const struct reader reader = reader_of(matmul->b.quantized, first, end - first);
    const uint8_t *panel = (const uint8_t *)matmul->b.quantized->data + first_panel * reader.panel_bytes;
    for (size_t column = 0; column < matmul->columns; column += panels * LANES)
        tile(bits, rows, panels, &reader, matmul, matmul->a.data + first, panel + column / LANES * reader.panel_bytes,
             column);
}

typedef void kernel(const struct matmul *matmul, size_t first_panel, size_t first, size_t end);

#define KERNEL(bits, rows)                                                                                          \
    static void multiply_##bits##_##rows(const struct matmul *matmul, size_t first_panel, size_t first, size_t end) \
    {                                                                                                               \
        multiply_in_registers(bits, rows, matmul, first_panel, first, end);                                         \
    }
#define KERNEL_NAME(bits, rows) multiply_##bits##_##rows,
#define EACH_HEIGHT(X, bits) X(bits, 1) X(bits, 2) X(bits, 3) X(bits, 4) X(bits, 5) X(bits, 6)

EACH_HEIGHT(KERNEL, 4)
EACH_HEIGHT(KERNEL, 8)

static kernel *const kernels[][MAX_REGISTER_ROWS] = {{EACH_HEIGHT(KERNEL_NAME, 4)}, {EACH_HEIGHT(KERNEL_NAME, 8)}};

void quantized_multiply(const struct matmul *matmul, size_t first_panel)
{
    const struct quantization *quantization = &matmul->b.quantized->quantization;
    if (matmul->rows > MAX_REGISTER_ROWS) {
        multiply_in_cache(matmul, first_panel, 0, matmul->depth);
        return;
    }
    /* A rank's slice may start and end inside a step. */
    size_t offset = (size_t)quantization->offset, first = MIN(ROUND_UP(offset, STEP_INPUTS) - offset, matmul->depth);
    size_t end = first + (matmul->depth - first) / STEP_INPUTS * STEP_INPUTS;
    if (first > 0)
        multiply_in_cache(matmul, first_panel, 0, first);
    if (end > first)
        kernels[format_traits(quantization->format).bits == 8][matmul->rows - 1](matmul, first_panel, first, end);
    if (matmul->depth > end)
        multiply_in_cache(matmul, first_panel, end, matmul->depth);
}
