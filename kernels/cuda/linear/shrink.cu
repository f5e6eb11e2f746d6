/* LoRA's shrink: low = scale in factor', for every part.
 *
 * The result is small and the sum is deep, so a block's warps share out the depth. Warp w takes steps w, w + SLICES and
 * so on, and the warps' sums are added in order. The bits thus do not depend on how many rows and ranks a block takes.
 * Operands go straight from global memory to registers, since no two warps of a block need the same ones. Blocks that
 * need the same rows are neighbours, and find them in the L2 cache. */
#include "kernels/cuda/linear/panel.cuh"

namespace
{

constexpr int SLICES = 8, THREADS = SLICES * WARP;
constexpr int STEP = 4 * CHUNK; /* of depth: a chunk from each of the four lanes that share a row */
constexpr int MANY_ROWS = 512;

/* A block takes 16 DOWN rows and 8 ACROSS ranks, and loads for AHEAD steps at a time. */
template <int DOWN_, int ACROSS_, int AHEAD_> struct shape {
    static constexpr int DOWN = DOWN_, ACROSS = ACROSS_, AHEAD = AHEAD_, HEIGHT = 16 * DOWN, RANKS = 8 * ACROSS;
    float slices[SLICES][HEIGHT][RANKS | 8]; /* an odd number of chunks in a row avoids bank conflicts */
};

typedef shape<4, 4, 2> training;
typedef shape<1, 1, 16> decoding;

/* The rows that a lane reads. Past the last one, it reads that one again. */
template <class Shape> struct operands {
    const bf16 *in[2 * Shape::DOWN], *factor[Shape::ACROSS];
};

template <bool ALIGNED> INLINE uint4 load_step(const bf16 *row, int first, int depth)
{
    if (!ALIGNED)
        return load_bits(row + first, depth - first);
    uint4 bits = {};
    if (first < depth)
        bits = *(const uint4 *)(row + first);
    return bits;
}

template <class Shape, bool ALIGNED>
INLINE void sum_slice(float (&sums)[Shape::DOWN][Shape::ACROSS][4], const operands<Shape> &from, int depth)
{
    constexpr int AHEAD = ALIGNED ? Shape::AHEAD : 1;
    ROLLED
    for (int start = threadIdx.x / WARP * STEP; start < depth; start += AHEAD * SLICES * STEP) {
        MAIN_LOOP
        uint4 in[AHEAD][2 * Shape::DOWN], factor[AHEAD][Shape::ACROSS];
        UNROLLED
        for (int s = 0; s < AHEAD; s++) {
            int first = start + s * SLICES * STEP + threadIdx.x % 4 * CHUNK;
            UNROLLED
            for (int n = 0; n < Shape::ACROSS; n++)
                factor[s][n] = load_step<ALIGNED>(from.factor[n], first, depth);
            UNROLLED
            for (int r = 0; r < 2 * Shape::DOWN; r++)
                in[s][r] = load_step<ALIGNED>(from.in[r], first, depth);
        }
        UNROLLED
        for (int half_step = 0; half_step < 2 * AHEAD; half_step++) {
            const int s = half_step / 2, word = half_step % 2 * 2;
            if (start + s * SLICES * STEP >= depth)
                break;
            UNROLLED
            for (int m = 0; m < Shape::DOWN; m++) {
                const uint4 &top = in[s][2 * m], &bottom = in[s][2 * m + 1];
                const unsigned left[] = {word_of(top, word), word_of(bottom, word), word_of(top, word + 1),
                                         word_of(bottom, word + 1)};
                UNROLLED
                for (int n = 0; n < Shape::ACROSS; n++)
                    mma(sums[m][n], left, word_of(factor[s][n], word), word_of(factor[s][n], word + 1));
            }
        }
    }
}

/* Leaves each warp's sums in shared memory. */
template <class Shape>
INLINE void sum_slices(const bf16 *in, size_t in_stride, int rows, const bf16 *factor, size_t factor_stride, int ranks,
                       int depth)
{
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    operands<Shape> from;
    UNROLLED
    for (int r = 0; r < 2 * Shape::DOWN; r++)
        from.in[r] = in + MIN(8 * r + g, rows - 1) * in_stride;
    UNROLLED
    for (int n = 0; n < Shape::ACROSS; n++)
        from.factor[n] = factor + MIN(8 * n + g, ranks - 1) * factor_stride;
    float sums[Shape::DOWN][Shape::ACROSS][4] = {};
    if (is_aligned(in) && is_aligned(factor) && (in_stride | factor_stride | depth) % CHUNK == 0)
        sum_slice<Shape, true>(sums, from, depth);
    else
        sum_slice<Shape, false>(sums, from, depth);
    UNROLLED
    for (int r = 0; r < 2 * Shape::DOWN; r++) {
        UNROLLED
        for (int n = 0; n < Shape::ACROSS; n++)
            *(float2 *)&shared<Shape>().slices[threadIdx.x / WARP][8 * r + g][8 * n + 2 * t] = {
                sums[r / 2][n][r % 2 * 2], sums[r / 2][n][r % 2 * 2 + 1]};
    }
}

/* A thread adds up one chunk. The last is filled up with zeros, so that `intermediate` can be read in whole chunks. */
template <class Shape>
INLINE void store_intermediate(bf16 *intermediate, size_t stride, int rows, int ranks, float scale)
{
    const int row = threadIdx.x / Shape::ACROSS, first = threadIdx.x % Shape::ACROSS * CHUNK;
    if (row >= rows || first >= ranks)
        return;
    float sum[CHUNK] = {};
    UNROLLED
    for (int slice = 0; slice < SLICES; slice++) {
        UNROLLED
        for (int i = 0; i < CHUNK; i += 4) {
            float4 terms = *(const float4 *)&shared<Shape>().slices[slice][row][first + i];
            sum[i] += terms.x, sum[i + 1] += terms.y, sum[i + 2] += terms.z, sum[i + 3] += terms.w;
        }
    }
    UNROLLED
    for (int i = 0; i < CHUNK; i++)
        sum[i] = first + i < ranks ? sum[i] * scale : 0;
    *(uint4 *)(intermediate + row * stride + first) = pack_chunk(sum);
}

/* Each of the experts' tiles is cut into so many `pieces`. */
template <class Shape> __global__ void THREADS_IN_BLOCK(THREADS) lora_shrink(const projection op, int pieces)
{
    const int across = CEIL_DIV(op.spans.rank, Shape::RANKS), first_rank = blockIdx.x % across * Shape::RANKS;
    const int part = blockIdx.x / across % op.part_count, index = blockIdx.x / across / op.part_count;
    expert_tile tile;
    if (op.tiles) {
        tile = op.tiles[index / pieces];
        tile.first += index % pieces * Shape::HEIGHT;
        tile.end = MIN(tile.end, tile.first + Shape::HEIGHT);
    } else {
        tile = find_span_tile(op, index, Shape::HEIGHT);
    }
    for_spans(op, tile, [&](const lora_span &span, int first, int end) {
        const struct factor factor = find_factor(op, span, part, op.backward, tile.expert);
        const int ranks = span.rank - first_rank;
        if (!factor.values || ranks <= 0)
            return;
        sum_slices<Shape>(bf16_row(op.in, first) + (op.backward ? op.parts[part].column : 0), op.in.stride, end - first,
                          (const bf16 *)factor.values + first_rank * factor.stride, factor.stride, ranks,
                          op.backward ? op.parts[part].outputs : op.inputs);
        __syncthreads();
        store_intermediate<Shape>(bf16_row(op.intermediate, first) + part * op.spans.rank + first_rank,
                                  op.intermediate.stride, end - first, ranks, span.scale);
        __syncthreads();
    });
}

template <class Shape> void launch_shape(struct device *device, const projection &op, const struct routing *routing)
{
    int height = routing ? expert_tile_height(routing) : Shape::HEIGHT, pieces = height / Shape::HEIGHT;
    size_t tiles = routing ? (size_t)routing_tiles(routing, height) * pieces : span_tile_count(op, height);
    size_t blocks = tiles * op.part_count * CEIL_DIV(op.spans.rank, Shape::RANKS);
    size_t bytes = placed_bytes(op.in, routing) + placed_bytes(op.intermediate, routing) +
                   usual_experts(routing) * factor_bytes(op, op.backward);
    launch(device, lora_shrink<Shape>, {blocks, THREADS, sizeof(Shape)}, bytes, op, pieces);
}

} // namespace

void launch_shrink(struct device *device, const projection &given, const struct routing *routing)
{
    projection op = given;
    if (op.spans.count == 0)
        return;
    if (op.gathers) { /* all experts share this factor, so once for each row is enough */
        op.sources = NULL;
        op.tiles = NULL;
        routing = NULL;
    }
    if (routing ? expert_tile_height(routing) == TALL_TILE : op.in.rows >= MANY_ROWS)
        launch_shape<training>(device, op, routing);
    else
        launch_shape<decoding>(device, op, routing);
}
