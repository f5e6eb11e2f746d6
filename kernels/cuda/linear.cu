/* Projections: a frozen matrix, and LoRA factors for spans of rows. The backward pass is the forward one with the
 * matrix transposed and the factors exchanged, and then the factors' gradients. */
#include "kernels/cuda/product.cuh"

constexpr int SLICE_DEPTH = 512;

struct direction {
    const struct linear *op;
    bool backward;
    const float *in;
    float *low, *out;
    bool accumulates;

    int depth() const
    {
        return backward ? op->weight->outputs : op->weight->inputs;
    }
    int width() const
    {
        return backward ? op->weight->inputs : op->weight->outputs;
    }
};

static product *notes_of(struct device *device)
{
    return (product *)cuda_of(device)->notes;
}

/* low = scale in factor'. With so few columns, one sum over the whole depth would leave most of the GPU idle. */
static void narrow(struct device *device, const direction &d)
{
    const struct linear *op = d.op;
    int slices = MIN(CEIL_DIV(d.depth(), SLICE_DEPTH), MOST_SLICES);
    size_t count = (size_t)(op->routing ? routing_places(op->routing) : op->rows) * op->low_stride;
    float *low = d.low, *parts = slices > 1 ? (float *)cuda_of(device)->slices.memory : low;
    for (int i = 0; i < op->span_count; i++) {
        const struct lora_span &span = op->spans[i];
        const struct factor &factor = d.backward ? span.b : span.a;
        notes_of(device)[i] = {{d.in, (size_t)d.depth(), 1},
                               {factor.values, factor.stride, 1, factor.expert_stride},
                               parts,
                               (size_t)op->low_stride,
                               0,
                               span.first_row,
                               span.rows,
                               span.rank,
                               d.depth(),
                               span.scale};
    }
    products_run(device, {.each = notes_of(device), .count = op->span_count, .slices = slices, .slice_stride = count},
                 op->routing);
    for_each(device, slices > 1 && op->span_count > 0 ? count : 0, [=] __device__(size_t i) {
        float sum = 0;
        for (int slice = 0; slice < slices; slice++)
            sum += parts[slice * count + i];
        low[i] = sum;
    });
}

/* low factor, for rows [first, end), counted from `first`. Those between the spans get a product of no depth. */
static int list_widenings(struct device *device, const direction &d, int first, int end)
{
    const struct linear *op = d.op;
    int count = 0;
    const struct lora_span *span = op->spans, *last = span + op->span_count;
    for (int row = first, next; row < end; row = next) {
        while (span < last && span->first_row + span->rows <= row)
            span++;
        bool inside = span < last && span->first_row <= row;
        next = MIN(inside ? span->first_row + span->rows : span < last ? span->first_row : end, end);
        product p = {.c = d.out + (size_t)first * d.width(),
                     .c_stride = (size_t)d.width(),
                     .first_row = row - first,
                     .rows = next - row,
                     .columns = d.width(),
                     .scale = 1};
        if (inside) {
            const struct factor &factor = d.backward ? span->a : span->b;
            p.a = {d.low + (size_t)first * op->low_stride, (size_t)op->low_stride, 1};
            p.b = {factor.values, 1, factor.stride, factor.expert_stride};
            p.extent = span->rank;
        }
        notes_of(device)[count++] = p;
    }
    return count;
}

