/* What the grouped GEMMs share: grouped_gemm.cu for plain weights, and quantized_gemm.cu.
 *
 * A block takes a tile of one expert's permuted rows, and one or two panels of columns. Each warp takes a warp tile:
 * see warp_tile.cuh. Operands go through a multistage cp.async pipeline, which also gathers the rows. Every sum is one
 * chain of mma in order of K, whatever the tile size, and the LoRA expand continues that chain. A tile may hold rows of
 * several adapters, so that an expert's weights are read once for all of them.
 *
 * In shared memory, bf16 weights have a row for each output, as in global memory. That is a column of the result in the
 * forward pass, and a K index in the backward pass. */
#pragma once

#include "kernels/cuda/linear/warp_tile.cuh"

constexpr int BLOCK_K = 64; /* the K of one stage; it equals the width of a panel */
constexpr int LANES_PER_ROW = BLOCK_K / VEC, ROWS_PER_COPY = WARP / LANES_PER_ROW;
constexpr int GROUP_M = 8; /* row tiles that sweep the columns together, so that the L2 cache serves both operands */

static_assert(BLOCK_K == PANEL);

/* The tile sizes. A block has WARPS_PER_SIDE x WARPS_PER_SIDE warp tiles, each of 16 * M_TILES rows of a panel. All its
 * WARPS help to load them. For BY_COLUMNS, see swizzle_weight. */
template <int M_TILES_, int WARPS_PER_SIDE_, int WARPS_, bool BY_COLUMNS_> struct gemm_shape {
    static constexpr int M_TILES = M_TILES_, WARPS_PER_SIDE = WARPS_PER_SIDE_, WARPS = WARPS_;
    static constexpr int BLOCK_M = 16 * M_TILES * WARPS_PER_SIDE, COPIED_ROWS = BLOCK_M / WARPS; /* per warp */
    static constexpr bool BY_COLUMNS = BY_COLUMNS_;
    static_assert(BLOCK_M == TALL_TILE || BLOCK_M == SHORT_TILE);
};

/* These swizzles permute the vectors within each row of a stage, so that the eight that are read at once lie in
 * different banks. */
INLINE int swizzle_in(int row, int vector)
{
    return (vector ^ row % 8) * VEC;
}

/* With BY_COLUMNS, so do the vectors that are written at once: the same one of eight consecutive rows. */
template <bool BACKWARD, bool BY_COLUMNS> INLINE int swizzle_weight(unsigned row, int vector)
{
    const int of_eight = row / 2 % 4 ^ (BY_COLUMNS ? row % 2 * 4 : 0);
    return (vector ^ (BACKWARD ? of_eight : row / 8 ^ (BY_COLUMNS ? of_eight : 0))) * VEC;
}

/* The problem's size in row tiles (M), panels (N) and pipeline steps (K). */
struct gemm_size {
    int tiles, panels, steps;
};

/* A block's tile, which may be empty, and one warp's share of it. */
struct gemm_work {
    expert_tile tile, warp_tile;
    int first_panel, panel;
    bool has_warp_tile;
};

template <class Config> INLINE gemm_work find_work(const projection &op, gemm_size size, int warp)
{
    const int group_m = MIN(size.tiles, GROUP_M), column_blocks = CEIL_DIV(size.panels, Config::WARPS_PER_SIDE);
    const int index = blockIdx.x / group_m / column_blocks * group_m + blockIdx.x % group_m;
    const int first_panel = blockIdx.x / group_m % column_blocks * Config::WARPS_PER_SIDE;
    if (index >= size.tiles)
        return {};
    const expert_tile tile =
        op.tiles ? op.tiles[index]
                 : expert_tile{0, index * Config::BLOCK_M, MIN((index + 1) * Config::BLOCK_M, op.in.rows)};
    const int panel = first_panel + warp % Config::WARPS_PER_SIDE,
              first = tile.first + warp / Config::WARPS_PER_SIDE * 16 * Config::M_TILES;
    const expert_tile warp_tile = {tile.expert, first, MIN(first + 16 * Config::M_TILES, tile.end)};
    return {tile, warp_tile, first_panel, panel, warp_tile.first < warp_tile.end && panel < size.panels};
}

