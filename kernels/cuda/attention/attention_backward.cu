/* Attention's backward pass, in two kernels that each own what they write, so that no sum needs atomics.
 *
 *     P = exp(scale q k' - logsumexp)     dP = dout v'     dS = P (dP - delta), where delta = dout . out
 *     dq = scale dS k                   dk = scale dS' q                      dv = P' dout
 *
 * The first streams keys past a tile of queries, like the forward pass. The second streams queries past a tile of keys.
 * Tiles are counted from the start of a segment or from position 0, so a tree's gradients have the same bits wherever
 * it lies in the batch. */
#include "kernels/cuda/attention/head_tiles.cuh"

/* What the first kernel leaves in the workspace for the second. One that is all zeros hides every key. */
struct __align__(16) query_summary
{
    float log2_sum;
    int seen; /* positions */
    float delta, unused;
};

size_t attention_backward_workspace(const struct head_shape *heads, int rows)
{
    return (size_t)rows * heads->queries * sizeof(query_summary);
}

/* The workspace is [query heads][rows]. */
INLINE query_summary *summary_at(const attention_params &p, int row, int head)
{
    return (query_summary *)p.op.workspace + (size_t)head * p.batch.rows + row;
}

/* By a quad, which has the query's row of dout in shared memory. */
template <int SIZE>
INLINE query_summary summarize(const attention_params &p, const query_list &queries, int index, const bf16 *dout)
{
    query q = query_in(queries, index);
    const bf16 *out = head_at(p, p.op.out, q.exists ? q.row : 0, q.head);
    float delta = 0;
    UNROLLED
    for (int i = 0; i < SIZE; i += QUAD * CHUNK) {
        int column = i + (int)(threadIdx.x % QUAD) * CHUNK;
        float x[CHUNK], dx[CHUNK];
        load_chunk(x, out + column, q.exists ? p.op.heads.size - column : 0);
        load_chunk(dx, dout + column, CHUNK);
        UNROLLED
        for (int k = 0; k < CHUNK; k++)
            delta = fmaf(x[k], dx[k], delta);
    }
    float logsumexp = q.exists ? p.op.logsumexps[(size_t)q.row * p.op.heads.queries + q.head] : 0;
    query_summary summary = {logsumexp * LOG2_E, positions_seen(queries, index), team_sum<QUAD>(delta)};
    if (q.exists && threadIdx.x % QUAD == 0)
        *summary_at(p, q.row, q.head) = summary;
    return summary;
}

INLINE float probability(const attention_params &p, float score, float log2_sum, bool visible)
{
    return fast_exp2(visible ? fmaf(score, p.scale_log2, -log2_sum) : -INFINITY);
}

template <int SIZE> struct dq_memory {
    key_ring<SIZE> ring; /* with the values in the first half of a step, since the keys are needed last */
    tile_row<SIZE> q[QUERY_TILE], dout[QUERY_TILE];
};

/* The grid is [slot][key head], with the late tiles first, since they cost the most. */
template <int SIZE>
__global__ void THREADS_IN_BLOCK(ATTENTION_THREADS)
    attention_dq_kernel(attention_params p, struct tensor dout, struct tensor dqkv)
{
    dq_memory<SIZE> &memory = shared<dq_memory<SIZE>>();
    int head = blockIdx.x % p.op.heads.keys, slot = (gridDim.x - 1 - blockIdx.x) / p.op.heads.keys;
    const tile_start tile = find_tile(p.batch, {p.group, QUERY_TILE}, slot);
    const query_list queries = queries_of(p, tile.segment, head);
    if (tile.first >= queries.count)
        return;
    int end = positions_seen(queries, tile.first + QUERY_TILE - 1);
    key_reader reader = {tile.segment, head, end};
    auto load = [&](tile_row<SIZE> *to, int first, bool keys) {
        load_keys_async<SIZE>(to, p, keys ? p.op.k : p.v, reader, first);
    };
    load_queries_async<SIZE>(memory.q, p, p.op.q, queries, tile.first);
    load_queries_async<SIZE>(memory.dout, p, dout, queries, tile.first);
    ring_start(memory.ring, 0, end, load);

    int top = warp_index() * WARP_ROWS, first_query = tile.first + top;
    int warp_end = first_query < queries.count ? positions_seen(queries, first_query + WARP_ROWS - 1) : 0;
    left_operand<SIZE, SIZE <= 128> own_q, own_dout;
    query_summary own[2] = {};
    if (warp_end > 0) {
        own[0] = summarize<SIZE>(p, queries, first_query + lane_row(0), memory.dout[top + lane_row(0)]);
        own[1] = summarize<SIZE>(p, queries, first_query + lane_row(1), memory.dout[top + lane_row(1)]);
        set_operand(own_q, memory.q + top);
        set_operand(own_dout, memory.dout + top);
    }
    float dq[SIZE / 8][4];
    clear(dq);
    for (int first = 0; first < end; first += TILE) {
        MAIN_LOOP
        float scores[TILE / 8][4], dscores[TILE / 8][4];
        if (first < warp_end)
            multiply_transposed(dscores, own_dout, ring_tile(memory.ring, first, 0));
        ring_advance(memory.ring, first, 1, end, load);
        if (first < warp_end) {
            multiply_transposed(scores, own_q, ring_tile(memory.ring, first, 1));
            UNROLLED
            for (int n = 0; n < TILE / 2; n++) {
                int j = n / 4, i = n % 4;
                const query_summary &query = own[i / 2];
                dscores[j][i] = probability(p, scores[j][i], query.log2_sum, lane_column(j, i) < query.seen - first) *
                                (dscores[j][i] - query.delta);
            }
            unsigned weights[TILE / 16][4];
            round_weights(weights, dscores);
            add_product<SIZE>(dq, weights, ring_tile(memory.ring, first, 1));
        }
        ring_advance(memory.ring, first + TILE, 0, end, load);
    }
    if (warp_end == 0)
        return;
    store_sums<SIZE>(dq, {p.scale, p.scale}, memory.q + top, p.op.heads.size, [&](int row) {
        query q = query_in(queries, first_query + row);
        return q.exists ? query_at(p, dqkv, q.row, q.head) : NULL;
    });
}

