/* Attention's forward pass, after FlashAttention-2. One kernel serves training, prefill and decoding.
 *
 * A block takes BLOCK_M queries that share a key head, 16 per warp, and loops over the keys and values. In decoding
 * only one warp has queries, and the others just keep the loads in flight.
 *
 * The positions are cut into splits of SPLIT_SIZE, and the splits into steps of BLOCK_N, both counted from position 0.
 * Each split has its own online softmax, and the splits are merged in order. A block usually processes all its splits
 * one after another. When that would leave the GPU idle, each split gets its own block, as in Flash-Decoding, and a
 * second kernel merges them with the same arithmetic. A step or split that is masked for a query multiplies its
 * accumulators by 1 and adds 0. A query's bits therefore do not depend on the other queries of its tile, on where its
 * keys are stored, or on whether the splits ran in parallel. For the same reason, a block may skip the steps that lie
 * before its sliding windows, or from which it selects nothing. */
#include "kernels/cuda/attention/masks.cuh"
#include "kernels/cuda/attention/softmax.cuh"

/* Ends a query's softmax by merging in its head's sink, if any. Returns the scale that turns the accumulators into the
 * output. */
INLINE float end_softmax(const attention_params &p, softmax_state &state, int head)
{
    if (!p.op.sinks)
        return output_scale(state);
    float rescale = merge_states({p.op.sinks[head] * LOG2_E, 1}, state).later;
    return __fdividef(rescale, state.sum);
}

/* The workspace in which splits that run in parallel leave their results. If they run one after another, `splits` is 1
 * and the pointers are NULL. A row's results start with the first split of its sliding window. */
struct split_plan {
    int splits;
    float *acc;            /* [splits][rows][query heads][head size] */
    softmax_state *states; /* [splits][rows][query heads] */
};

INLINE size_t split_index(const attention_params &p, int split, int row, int head)
{
    return ((size_t)split * p.batch.rows + row) * p.op.heads.queries + head;
}

INLINE int first_split(const attention_params &p, int visible)
{
    return first_in_window(p, visible) / SPLIT_SIZE;
}

template <int HEAD_SIZE> struct attention_shared {
    kv_pipeline<HEAD_SIZE> pipeline;
    union {
        tile_row<HEAD_SIZE> queries[BLOCK_M]; /* needed only until the queries are in registers */

        /* Each thread's merged result of the earlier splits, for which it has no registers to spare. */
        struct {
            float4 acc[HEAD_SIZE / 8][ATTENTION_THREADS];
            softmax_state states[2][ATTENTION_THREADS];
        } earlier;
    };
};

/* Reduces the softmax sums across the quad, and merges in the earlier splits if there are any. */
template <int HEAD_SIZE>
INLINE void end_split(split_acc<HEAD_SIZE> &running, const attention_shared<HEAD_SIZE> &smem, bool has_earlier)
{
    UNROLLED
    for (int r = 0; r < 2; r++)
        running.states[r].sum = warp_reduce_sum<QUAD>(running.states[r].sum);
    if (!has_earlier)
        return;
    merge_scales upper = merge_states(smem.earlier.states[0][threadIdx.x], running.states[0]);
    merge_scales lower = merge_states(smem.earlier.states[1][threadIdx.x], running.states[1]);
    UNROLLED
    for (int j = 0; j < HEAD_SIZE / 8; j++) {
        float4 earlier = smem.earlier.acc[j][threadIdx.x];
        float *acc = running.acc[j];
        acc[0] = merged(earlier.x, acc[0], upper), acc[1] = merged(earlier.y, acc[1], upper);
        acc[2] = merged(earlier.z, acc[2], lower), acc[3] = merged(earlier.w, acc[3], lower);
    }
}

template <int HEAD_SIZE>
INLINE void save_as_earlier(const split_acc<HEAD_SIZE> &running, attention_shared<HEAD_SIZE> &smem)
{
    smem.earlier.states[0][threadIdx.x] = running.states[0];
    smem.earlier.states[1][threadIdx.x] = running.states[1];
    UNROLLED
    for (int j = 0; j < HEAD_SIZE / 8; j++)
        smem.earlier.acc[j][threadIdx.x] = {running.acc[j][0], running.acc[j][1], running.acc[j][2], running.acc[j][3]};
}

