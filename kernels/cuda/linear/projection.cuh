/* The forward or backward half of a `struct linear` as the kernels see it, and the index arithmetic by which they find
 * their tiles.
 *
 *     forward:   out = in W' + (scale in a') b        backward:   out = in W + (scale in b') a
 *
 * The matmul in parentheses is the LoRA shrink, which gives `intermediate`, and the one after it is the LoRA expand, as
 * in Punica. The parts (such as q, k and v) lie side by side in `out` in the forward pass, and in `in` in the backward
 * pass. Without a routing, a permuted row is simply a row of the batch. In this folder, "rank" always means the LoRA
 * rank. */
#pragma once

#include "kernels/cuda/kernel.cuh"

struct projection_part {
    const bf16 *weight;
    size_t expert_stride; /* in elements */
    const float *bias;
    int lora;
    int column, outputs; /* the part's first column among all parts' outputs, and its width */
    strip_layout layout; /* if the format is not plain, `weight` has this layout */
};

struct projection {
    projection_part parts[LINEAR_MAX_PARTS];
    int part_count, inputs;
    size_t weight_bytes; /* of all the parts, for one expert */
    bool backward;
    struct lora_spans spans; /* empty if no part is ever trained */
    struct tensor in, intermediate, out;
    struct activation activation;
    struct glu glu; /* of the activation */
    bool stores_out, accumulates;

    /* `sources` and `tiles` come from the routing, and are NULL without one. With a routing, `out` has the permuted
     * rows. So have `in` and `intermediate`, unless `gathers` is set: then they have the batch's rows, which the
     * kernels gather. */
    const int *sources;
    const expert_tile *tiles;
    bool gathers;
    const float *bias_scales; /* for each permuted row; all ones if NULL */
};

/* These functions launch the kernels of shrink.cu, expand.cu, grouped_gemm.cu and lora_gradients.cu. `routing` is NULL
 * for a dense projection. */
void launch_lora_shrink(struct device *device, const projection &op, const struct routing *routing);
void launch_lora_expand(struct device *device, const projection &op);
void launch_grouped_gemm(struct device *device, const projection &op, const struct routing *routing);
void launch_lora_gradients(struct device *device, const projection &forward, const projection &backward,
                           const struct routing *routing, struct tensor summed_intermediate);

/* These two functions are in quantized_gemm.cu. launch_grouped_gemm calls the first if a part is quantized. The second
 * writes a quantized matrix to `to` in the layout of a plain one. */
void launch_quantized_gemm(struct device *device, const projection &op, const struct routing *routing);
void launch_widen(struct device *device, const struct matrix &matrix, bf16 *to);

static inline int quantized_parts(const projection &op)
{
    int count = 0;
    for (int part = 0; part < op.part_count; part++)
        count += op.parts[part].layout.quantization.format != FORMAT_PLAIN;
    return count;
}

/* Sets each row of `out` to the sum of its permuted rows in `permuted`, best expert first, or adds that sum if
 * `accumulates`. `permuted` must be a whole tensor, not a view of some columns. */
void launch_combine(struct device *device, const struct routing *routing, struct tensor permuted, bool accumulates,
                    struct tensor out);

void routing_install(struct device *device);
void activation_install(struct device *device);

/* Adds the op's bias to the product in y, and writes the ungated GELU of that to `hidden`. */
void launch_gelu(struct device *device, const struct linear *op);

/* Tall tiles make the best use of the tensor cores. With few rows per expert, the time goes into reading weights, and
 * short tiles give more blocks to read them. */
constexpr int SHORT_TILE = MIN_EXPERT_TILE_ROWS, TALL_TILE = 128;

static inline int tile_height(int permuted_rows, int experts)
{
    return permuted_rows / experts > 48 ? TALL_TILE : SHORT_TILE;
}

/* Returns the number of permuted rows under uniform routing. Only the device knows the actual number for this batch. */
static inline int expected_permuted_rows(const struct routing *routing)
{
    return (int)CEIL_DIV((int64_t)routing->batch->rows * routing->top_k * routing->count, routing->experts);
}

static inline int expert_tile_height(const struct routing *routing)
{
    return tile_height(expected_permuted_rows(routing), routing->count);
}

/* The next four functions help to estimate a kernel's memory traffic: the `bytes` argument of `launch` in kernel.cuh.
 */

