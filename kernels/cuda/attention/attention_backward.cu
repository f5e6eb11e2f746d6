/* Attention's backward pass, after FlashAttention-2, but in two kernels that each own their outputs, so that no sum
 * needs atomics.
 *
 *     P = exp(scale q k' - logsumexp)     dP = dout v'         dS = P * (dP - delta), where delta = dout . out
 *     dq = scale dS k                     dk = scale dS' q     dv = P' dout
 *
 * In the dq kernel a block takes BLOCK_M queries, 16 per warp, and loops over the keys, like the forward pass. In the
 * dk/dv kernel a block takes BLOCK_N keys and loops over the queries. Tiles are counted from the start of a segment or
 * from position 0, so a prefix tree's gradients have the same bits wherever the tree lies in the batch.
 *
 * The kernels that are compiled as CHUNKED are for a row chunk. They leave out the positions that are not among its
 * `key_rows`. The dk/dv kernel has more blocks, for the keys of the context, and adds its results to fp32 sums.
 *
 * A sink is part of the logsumexp and has no value, so it needs nothing more. */
#include "kernels/cuda/attention/key_tiles.cuh"
#include "kernels/cuda/attention/masks.cuh"

/* The values for each query that the dq kernel leaves in the workspace for the dk/dv kernel. An entry of all zeros
 * masks every key. */
struct __align__(16) query_stats
{
    float logsumexp_log2;
    int visible; /* see visible_positions */
    float delta, unused;
};
static_assert(sizeof(query_stats) == QUERY_STATS_BYTES);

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

/* A masked score is minus infinity. */
INLINE float probability(const attention_params &p, float score, float logsumexp_log2)
{
    return fast_exp2(fmaf(score, p.scale_log2, -logsumexp_log2));
}

template <int HEAD_SIZE> struct dq_shared {
    kv_pipeline<HEAD_SIZE> pipeline; /* the values come first in each step, since the keys are needed last */
    tile_row<HEAD_SIZE> q[BLOCK_M], dout[BLOCK_M];
};