template <int HEAD_SIZE>
INLINE void store_split(const attention_params &p, const split_plan &plan, int split,
                        const split_acc<HEAD_SIZE> &running, const query_list &queries, int first_query)
{
    UNROLLED
    for (int r = 0; r < 2; r++) {
        query q = query_in(queries, first_query + acc_row(r));
        int index = split - first_split(p, visible_positions(queries, first_query + acc_row(r)));
        if (!q.exists || index < 0)
            continue;
        size_t at = split_index(p, index, q.row, q.head);
        if (threadIdx.x % QUAD == 0)
            plan.states[at] = running.states[r];
        UNROLLED
        for (int j = 0; j < HEAD_SIZE / 8; j++)
            if (acc_column(j, 0) < p.op.heads.size)
                *(float2 *)&plan.acc[at * p.op.heads.size + acc_column(j, 0)] = {running.acc[j][2 * r],
                                                                                 running.acc[j][2 * r + 1]};
    }
}

template <int HEAD_SIZE>
INLINE void store_output(const attention_params &p, const split_acc<HEAD_SIZE> &result, const query_list &queries,
                         int first_query, tile_row<HEAD_SIZE> *staging)
{
    float scales[2];
    UNROLLED
    for (int r = 0; r < 2; r++) {
        query q = query_in(queries, first_query + acc_row(r));
        softmax_state state = result.states[r];
        scales[r] = end_softmax(p, state, q.head);
        if (p.op.logsumexps && q.exists && threadIdx.x % QUAD == 0)
            p.op.logsumexps[(size_t)q.row * p.op.heads.queries + q.head] = logsumexp(state);
    }
    store_acc<HEAD_SIZE>(result.acc, scales, staging, p.op.heads.size, [&](int row) {
        query q = query_in(queries, first_query + row);
        return q.exists ? head_at(p, p.op.out, q.row, q.head) : NULL;
    });
}