/* Where a step starts along K. In the backward pass, K runs through all the parts. */
struct k_position {
    int part, k;
};

/* Returns how much of K is left in the position's part. */
template <bool BACKWARD> INLINE int remaining_k(const projection &op, k_position at)
{
    return (BACKWARD ? op.parts[at.part].outputs : op.inputs) - at.k;
}

template <bool BACKWARD> INLINE k_position next_position(const projection &op, k_position at)
{
    return remaining_k<BACKWARD>(op, at) <= BLOCK_K ? k_position{at.part + 1, 0} : k_position{at.part, at.k + BLOCK_K};
}

/* The rows of `in` that a lane copies, or -1 past the tile's end. */
template <class Config> using input_rows = int[Config::COPIED_ROWS / ROWS_PER_COPY];

template <class Config> INLINE void find_input_rows(input_rows<Config> &rows, const projection &op, expert_tile tile)
{
    const int first = threadIdx.x / WARP * Config::COPIED_ROWS + threadIdx.x % WARP / LANES_PER_ROW;
    UNROLLED
    for (int i = 0; i < Config::COPIED_ROWS / ROWS_PER_COPY; i++) {
        int permuted_row = tile.first + first + i * ROWS_PER_COPY;
        rows[i] = permuted_row < tile.end ? input_row(op, permuted_row) : -1;
    }
}

/* Starts to copy the lane's share of a step's input. */
template <class Config, bool BACKWARD>
INLINE void copy_in(bf16 (&to)[Config::BLOCK_M][BLOCK_K], const input_rows<Config> &rows, const projection &op,
                    k_position at)
{
    const int vector = threadIdx.x % LANES_PER_ROW;
    const int remaining = MAX(MIN(remaining_k<BACKWARD>(op, at) - vector * VEC, VEC), 0);
    const bf16 *in =
        (const bf16 *)op.in.data + op.parts[BACKWARD ? at.part : 0].column + at.k + (remaining > 0 ? vector * VEC : 0);
    const int first = threadIdx.x / WARP * Config::COPIED_ROWS + threadIdx.x % WARP / LANES_PER_ROW;
    const unsigned stride = (unsigned)op.in.stride;
    auto copy_rows = [&](auto copy) {
        UNROLLED
        for (int i = 0; i < Config::COPIED_ROWS / ROWS_PER_COPY; i++) {
            const int row = first + i * ROWS_PER_COPY;
            copy(&to[row][swizzle_in(row, vector)], in + (size_t)(unsigned)MAX(rows[i], 0) * stride,
                 rows[i] >= 0 ? remaining : 0);
        }
    };
    if (is_aligned(in) && stride % VEC == 0)
        copy_rows([](bf16 *destination, const bf16 *source, int count) { cp_async(destination, source, 2 * count); });
    else
        copy_rows([](bf16 *destination, const bf16 *source, int count) {
            *(uint4 *)destination = load_packed(source, count);
        });
}

/* These two functions load the B fragments of a panel's eight mma, for 16 values of K. */
template <bool BY_COLUMNS> INLINE void load_b_forward(uint2 (&b)[VEC], const bf16 (&weights)[PANEL][BLOCK_K], int k)
{
    const int lane = threadIdx.x % WARP, first = vector_of_column(lane % 8) * VEC;
    UNROLLED
    for (int i = 0; i < VEC; i += 2) {
        const int row = first + i + lane / 16, vector = k / VEC + lane / 8 % 2;
        unsigned loaded[4];
        ldmatrix(loaded, &weights[row][swizzle_weight<false, BY_COLUMNS>(row, vector)]);
        b[i] = {loaded[0], loaded[1]};
        b[i + 1] = {loaded[2], loaded[3]};
    }
}

