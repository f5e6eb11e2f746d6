/* Attention's backward pass, after FlashAttention-2, but in two kernels that each own their outputs, so that no sum
 * needs atomics.
 *
 *     P = exp(scale q k' - logsumexp)     dP = dout v'         dS = P * (dP - delta), where delta = dout . out
 *     dq = scale dS k                     dk = scale dS' q     dv = P' dout
 *
 * In the dq kernel a block takes BLOCK_M queries, 16 per warp, and loops over the keys, like the forward pass. In the
 * dk/dv kernel a block takes BLOCK_N keys and loops over the queries. Tiles are counted from the start of a segment or
 * from position 0, so a prefix tree's gradients have the same bits wherever the tree lies in the batch. */
#include "kernels/cuda/attention/head_tiles.cuh"

/* The values for each query that the dq kernel leaves in the workspace for the dk/dv kernel. An entry of all zeros
 * masks every key. */
struct __align__(16) query_stats
{
    float logsumexp_log2;
    int visible; /* how many positions the query attends to */
    float delta, unused;
};

size_t attention_backward_workspace(const struct head_shape *heads, int rows)
{
    return (size_t)rows * heads->queries * sizeof(query_stats);
}

/* The workspace is [query heads][rows]. */
INLINE query_stats *stats_at(const attention_params &p, int row, int head)
{
    return (query_stats *)p.op.workspace + (size_t)head * p.batch.rows + row;
}

/* A quad computes one query's statistics, and stores them in the workspace. `dout` is that query's row in shared
 * memory. */
template <int HEAD_SIZE>
INLINE query_stats compute_query_stats(const attention_params &p, const query_list &queries, int index,
                                       const bf16 *dout)
{
    query q = query_in(queries, index);
    const bf16 *out = head_at(p, p.op.out, q.exists ? q.row : 0, q.head);
    float delta = 0;
    UNROLLED
    for (int i = 0; i < HEAD_SIZE; i += QUAD * VEC) {
        int column = i + (int)(threadIdx.x % QUAD) * VEC;
        float x[VEC], dx[VEC];
        load_vector(x, out + column, q.exists ? p.op.heads.size - column : 0);
        load_vector(dx, dout + column, VEC);
        UNROLLED
        for (int k = 0; k < VEC; k++)
            delta = fmaf(x[k], dx[k], delta);
    }
    float logsumexp = q.exists ? p.op.logsumexps[(size_t)q.row * p.op.heads.queries + q.head] : 0;
    query_stats stats = {logsumexp * LOG2_E, visible_positions(queries, index), warp_reduce_sum<QUAD>(delta)};
    if (q.exists && threadIdx.x % QUAD == 0)
        *stats_at(p, q.row, q.head) = stats;
    return stats;
}

INLINE float probability(const attention_params &p, float score, float logsumexp_log2, bool visible)
{
    return fast_exp2(visible ? fmaf(score, p.scale_log2, -logsumexp_log2) : -INFINITY);
}

template <int HEAD_SIZE> struct dq_shared {
    kv_pipeline<HEAD_SIZE> pipeline; /* the values come first in each step, since the keys are needed last */
    tile_row<HEAD_SIZE> q[BLOCK_M], dout[BLOCK_M];
};

