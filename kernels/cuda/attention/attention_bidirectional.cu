/* Bidirectional attention, in which every row of a segment attends to all of its rows, after FlashAttention-2.
 *
 * A block takes some of a segment's rows for one head, and loops over the segment's keys and values, KEYS at a time. No
 * decoding step has to reproduce the results, so there are no splits, and the steps count from the segment's first row.
 * A query's bits thus depend only on its own segment.
 *
 * A vision transformer's heads are small, so a warp has the registers for two tiles of 16 queries. Each fragment of the
 * keys or values that it loads from shared memory then serves twice as many mma instructions. */
#include "kernels/cuda/attention/softmax.cuh"

namespace
{

constexpr int KEYS = 2 * BLOCK_N;
constexpr int MAX_SMALL_HEAD = 80;                /* holds a head of 72, since an mma sums over 16 elements */
constexpr int COPY_COLUMNS = LANES_PER_ROW * VEC; /* what a row's lanes copy at a time */

/* The tiles of 16 queries in a warp, and the queries in a block. */
template <int HEAD_SIZE> constexpr int M_TILES = HEAD_SIZE <= MAX_SMALL_HEAD ? 2 : 1;
template <int HEAD_SIZE> constexpr int QUERIES = M_TILES<HEAD_SIZE> *BLOCK_M;

template <int HEAD_SIZE> using query_operand = a_operand<HEAD_SIZE, HEAD_SIZE <= MAX_SMALL_HEAD>;

template <int HEAD_SIZE> struct bidirectional_shared {
    kv_pipeline<HEAD_SIZE, KEYS> pipeline;
    tile_row<HEAD_SIZE> queries[QUERIES<HEAD_SIZE>];
};

/* Starts to copy up to KEYS rows of one head, and fills the rest of the tile with zeros. */
template <int HEAD_SIZE>
INLINE void load_step_async(tile_row<HEAD_SIZE> *tile, const attention_params &p, const bf16 *from, unsigned stride,
                            int rows)
{
    constexpr int WHOLE = HEAD_SIZE / COPY_COLUMNS * COPY_COLUMNS;
    const int size = p.op.heads.size;
    if (!p.aligned || size < WHOLE || rows < KEYS) {
        gather_async<HEAD_SIZE>(tile, KEYS, size, [&](int row) { return row < rows ? from + row * stride : NULL; });
        return;
    }
    copy_tile_async<HEAD_SIZE, KEYS>(tile, from, stride);
    if constexpr (WHOLE < HEAD_SIZE) {
        /* Two vectors are left in each row. Eight lanes take one of them from eight rows, which lie in different banks.
         */
        static_assert(HEAD_SIZE - WHOLE == 2 * VEC && 2 * KEYS == ATTENTION_THREADS);
        const int row = (int)(threadIdx.x / 16 * 8 + threadIdx.x % 8), column = WHOLE + (int)threadIdx.x / 8 % 2 * VEC;
        cp_async(&tile[row][column], from + row * stride + (column < size ? column : 0),
                 column < size ? sizeof(uint4) : 0);
    }
}

/* Computes scores = q keys' for each of the warp's tiles of queries. */
template <int HEAD_SIZE, bool IN_REGISTERS, int TILES>
INLINE void compute_scores(float (&scores)[TILES][KEYS / 8][4], a_operand<HEAD_SIZE, IN_REGISTERS> (&q)[TILES],
                           const tile_row<HEAD_SIZE> *keys)
{
    keys += lane_index() / 16 * 8 + lane_index() % 8;
    UNROLLED
    for (int m = 0; m < TILES; m++)
        clear(scores[m]);
    UNROLLED
    for (int k = 0; k < HEAD_SIZE / 16; k++) {
        UNROLLED
        for (int m = 0; !IN_REGISTERS && m < TILES; m++)
            ldmatrix(q[m].fragments[0], q[m].address + 16 * k);
        UNROLLED
        for (int j = 0; j < KEYS / 8; j += 2) {
            unsigned b[4];
            ldmatrix(b, &keys[8 * j][16 * k + lane_index() / 8 % 2 * 8]);
            UNROLLED
            for (int m = 0; m < TILES; m++) {
                mma(scores[m][j], q[m].fragments[IN_REGISTERS ? k : 0], b[0], b[1]);
                mma(scores[m][j + 1], q[m].fragments[IN_REGISTERS ? k : 0], b[2], b[3]);
            }
        }
    }
}

/* Sets the scores of all but the first `keys` keys to minus infinity. */
INLINE void mask_past_end(float (&scores)[KEYS / 8][4], int keys)
{
    UNROLLED
    for (int n = 0; n < KEYS / 2; n++)
        scores[n / 4][n % 4] = acc_column(n / 4, n % 4) < keys ? scores[n / 4][n % 4] : -INFINITY;
}

/* Adds probs values to the accumulators of each of the warp's tiles of queries. */
template <int HEAD_SIZE, int TILES>
INLINE void add_values(split_acc<HEAD_SIZE> (&running)[TILES], const unsigned (&probs)[TILES][KEYS / 16][4],
                       const tile_row<HEAD_SIZE> *values)
{
    values += lane_index() % 16;
    UNROLLED
    for (int k = 0; k < KEYS / 16; k++) {
        UNROLLED
        for (int j = 0; j < HEAD_SIZE / 8; j += 2) {
            unsigned b[4];
            ldmatrix_transposed(b, &values[16 * k][8 * j + lane_index() / 16 * 8]);
            UNROLLED
            for (int m = 0; m < TILES; m++) {
                mma(running[m].acc[j], probs[m][k], b[0], b[1]);
                mma(running[m].acc[j + 1], probs[m][k], b[2], b[3]);
            }
        }
    }
}

/* The grid is [head][slot], so that the blocks that run together read the same keys from the level 2 cache. */
template <int HEAD_SIZE>
__global__ void __launch_bounds__(ATTENTION_THREADS, 2) attention_bidirectional_kernel(attention_params p)
{
    constexpr int TILES = M_TILES<HEAD_SIZE>;
    bidirectional_shared<HEAD_SIZE> &smem = shared<bidirectional_shared<HEAD_SIZE>>();
    const tile_layout layout = {1, QUERIES<HEAD_SIZE>};
    const int slots = tile_slots(p.batch, layout), head = blockIdx.x / slots;
    const int key_head = (p.op.heads.group_offset + head) / p.op.heads.group;
    const tile_start tile = find_tile(p.batch, layout, blockIdx.x % slots);
    const int first_row = p.batch.segments[tile.segment].first_row, end = p.batch.segments[tile.segment].rows;
    if (tile.first >= end)
        return;

    auto head_of = [&](struct tensor tensor, int query) {
        return query < end ? head_at(p, tensor, first_row + query, head) : NULL;
    };
    auto load = [&](tile_row<HEAD_SIZE> *to, int first, bool values) {
        const struct tensor &from = values ? p.keys.v : p.keys.k;
        load_step_async<HEAD_SIZE>(to, p, head_at(p, from, first_row + first, key_head), (unsigned)from.stride,
                                   end - first);
    };
    gather_async<HEAD_SIZE>(smem.queries, QUERIES<HEAD_SIZE>, p.op.heads.size,
                            [&](int row) { return head_of(p.op.q, tile.first + row); });
    pipeline_start(smem.pipeline, 0, end, load);

    const int warp_row = warp_index() * TILES * WARP_ROWS;
    const bool attends = tile.first + warp_row < end;
    query_operand<HEAD_SIZE> q[TILES];
    split_acc<HEAD_SIZE> running[TILES];
    UNROLLED
    for (int m = 0; m < TILES; m++) {
        init_a_operand(q[m], smem.queries + warp_row + m * WARP_ROWS);
        begin_split(running[m]);
    }
    for (int first = 0; first < end; first += KEYS) {
        MAIN_LOOP
        unsigned probs[TILES][KEYS / 16][4];
        if (attends) {
            float scores[TILES][KEYS / 8][4];
            compute_scores(scores, q, pipeline_tile(smem.pipeline, first, 0));
            if (end - first < KEYS) {
                UNROLLED
                for (int m = 0; m < TILES; m++)
                    mask_past_end(scores[m], end - first);
            }
            UNROLLED
            for (int m = 0; m < TILES; m++) {
                softmax_step(running[m], scores[m], 0, p.scale_log2);
                softmax_step(running[m], scores[m], 1, p.scale_log2);
                acc_to_a_fragments(probs[m], scores[m]);
            }
        }
        pipeline_advance(smem.pipeline, first, 1, end, load);
        if (attends)
            add_values(running, probs, pipeline_tile(smem.pipeline, first, 1));
        pipeline_advance(smem.pipeline, first + KEYS, 0, end, load);
    }

    /* Each tile's output passes through the rows of shared memory that held its queries. */
    UNROLLED
    for (int m = 0; attends && m < TILES; m++) {
        const int tile_first = warp_row + m * WARP_ROWS;
        float scales[2];
        UNROLLED
        for (int r = 0; r < 2; r++)
            scales[r] = __fdividef(1, warp_reduce_sum<QUAD>(running[m].states[r].sum));
        store_acc<HEAD_SIZE>(running[m].acc, scales, smem.queries + tile_first, p.op.heads.size,
                             [&](int row) { return head_of(p.op.out, tile.first + tile_first + row); });
    }
}

template <int HEAD_SIZE> void launch_bidirectional(struct device *device, const attention_params &p)
{
    static_assert(sizeof(bidirectional_shared<HEAD_SIZE>) <= 99 * KIB);
    size_t blocks = (size_t)tile_slots(p.batch, {1, QUERIES<HEAD_SIZE>}) * p.op.heads.queries;
    launch(device, attention_bidirectional_kernel<HEAD_SIZE>,
           {blocks, ATTENTION_THREADS, sizeof(bidirectional_shared<HEAD_SIZE>)},
           2 * (tensor_bytes(p.op.q) + tensor_bytes(p.op.k)), p);
}

} // namespace

void attention_bidirectional(struct device *device, const struct attention *op)
{
    auto launch_for_size = op->heads.size <= 64               ? launch_bidirectional<64>
                           : op->heads.size <= MAX_SMALL_HEAD ? launch_bidirectional<MAX_SMALL_HEAD>
                                                              : launch_bidirectional<GPU_MAX_HEAD_SIZE>;
    launch_for_size(device, params_of(op));
}
