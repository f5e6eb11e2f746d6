/* The LoRA shrink: intermediate = scale in factor', for every part of a projection and every adapter in the batch.
 *
 * A block takes a tile of rows, one part, and BLOCK_N of the LoRA rank. The result is small and K is large, so the
 * block's warps split K: warp w takes steps w, w + WARPS and so on, and the warps' partial sums are added in order. The
 * bits thus do not depend on the tile size. Operands go straight from global memory to registers, since no two warps of
 * a block read the same elements. Blocks that read the same rows are adjacent in the grid, and so find them in the L2
 * cache. */
#include "kernels/cuda/linear/warp_tile.cuh"

namespace
{

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int K_STEP = 4 * VEC; /* a vector from each of the four lanes that share a row */
constexpr int MIN_ROWS_FOR_LARGE_TILES = 512;

/* The tile sizes, and the shared memory. A warp issues the loads of BATCHED_STEPS steps at a time. */
template <int M_TILES_, int N_TILES_, int BATCHED_STEPS_> struct shrink_config {
    static constexpr int M_TILES = M_TILES_, N_TILES = N_TILES_, BATCHED_STEPS = BATCHED_STEPS_, BLOCK_M = 16 * M_TILES,
                         BLOCK_N = 8 * N_TILES;
    float partials[WARPS][BLOCK_M][BLOCK_N | 8]; /* an odd number of vectors per row avoids bank conflicts */
};

typedef shrink_config<4, 4, 2> large_tiles;
typedef shrink_config<1, 1, 16> small_tiles;

/* The rows that a lane reads. Rows past the end are clamped to the last one. */
template <class Config> struct operands {
    const bf16 *in[2 * Config::M_TILES], *factor[Config::N_TILES];
};

template <bool ALIGNED> INLINE uint4 load_step(const bf16 *row, int first, int k_size)
{
    if (!ALIGNED)
        return load_packed(row + first, k_size - first);
    uint4 bits = {};
    if (first < k_size)
        bits = *(const uint4 *)(row + first);
    return bits;
}

template <class Config, bool ALIGNED>
INLINE void accumulate_over_k(float (&acc)[Config::M_TILES][Config::N_TILES][4], const operands<Config> &from,
                              int k_size)
{
    constexpr int BATCHED_STEPS = ALIGNED ? Config::BATCHED_STEPS : 1;
    ROLLED
    for (int start = threadIdx.x / WARP * K_STEP; start < k_size; start += BATCHED_STEPS * WARPS * K_STEP) {
        MAIN_LOOP
        uint4 in[BATCHED_STEPS][2 * Config::M_TILES], factor[BATCHED_STEPS][Config::N_TILES];
        UNROLLED
        for (int s = 0; s < BATCHED_STEPS; s++) {
            int first = start + s * WARPS * K_STEP + threadIdx.x % 4 * VEC;
            UNROLLED
            for (int n = 0; n < Config::N_TILES; n++)
                factor[s][n] = load_step<ALIGNED>(from.factor[n], first, k_size);
            UNROLLED
            for (int r = 0; r < 2 * Config::M_TILES; r++)
                in[s][r] = load_step<ALIGNED>(from.in[r], first, k_size);
        }
        UNROLLED
        for (int half_step = 0; half_step < 2 * BATCHED_STEPS; half_step++) {
            const int s = half_step / 2, word = half_step % 2 * 2;
            if (start + s * WARPS * K_STEP >= k_size)
                break;
            UNROLLED
            for (int m = 0; m < Config::M_TILES; m++) {
                const uint4 &top = in[s][2 * m], &bottom = in[s][2 * m + 1];
                const unsigned a[] = {word_of(top, word), word_of(bottom, word), word_of(top, word + 1),
                                      word_of(bottom, word + 1)};
                UNROLLED
                for (int n = 0; n < Config::N_TILES; n++)
                    mma(acc[m][n], a, word_of(factor[s][n], word), word_of(factor[s][n], word + 1));
            }
        }
    }
}

/* Computes each warp's partial sums, and stores them in shared memory. */
template <class Config>
INLINE void compute_partials(const bf16 *in, size_t in_stride, int rows, const bf16 *factor, size_t factor_stride,
                             int ranks, int k_size)
{
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    operands<Config> from;
    UNROLLED
    for (int r = 0; r < 2 * Config::M_TILES; r++)
        from.in[r] = in + MIN(8 * r + g, rows - 1) * in_stride;
    UNROLLED
    for (int n = 0; n < Config::N_TILES; n++)
        from.factor[n] = factor + MIN(8 * n + g, ranks - 1) * factor_stride;
    float acc[Config::M_TILES][Config::N_TILES][4] = {};
    if (is_aligned(in) && is_aligned(factor) && (in_stride | factor_stride | k_size) % VEC == 0)
        accumulate_over_k<Config, true>(acc, from, k_size);
    else
        accumulate_over_k<Config, false>(acc, from, k_size);
    UNROLLED
    for (int r = 0; r < 2 * Config::M_TILES; r++) {
        UNROLLED
        for (int n = 0; n < Config::N_TILES; n++)
            *(float2 *)&shared<Config>().partials[threadIdx.x / WARP][8 * r + g][8 * n + 2 * t] = {
                acc[r / 2][n][r % 2 * 2], acc[r / 2][n][r % 2 * 2 + 1]};
    }
}

/* Each thread adds up the warps' partial sums for one vector. The last vector of a row is padded with zeros, so that
 * `intermediate` can be read in whole vectors. */
template <class Config>
INLINE void store_intermediate(bf16 *intermediate, size_t stride, int rows, int ranks, float scale)
{
    const int row = threadIdx.x / Config::N_TILES, first = threadIdx.x % Config::N_TILES * VEC;
    if (row >= rows || first >= ranks)
        return;
    float sum[VEC] = {};
    UNROLLED
    for (int warp = 0; warp < WARPS; warp++) {
        UNROLLED
        for (int i = 0; i < VEC; i += 4) {
            float4 terms = *(const float4 *)&shared<Config>().partials[warp][row][first + i];
            sum[i] += terms.x, sum[i + 1] += terms.y, sum[i + 2] += terms.z, sum[i + 3] += terms.w;
        }
    }
    UNROLLED
    for (int i = 0; i < VEC; i++)
        sum[i] = first + i < ranks ? sum[i] * scale : 0;
    *(uint4 *)(intermediate + row * stride + first) = pack_vector(sum);
}

/* The grid is [row tile][part][block of the LoRA rank]. With a routing, each expert tile is cut into `subtiles` row
 * tiles. */
template <class Config> __global__ void LAUNCH_BOUNDS(THREADS) lora_shrink_kernel(const projection op, int subtiles)
{
    const int rank_blocks = CEIL_DIV(op.spans.rank, Config::BLOCK_N),
              first_rank = blockIdx.x % rank_blocks * Config::BLOCK_N;
    const int part = blockIdx.x / rank_blocks % op.part_count, index = blockIdx.x / rank_blocks / op.part_count;
    expert_tile tile;
    if (op.tiles) {
        tile = op.tiles[index / subtiles];
        tile.first += index % subtiles * Config::BLOCK_M;
        tile.end = MIN(tile.end, tile.first + Config::BLOCK_M);
    } else {
        tile = find_span_tile(op, index, Config::BLOCK_M);
    }
    for_each_span(op, tile, [&](const lora_span &span, int first, int end) {
        const struct factor factor = find_factor(op, span, part, op.backward, tile.expert);
        const int ranks = span.rank - first_rank;
        if (!factor.values || ranks <= 0)
            return;
        compute_partials<Config>(bf16_row(op.in, first) + (op.backward ? op.parts[part].column : 0), op.in.stride,
                                 end - first, (const bf16 *)factor.values + first_rank * factor.stride, factor.stride,
                                 ranks, op.backward ? op.parts[part].outputs : op.inputs);
        __syncthreads();
        store_intermediate<Config>(bf16_row(op.intermediate, first) + part * op.spans.rank + first_rank,
                                   op.intermediate.stride, end - first, ranks, span.scale);
        __syncthreads();
    });
}

template <class Config>
void launch_with_config(struct device *device, const projection &op, const struct routing *routing)
{
    int height = routing ? expert_tile_height(routing) : Config::BLOCK_M, subtiles = height / Config::BLOCK_M;
    size_t tiles = routing ? (size_t)routing_max_tiles(routing, height) * subtiles : span_tile_count(op, height);
    size_t blocks = tiles * op.part_count * CEIL_DIV(op.spans.rank, Config::BLOCK_N);
    size_t bytes = permuted_bytes(op.in, routing) + permuted_bytes(op.intermediate, routing) +
                   expected_experts(routing) * factor_bytes(op, op.backward);
    launch(device, lora_shrink_kernel<Config>, {blocks, THREADS, sizeof(Config)}, bytes, op, subtiles);
}

} // namespace

void launch_lora_shrink(struct device *device, const projection &given, const struct routing *routing)
{
    projection op = given;
    if (op.spans.count == 0)
        return;
    if (op.gathers) { /* all experts share this factor, so the shrink runs on the batch's rows */
        op.sources = NULL;
        op.tiles = NULL;
        routing = NULL;
    }
    if (routing ? expert_tile_height(routing) == TALL_TILE : op.in.rows >= MIN_ROWS_FOR_LARGE_TILES)
        launch_with_config<large_tiles>(device, op, routing);
    else
        launch_with_config<small_tiles>(device, op, routing);
}