/* The grid is [slot][key head]. The last tiles come first, because they attend to the most keys. */
template <int HEAD_SIZE>
__global__ void LAUNCH_BOUNDS(ATTENTION_THREADS)
    attention_dq_kernel(attention_params p, struct tensor dout, struct tensor dqkv)
{
    dq_shared<HEAD_SIZE> &smem = shared<dq_shared<HEAD_SIZE>>();
    int head = blockIdx.x % p.op.heads.keys, slot = (gridDim.x - 1 - blockIdx.x) / p.op.heads.keys;
    const tile_start tile = find_tile(p.batch, {p.group, BLOCK_M}, slot);
    const query_list queries = queries_of(p, tile.segment, head);
    if (tile.first >= queries.count)
        return;
    int end = visible_positions(queries, tile.first + BLOCK_M - 1);
    key_reader reader = {tile.segment, head, end};
    auto load = [&](tile_row<HEAD_SIZE> *to, int first, bool keys) {
        load_keys_async<HEAD_SIZE>(to, p, keys ? p.op.k : p.v, reader, first);
    };
    load_queries_async<HEAD_SIZE>(smem.q, p, p.op.q, queries, tile.first);
    load_queries_async<HEAD_SIZE>(smem.dout, p, dout, queries, tile.first);
    pipeline_start(smem.pipeline, 0, end, load);

    int warp_row = warp_index() * WARP_ROWS, first_query = tile.first + warp_row;
    int warp_end = first_query < queries.count ? visible_positions(queries, first_query + WARP_ROWS - 1) : 0;
    a_operand<HEAD_SIZE, HEAD_SIZE <= 128> q_operand, dout_operand;
    query_stats row_stats[2] = {};
    if (warp_end > 0) {
        row_stats[0] =
            compute_query_stats<HEAD_SIZE>(p, queries, first_query + acc_row(0), smem.dout[warp_row + acc_row(0)]);
        row_stats[1] =
            compute_query_stats<HEAD_SIZE>(p, queries, first_query + acc_row(1), smem.dout[warp_row + acc_row(1)]);
        init_a_operand(q_operand, smem.q + warp_row);
        init_a_operand(dout_operand, smem.dout + warp_row);
    }
    float dq[HEAD_SIZE / 8][4];
    clear(dq);
    for (int first = 0; first < end; first += BLOCK_N) {
        MAIN_LOOP
        float scores[BLOCK_N / 8][4], dscores[BLOCK_N / 8][4];
        if (first < warp_end)
            gemm_transposed(dscores, dout_operand, pipeline_tile(smem.pipeline, first, 0));
        pipeline_advance(smem.pipeline, first, 1, end, load);
        if (first < warp_end) {
            gemm_transposed(scores, q_operand, pipeline_tile(smem.pipeline, first, 1));
            UNROLLED
            for (int n = 0; n < BLOCK_N / 2; n++) {
                int j = n / 4, i = n % 4;
                const query_stats &query = row_stats[i / 2];
                dscores[j][i] =
                    probability(p, scores[j][i], query.logsumexp_log2, acc_column(j, i) < query.visible - first) *
                    (dscores[j][i] - query.delta);
            }
            unsigned fragments[BLOCK_N / 16][4];
            acc_to_a_fragments(fragments, dscores);
            gemm_accumulate<HEAD_SIZE>(dq, fragments, pipeline_tile(smem.pipeline, first, 1));
        }
        pipeline_advance(smem.pipeline, first + BLOCK_N, 0, end, load);
    }
    if (warp_end == 0)
        return;
    store_acc<HEAD_SIZE>(dq, {p.scale, p.scale}, smem.q + warp_row, p.op.heads.size, [&](int row) {
        query q = query_in(queries, first_query + row);
        return q.exists ? query_at(p, dqkv, q.row, q.head) : NULL;
    });
}

/* One warp has too few registers for both dk and dv of a large head, so two warps share each 16 keys. The dv warp holds
 * k, computes P' from q, and accumulates dv. The dk warp holds v, computes dP' from dout, receives P' through shared
 * memory, and accumulates dk. Both run the same two GEMMs, with q and dout swapped. */
enum warp_role { DV_WARP, DK_WARP };

template <int HEAD_SIZE> struct query_stage {
    tile_row<HEAD_SIZE> rows[2][BLOCK_N]; /* q and dout, indexed by the role that multiplies it first */
    query_stats stats[BLOCK_N];
};

template <int HEAD_SIZE> struct dkv_shared {
    query_stage<HEAD_SIZE> stages[2];
    uint4 probabilities[BLOCK_N / 16][ATTENTION_THREADS / 2]; /* P' as A fragments, from dv lane to dk lane */
};

/* A cursor over a segment's queries of one key head. It advances BLOCK_N rows at a time, and within those rows from one
 * query head to the next. */
struct query_cursor {
    int row, end_row, head;
};