/* One warp has too few registers for both dk and dv of a wide head, so two warps share each 16 keys. The first holds k,
 * works out P' from q, and sums dv. The second holds v, works out dP' from dout, is handed P', and sums dk. Both run
 * the same products, with q and dout changing places. */
enum key_warp { SUMS_DV, SUMS_DK };

template <int SIZE> struct query_stage {
    tile_row<SIZE> rows[2][TILE]; /* q and dout, each under the kind of warp that multiplies it first */
    query_summary summaries[TILE];
};

template <int SIZE> struct dkv_memory {
    query_stage<SIZE> stages[2];
    uint4 probabilities[TILE / 16][ATTENTION_THREADS / 2]; /* as operands, lane for lane */
};

/* Goes through a segment's queries of one key head: TILE rows at a time, and for those one query head after another. */
struct query_cursor {
    int row, end_row, head;
};

/* Starts to fill a stage, and moves the cursor on. */
template <int SIZE>
INLINE void load_stage_async(query_stage<SIZE> &stage, const attention_params &p, struct tensor dout, int key_head,
                             query_cursor &next)
{
    int rows = next.end_row - next.row, own = (int)threadIdx.x;
    load_tile_async<SIZE>(stage.rows[SUMS_DV], p, head_at(p, p.op.q, next.row, next.head), p.op.q.stride, rows);
    load_tile_async<SIZE>(stage.rows[SUMS_DK], p, head_at(p, dout, next.row, next.head), dout.stride, rows);
    if (own < TILE)
        cp_async(&stage.summaries[own], summary_at(p, next.row + MIN(own, rows - 1), next.head),
                 own < rows ? (int)sizeof(query_summary) : 0);
    cp_async_commit();
    if (++next.head == heads_first_query(&p.op.heads, key_head + 1))
        next = {next.row + TILE, next.end_row, heads_first_query(&p.op.heads, key_head)};
}

/* The position at which the path to a descendant leaves a segment. A segment never leaves itself. */
INLINE int branch_position(const attention_params &p, int segment, int descendant)
{
    int position = INT32_MAX;
    for (; descendant != segment; descendant = p.batch.segments[descendant].parent)
        position = MIN(position, p.batch.segments[descendant].position);
    return position;
}

/* Turns a warp's scores into P', for its keys from `position` on. Those from `branch` on are hidden from all. */
INLINE void to_probabilities(const attention_params &p, float (&scores)[TILE / 8][4], const query_summary *summaries,
                             int position, int branch)
{
    UNROLLED
    for (int n = 0; n < TILE / QUAD; n++) {
        int j = n / 2, i = n % 2;
        const query_summary &query = summaries[lane_column(j, i)];
        const int visible = MIN(query.seen, branch) - position;
        const float log2_sum = query.log2_sum;
        scores[j][i] = probability(p, scores[j][i], log2_sum, lane_row(0) < visible);
        scores[j][i + 2] = probability(p, scores[j][i + 2], log2_sum, lane_row(1) < visible);
    }
}

/* Turns a warp's dP' into dS'. */
INLINE void to_score_gradients(float (&scores)[TILE / 8][4], const unsigned (&probabilities)[TILE / 16][4],
                               const query_summary *summaries)
{
    UNROLLED
    for (int n = 0; n < TILE / 2; n++) {
        int j = n / 4, i = n % 4;
        unsigned pair = probabilities[j / 2][j % 2 * 2 + i / 2];
        scores[j][i] = (i % 2 ? high_half(pair) : low_half(pair)) * (scores[j][i] - summaries[lane_column(j, i)].delta);
    }
}

/* The grid is [slot][key head]. A tile of keys meets the later queries of its segment, then those of each descendant.
 */