/* The grid is [split][slot][key head]. The last tiles come first, because they attend to the most keys. */
template <int HEAD_SIZE, bool PAGED, bool SPARSE>
__global__ void __launch_bounds__(ATTENTION_THREADS, HEAD_SIZE <= 128 && !SPARSE ? BLOCKS_PER_SM : 1)
    attention_forward_kernel(attention_params p, split_plan plan)
{
    attention_shared<HEAD_SIZE> &smem = shared<attention_shared<HEAD_SIZE>>();
    const tile_layout layout = {p.group, BLOCK_M};
    int head = blockIdx.x % p.op.heads.keys, item = blockIdx.x / p.op.heads.keys, slots = tile_slots(p.batch, layout);
    const tile_start tile = find_tile(p.batch, layout, slots - 1 - item % slots);
    const query_list queries = queries_of(p, tile.segment, head);
    if (tile.first >= queries.count)
        return;
    int begin = first_step(p, queries, tile.first), end = visible_positions(queries, tile.first + BLOCK_M - 1);
    if (PAGED && plan.splits > 1) {
        int split_begin = (begin / SPLIT_SIZE + item / slots) * SPLIT_SIZE;
        begin = MAX(begin, split_begin), end = MIN(end, split_begin + SPLIT_SIZE);
    }
    if (begin >= end)
        return;

    /* A page's address is loaded one tile before it is needed, to hide the latency. */
    auto page_of = [&](int position) { return p.batch.segments[tile.segment].pages[position / KV_PAGE]; };
    void *page = PAGED ? page_of(begin) : NULL;
    key_reader reader = {tile.segment, head, end};
    const tile_rows rows = rows_of_tile(queries, tile.first);
    auto load = [&](tile_row<HEAD_SIZE> *to, int first, bool values) {
        bool needed = tile_selects<SPARSE>(p, rows, first);
        if constexpr (PAGED) {
            if (needed)
                load_tile_async<HEAD_SIZE>(to, p, plane_at(p, page, values, head), plane_row_size(p), end - first);
            if (values && first + BLOCK_N < end)
                page = page_of(first + BLOCK_N);
        } else if (needed) {
            load_keys_async<HEAD_SIZE>(to, p, values ? p.keys.v : p.keys.k, reader, first);
        }
    };
    load_queries_async<HEAD_SIZE>(smem.queries, p, p.op.q, queries, tile.first);
    pipeline_start(smem.pipeline, begin, end, load);

    int first_query = tile.first + warp_index() * WARP_ROWS;
    int warp_end = first_query < queries.count ? visible_positions(queries, first_query + WARP_ROWS - 1) : 0;
    warp_end = warp_end > begin ? MIN(warp_end, end) : 0;
    const query_masks masks = masks_of(queries, first_query);
    auto has_earlier_split = [&](int position) { return first_split(p, masks.visible[0]) < position / SPLIT_SIZE; };
    a_operand<HEAD_SIZE> q;
    if (warp_end > 0)
        init_a_operand(q, smem.queries + warp_index() * WARP_ROWS);
    split_acc<HEAD_SIZE> running;
    begin_split(running);
    for (int first = begin; first < end; first += BLOCK_N) {
        MAIN_LOOP
        unsigned probs[BLOCK_N / 16][4];
        bool attends = first < warp_end && warp_selects<SPARSE>(p, masks, first);
        if (attends) {
            float scores[BLOCK_N / 8][4];
            gemm_transposed(scores, q, pipeline_tile(smem.pipeline, first, 0));
            apply_mask(scores, mask_of_step<SPARSE>(p, masks, first));
            softmax_step(running, scores, 0, p.scale_log2);
            softmax_step(running, scores, 1, p.scale_log2);
            acc_to_a_fragments(probs, scores);
        }
        pipeline_advance(smem.pipeline, first, 1, end, load);
        if (attends)
            gemm_accumulate<HEAD_SIZE>(running.acc, probs, pipeline_tile(smem.pipeline, first, 1));
        pipeline_advance(smem.pipeline, first + BLOCK_N, 0, end, load);
        if (first + BLOCK_N < warp_end && (first + BLOCK_N) % SPLIT_SIZE == 0) {
            end_split(running, smem, has_earlier_split(first));
            save_as_earlier(running, smem);
            begin_split(running);
        }
    }
    if (warp_end == 0)
        return;
    bool is_parallel = PAGED && plan.splits > 1;
    end_split(running, smem, !is_parallel && has_earlier_split(warp_end - 1));

    /* Finding the queries again frees registers in the loop. With heads of 256, each variant uses all 255, and
     * the compiler spills in this one unless the tile is found again too. */
    if constexpr (!PAGED && !SPARSE)
        first_query = find_tile(p.batch, layout, slots - 1 - item % slots).first + warp_index() * WARP_ROWS;
    const query_list reloaded_queries = queries_of(p, tile.segment, head);
    if (is_parallel)
        store_split(p, plan, (warp_end - 1) / SPLIT_SIZE, running, reloaded_queries, first_query);
    else
        store_output(p, running, reloaded_queries, first_query, smem.pipeline.rows + warp_index() * WARP_ROWS);
}

/* Merges the results of splits that ran in parallel. A thread takes two columns of a query. */
static void merge_splits(struct device *device, const attention_params &p, const split_plan &plan, size_t bytes)
{
    unsigned pairs = p.op.heads.size / 2;
    for_each(device, (size_t)p.batch.rows * p.op.heads.queries * pairs, bytes, [=] __device__(size_t item) {
        int query = (int)((unsigned)item / pairs), column = (int)((unsigned)item % pairs * 2);
        int row = query / p.op.heads.queries, head = query % p.op.heads.queries;
        int segment = p.batch.row_segments[row], position = p.batch.positions[row];
        int splits = position / SPLIT_SIZE + 1 - first_split(p, position + 1);
        if (segment < 0)
            return;
        softmax_state result;
        float2 sum = merge_pair(result, plan.states + query, plan.acc + (size_t)query * p.op.heads.size + column,
                                (size_t)p.batch.rows * p.op.heads.queries, p.op.heads.size, splits);
        float scale = end_softmax(p, result, head);
        *(unsigned *)(head_at(p, p.op.out, row, head) + column) = scale_and_pack(sum.x, sum.y, scale);
        if (p.op.logsumexps && column == 0)
            p.op.logsumexps[query] = logsumexp(result);
    });
}