/* Starts to fill a stage, and advances the cursor. */
template <int HEAD_SIZE>
INLINE void load_stage_async(query_stage<HEAD_SIZE> &stage, const attention_params &p, struct tensor dout, int key_head,
                             query_cursor &next)
{
    int rows = next.end_row - next.row, thread = (int)threadIdx.x;
    load_tile_async<HEAD_SIZE>(stage.rows[DV_WARP], p, head_at(p, p.op.q, next.row, next.head), p.op.q.stride, rows);
    load_tile_async<HEAD_SIZE>(stage.rows[DK_WARP], p, head_at(p, dout, next.row, next.head), dout.stride, rows);
    if (thread < BLOCK_N)
        cp_async(&stage.stats[thread], stats_at(p, next.row + MIN(thread, rows - 1), next.head),
                 thread < rows ? (int)sizeof(query_stats) : 0);
    cp_async_commit();
    if (++next.head == heads_first_query(&p.op.heads, key_head + 1))
        next = {next.row + BLOCK_N, next.end_row, heads_first_query(&p.op.heads, key_head)};
}

/* Returns the position at which the path to a descendant branches off a segment, or INT32_MAX if the two are the
 * same. */
INLINE int branch_position(const attention_params &p, int segment, int descendant)
{
    int position = INT32_MAX;
    for (; descendant != segment; descendant = p.batch.segments[descendant].parent)
        position = MIN(position, p.batch.segments[descendant].position);
    return position;
}

/* Turns a warp's scores into P'. The warp's keys start at `position`, and those from `branch` on are masked for all
 * queries. */
INLINE void to_probabilities(const attention_params &p, float (&scores)[BLOCK_N / 8][4], const query_stats *stats,
                             int position, int branch)
{
    UNROLLED
    for (int n = 0; n < BLOCK_N / QUAD; n++) {
        int j = n / 2, i = n % 2;
        const query_stats &query = stats[acc_column(j, i)];
        const int visible = MIN(query.visible, branch) - position;
        const float logsumexp_log2 = query.logsumexp_log2;
        scores[j][i] = probability(p, scores[j][i], logsumexp_log2, acc_row(0) < visible);
        scores[j][i + 2] = probability(p, scores[j][i + 2], logsumexp_log2, acc_row(1) < visible);
    }
}

/* Turns a warp's dP' into dS'. */
INLINE void to_score_gradients(float (&scores)[BLOCK_N / 8][4], const unsigned (&probabilities)[BLOCK_N / 16][4],
                               const query_stats *stats)
{
    UNROLLED
    for (int n = 0; n < BLOCK_N / 2; n++) {
        int j = n / 4, i = n % 4;
        unsigned pair = probabilities[j / 2][j % 2 * 2 + i / 2];
        scores[j][i] =
            (i % 2 ? high_to_float(pair) : low_to_float(pair)) * (scores[j][i] - stats[acc_column(j, i)].delta);
    }
}

/* The grid is [slot][key head]. A block loops over the queries of its own segment, starting at its first key, and then
 * over the queries of each descendant segment. */