template <bool BY_COLUMNS> INLINE void load_b_backward(uint2 (&b)[VEC], const bf16 (&weights)[PANEL][BLOCK_K], int k)
{
    const int lane = threadIdx.x % WARP, first = lane % 4 * 2, vector = vector_of_column(lane / 4);
    uint4 rows[4];
    UNROLLED
    for (int j = 0; j < 4; j++)
        rows[j] = *(const uint4 *)&weights[k + j / 2 * 8 + first + j % 2]
                                          [swizzle_weight<true, BY_COLUMNS>(first + j % 2, vector)];
    UNROLLED
    for (int i = 0; i < VEC; i++)
        b[i] = b_fragment(rows, i);
}

template <class Config, bool BACKWARD>
INLINE void multiply_stage(panel_acc<Config::M_TILES> &acc, const bf16 (&in)[Config::BLOCK_M][BLOCK_K],
                           const bf16 (&weights)[Config::WARPS_PER_SIDE][PANEL][BLOCK_K], int warp)
{
    const int lane = threadIdx.x % WARP;
    const int first = warp / Config::WARPS_PER_SIDE * 16 * Config::M_TILES + lane % 16;
    UNROLLED
    for (int k = 0; k < BLOCK_K; k += 16) {
        unsigned a[Config::M_TILES][4];
        uint2 b[VEC];
        if (BACKWARD)
            load_b_backward<Config::BY_COLUMNS>(b, weights[warp % Config::WARPS_PER_SIDE], k);
        else
            load_b_forward<Config::BY_COLUMNS>(b, weights[warp % Config::WARPS_PER_SIDE], k);
        UNROLLED
        for (int m = 0; m < Config::M_TILES; m++)
            ldmatrix(a[m], &in[first + 16 * m][swizzle_in(lane, k / VEC + lane / 16)]);
        UNROLLED
        for (int m = 0; m < Config::M_TILES; m++) {
            UNROLLED
            for (int i = 0; i < VEC; i++)
                mma(acc[m][i], a[m], b[i].x, b[i].y);
        }
    }
}

/* The epilogue. */
template <bool BACKWARD, int M_TILES>
INLINE void finish_warp_tile(panel_acc<M_TILES> &acc, const projection &op, const gemm_work &work)
{
    if (!work.has_warp_tile)
        return;
    for_each_span(op, work.warp_tile, [&](const lora_span &span, int start, int end) {
        expand_span(acc, op, work.warp_tile, work.panel, span, start, end);
    });
    if (op.accumulates)
        add_output(acc, op, work.warp_tile, work.panel);
    store_panel<BACKWARD>(acc, op, work.warp_tile, work.panel);
}

static inline size_t gemm_bytes(const projection &op, const struct routing *routing)
{
    size_t weights = op.weight_bytes * expected_experts(routing);
    size_t factors = factor_bytes(op, !op.backward) * (op.gathers ? expected_experts(routing) : 1);
    size_t in = op.gathers ? tensor_bytes(op.in) + tensor_bytes(op.intermediate)
                           : permuted_bytes(op.in, routing) + permuted_bytes(op.intermediate, routing);
    return weights + factors + in + (op.stores_out + op.accumulates) * permuted_bytes(op.out, routing) +
           permuted_bytes(op.activation.hidden, routing);
}

template <class Config>
void launch_gemm(struct device *device, void (*kernel)(projection, gemm_size), const projection &op,
                 const struct routing *routing)
{
    gemm_size size = {routing ? routing_max_tiles(routing, Config::BLOCK_M) : CEIL_DIV(op.in.rows, Config::BLOCK_M),
                      panel_count(op), op.backward ? 0 : CEIL_DIV(op.inputs, BLOCK_K)};
    for (int part = 0; op.backward && part < op.part_count; part++)
        size.steps += CEIL_DIV(op.parts[part].outputs, BLOCK_K);
    size_t tiles = size.tiles > GROUP_M ? ROUND_UP(size.tiles, GROUP_M) : size.tiles;
    launch(device, kernel,
           {tiles * CEIL_DIV(size.panels, Config::WARPS_PER_SIDE), Config::WARPS * WARP, sizeof(Config)},
           gemm_bytes(op, routing), op, size);
}

static inline bool has_tall_tiles(const projection &op, const struct routing *routing)
{
    return (routing ? expert_tile_height(routing) : tile_height(op.in.rows, 1)) == TALL_TILE;
}