template <int SIZE>
__global__ void __launch_bounds__(ATTENTION_THREADS, SIZE <= 128 ? 3 : 1)
    attention_dkv_kernel(attention_params p, struct tensor dout, struct tensor dk, struct tensor dv)
{
    dkv_memory<SIZE> &memory = shared<dkv_memory<SIZE>>();
    int head = blockIdx.x % p.op.heads.keys;
    const tile_start tile = find_tile(p.batch, {1, TILE}, blockIdx.x / p.op.heads.keys);
    const struct segment &segment = p.batch.segments[tile.segment];
    int first_row = segment.first_row + tile.first, position = segment.position + tile.first;
    int keys = segment.rows - tile.first;
    if (keys <= 0)
        return;
    load_tile_async<SIZE>(memory.stages[1].rows[SUMS_DV], p, head_at(p, p.op.k, first_row, head), p.op.k.stride, keys);
    load_tile_async<SIZE>(memory.stages[1].rows[SUMS_DK], p, head_at(p, p.v, first_row, head), p.v.stride, keys);
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();

    int kind = warp_index() / 2, top = warp_index() % 2 * WARP_ROWS, pair_lane = threadIdx.x % (ATTENTION_THREADS / 2);
    bool has_keys = top < keys;
    left_operand<SIZE> own;
    set_operand(own, memory.stages[1].rows[kind] + top);
    float sums[SIZE / 8][4];
    clear(sums);
    int current = 0; /* the stage for the next queries; no warp is still reading it */
    for (int reader = tile.segment; reader <= tile.segment + segment.descendants; reader++) {
        const query_list queries = queries_of(p, reader, head);
        int branch = branch_position(p, tile.segment, reader);
        query_cursor next = {reader == tile.segment ? first_row : queries.first_row,
                             queries.first_row + p.batch.segments[reader].rows, queries.first_head};
        if (branch <= position || queries.count == 0)
            continue;
        load_stage_async(memory.stages[current], p, dout, head, next);
        for (bool more = true; more; current ^= 1) {
            MAIN_LOOP
            const query_stage<SIZE> &stage = memory.stages[current];
            cp_async_wait<0>();
            __syncthreads();
            more = next.row < next.end_row;
            if (more)
                load_stage_async(memory.stages[current ^ 1], p, dout, head, next);
            float scores[TILE / 8][4];
            unsigned weights[TILE / 16][4];
            if (has_keys)
                multiply_transposed(scores, own, stage.rows[kind]);
            if (has_keys && kind == SUMS_DV) {
                to_probabilities(p, scores, stage.summaries, position + top, branch);
                round_weights(weights, scores);
                UNROLLED
                for (int k = 0; k < TILE / 16; k++)
                    memory.probabilities[k][pair_lane] = {weights[k][0], weights[k][1], weights[k][2], weights[k][3]};
            }
            __syncthreads();
            if (has_keys && kind == SUMS_DK) {
                UNROLLED
                for (int k = 0; k < TILE / 16; k++) {
                    uint4 bits = memory.probabilities[k][pair_lane];
                    weights[k][0] = bits.x, weights[k][1] = bits.y, weights[k][2] = bits.z, weights[k][3] = bits.w;
                }
                to_score_gradients(scores, weights, stage.summaries);
                round_weights(weights, scores);
            }
            if (has_keys)
                add_product<SIZE>(sums, weights, stage.rows[1 - kind]);
        }
    }
    float factor = kind == SUMS_DK ? p.scale : 1;
    store_sums<SIZE>(sums, {factor, factor}, memory.stages[current].rows[kind] + top, p.op.heads.size, [&](int row) {
        if (tile.first + top + row >= segment.rows)
            return (bf16 *)NULL;
        return kind == SUMS_DK ? head_at(p, dk, first_row + top + row, head)
                               : head_at(p, dv, first_row + top + row, head);
    });
}

template <int SIZE>
static void launch_backward(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv)
{
    static_assert(sizeof(dq_memory<SIZE>) <= 99 * KIB && sizeof(dkv_memory<SIZE>) <= 99 * KIB);
    attention_params p = params_of(op);
    p.aligned = p.aligned && has_aligned_rows(dout);
    size_t queries = tensor_bytes(op->q), keys = tensor_bytes(op->k), key_heads = op->heads.keys;
    size_t logsumexps = (size_t)p.batch.rows * op->heads.queries * sizeof(float);
    size_t summaries = attention_backward_workspace(&op->heads, p.batch.rows);
    launch(device, attention_dq_kernel<SIZE>,
           {tile_slots(p.batch, {p.group, QUERY_TILE}) * key_heads, ATTENTION_THREADS, sizeof(dq_memory<SIZE>)},
           4 * queries + 2 * keys + logsumexps + summaries, p, dout, dqkv);
    launch(device, attention_dkv_kernel<SIZE>,
           {tile_slots(p.batch, {1, TILE}) * key_heads, ATTENTION_THREADS, sizeof(dkv_memory<SIZE>)},
           2 * queries + 4 * keys + summaries, p, dout, attention_keys(op, dqkv), attention_values(op, dqkv));
}

void attention_backward(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv)
{
    FOR_SIZE(op->heads.size, launch_backward)(device, op, dout, dqkv);
}