/* The grid is [slot][key head]. The last tiles come first, because they attend to the most keys. */
template <int HEAD_SIZE, bool SPARSE, bool CHUNKED>
__global__ void LAUNCH_BOUNDS(ATTENTION_THREADS)
    attention_dq_kernel(attention_params p, struct tensor dout, struct tensor dqkv)
{
    dq_shared<HEAD_SIZE> &smem = shared<dq_shared<HEAD_SIZE>>();
    int head = blockIdx.x % p.op.heads.keys, slot = (gridDim.x - 1 - blockIdx.x) / p.op.heads.keys;
    const tile_start tile = find_tile(p.batch, {p.group, BLOCK_M}, slot);
    const query_list queries = queries_of(p, tile.segment, head);
    if (tile.first >= queries.count)
        return;
    int begin = first_step(p, queries, tile.first), end = visible_positions(queries, tile.first + BLOCK_M - 1);
    int first_key = 0;
    if constexpr (CHUNKED) {
        first_key = segment_positions_before(p.batch.segments, tile.segment, p.keys.first_row);
        int end_key = segment_positions_before(p.batch.segments, tile.segment, p.keys.first_row + p.keys.k.rows);
        begin = MAX(begin, first_key & -BLOCK_N), end = first_key < end_key ? MIN(end, end_key) : 0;
    }
    key_reader reader = {tile.segment, head, end};
    const tile_rows rows = rows_of_tile(queries, tile.first);
    auto load = [&](tile_row<HEAD_SIZE> *to, int first, bool keys) {
        if (!tile_selects<SPARSE>(p, rows, first))
            return;
        if constexpr (CHUNKED)
            load_keys_from_async<HEAD_SIZE>(to, p, keys ? p.keys.k : p.keys.v, reader, first, first_key);
        else
            load_keys_async<HEAD_SIZE>(to, p, keys ? p.keys.k : p.keys.v, reader, first);
    };
    load_queries_async<HEAD_SIZE>(smem.q, p, p.op.q, queries, tile.first);
    load_queries_async<HEAD_SIZE>(smem.dout, p, dout, queries, tile.first);
    pipeline_start(smem.pipeline, begin, end, load);

    int warp_row = warp_index() * WARP_ROWS, first_query = tile.first + warp_row;
    int warp_end = first_query < queries.count ? visible_positions(queries, first_query + WARP_ROWS - 1) : 0;
    a_operand<HEAD_SIZE, HEAD_SIZE <= 128> q_operand, dout_operand;
    const query_masks masks = masks_of(queries, first_query);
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
    for (int first = begin; first < end; first += BLOCK_N) {
        MAIN_LOOP
        float scores[BLOCK_N / 8][4], dscores[BLOCK_N / 8][4];
        bool attends = first < warp_end && warp_selects<SPARSE>(p, masks, first);
        if (attends)
            gemm_transposed(dscores, dout_operand, pipeline_tile(smem.pipeline, first, 0));
        pipeline_advance(smem.pipeline, first, 1, end, load);
        if (attends) {
            gemm_transposed(scores, q_operand, pipeline_tile(smem.pipeline, first, 1));
            step_mask mask = mask_of_step<SPARSE>(p, masks, first);
            apply_mask(scores, CHUNKED ? limit_mask(mask, first, first_key, end) : mask);
            UNROLLED
            for (int n = 0; n < BLOCK_N / 2; n++) {
                int j = n / 4, i = n % 4;
                const query_stats &query = row_stats[i / 2];
                dscores[j][i] = probability(p, scores[j][i], query.logsumexp_log2) * (dscores[j][i] - query.delta);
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
    unsigned selected[BLOCK_N]; /* if SPARSE, a bit for each of the block's keys */
};

template <int HEAD_SIZE> struct dkv_shared {
    query_stage<HEAD_SIZE> stages[2];
    uint4 probabilities[BLOCK_N / 16][ATTENTION_THREADS / 2]; /* P' as A fragments, from dv lane to dk lane */
};

/* A cursor over a segment's queries of one key head. It advances BLOCK_N rows at a time, and within those rows from one
 * query head to the next. */
struct query_cursor {
    int row, end_row, head;
    unsigned selected; /* if SPARSE, which of the block's keys the row `row` + lane selects */
};

/* Moves a cursor past the rows that select none of the block's keys, which start at `position`. */
template <bool SPARSE> INLINE void skip_unselected(const attention_params &p, query_cursor &next, int position)
{
    if constexpr (SPARSE) {
        for (; next.row < next.end_row; next.row += BLOCK_N) {
            int row = next.row + lane_index();
            next.selected = row < next.end_row ? selection_from(p, row, position) : 0;
            if (__any_sync(ALL_LANES, next.selected))
                return;
        }
    }
}

/* Starts to fill a stage, and advances the cursor. */
template <int HEAD_SIZE, bool SPARSE>
INLINE void load_stage_async(query_stage<HEAD_SIZE> &stage, const attention_params &p, struct tensor dout, int key_head,
                             int position, query_cursor &next)
{
    int rows = next.end_row - next.row, thread = (int)threadIdx.x;
    load_tile_async<HEAD_SIZE>(stage.rows[DV_WARP], p, head_at(p, p.op.q, next.row, next.head), p.op.q.stride, rows);
    load_tile_async<HEAD_SIZE>(stage.rows[DK_WARP], p, head_at(p, dout, next.row, next.head), dout.stride, rows);
    if (thread < BLOCK_N)
        cp_async(&stage.stats[thread], stats_at(p, next.row + MIN(thread, rows - 1), next.head),
                 thread < rows ? (int)sizeof(query_stats) : 0);
    cp_async_commit();
    if (SPARSE && thread < BLOCK_N)
        stage.selected[thread] = next.selected;
    if (++next.head < heads_first_query(&p.op.heads, key_head + 1))
        return;
    next = {next.row + BLOCK_N, next.end_row, heads_first_query(&p.op.heads, key_head)};
    skip_unselected<SPARSE>(p, next, position);
}

/* Turns a warp's scores into P'. The block's keys start at `position`, and the warp's come `warp_row` later. Those from
 * `branch` on are masked for all queries. */
template <int HEAD_SIZE, bool SPARSE>
INLINE void to_probabilities(const attention_params &p, float (&scores)[BLOCK_N / 8][4],
                             const query_stage<HEAD_SIZE> &stage, int position, int warp_row, int branch)
{
    UNROLLED
    for (int n = 0; n < BLOCK_N / QUAD; n++) {
        int j = n / 2, i = n % 2;
        const query_stats &query = stage.stats[acc_column(j, i)];
        const int visible = query.visible;
        const float logsumexp_log2 = query.logsumexp_log2;
        const unsigned selected = SPARSE ? stage.selected[acc_column(j, i)] : 0;
        UNROLLED
        for (int r = 0; r < 2; r++) {
            /* For a key after the query, the distance wraps around to more than any window. */
            int key = warp_row + acc_row(r);
            unsigned distance = visible - (position + key < branch ? position + key + 1 : INT32_MAX);
            bool attends = distance < (unsigned)p.window && (!SPARSE || selected >> key & 1);
            scores[j][i + 2 * r] = probability(p, attends ? scores[j][i + 2 * r] : -INFINITY, logsumexp_log2);
        }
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

/* Adds a warp's accumulators, times `scale`, to the fp32 gradient of its keys or values. */
template <int HEAD_SIZE>
INLINE void add_to_sums(const attention_params &p, const float (&acc)[HEAD_SIZE / 8][4], float scale,
                        struct tensor sums, const key_tile &tile, int warp_row, int head)
{
    UNROLLED
    for (int r = 0; r < 2; r++) {
        int key = warp_row + acc_row(r), position = tile.position + key;
        if (key >= tile.keys)
            continue;
        float *row = tensor_floats(sums, position + key_range_at(p, tile.segment, position).offset);
        UNROLLED
        for (int j = 0; j < HEAD_SIZE / 8; j++) {
            if (acc_column(j, 0) >= p.op.heads.size)
                continue;
            float2 &sum = *(float2 *)&row[head * p.op.heads.size + acc_column(j, 0)];
            sum = {fmaf(acc[j][2 * r], scale, sum.x), fmaf(acc[j][2 * r + 1], scale, sum.y)};
        }
    }
}

/* The grid is [slot][key head]. A block loops over the queries of its own segment, starting at its first key, and then
 * over the queries of each descendant segment, as far as their sliding windows reach back to its keys. The
 * descendants of the context are the chunk's first segments. */
template <int HEAD_SIZE, bool SPARSE, bool CHUNKED>
__global__ void __launch_bounds__(ATTENTION_THREADS, HEAD_SIZE <= 128 && !SPARSE ? 3 : 1)
    attention_dkv_kernel(attention_params p, struct tensor dout, struct tensor dk, struct tensor dv)
{
    dkv_shared<HEAD_SIZE> &smem = shared<dkv_shared<HEAD_SIZE>>();
    int head = blockIdx.x % p.op.heads.keys;
    const key_tile tile = find_key_tile<CHUNKED>(p, blockIdx.x / p.op.heads.keys);
    const struct segment &segment = p.batch.segments[tile.segment];
    const int position = tile.position, keys = tile.keys, first_row = segment.first_row + position - segment.position;
    if (keys <= 0)
        return;
    UNROLLED
    for (int role = DV_WARP; role <= DK_WARP; role++) {
        const struct tensor &from = role == DV_WARP ? p.keys.k : p.keys.v;
        key_reader reader = {tile.segment, head, position + keys};
        if constexpr (CHUNKED)
            load_keys_async<HEAD_SIZE>(smem.stages[1].rows[role], p, from, reader, position);
        else
            load_tile_async<HEAD_SIZE>(smem.stages[1].rows[role], p, head_at(p, from, first_row, head), from.stride,
                                       keys);
    }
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
    int branch = INT32_MAX;
    for (int query_segment = tile.segment; next_branch<CHUNKED>(p, tile, query_segment, branch); query_segment++) {
        const query_list queries = queries_of(p, query_segment, head);
        int rows = MIN(p.batch.segments[query_segment].rows, position + BLOCK_N - 1 + p.window - queries.position);
        query_cursor next = {queries.first_row + MAX(position - queries.position, 0), queries.first_row + rows,
                             queries.first_head};
        if (branch <= position || queries.count == 0)
            continue;
        skip_unselected<SPARSE>(p, next, position);
        if (next.row >= next.end_row)
            continue;
        load_stage_async<HEAD_SIZE, SPARSE>(smem.stages[current], p, dout, head, position, next);
        for (bool more = true; more; current ^= 1) {
            MAIN_LOOP
            const query_stage<HEAD_SIZE> &stage = smem.stages[current];
            cp_async_wait<0>();
            __syncthreads();
            more = next.row < next.end_row;
            if (more)
                load_stage_async<HEAD_SIZE, SPARSE>(smem.stages[current ^ 1], p, dout, head, position, next);
            float scores[BLOCK_N / 8][4];
            unsigned fragments[BLOCK_N / 16][4];
            if (has_keys)
                gemm_transposed(scores, kv_operand, stage.rows[role]);
            if (has_keys && role == DV_WARP) {
                to_probabilities<HEAD_SIZE, SPARSE>(p, scores, stage, position, warp_row, branch);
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
    if constexpr (CHUNKED) {
        add_to_sums<HEAD_SIZE>(p, acc, scale, role == DK_WARP ? dk : dv, tile, warp_row, head);
        return;
    }
    store_acc<HEAD_SIZE>(acc, {scale, scale}, smem.stages[current].rows[role] + warp_row, p.op.heads.size,
                         [&](int row) {
                             if (first_row + warp_row + row >= segment.first_row + segment.rows)
                                 return (bf16 *)NULL;
                             return role == DK_WARP ? head_at(p, dk, first_row + warp_row + row, head)
                                                    : head_at(p, dv, first_row + warp_row + row, head);
                         });
}

template <int HEAD_SIZE, bool SPARSE, bool CHUNKED>
static void launch_kernels(struct device *device, const attention_params &p, struct tensor dout, struct tensor dqkv)
{
    static_assert(sizeof(dq_shared<HEAD_SIZE>) <= 99 * KIB && sizeof(dkv_shared<HEAD_SIZE>) <= 99 * KIB);
    const struct attention *op = &p.op;
    size_t q_bytes = tensor_bytes(op->q), k_bytes = attended_keys(p) * p.keys.k.width * sizeof(bf16);
    size_t dk_bytes = CHUNKED ? 4 * k_bytes : k_bytes; /* a chunk reads and writes fp32 */
    size_t logsumexp_bytes = (size_t)p.batch.rows * op->heads.queries * sizeof(float);
    size_t stats_bytes = attention_backward_workspace(&op->heads, p.batch.rows), key_heads = op->heads.keys;
    size_t key_slots =
        CEIL_DIV(max_context_keys(p), BLOCK_N) + (has_own_keys(p) ? tile_slots(p.batch, {1, BLOCK_N}) : 0);
    launch(device, attention_dq_kernel<HEAD_SIZE, SPARSE, CHUNKED>,
           {tile_slots(p.batch, {p.group, BLOCK_M}) * key_heads, ATTENTION_THREADS, sizeof(dq_shared<HEAD_SIZE>)},
           4 * q_bytes + 2 * k_bytes + logsumexp_bytes + stats_bytes, p, dout, dqkv);
    launch(device, attention_dkv_kernel<HEAD_SIZE, SPARSE, CHUNKED>,
           {key_slots * key_heads, ATTENTION_THREADS, sizeof(dkv_shared<HEAD_SIZE>)},
           2 * q_bytes + 2 * k_bytes + 2 * dk_bytes + stats_bytes, p, dout,
           CHUNKED ? p.keys.dk : attention_keys(op, dqkv), CHUNKED ? p.keys.dv : attention_values(op, dqkv));
}

template <int HEAD_SIZE>
static void launch_backward(struct device *device, const attention_params &p, struct tensor dout, struct tensor dqkv)
{
    auto dense = p.keys.dk.data ? launch_kernels<HEAD_SIZE, false, true> : launch_kernels<HEAD_SIZE, false, false>;
    auto sparse = p.keys.dk.data ? launch_kernels<HEAD_SIZE, true, true> : launch_kernels<HEAD_SIZE, true, false>;
    (p.op.selection.bits ? sparse : dense)(device, p, dout, dqkv);
}

void attention_backward(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv)
{
    attention_params p = params_of(op);
    p.aligned = p.aligned && has_aligned_rows(dout);
    if (p.keys.dk.data && !p.keys.accumulates) {
        device->zero(device, p.keys.dk.data, tensor_extent(p.keys.dk));
        device->zero(device, p.keys.dv.data, tensor_extent(p.keys.dv));
    }
    DISPATCH_HEAD_SIZE(op->heads.size, launch_backward)(device, p, dout, dqkv);
}
