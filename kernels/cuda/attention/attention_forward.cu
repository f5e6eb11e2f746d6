/* Attention's forward pass, after FlashAttention-2. One kernel serves training, prefill and decoding.
 *
 * A block has a tile of queries that share a key head, 16 to a warp, and streams the keys and values past them. In
 * decoding only one warp has queries, and the others just keep the loads in flight.
 *
 * The positions are cut into parts of PART, and those into steps of TILE, both counted from position 0. Each part has
 * an online softmax of its own, and the parts are merged in order. A block usually does all its parts in turn. When
 * that would leave the GPU idle, each part gets a block and a second kernel merges them, with the same arithmetic. A
 * step or a part that is hidden from a query multiplies its sums by 1 and adds 0. So a query's bits depend neither on
 * its neighbours, nor on where its keys lie, nor on which way the parts were run. */
#include "kernels/cuda/attention/head_tiles.cuh"

constexpr int PART = 256;
constexpr size_t MOST_SPLIT_BYTES = 64 * MIB;
constexpr int BLOCKS_PER_SM = 3; /* that fit, with heads of up to 128 */

/* The maximum of no scores. It is finite, so that the difference of two of them is 0. */
constexpr float NO_SCORE = -1e30F;

/* The highest scaled score so far, and the sum of 2 to the power of each score less that. */
struct __align__(8) softmax_state
{
    float maximum, total;
};

/* What the weighted values of earlier parts, and of the one after them, are multiplied by when they are added up. */
struct merge_factors {
    float earlier, later;
};

INLINE float merged(float earlier, float later, merge_factors factors)
{
    return fmaf(later, factors.later, earlier * factors.earlier);
}

/* `later` becomes the state of both. */
INLINE merge_factors merge_states(softmax_state earlier, softmax_state &later)
{
    float maximum = fmaxf(earlier.maximum, later.maximum);
    merge_factors factors = {fast_exp2(earlier.maximum - maximum), fast_exp2(later.maximum - maximum)};
    later = {maximum, merged(earlier.total, later.total, factors)};
    return factors;
}

INLINE float output_factor(softmax_state state)
{
    return __fdividef(1, state.total);
}

INLINE float logsumexp(softmax_state state)
{
    return fmaf(state.maximum, (float)M_LN2, logf(state.total));
}

/* Where the parts leave their results when they run side by side. Otherwise there is one part and no memory. */
struct split {
    int parts;
    float *sums;           /* [parts][rows][query heads][size] */
    softmax_state *states; /* [parts][rows][query heads] */
};

INLINE size_t split_index(const attention_params &p, int part, int row, int head)
{
    return ((size_t)part * p.batch.rows + row) * p.op.heads.queries + head;
}

/* A lane's share of the part that its warp is working on. Until the part ends, a total is over the lane's own columns.
 */
template <int SIZE> struct partial {
    float sums[SIZE / 8][4];
    softmax_state states[2];
};

template <int SIZE> struct forward_memory {
    key_ring<SIZE> ring;
    union {
        tile_row<SIZE> queries[QUERY_TILE]; /* until they are in registers */

        /* Each thread's merge of the earlier parts, for which it has no registers to spare. */
        struct {
            float4 sums[SIZE / 8][ATTENTION_THREADS];
            softmax_state states[2][ATTENTION_THREADS];
        } earlier;
    };
};

template <int SIZE> INLINE void begin_part(partial<SIZE> &part)
{
    clear(part.sums);
    part.states[0] = part.states[1] = {NO_SCORE, 0};
}

/* Completes the totals, and merges in the earlier parts if there are any. */
template <int SIZE> INLINE void end_part(partial<SIZE> &part, const forward_memory<SIZE> &memory, bool has_earlier)
{
    UNROLLED
    for (int r = 0; r < 2; r++)
        part.states[r].total = team_sum<QUAD>(part.states[r].total);
    if (!has_earlier)
        return;
    merge_factors upper = merge_states(memory.earlier.states[0][threadIdx.x], part.states[0]);
    merge_factors lower = merge_states(memory.earlier.states[1][threadIdx.x], part.states[1]);
    UNROLLED
    for (int j = 0; j < SIZE / 8; j++) {
        float4 earlier = memory.earlier.sums[j][threadIdx.x];
        float *sums = part.sums[j];
        sums[0] = merged(earlier.x, sums[0], upper), sums[1] = merged(earlier.y, sums[1], upper);
        sums[2] = merged(earlier.z, sums[2], lower), sums[3] = merged(earlier.w, sums[3], lower);
    }
}