template <int HEAD_SIZE>
__global__ void __launch_bounds__(ATTENTION_THREADS, HEAD_SIZE <= 128 ? 3 : 1)
    attention_dkv_kernel(attention_params p, struct tensor dout, struct tensor dk, struct tensor dv)
{
    dkv_shared<HEAD_SIZE> &smem = shared<dkv_shared<HEAD_SIZE>>();
    int head = blockIdx.x % p.op.heads.keys;
    const tile_start tile = find_tile(p.batch, {1, BLOCK_N}, blockIdx.x / p.op.heads.keys);
    const struct segment &segment = p.batch.segments[tile.segment];
    int first_row = segment.first_row + tile.first, position = segment.position + tile.first;
    int keys = segment.rows - tile.first;
    if (keys <= 0)
        return;
    load_tile_async<HEAD_SIZE>(smem.stages[1].rows[DV_WARP], p, head_at(p, p.op.k, first_row, head), p.op.k.stride,
                               keys);
    load_tile_async<HEAD_SIZE>(smem.stages[1].rows[DK_WARP], p, head_at(p, p.v, first_row, head), p.v.stride, keys);
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();

    int role = warp_index() / 2, warp_row = warp_index() % 2 * WARP_ROWS,
        pair_lane = threadIdx.x % (ATTENTION_THREADS / 2);
    bool has_keys = warp_row < keys;
    a_operand<HEAD_SIZE> kv_operand;
    init_a_operand(kv_operand, smem.stages[1].rows[role] + warp_row);
    float acc[HEAD_SIZE / 8][4];
    clear(acc);
    int current = 0; /* the stage for the next queries; no warp is still reading it */
    for (int query_segment = tile.segment; query_segment <= tile.segment + segment.descendants; query_segment++) {
        const query_list queries = queries_of(p, query_segment, head);
        int branch = branch_position(p, tile.segment, query_segment);
        query_cursor next = {query_segment == tile.segment ? first_row : queries.first_row,
                             queries.first_row + p.batch.segments[query_segment].rows, queries.first_head};
        if (branch <= position || queries.count == 0)
            continue;
        load_stage_async(smem.stages[current], p, dout, head, next);
        for (bool more = true; more; current ^= 1) {
            MAIN_LOOP
            const query_stage<HEAD_SIZE> &stage = smem.stages[current];
            cp_async_wait<0>();
            __syncthreads();
            more = next.row < next.end_row;
            if (more)
                load_stage_async(smem.stages[current ^ 1], p, dout, head, next);
            float scores[BLOCK_N / 8][4];
            unsigned fragments[BLOCK_N / 16][4];
            if (has_keys)
                gemm_transposed(scores, kv_operand, stage.rows[role]);
            if (has_keys && role == DV_WARP) {
                to_probabilities(p, scores, stage.stats, position + warp_row, branch);
                acc_to_a_fragments(fragments, scores);
                UNROLLED
                for (int k = 0; k < BLOCK_N / 16; k++)
                    smem.probabilities[k][pair_lane] = {fragments[k][0], fragments[k][1], fragments[k][2],
                                                        fragments[k][3]};
            }
            __syncthreads();
            if (has_keys && role == DK_WARP) {
                UNROLLED
                for (int k = 0; k < BLOCK_N / 16; k++) {
                    uint4 bits = smem.probabilities[k][pair_lane];
                    fragments[k][0] = bits.x, fragments[k][1] = bits.y, fragments[k][2] = bits.z,
                    fragments[k][3] = bits.w;
                }
                to_score_gradients(scores, fragments, stage.stats);
                acc_to_a_fragments(fragments, scores);
            }
            if (has_keys)
                gemm_accumulate<HEAD_SIZE>(acc, fragments, stage.rows[1 - role]);
        }
    }
    float scale = role == DK_WARP ? p.scale : 1;
    store_acc<HEAD_SIZE>(acc, {scale, scale}, smem.stages[current].rows[role] + warp_row, p.op.heads.size,
                         [&](int row) {
                             if (tile.first + warp_row + row >= segment.rows)
                                 return (bf16 *)NULL;
                             return role == DK_WARP ? head_at(p, dk, first_row + warp_row + row, head)
                                                    : head_at(p, dv, first_row + warp_row + row, head);
                         });
}

template <int HEAD_SIZE>
static void launch_backward(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv)
{
    static_assert(sizeof(dq_shared<HEAD_SIZE>) <= 99 * KIB && sizeof(dkv_shared<HEAD_SIZE>) <= 99 * KIB);
    attention_params p = params_of(op);
    p.aligned = p.aligned && has_aligned_rows(dout);
    size_t q_bytes = tensor_bytes(op->q), k_bytes = tensor_bytes(op->k), key_heads = op->heads.keys;
    size_t logsumexp_bytes = (size_t)p.batch.rows * op->heads.queries * sizeof(float);
    size_t stats_bytes = attention_backward_workspace(&op->heads, p.batch.rows);
    launch(device, attention_dq_kernel<HEAD_SIZE>,
           {tile_slots(p.batch, {p.group, BLOCK_M}) * key_heads, ATTENTION_THREADS, sizeof(dq_shared<HEAD_SIZE>)},
           4 * q_bytes + 2 * k_bytes + logsumexp_bytes + stats_bytes, p, dout, dqkv);
    launch(device, attention_dkv_kernel<HEAD_SIZE>,
           {tile_slots(p.batch, {1, BLOCK_N}) * key_heads, ATTENTION_THREADS, sizeof(dkv_shared<HEAD_SIZE>)},
           2 * q_bytes + 4 * k_bytes + stats_bytes, p, dout, attention_keys(op, dqkv), attention_values(op, dqkv));
}

void attention_backward(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv)
{
    DISPATCH_HEAD_SIZE(op->heads.size, launch_backward)(device, op, dout, dqkv);
}
