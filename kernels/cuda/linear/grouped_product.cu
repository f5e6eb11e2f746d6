/* The product with the experts' weights, and with a dense weight that cuBLAS does not serve.
 *
 * A block takes a tile of one expert's places, and some panels of columns. It gathers its rows on their way into shared
 * memory. Every sum is one chain of mma in order of depth, whatever the block's shape, and LoRA's expand goes on with
 * that chain. A tile may hold several adapters' places, so that an expert's weights are read once for all of them. */
#include "kernels/cuda/linear/panel.cuh"

namespace
{

constexpr int DEPTH = 64; /* of a stage; it is also the width of a panel */
constexpr int LANES_IN_ROW = DEPTH / CHUNK, ROWS_AT_ONCE = WARP / LANES_IN_ROW;
constexpr int BAND = 8; /* tiles that go across the columns together, so that the L2 cache serves both operands */

/* A block has SIDE x SIDE warps, each of which takes 16 TILES rows of a panel. */
template <int TILES_, int SIDE_, int STAGES_> struct shape {
    static constexpr int TILES = TILES_, SIDE = SIDE_, STAGES = STAGES_;
    static constexpr int WARPS = SIDE * SIDE, HEIGHT = 16 * TILES * SIDE;
    static constexpr int COPIED_ROWS = HEIGHT / WARPS, COPIED_STRIPS = 2 * SIDE / WARPS; /* by each warp */

    /* Weights lie as in global memory: a row for each column going forward, and for each depth going backward. */
    struct stage {
        bf16 in[HEIGHT][DEPTH], weights[SIDE][PANEL][DEPTH];
    } stages[STAGES];
};

typedef shape<4, 2, 3> tall_tiles;
typedef shape<1, 1, 4> short_tiles;
static_assert(tall_tiles::HEIGHT == TALL_TILE && short_tiles::HEIGHT == SHORT_TILE && DEPTH == PANEL);

/* Chunks change places within their rows, so that the eight that are read at once lie in different banks. */
INLINE int in_column(int row, int chunk)
{
    return (chunk ^ row % 8) * CHUNK;
}

template <bool BACKWARD> INLINE int weight_column(int row, int chunk)
{
    return (chunk ^ (BACKWARD ? row / 2 % 4 : row / 8)) * CHUNK;
}

/* What a lane copies into the stages, and how far it has got. Going backward, the depth runs through all the parts. */
template <class Shape> struct copier {
    int part, depth;
    int rows[Shape::COPIED_ROWS / ROWS_AT_ONCE]; /* of `in`, or -1 */
    const bf16 *weights[Shape::COPIED_STRIPS];   /* going forward: where each strip starts, */
    int columns[Shape::COPIED_STRIPS];           /* and how many columns are left from there */
};

template <class Shape> INLINE copier<Shape> start_copying(const projection &op, expert_tile tile, int first_panel)
{
    const int warp = threadIdx.x / WARP, first = warp * Shape::COPIED_ROWS + threadIdx.x % WARP / LANES_IN_ROW;
    copier<Shape> from = {};
    UNROLLED
    for (int i = 0; i < Shape::COPIED_ROWS / ROWS_AT_ONCE; i++) {
        int permuted_row = tile.first + first + i * ROWS_AT_ONCE;
        from.rows[i] = permuted_row < tile.end ? input_row(op, permuted_row) : -1;
    }
    UNROLLED
    for (int s = 0; s < Shape::COPIED_STRIPS; s++) {
        const int index = warp * Shape::COPIED_STRIPS + s;
        const strip own = find_strip(op, first_panel + index / 2, index % 2);
        const projection_part &part = op.parts[own.part];
        from.weights[s] = part.weight + tile.expert * part.expert_stride + own.first * packed_stride(op.inputs);
        from.columns[s] = own.left;
    }
    return from;
}

/* `in` is the lane's chunk of row 0, which has `left` items from there on. */
template <class Shape>
INLINE void copy_in(typename Shape::stage &to, const copier<Shape> &from, const projection &op, const bf16 *in,
                    int left)
{
    const int chunk = threadIdx.x % LANES_IN_ROW;
    const int first = threadIdx.x / WARP * Shape::COPIED_ROWS + threadIdx.x % WARP / LANES_IN_ROW;
    const unsigned stride = (unsigned)op.in.stride;
    auto copy_rows = [&](auto copy) {
        UNROLLED
        for (int i = 0; i < Shape::COPIED_ROWS / ROWS_AT_ONCE; i++) {
            const int row = first + i * ROWS_AT_ONCE;
            copy(&to.in[row][in_column(row, chunk)], in + (size_t)(unsigned)MAX(from.rows[i], 0) * stride,
                 from.rows[i] >= 0 ? left : 0);
        }
    };
    if (is_aligned(in) && stride % CHUNK == 0)
        copy_rows([](bf16 *chunk_to, const bf16 *items, int count) { cp_async(chunk_to, items, 2 * count); });
    else
        copy_rows([](bf16 *chunk_to, const bf16 *items, int count) { *(uint4 *)chunk_to = load_bits(items, count); });
}

/* Half of a panel's rows in a stage, from a corner of a packed matrix that has `rows` and `columns` from there on. */
template <bool BACKWARD>
INLINE void copy_weights(bf16 (&to)[PANEL][DEPTH], int side, const projection &op, const bf16 *corner, int rows,
                         int columns)
{
    const int chunk = threadIdx.x % LANES_IN_ROW, first = threadIdx.x % WARP / LANES_IN_ROW;
    const unsigned stride = (unsigned)packed_stride(op.inputs);
    const int last = chunk * CHUNK < columns ? rows - 1 : -1;
    const bf16 *from = last >= 0 ? corner + chunk * CHUNK : op.parts[0].weight;
    UNROLLED
    for (int i = 0; i < STRIP; i += ROWS_AT_ONCE) {
        const bool exists = first + i <= last;
        const int row = side * STRIP + first + i;
        cp_async(&to[row][weight_column<BACKWARD>(row, chunk)], from + (exists ? (first + i) * stride : 0),
                 exists ? 16 : 0);
    }
}

/* Starts to fill a stage, unless the depth is at its end. */
template <class Shape, bool BACKWARD>
INLINE void copy_stage(typename Shape::stage &to, copier<Shape> &from, const projection &op, int expert,
                       int first_panel)
{
    if (from.part == (BACKWARD ? op.part_count : 1))
        return;
    const projection_part &part = op.parts[BACKWARD ? from.part : 0];
    const int left = (BACKWARD ? part.outputs : op.inputs) - from.depth, skipped = threadIdx.x % LANES_IN_ROW * CHUNK;
    copy_in(to, from, op, (const bf16 *)op.in.data + part.column + from.depth + (skipped < left ? skipped : 0),
            MAX(MIN(left - skipped, CHUNK), 0));
    UNROLLED
    for (int s = 0; s < Shape::COPIED_STRIPS; s++) {
        const int index = threadIdx.x / WARP * Shape::COPIED_STRIPS + s, side = index % 2;
        const int column = (first_panel + index / 2) * PANEL;
        if (BACKWARD)
            copy_weights<true>(to.weights[index / 2], side, op,
                               part.weight + expert * part.expert_stride +
                                   (from.depth + side * STRIP) * packed_stride(op.inputs) + column,
                               left - side * STRIP, op.inputs - column);
        else
            copy_weights<false>(to.weights[index / 2], side, op, from.weights[s] + from.depth, from.columns[s], left);
    }
    from.part += left <= DEPTH;
    from.depth = left <= DEPTH ? 0 : from.depth + DEPTH;
}

/* The right operands of a panel's mma, for 16 depths. */
INLINE void load_right_forward(uint2 (&right)[CHUNK], const bf16 (&weights)[PANEL][DEPTH], int depth)
{
    const int lane = threadIdx.x % WARP, first = chunk_of(lane % 8) * CHUNK;
    const int column = weight_column<false>(first, depth / CHUNK + lane / 8 % 2);
    UNROLLED
    for (int i = 0; i < CHUNK; i += 2) {
        unsigned loaded[4];
        ldmatrix(loaded, &weights[first + i + lane / 16][column]);
        right[i] = {loaded[0], loaded[1]};
        right[i + 1] = {loaded[2], loaded[3]};
    }
}

INLINE void load_right_backward(uint2 (&right)[CHUNK], const bf16 (&weights)[PANEL][DEPTH], int depth)
{
    const int lane = threadIdx.x % WARP, first = lane % 4 * 2, column = weight_column<true>(first, chunk_of(lane / 4));
    uint4 rows[4];
    UNROLLED
    for (int j = 0; j < 4; j++)
        rows[j] = *(const uint4 *)&weights[depth + j / 2 * 8 + first + j % 2][column];
    UNROLLED
    for (int i = 0; i < CHUNK; i++)
        right[i] = right_fragment(rows, i);
}

template <class Shape, bool BACKWARD>
INLINE void multiply_stage(panel_sums<Shape::TILES> &sums, const typename Shape::stage &stage)
{
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int first = warp / Shape::SIDE * 16 * Shape::TILES + lane % 16;
    UNROLLED
    for (int depth = 0; depth < DEPTH; depth += 16) {
        unsigned left[Shape::TILES][4];
        uint2 right[CHUNK];
        if (BACKWARD)
            load_right_backward(right, stage.weights[warp % Shape::SIDE], depth);
        else
            load_right_forward(right, stage.weights[warp % Shape::SIDE], depth);
        UNROLLED
        for (int m = 0; m < Shape::TILES; m++)
            ldmatrix(left[m], &stage.in[first + 16 * m][in_column(lane, depth / CHUNK + lane / 16)]);
        UNROLLED
        for (int m = 0; m < Shape::TILES; m++) {
            UNROLLED
            for (int i = 0; i < CHUNK; i++)
                mma(sums[m][i], left[m], right[i].x, right[i].y);
        }
    }
}

struct extent {
    int tiles, panels, steps;
};

template <class Shape, bool BACKWARD>
__global__ void THREADS_IN_BLOCK(Shape::WARPS *WARP) grouped_product(const projection op, extent size)
{
    const int band = MIN(size.tiles, BAND), across = CEIL_DIV(size.panels, Shape::SIDE);
    const int index = blockIdx.x / band / across * band + blockIdx.x % band;
    const int first_panel = blockIdx.x / band % across * Shape::SIDE, warp = threadIdx.x / WARP;
    if (index >= size.tiles)
        return;
    const expert_tile tile = op.tiles
                                 ? op.tiles[index]
                                 : expert_tile{0, index * Shape::HEIGHT, MIN((index + 1) * Shape::HEIGHT, op.in.rows)};
    if (tile.first >= tile.end)
        return;
    const int panel = first_panel + warp % Shape::SIDE, first = tile.first + warp / Shape::SIDE * 16 * Shape::TILES;
    const expert_tile own = {tile.expert, first, MIN(first + 16 * Shape::TILES, tile.end)};
    const bool has_work = own.first < own.end && panel < size.panels;

    copier<Shape> from = start_copying<Shape>(op, tile, first_panel);
    panel_sums<Shape::TILES> sums = {};
    ROLLED
    for (int step = 1 - Shape::STAGES, filled = 0; step < size.steps; step++) {
        MAIN_LOOP
        cp_async_wait<Shape::STAGES - 2>();
        __syncthreads();
        copy_stage<Shape, BACKWARD>(shared<Shape>().stages[filled], from, op, tile.expert, first_panel);
        cp_async_commit();
        filled = filled + 1 == Shape::STAGES ? 0 : filled + 1; /* the next to be filled is the oldest */
        if (step >= 0 && has_work)
            multiply_stage<Shape, BACKWARD>(sums, shared<Shape>().stages[filled]);
    }
    if (!has_work)
        return;
    for_spans(op, own,
              [&](const lora_span &span, int start, int end) { add_span(sums, op, own, panel, span, start, end); });
    if (BACKWARD && op.accumulates)
        add_stored(sums, op, own, panel);
    store_panel(sums, op, own, panel);
}

size_t bytes_of(const projection &op, const struct routing *routing)
{
    size_t weights = all_outputs(op) * packed_stride(op.inputs) * sizeof(bf16) * usual_experts(routing);
    size_t factors = factor_bytes(op, !op.backward) * (op.gathers ? usual_experts(routing) : 1);
    size_t in = op.gathers ? tensor_bytes(op.in) + tensor_bytes(op.intermediate)
                           : placed_bytes(op.in, routing) + placed_bytes(op.intermediate, routing);
    return weights + factors + in + (op.stores_out + op.accumulates) * placed_bytes(op.out, routing) +
           placed_bytes(op.activation.hidden, routing);
}

template <class Shape> void launch_shape(struct device *device, const projection &op, const struct routing *routing)
{
    extent size = {routing ? routing_tiles(routing, Shape::HEIGHT) : CEIL_DIV(op.in.rows, Shape::HEIGHT),
                   panel_count(op), op.backward ? 0 : CEIL_DIV(op.inputs, DEPTH)};
    for (int part = 0; op.backward && part < op.part_count; part++)
        size.steps += CEIL_DIV(op.parts[part].outputs, DEPTH);
    size_t tiles = size.tiles > BAND ? ROUND_UP(size.tiles, BAND) : size.tiles;
    launch(device, op.backward ? grouped_product<Shape, true> : grouped_product<Shape, false>,
           {tiles * CEIL_DIV(size.panels, Shape::SIDE), Shape::WARPS * WARP, sizeof(Shape)}, bytes_of(op, routing), op,
           size);
}

} // namespace

void launch_product(struct device *device, const projection &op, const struct routing *routing)
{
    if ((routing ? expert_tile_height(routing) : tile_height(op.in.rows, 1)) == TALL_TILE)
        launch_shape<tall_tiles>(device, op, routing);
    else
        launch_shape<short_tiles>(device, op, routing);
}