/* Returns the most splits that the positions of one tile can fall in, or 1 if they are too few to be worth sharing. */
static size_t max_splits(const attention_params &p)
{
    int positions = p.window + MIN(p.batch.max_segment_rows, BLOCK_M) - 1;
    if (p.window <= SPLIT_SIZE)
        return 1;
    return MIN(CEIL_DIV(p.batch.max_context, SPLIT_SIZE), CEIL_DIV(positions - 1, SPLIT_SIZE) + 1);
}

static split_plan plan_splits(const struct device *device, const attention_params &p)
{
    const struct batch_description &batch = p.batch;
    size_t warps = (size_t)tile_slots(batch, {p.group, WARP_ROWS}) * p.op.heads.keys;
    size_t splits = max_splits(p), queries = (size_t)batch.rows * p.op.heads.queries;
    if (!batch.paged || splits < 2 || warps >= min_busy_warps(device) || queries > min_busy_warps(device) * WARP_ROWS ||
        split_bytes(splits, queries, p.op.heads.size) > MAX_SPLIT_BYTES)
        return {1};
    float *acc = (float *)p.op.workspace;
    return {(int)splits, acc, (softmax_state *)(acc + splits * queries * p.op.heads.size)};
}

template <int HEAD_SIZE>
static void launch_forward(struct device *device, const attention_params &p, const split_plan &plan, size_t bytes)
{
    static_assert(sizeof(attention_shared<HEAD_SIZE>) <= 99 * KIB);
    size_t blocks = (size_t)plan.splits * tile_slots(p.batch, {p.group, BLOCK_M}) * p.op.heads.keys;
    auto dense = p.batch.paged ? attention_forward_kernel<HEAD_SIZE, true, false>
                               : attention_forward_kernel<HEAD_SIZE, false, false>;
    auto sparse = p.batch.paged ? attention_forward_kernel<HEAD_SIZE, true, true>
                                : attention_forward_kernel<HEAD_SIZE, false, true>;
    launch(device, p.op.selection.bits ? sparse : dense,
           {blocks, ATTENTION_THREADS, sizeof(attention_shared<HEAD_SIZE>)}, bytes, p, plan);
}

static void attention_forward(struct device *device, const struct attention *op)
{
    if (op->bidirectional) {
        attention_bidirectional(device, op);
        return;
    }
    const attention_params p = params_of(op);
    const split_plan plan = plan_splits(device, p);
    size_t queries = (size_t)p.batch.rows * op->heads.queries;
    size_t in_windows = (size_t)p.batch.segment_count * (p.window - 1) + p.batch.rows;
    size_t positions = p.batch.paged ? MIN(p.batch.attended_positions, in_windows) : attended_keys(p);
    size_t read = tensor_bytes(op->q) + 2 * positions * p.keys.v.width * sizeof(bf16);
    size_t written = tensor_bytes(op->out) + (op->logsumexps ? queries * sizeof(float) : 0);
    size_t partials = split_bytes(plan.splits, queries, op->heads.size);
    DISPATCH_HEAD_SIZE(op->heads.size, launch_forward)(device, p, plan, read + (plan.splits > 1 ? partials : written));
    if (plan.splits > 1)
        merge_splits(device, p, plan, partials + written);
}

void cuda_install_attention(struct device *device)
{
    heads_install(device);
    device->attention.forward = attention_forward;
    device->attention.backward = attention_backward;
}