template <int SIZE> INLINE void keep_as_earlier(const partial<SIZE> &part, forward_memory<SIZE> &memory)
{
    memory.earlier.states[0][threadIdx.x] = part.states[0];
    memory.earlier.states[1][threadIdx.x] = part.states[1];
    UNROLLED
    for (int j = 0; j < SIZE / 8; j++)
        memory.earlier.sums[j][threadIdx.x] = {part.sums[j][0], part.sums[j][1], part.sums[j][2], part.sums[j][3]};
}

/* Hides from the lane's two rows all but the first so many of a step's positions. */
INLINE void mask(float (&scores)[TILE / 8][4], int upper_visible, int lower_visible)
{
    UNROLLED
    for (int n = 0; n < TILE / 2; n++) {
        int j = n / 4, i = n % 4;
        scores[j][i] = lane_column(j, i) < (i < 2 ? upper_visible : lower_visible) ? scores[j][i] : -INFINITY;
    }
}

/* One step of the online softmax for the lane's row `r`. The scores become weights, and the sums shrink to match. */
template <int SIZE> INLINE void softmax_step(partial<SIZE> &part, float (&scores)[TILE / 8][4], int r, float scale)
{
    softmax_state &state = part.states[r];
    float highest = -INFINITY, total = 0;
    UNROLLED
    for (int i = 0; i < TILE / QUAD; i++)
        highest = fmaxf(highest, scores[i / 2][2 * r + i % 2]);
    float maximum = fmaxf(state.maximum, team_max<QUAD>(highest) * scale), factor = fast_exp2(state.maximum - maximum);
    UNROLLED
    for (int i = 0; i < TILE / QUAD; i++) {
        float &score = scores[i / 2][2 * r + i % 2];
        score = fast_exp2(fmaf(score, scale, -maximum));
        total += score;
    }
    state = {maximum, fmaf(state.total, factor, total)};
    UNROLLED
    for (int j = 0; j < SIZE / 8; j++)
        part.sums[j][2 * r] *= factor, part.sums[j][2 * r + 1] *= factor;
}

template <int SIZE>
INLINE void store_part(const attention_params &p, const split &split, int index, const partial<SIZE> &part,
                       const query_list &queries, int first_query)
{
    UNROLLED
    for (int r = 0; r < 2; r++) {
        query q = query_in(queries, first_query + lane_row(r));
        if (!q.exists)
            continue;
        size_t at = split_index(p, index, q.row, q.head);
        if (threadIdx.x % QUAD == 0)
            split.states[at] = part.states[r];
        UNROLLED
        for (int j = 0; j < SIZE / 8; j++)
            if (lane_column(j, 0) < p.op.heads.size)
                *(float2 *)&split.sums[at * p.op.heads.size + lane_column(j, 0)] = {part.sums[j][2 * r],
                                                                                    part.sums[j][2 * r + 1]};
    }
}

template <int SIZE>
INLINE void store_output(const attention_params &p, const partial<SIZE> &whole, const query_list &queries,
                         int first_query, tile_row<SIZE> *staging)
{
    float factors[2];
    UNROLLED
    for (int r = 0; r < 2; r++) {
        query q = query_in(queries, first_query + lane_row(r));
        if (p.op.logsumexps && q.exists && threadIdx.x % QUAD == 0)
            p.op.logsumexps[(size_t)q.row * p.op.heads.queries + q.head] = logsumexp(whole.states[r]);
        factors[r] = output_factor(whole.states[r]);
    }
    store_sums<SIZE>(whole.sums, factors, staging, p.op.heads.size, [&](int row) {
        query q = query_in(queries, first_query + row);
        return q.exists ? head_at(p, p.op.out, q.row, q.head) : NULL;
    });
}

