/* The grouped GEMM for experts' weights. It also serves a dense weight for which cuBLAS has no batch-invariant
 * algorithm.
 *
 * A block takes a tile of one expert's permuted rows, and one or two panels of columns. Each warp takes a warp tile:
 * see warp_tile.cuh. Operands go through a multistage cp.async pipeline, which also gathers the rows. Every sum is one
 * chain of mma in order of K, whatever the tile size, and the LoRA expand continues that chain. A tile may hold rows of
 * several adapters, so that an expert's weights are read once for all of them. */
#include "kernels/cuda/linear/warp_tile.cuh"

namespace
{

constexpr int BLOCK_K = 64; /* the K of one stage; it equals the width of a panel */
constexpr int LANES_PER_ROW = BLOCK_K / VEC, ROWS_PER_COPY = WARP / LANES_PER_ROW;
constexpr int GROUP_M = 8; /* row tiles that sweep the columns together, so that the L2 cache serves both operands */

/* The tile sizes, and the shared memory. A block has WARPS_PER_SIDE x WARPS_PER_SIDE warps, each of which takes
 * 16 * M_TILES rows of a panel. */
template <int M_TILES_, int WARPS_PER_SIDE_, int STAGES_> struct gemm_config {
    static constexpr int M_TILES = M_TILES_, WARPS_PER_SIDE = WARPS_PER_SIDE_, STAGES = STAGES_;
    static constexpr int WARPS = WARPS_PER_SIDE * WARPS_PER_SIDE, BLOCK_M = 16 * M_TILES * WARPS_PER_SIDE;
    static constexpr int COPIED_ROWS = BLOCK_M / WARPS, COPIED_STRIPS = 2 * WARPS_PER_SIDE / WARPS; /* per warp */

    /* Weights keep their global layout: a row for each output column in the forward pass, and for each K index in the
     * backward pass. */
    struct stage {
        bf16 in[BLOCK_M][BLOCK_K], weights[WARPS_PER_SIDE][PANEL][BLOCK_K];
    } stages[STAGES];
};

typedef gemm_config<4, 2, 3> tall_tiles;
typedef gemm_config<1, 1, 4> short_tiles;
static_assert(tall_tiles::BLOCK_M == TALL_TILE && short_tiles::BLOCK_M == SHORT_TILE && BLOCK_K == PANEL);

/* These swizzles permute the vectors within each row of a stage, so that the eight that are read at once lie in
 * different banks. */
INLINE int swizzle_in(int row, int vector)
{
    return (vector ^ row % 8) * VEC;
}

template <bool BACKWARD> INLINE int swizzle_weight(int row, int vector)
{
    return (vector ^ (BACKWARD ? row / 2 % 4 : row / 8)) * VEC;
}

/* What a lane copies into the stages, and how far along K it has got. In the backward pass, K runs through all the
 * parts. */
template <class Config> struct loader {
    int part, k;
    int rows[Config::COPIED_ROWS / ROWS_PER_COPY]; /* rows of `in`, or -1 past the tile's end */
    const bf16 *weights[Config::COPIED_STRIPS];    /* forward only: where each strip's weights start */
    int columns[Config::COPIED_STRIPS];            /* forward only: columns remaining from that start */
};

template <class Config> INLINE loader<Config> make_loader(const projection &op, expert_tile tile, int first_panel)
{
    const int warp = threadIdx.x / WARP, first = warp * Config::COPIED_ROWS + threadIdx.x % WARP / LANES_PER_ROW;
    loader<Config> state = {};
    UNROLLED
    for (int i = 0; i < Config::COPIED_ROWS / ROWS_PER_COPY; i++) {
        int permuted_row = tile.first + first + i * ROWS_PER_COPY;
        state.rows[i] = permuted_row < tile.end ? input_row(op, permuted_row) : -1;
    }
    UNROLLED
    for (int s = 0; s < Config::COPIED_STRIPS; s++) {
        const int index = warp * Config::COPIED_STRIPS + s;
        const strip columns = find_strip(op, first_panel + index / 2, index % 2);
        const projection_part &part = op.parts[columns.part];
        state.weights[s] = part.weight + tile.expert * part.expert_stride + columns.first * packed_stride(op.inputs);
        state.columns[s] = columns.remaining;
    }
    return state;
}

/* Starts to copy the lane's share of the input rows. `in` points to the lane's vector in row 0, of which `remaining`
 * elements exist. */
template <class Config>
INLINE void copy_in(typename Config::stage &to, const loader<Config> &state, const projection &op, const bf16 *in,
                    int remaining)
{
    const int vector = threadIdx.x % LANES_PER_ROW;
    const int first = threadIdx.x / WARP * Config::COPIED_ROWS + threadIdx.x % WARP / LANES_PER_ROW;
    const unsigned stride = (unsigned)op.in.stride;
    auto copy_rows = [&](auto copy) {
        UNROLLED
        for (int i = 0; i < Config::COPIED_ROWS / ROWS_PER_COPY; i++) {
            const int row = first + i * ROWS_PER_COPY;
            copy(&to.in[row][swizzle_in(row, vector)], in + (size_t)(unsigned)MAX(state.rows[i], 0) * stride,
                 state.rows[i] >= 0 ? remaining : 0);
        }
    };
    if (is_aligned(in) && stride % VEC == 0)
        copy_rows([](bf16 *destination, const bf16 *source, int count) { cp_async(destination, source, 2 * count); });
    else
        copy_rows([](bf16 *destination, const bf16 *source, int count) {
            *(uint4 *)destination = load_packed(source, count);
        });
}

/* Starts to copy STRIP rows of weights into one half of a panel's buffer. The packed matrix has `rows` and `columns`
 * from `origin` on. */
template <bool BACKWARD>
INLINE void copy_weights(bf16 (&to)[PANEL][BLOCK_K], int side, const projection &op, const bf16 *origin, int rows,
                         int columns)
{
    const int vector = threadIdx.x % LANES_PER_ROW, first = threadIdx.x % WARP / LANES_PER_ROW;
    const unsigned stride = (unsigned)packed_stride(op.inputs);
    const int last = vector * VEC < columns ? rows - 1 : -1;
    const bf16 *from = last >= 0 ? origin + vector * VEC : op.parts[0].weight;
    UNROLLED
    for (int i = 0; i < STRIP; i += ROWS_PER_COPY) {
        const bool exists = first + i <= last;
        const int row = side * STRIP + first + i;
        cp_async(&to[row][swizzle_weight<BACKWARD>(row, vector)], from + (exists ? (first + i) * stride : 0),
                 exists ? 16 : 0);
    }
}

/* Starts to fill a stage and advances the loader, unless all of K has been loaded. */
template <class Config, bool BACKWARD>
INLINE void copy_stage(typename Config::stage &to, loader<Config> &state, const projection &op, int expert,
                       int first_panel)
{
    if (state.part == (BACKWARD ? op.part_count : 1))
        return;
    const projection_part &part = op.parts[BACKWARD ? state.part : 0];
    const int remaining = (BACKWARD ? part.outputs : op.inputs) - state.k,
              lane_offset = threadIdx.x % LANES_PER_ROW * VEC;
    copy_in(to, state, op,
            (const bf16 *)op.in.data + part.column + state.k + (lane_offset < remaining ? lane_offset : 0),
            MAX(MIN(remaining - lane_offset, VEC), 0));
    UNROLLED
    for (int s = 0; s < Config::COPIED_STRIPS; s++) {
        const int index = threadIdx.x / WARP * Config::COPIED_STRIPS + s, side = index % 2;
        const int column = (first_panel + index / 2) * PANEL;
        if (BACKWARD)
            copy_weights<true>(to.weights[index / 2], side, op,
                               part.weight + expert * part.expert_stride +
                                   (state.k + side * STRIP) * packed_stride(op.inputs) + column,
                               remaining - side * STRIP, op.inputs - column);
        else
            copy_weights<false>(to.weights[index / 2], side, op, state.weights[s] + state.k, state.columns[s],
                                remaining);
    }
    state.part += remaining <= BLOCK_K;
    state.k = remaining <= BLOCK_K ? 0 : state.k + BLOCK_K;
}

/* These two functions load the B fragments of a panel's eight mma, for 16 values of K. */
INLINE void load_b_forward(uint2 (&b)[VEC], const bf16 (&weights)[PANEL][BLOCK_K], int k)
{
    const int lane = threadIdx.x % WARP, first = vector_of_column(lane % 8) * VEC;
    const int column = swizzle_weight<false>(first, k / VEC + lane / 8 % 2);
    UNROLLED
    for (int i = 0; i < VEC; i += 2) {
        unsigned loaded[4];
        ldmatrix(loaded, &weights[first + i + lane / 16][column]);
        b[i] = {loaded[0], loaded[1]};
        b[i + 1] = {loaded[2], loaded[3]};
    }
}

INLINE void load_b_backward(uint2 (&b)[VEC], const bf16 (&weights)[PANEL][BLOCK_K], int k)
{
    const int lane = threadIdx.x % WARP, first = lane % 4 * 2,
              column = swizzle_weight<true>(first, vector_of_column(lane / 4));
    uint4 rows[4];
    UNROLLED
    for (int j = 0; j < 4; j++)
        rows[j] = *(const uint4 *)&weights[k + j / 2 * 8 + first + j % 2][column];
    UNROLLED
    for (int i = 0; i < VEC; i++)
        b[i] = b_fragment(rows, i);
}

template <class Config, bool BACKWARD>
INLINE void multiply_stage(panel_acc<Config::M_TILES> &acc, const typename Config::stage &stage)
{
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int first = warp / Config::WARPS_PER_SIDE * 16 * Config::M_TILES + lane % 16;
    UNROLLED
    for (int k = 0; k < BLOCK_K; k += 16) {
        unsigned a[Config::M_TILES][4];
        uint2 b[VEC];
        if (BACKWARD)
            load_b_backward(b, stage.weights[warp % Config::WARPS_PER_SIDE], k);
        else
            load_b_forward(b, stage.weights[warp % Config::WARPS_PER_SIDE], k);
        UNROLLED
        for (int m = 0; m < Config::M_TILES; m++)
            ldmatrix(a[m], &stage.in[first + 16 * m][swizzle_in(lane, k / VEC + lane / 16)]);
        UNROLLED
        for (int m = 0; m < Config::M_TILES; m++) {
            UNROLLED
            for (int i = 0; i < VEC; i++)
                mma(acc[m][i], a[m], b[i].x, b[i].y);
        }
    }
}

/* The problem's size in row tiles (M), panels (N) and pipeline steps (K). */
struct gemm_size {
    int tiles, panels, steps;
};

template <class Config, bool BACKWARD>
__global__ void LAUNCH_BOUNDS(Config::WARPS *WARP) grouped_gemm_kernel(const projection op, gemm_size size)
{
    const int group_m = MIN(size.tiles, GROUP_M), column_blocks = CEIL_DIV(size.panels, Config::WARPS_PER_SIDE);
    const int index = blockIdx.x / group_m / column_blocks * group_m + blockIdx.x % group_m;
    const int first_panel = blockIdx.x / group_m % column_blocks * Config::WARPS_PER_SIDE, warp = threadIdx.x / WARP;
    if (index >= size.tiles)
        return;
    const expert_tile tile =
        op.tiles ? op.tiles[index]
                 : expert_tile{0, index * Config::BLOCK_M, MIN((index + 1) * Config::BLOCK_M, op.in.rows)};
    if (tile.first >= tile.end)
        return;
    const int panel = first_panel + warp % Config::WARPS_PER_SIDE,
              first = tile.first + warp / Config::WARPS_PER_SIDE * 16 * Config::M_TILES;
    const expert_tile warp_tile = {tile.expert, first, MIN(first + 16 * Config::M_TILES, tile.end)};
    const bool has_work = warp_tile.first < warp_tile.end && panel < size.panels;

    loader<Config> state = make_loader<Config>(op, tile, first_panel);
    panel_acc<Config::M_TILES> acc = {};
    ROLLED
    for (int step = 1 - Config::STAGES, stage_index = 0; step < size.steps; step++) {
        MAIN_LOOP
        cp_async_wait<Config::STAGES - 2>();
        __syncthreads();
        copy_stage<Config, BACKWARD>(shared<Config>().stages[stage_index], state, op, tile.expert, first_panel);
        cp_async_commit();
        stage_index = stage_index + 1 == Config::STAGES ? 0 : stage_index + 1; /* the oldest: read now, refilled next */
        if (step >= 0 && has_work)
            multiply_stage<Config, BACKWARD>(acc, shared<Config>().stages[stage_index]);
    }
    if (!has_work)
        return;
    for_each_span(op, warp_tile, [&](const lora_span &span, int start, int end) {
        expand_span(acc, op, warp_tile, panel, span, start, end);
    });
    if (op.accumulates)
        add_output(acc, op, warp_tile, panel);
    store_panel<BACKWARD>(acc, op, warp_tile, panel);
}

size_t bytes_moved(const projection &op, const struct routing *routing)
{
    size_t weights = total_outputs(op) * packed_stride(op.inputs) * sizeof(bf16) * expected_experts(routing);
    size_t factors = factor_bytes(op, !op.backward) * (op.gathers ? expected_experts(routing) : 1);
    size_t in = op.gathers ? tensor_bytes(op.in) + tensor_bytes(op.intermediate)
                           : permuted_bytes(op.in, routing) + permuted_bytes(op.intermediate, routing);
    return weights + factors + in + (op.stores_out + op.accumulates) * permuted_bytes(op.out, routing) +
           permuted_bytes(op.activation.hidden, routing);
}

template <class Config>
void launch_with_config(struct device *device, const projection &op, const struct routing *routing)
{
    gemm_size size = {routing ? routing_max_tiles(routing, Config::BLOCK_M) : CEIL_DIV(op.in.rows, Config::BLOCK_M),
                      panel_count(op), op.backward ? 0 : CEIL_DIV(op.inputs, BLOCK_K)};
    for (int part = 0; op.backward && part < op.part_count; part++)
        size.steps += CEIL_DIV(op.parts[part].outputs, BLOCK_K);
    size_t tiles = size.tiles > GROUP_M ? ROUND_UP(size.tiles, GROUP_M) : size.tiles;
    launch(device, op.backward ? grouped_gemm_kernel<Config, true> : grouped_gemm_kernel<Config, false>,
           {tiles * CEIL_DIV(size.panels, Config::WARPS_PER_SIDE), Config::WARPS * WARP, sizeof(Config)},
           bytes_moved(op, routing), op, size);
}

} // namespace

void launch_grouped_gemm(struct device *device, const projection &op, const struct routing *routing)
{
    if ((routing ? expert_tile_height(routing) : tile_height(op.in.rows, 1)) == TALL_TILE)
        launch_with_config<tall_tiles>(device, op, routing);
    else
        launch_with_config<short_tiles>(device, op, routing);
}
