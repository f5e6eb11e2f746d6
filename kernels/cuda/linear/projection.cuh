/* One direction of a `struct linear` as the kernels see it, and how they find their shares of it.
 *
 *     forward:   out = in W' + (scale in a') b        backward:   out = in W + (scale in b') a
 *
 * The product in parentheses is LoRA's shrink, which gives `intermediate`, and the one after it is LoRA's expand. Going
 * forward the parts lie side by side in `out`, and going backward in `in`. Without a routing, a place is the same as a
 * row. */
#pragma once

#include "kernels/cuda/kernel.cuh"

struct projection_part {
    const bf16 *weight;
    size_t expert_stride; /* items */
    const float *bias;
    int lora;
    int column, outputs; /* where it lies among all the parts' outputs */
};

struct projection {
    projection_part parts[LINEAR_MOST_PARTS];
    int part_count, inputs;
    bool backward;
    struct lora_spans spans; /* none if no part is ever trained */
    struct tensor in, intermediate, out;
    struct swiglu activation;
    bool stores_out, accumulates;

    /* NULL without a routing. With one, `out` has a row for each place, and so have `in` and `intermediate` unless it
     * gathers.
     */
    const int *sources;
    const expert_tile *tiles;
    bool gathers;
};

/* The launches. A routing may be NULL. */
void launch_shrink(struct device *device, const projection &op, const struct routing *routing);
void launch_expand(struct device *device, const projection &op);
void launch_product(struct device *device, const projection &op, const struct routing *routing);
void launch_gradients(struct device *device, const projection &forward, const projection &backward,
                      const struct routing *routing, struct tensor summed_intermediate);

/* Adds up each row's places, best expert first. `grouped` is a whole tensor. */
void launch_combine(struct device *device, const struct routing *routing, struct tensor grouped, bool accumulates,
                    struct tensor out);

void install_routing(struct device *device);
void install_swiglu(struct device *device);

/* Tall tiles make the most of the tensor cores. With few places for each expert, the time goes in reading weights, and
 * short tiles give more blocks to read them with. */
constexpr int SHORT_TILE = SHORTEST_EXPERT_TILE, TALL_TILE = 128;

static inline int tile_height(int permuted_rows, int experts)
{
    return permuted_rows / experts > 48 ? TALL_TILE : SHORT_TILE;
}

/* How many places there are on average. Only the device knows how many there are in this batch. */
static inline int usual_places(const struct routing *routing)
{
    return (int)CEIL_DIV((int64_t)routing->batch->rows * routing->top_k * routing->count, routing->experts);
}

static inline int expert_tile_height(const struct routing *routing)
{
    return tile_height(usual_places(routing), routing->count);
}

/* For counting bytes. */

static inline size_t usual_experts(const struct routing *routing)
{
    return routing ? (size_t)MIN(routing->count, usual_places(routing)) : 1;
}

static inline size_t placed_bytes(struct tensor tensor, const struct routing *routing)
{
    return tensor_bytes(routing ? tensor_rows(tensor, 0, usual_places(routing)) : tensor);
}

static inline size_t all_outputs(const projection &op)
{
    return (size_t)op.parts[op.part_count - 1].column + (size_t)op.parts[op.part_count - 1].outputs;
}

/* Of every span's A or B factors, for one expert. */
static inline size_t factor_bytes(const projection &op, bool is_b)
{
    size_t width = is_b ? all_outputs(op) : (size_t)op.part_count * (size_t)op.inputs;
    return (size_t)op.spans.count * (size_t)op.spans.rank * width * sizeof(bf16);
}

/* Returns the first index in [first, end) that `is_past`, as all the later ones are, or else `end`. */
template <class Test> INLINE int search(int first, int end, Test is_past)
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

/* The edges of the spans cut the rows into 2 * count + 1 ranges. Range i owns the tiles from its first row / height + i
 * on, so that a tile can be found without a table. Some tiles are empty. */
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
    auto edge = [&](int range) {
        if (range == 0 || range == ranges)
            return range == 0 ? 0 : op.in.rows;
        const lora_span &span = op.spans.each[(range - 1) / 2];
        return span.first_row + (range % 2 ? 0 : span.rows);
    };
    int range = search(1, ranges, [&](int i) { return edge(i) / height + i > index; }) - 1;
    int start = edge(range), end = edge(range + 1), first = start + (index - start / height - range) * height;
    return {{0, first, MIN(first + height, end)}, range % 2 ? &op.spans.each[range / 2] : NULL};
}

/* Returns the first place in [first, end) whose row is this one or a later one, or else `end`. */
INLINE int find_place(const int *sources, int first, int end, int row)
{
    if (!sources)
        return MAX(first, MIN(row, end));
    if (first == end || sources[end - 1] < row)
        return end;
    return sources[first] >= row ? first
                                 : search(first, end, [&](int permuted_row) { return sources[permuted_row] >= row; });
}

/* Calls visit(span, first, end) for each span that has some of the tile's places. */
template <class Visit> INLINE void for_spans(const projection &op, expert_tile tile, Visit visit)
{
    for (int first = tile.first, end; first < tile.end; first = end) {
        const lora_span *spans = op.spans.each;
        int row = op.sources ? op.sources[first] : first;
        int next = search(0, op.spans.count, [&](int i) { return spans[i].first_row + spans[i].rows > row; });
        if (next == op.spans.count)
            return;
        lora_span span = spans[next];
        bool covers = span.first_row <= row;
        end = find_place(op.sources, first, tile.end, span.first_row + (covers ? span.rows : 0));
        if (covers)
            visit(span, first, end);
    }
}

/* Its values are NULL if the span's adapter leaves the part alone. */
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

/* The row of `in` and `intermediate` for a place. */
INLINE int input_row(const projection &op, int permuted_row)
{
    return op.gathers ? op.sources[permuted_row] : permuted_row;
}