/* The grid is [part][slot][key head], with the late tiles first, since they cost the most. */
template <int SIZE, bool PAGED>
__global__ void __launch_bounds__(ATTENTION_THREADS, SIZE <= 128 ? BLOCKS_PER_SM : 1)
    attention_forward_kernel(attention_params p, split split)
{
    forward_memory<SIZE> &memory = shared<forward_memory<SIZE>>();
    const tiling cut = {p.group, QUERY_TILE};
    int head = blockIdx.x % p.op.heads.keys, item = blockIdx.x / p.op.heads.keys, slots = tile_slots(p.batch, cut);
    const tile_start tile = find_tile(p.batch, cut, slots - 1 - item % slots);
    const query_list queries = queries_of(p, tile.segment, head);
    if (tile.first >= queries.count)
        return;
    int begin = PAGED ? item / slots * PART : 0, end = positions_seen(queries, tile.first + QUERY_TILE - 1);
    if (PAGED && split.parts > 1)
        end = MIN(end, begin + PART);
    if (begin >= end)
        return;

    /* A page's address is fetched a half step before it is needed. */
    auto page_of = [&](int position) { return p.batch.segments[tile.segment].pages[position / KV_PAGE]; };
    void *page = PAGED ? page_of(begin) : NULL;
    key_reader reader = {tile.segment, head, end};
    auto load = [&](tile_row<SIZE> *to, int first, bool values) {
        if constexpr (PAGED) {
            load_tile_async<SIZE>(to, p, plane_at(p, page, values, head), plane_row_size(p), end - first);
            if (values && first + TILE < end)
                page = page_of(first + TILE);
        } else {
            load_keys_async<SIZE>(to, p, values ? p.v : p.op.k, reader, first);
        }
    };
    load_queries_async<SIZE>(memory.queries, p, p.op.q, queries, tile.first);
    ring_start(memory.ring, begin, end, load);

    int first_query = tile.first + warp_index() * WARP_ROWS;
    int warp_end = first_query < queries.count ? positions_seen(queries, first_query + WARP_ROWS - 1) : 0;
    const int seen[] = {positions_seen(queries, first_query + lane_row(0)),
                        positions_seen(queries, first_query + lane_row(1))};
    left_operand<SIZE> q;
    if (warp_end > 0)
        set_operand(q, memory.queries + warp_index() * WARP_ROWS);
    partial<SIZE> part;
    begin_part(part);
    for (int first = begin; first < end; first += TILE) {
        MAIN_LOOP
        unsigned weights[TILE / 16][4];
        if (first < warp_end) {
            if (first % PART == 0 && first > begin) {
                end_part(part, memory, first > PART);
                keep_as_earlier(part, memory);
                begin_part(part);
            }
            float scores[TILE / 8][4];
            multiply_transposed(scores, q, ring_tile(memory.ring, first, 0));
            if (first + TILE > seen[0])
                mask(scores, seen[0] - first, seen[1] - first);
            softmax_step(part, scores, 0, p.scale_log2);
            softmax_step(part, scores, 1, p.scale_log2);
            round_weights(weights, scores);
        }
        ring_advance(memory.ring, first, 1, end, load);
        if (first < warp_end)
            add_product<SIZE>(part.sums, weights, ring_tile(memory.ring, first, 1));
        ring_advance(memory.ring, first + TILE, 0, end, load);
    }
    if (warp_end <= begin)
        return;
    end_part(part, memory, MIN(warp_end, end) > begin + PART);
    const query_list stored = queries_of(p, tile.segment, head); /* read again, to leave the loop its registers */
    if (PAGED && split.parts > 1)
        store_part(p, split, begin / PART, part, stored, first_query);
    else
        store_output(p, part, stored, first_query, memory.ring.rows + warp_index() * WARP_ROWS);
}

/* Of the parts' results for so many queries. */
static size_t split_bytes(size_t parts, size_t queries, int size)
{
    return parts * queries * ((size_t)size * sizeof(float) + sizeof(softmax_state));
}