/* As many tiles at a time as there is room for: rounded for cuBLAS, multiplied, and finished by the LoRA product. */
static void project_dense(struct device *device, const direction &d)
{
    struct cuda *cuda = cuda_of(device);
    size_t depth = d.depth(), padded_depth = ROUND_UP(depth, PADDING), padded_width = ROUND_UP(d.width(), PADDING);
    size_t room = cuda->operands.size / (ROW_TILE * (padded_depth * sizeof(bf16) + padded_width * sizeof(float)));
    for (int first = 0, end; first < d.op->rows; first = end) {
        size_t tiles = MIN(room, (size_t)CEIL_DIV(d.op->rows - first, ROW_TILE));
        end = MIN(first + (int)tiles * ROW_TILE, d.op->rows);
        size_t rows = end - first;
        const float *in = d.in + first * depth;
        bf16 *rounded = (bf16 *)cuda->operands.memory;
        float *base = (float *)(rounded + tiles * ROW_TILE * padded_depth);
        for_each(device, tiles * ROW_TILE * padded_depth, [=] __device__(size_t i) {
            size_t row = i / padded_depth, k = i % padded_depth;
            rounded[i] = bf16(row < rows && k < depth ? in[row * depth + k] : 0.0F);
        });
        blas_multiply(cuda, d.op->weight, d.backward, rounded, (int)tiles, base);
        products_run(device,
                     {.each = notes_of(device),
                      .count = list_widenings(device, d, first, end),
                      .accumulates = d.accumulates,
                      .base = base,
                      .bias = d.backward ? NULL : d.op->bias,
                      .base_stride = padded_width},
                     NULL);
    }
}

static void project_experts(struct device *device, const direction &d)
{
    const struct linear *op = d.op;
    size_t pitch = ROUND_UP(op->weight->inputs, PADDING);
    operand weights = {op->weight->data, d.backward ? 1 : pitch, d.backward ? pitch : 1,
                       op->weight->expert_stride / sizeof(bf16)};
    product frozen = {
        {d.in, (size_t)d.depth(), 1}, weights, d.out, (size_t)d.width(), 0, 0, op->rows, d.width(), d.depth(), 1};
    products_run(device, {.each = &frozen, .count = 1, .b_is_bf16 = true, .accumulates = d.accumulates}, op->routing);
    if (op->span_count > 0)
        products_run(device,
                     {.each = notes_of(device), .count = list_widenings(device, d, 0, op->rows), .accumulates = true},
                     op->routing);
}

static void project(struct device *device, const direction &d)
{
    narrow(device, d);
    if (d.out)
        (d.op->routing ? project_experts : project_dense)(device, d);
}

/* The gradient of b, or of a, += low' wide. */
static void add_gradients(struct device *device, const struct linear *op, bool of_b, const float *low,
                          const float *wide)
{
    int width = of_b ? op->weight->outputs : op->weight->inputs;
    for (int i = 0; i < op->span_count; i++) {
        const struct lora_span &span = op->spans[i];
        const struct factor &factor = of_b ? span.b : span.a;
        notes_of(device)[i] = {{low, 1, (size_t)op->low_stride},
                               {wide, 1, (size_t)width},
                               factor.gradient,
                               factor.stride,
                               factor.expert_stride,
                               span.first_row,
                               span.rows,
                               width,
                               span.rank,
                               1};
    }
    products_run(device,
                 {.each = notes_of(device), .count = op->span_count, .sums_over_rows = true, .accumulates = true},
                 op->routing);
}

static void linear_forward(struct device *device, const struct linear *op, float *y)
{
    project(device, {op, false, op->x, op->low, y, false});
}

static void linear_backward(struct device *device, const struct linear *op, const float *dy, float *dlow, float *dx,
                            bool accumulate)
{
    project(device, {op, true, dy, dlow, dx, accumulate});
    add_gradients(device, op, true, op->low, dy);
    add_gradients(device, op, false, dlow, op->x);
}

static void embed(struct device *device, const struct matrix *table, const int32_t *tokens, int rows, int first,
                  float *out)
{
    const int32_t *listed = describe(device, tokens, rows);
    const bf16 *data = (const bf16 *)table->data;
    size_t width = table->inputs, pitch = ROUND_UP(width, PADDING);
    int count = table->outputs;
    for_each(device, rows * width, [=] __device__(size_t i) {
        int row = listed[i / width] - first;
        out[i] = row >= 0 && row < count ? float(data[row * pitch + i % width]) : 0;
    });
}

void cuda_install_linear(struct device *device)
{
    device->embed = embed;
    device->linear = linear_forward;
    device->linear_backward = linear_backward;
}