static inline size_t expected_experts(const struct routing *routing)
{
    return routing ? (size_t)MIN(routing->count, expected_permuted_rows(routing)) : 1;
}

static inline size_t permuted_bytes(struct tensor tensor, const struct routing *routing)
{
    return tensor_bytes(routing ? tensor_rows(tensor, 0, expected_permuted_rows(routing)) : tensor);
}

static inline size_t total_outputs(const projection &op)
{
    return (size_t)op.parts[op.part_count - 1].column + (size_t)op.parts[op.part_count - 1].outputs;
}

/* Returns the size of all spans' A or B factors, for one expert. */
static inline size_t factor_bytes(const projection &op, bool is_b)
{
    size_t width = is_b ? total_outputs(op) : (size_t)op.part_count * (size_t)op.inputs;
    return (size_t)op.spans.count * (size_t)op.spans.rank * width * sizeof(bf16);
}

/* Returns the first index in [first, end) for which `is_past` holds, or else `end`. `is_past` must be monotonic. */
template <class Test> INLINE int binary_search(int first, int end, Test is_past)
{
    while (first < end) {
        int middle = (first + end) / 2;
        if (is_past(middle))
            end = middle;
        else
            first = middle + 1;
    }
    return first;
}

/* The spans and the gaps around them cut the rows into 2 * count + 1 ranges, and no tile crosses a range's boundary.
 * Range i owns the tiles from (its first row / height + i) on, so that a tile can be found without a table. Some tiles
 * are empty. */
static inline size_t span_tile_count(const projection &op, int height)
{
    return (size_t)(op.in.rows / height) + 2 * (size_t)op.spans.count + 1;
}

struct span_tile : expert_tile {
    const lora_span *span; /* NULL between spans */
};

INLINE span_tile find_span_tile(const projection &op, int index, int height)
{
    int ranges = 2 * op.spans.count + 1;
    auto boundary = [&](int range) {
        if (range == 0 || range == ranges)
            return range == 0 ? 0 : op.in.rows;
        const lora_span &span = op.spans.each[(range - 1) / 2];
        return span.first_row + (range % 2 ? 0 : span.rows);
    };
    int range = binary_search(1, ranges, [&](int i) { return boundary(i) / height + i > index; }) - 1;
    int start = boundary(range), end = boundary(range + 1), first = start + (index - start / height - range) * height;
    return {{0, first, MIN(first + height, end)}, range % 2 ? &op.spans.each[range / 2] : NULL};
}

/* Returns the first permuted row in [first, end) whose source row is at least `row`, or else `end`. */
INLINE int find_permuted_row(const int *sources, int first, int end, int row)
{
    if (!sources)
        return MAX(first, MIN(row, end));
    if (first == end || sources[end - 1] < row)
        return end;
    return sources[first] >= row
               ? first
               : binary_search(first, end, [&](int permuted_row) { return sources[permuted_row] >= row; });
}

/* Calls visit(span, first, end) for each span that covers some of the tile's permuted rows, with the range it
 * covers. */
template <class Visit> INLINE void for_each_span(const projection &op, expert_tile tile, Visit visit)
{
    for (int first = tile.first, end; first < tile.end; first = end) {
        const lora_span *spans = op.spans.each;
        int row = op.sources ? op.sources[first] : first;
        int next = binary_search(0, op.spans.count, [&](int i) { return spans[i].first_row + spans[i].rows > row; });
        if (next == op.spans.count)
            return;
        lora_span span = spans[next];
        bool covers = span.first_row <= row;
        end = find_permuted_row(op.sources, first, tile.end, span.first_row + (covers ? span.rows : 0));
        if (covers)
            visit(span, first, end);
    }
}

/* Returns a span's A or B factor for one part and expert. Its `values` are NULL if the adapter does not train that
 * part. */
INLINE struct factor find_factor(const projection &op, const lora_span &span, int part, bool is_b, int expert)
{
    int entry = op.parts[part].lora;
    if (entry < 0)
        return {};
    struct factor found = *(is_b ? &span.loras[entry].b : &span.loras[entry].a);
    size_t offset = (size_t)expert * found.expert_stride;
    return {found.values ? (const bf16 *)found.values + offset : NULL, found.gradient ? found.gradient + offset : NULL,
            found.stride};
}

/* Returns the row of `in` and `intermediate` that a permuted row reads. */
INLINE int input_row(const projection &op, int permuted_row)
{
    return op.gathers ? op.sources[permuted_row] : permuted_row;
}