/* A thread takes two columns of a query, and fetches several parts at a time so as not to wait for each. */
static void merge_parts(struct device *device, const attention_params &p, const split &split, size_t bytes)
{
    constexpr int FETCHED = 8;
    unsigned pairs = p.op.heads.size / 2;
    for_each(device, (size_t)p.batch.rows * p.op.heads.queries * pairs, bytes, [=] __device__(size_t item) {
        int query = (int)((unsigned)item / pairs), column = (int)((unsigned)item % pairs * 2);
        int row = query / p.op.heads.queries, head = query % p.op.heads.queries;
        int segment = p.batch.row_segments[row], parts = p.batch.positions[row] / PART + 1;
        if (segment < 0)
            return;
        softmax_state whole = {NO_SCORE, 0};
        float2 sum = {0, 0};
        for (int first = 0; first < parts; first += FETCHED) {
            softmax_state states[FETCHED];
            float2 sums[FETCHED];
            UNROLLED
            for (int i = 0; i < FETCHED; i++) {
                size_t at = split_index(p, MIN(first + i, parts - 1), row, head);
                states[i] = split.states[at];
                sums[i] = *(const float2 *)&split.sums[at * p.op.heads.size + column];
            }
            UNROLLED
            for (int i = 0; i < FETCHED; i++) {
                merge_factors factors = merge_states(whole, states[i]);
                if (first + i < parts) {
                    sum = {merged(sum.x, sums[i].x, factors), merged(sum.y, sums[i].y, factors)};
                    whole = states[i];
                }
            }
        }
        *(unsigned *)(head_at(p, p.op.out, row, head) + column) = scaled_pair(sum.x, sum.y, output_factor(whole));
        if (p.op.logsumexps && column == 0)
            p.op.logsumexps[query] = logsumexp(whole);
    });
}

/* With fewer warps that have queries, the parts run side by side. That pays for a few sequences on any GPU. */
static size_t enough_warps(const struct device *device)
{
    return MAX((size_t)BLOCKS_PER_SM * device->threads, (size_t)32);
}

static split plan_split(const struct device *device, const attention_params &p)
{
    const struct batch_description &batch = p.batch;
    size_t warps = (size_t)tile_slots(batch, {p.group, WARP_ROWS}) * p.op.heads.keys;
    size_t parts = CEIL_DIV(batch.max_context, PART), queries = (size_t)batch.rows * p.op.heads.queries;
    if (!batch.paged || parts < 2 || warps >= enough_warps(device) || queries > enough_warps(device) * WARP_ROWS ||
        split_bytes(parts, queries, p.op.heads.size) > MOST_SPLIT_BYTES)
        return {1};
    float *sums = (float *)p.op.workspace;
    return {(int)parts, sums, (softmax_state *)(sums + parts * queries * p.op.heads.size)};
}

static size_t attention_workspace(const struct device *device, const struct head_shape *heads,
                                  const struct batch_description *batch, bool backward)
{
    if (!batch->paged)
        return backward ? attention_backward_workspace(heads, batch->rows) : 0;
    size_t queries = MIN((size_t)batch->rows * heads->queries, enough_warps(device) * WARP_ROWS);
    return MIN(split_bytes(CEIL_DIV(batch->max_context, PART), queries, heads->size), MOST_SPLIT_BYTES);
}

template <int SIZE>
static void launch_forward(struct device *device, const attention_params &p, const split &split, size_t bytes)
{
    static_assert(sizeof(forward_memory<SIZE>) <= 99 * KIB);
    size_t blocks = (size_t)split.parts * tile_slots(p.batch, {p.group, QUERY_TILE}) * p.op.heads.keys;
    launch(device, p.batch.paged ? attention_forward_kernel<SIZE, true> : attention_forward_kernel<SIZE, false>,
           {blocks, ATTENTION_THREADS, sizeof(forward_memory<SIZE>)}, bytes, p, split);
}

static void attention_forward(struct device *device, const struct attention *op)
{
    const attention_params p = params_of(op);
    const split split = plan_split(device, p);
    size_t queries = (size_t)p.batch.rows * op->heads.queries;
    size_t positions = p.batch.paged ? p.batch.attended_positions : (size_t)p.batch.rows;
    size_t read = tensor_bytes(op->q) + 2 * positions * p.v.width * sizeof(bf16);
    size_t written = tensor_bytes(op->out) + (op->logsumexps ? queries * sizeof(float) : 0);
    size_t partials = split_bytes(split.parts, queries, op->heads.size);
    FOR_SIZE(op->heads.size, launch_forward)(device, p, split, read + (split.parts > 1 ? partials : written));
    if (split.parts > 1)
        merge_parts(device, p, split, partials + written);
}

void cuda_install_attention(struct device *device)
{
    heads_install(device);
    device->attention.workspace = attention_workspace;
    device->attention.forward = attention_forward;
    device->attention.backward = attention_backward;
}
