/* Packs weights into the CPU's layout, and generates random weights (kernels/random_matrix.h) directly in it. */
#include "kernels/cpu/weights.h"

/* The size is rounded up, so that a matrix that directly follows another is aligned too. */
size_t cpu_packed_size(const struct matrix *shape)
{
    return ROUND_UP(CEIL_DIV((size_t)shape->outputs, LANES) * panel_bytes(shape), 256);
}

static void pack_plain(const struct matrix *shape, const struct matrix_source *source, size_t output, uint8_t *panel)
{
    size_t size = dtype_size(shape->dtype), inputs = (size_t)shape->inputs;
    uint8_t *to = panel + output % LANES * size;
    if (source->format != FORMAT_PLAIN) {
        for (size_t i = 0; i < inputs; i++)
            ((float *)to)[i * LANES] = source_element(source, output, i);
        return;
    }
    struct region start = region_at(source->region, (uint32_t)output, 0);
    const uint8_t *from = source->data + start.row * source->row_bytes + start.column * size;
    size_t stride = start.transposed ? source->row_bytes : size;
    for (size_t i = 0; i < inputs; i++) {
        if (size == 2)
            memcpy(to + i * LANES * 2, from + i * stride, 2);
        else
            memcpy(to + i * LANES * 4, from + i * stride, 4);
    }
}

/* Where the codes and scales of one output of a quantized matrix come from: `source`, or else `random`. */
struct origin {
    const struct matrix_source *source;
    const struct random_matrix *random;
};

/* Returns an output's codes for the places [first, end) of one step, each in its own byte, and zeros for the others. */
static uint64_t codes_of(const struct quantization *quantization, struct origin origin, size_t output, size_t first,
                         size_t end)
{
    size_t offset = (size_t)quantization->offset;
    uint64_t codes = 0;
    if (origin.source && end - first == STEP_INPUTS) {
        const uint8_t *row = source_output(origin.source, output);
        size_t column = origin.source->region.column + first - offset;
        if (format_traits(quantization->format).bits == 8) {
            memcpy(&codes, row + column, STEP_INPUTS);
            return codes;
        }
        memcpy(&codes, row + column / 2, STEP_INPUTS / 2);
        codes = (codes | codes << 16) & 0x0000ffff0000ffff;
        codes = (codes | codes << 8) & 0x00ff00ff00ff00ff;
        return (codes | codes << 4) & 0x0f0f0f0f0f0f0f0f;
    }
    for (uint32_t input = (uint32_t)(first - offset); input < end - offset; input++) {
        uint64_t code = origin.source
                            ? source_code(origin.source, output, input)
                            : random_matrix_code(origin.random, quantization->format, (uint32_t)output, input);
        codes |= code << (offset + input) % STEP_INPUTS * 8;
    }
    return codes;
}

static void put_codes(enum format format, uint64_t codes, uint32_t *word)
{
    uint32_t low = (uint32_t)codes, high = (uint32_t)(codes >> 32);
    if (format_traits(format).bits == 8) {
        word[0] = low;
        word[LANES] = high;
    } else {
        word[0] = low | high << 4;
    }
}

static void put_quantized(const struct matrix *shape, struct origin origin, size_t output, uint8_t *panel)
{
    const struct quantization *quantization = &shape->quantization;
    size_t place = (size_t)quantization->offset, end = place + (size_t)shape->inputs;
    size_t size = scale_size(quantization->scale_type);
    const uint8_t *scales = origin.source ? source_scale(origin.source, output, 0) : NULL;
    for (int group = 0; place < end; group++) {
        uint32_t random =
            origin.source ? 0 : random_matrix_scale(origin.random, *quantization, (uint32_t)output, group);
        memcpy(panel + output % LANES * size, scales ? scales + (size_t)group * size : (const uint8_t *)&random, size);
        panel += LANES * size;
        for (size_t last = MIN((size_t)(group + 1) * (size_t)quantization->group, end); place < last;) {
            size_t next = MIN(ROUND_UP(place + 1, STEP_INPUTS), end);
            put_codes(quantization->format, codes_of(quantization, origin, output, place, next),
                      (uint32_t *)panel + output % LANES);
            panel += panel_step_bytes(quantization->format);
            place = next;
        }
    }
}

void cpu_pack(const struct matrix *shape, const struct matrix_source *source, void *host)
{
    memset(host, 0, cpu_packed_size(shape));
    for (size_t output = 0; output < (size_t)shape->outputs; output++) {
        uint8_t *panel = (uint8_t *)host + output / LANES * panel_bytes(shape);
        if (shape->quantization.format == FORMAT_PLAIN)
            pack_plain(shape, source, output, panel);
        else
            put_quantized(shape, (struct origin){source}, output, panel);
    }
}

struct randomize_args {
    const struct matrix *packed;
    const struct random_matrix *random;
};

static void fill_panels(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct randomize_args *args = argument;
    const struct matrix *packed = args->packed;
    for (size_t output = begin * LANES; output < MIN(end * LANES, (size_t)packed->outputs); output++) {
        uint8_t *panel = (uint8_t *)packed->data + output / LANES * panel_bytes(packed);
        if (packed->quantization.format != FORMAT_PLAIN) {
            put_quantized(packed, (struct origin){.random = args->random}, output, panel);
            continue;
        }
        uint16_t *to = (uint16_t *)panel + output % LANES;
        for (uint32_t input = 0; input < (uint32_t)packed->inputs; input++)
            to[(size_t)input * LANES] = random_matrix_element(args->random, (uint32_t)output, input);
    }
}

void cpu_randomize(struct device *device, const struct matrix *packed, const struct random_matrix *random)
{
    size_t panels = CEIL_DIV((size_t)packed->outputs, LANES);
    thread_pool_run(cpu_of(device)->thread_pool, panels, 1, fill_panels, &(struct randomize_args){packed, random});
}
