/* Latent attention's forward pass. One kernel serves training, prefill and decoding, with or without a selection.
 *
 * A block takes one tile of queries (kernels/latent_tiles.h), and loops over its keys, which are also the values. A key
 * is too wide for one warp's registers, so SLICES warps share each 16 queries. Each has a slice of the columns: it
 * computes that slice's term of the scores, adds up all terms through shared memory, and sums the values of its slice.
 *
 * With a selection, a first kernel lists each row's keys, and an "index" counts along that list. Otherwise it is the
 * position. The indexes are cut into splits that are merged in order, whether they run one after another or side by
 * side, as in attention_forward.cu. So a query's bits do not depend on its tile, or on where its keys are stored. */
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/latent/latent.cuh"

constexpr int SLICES = 4;
constexpr int LATENT_THREADS = TILE_QUERIES / WARP_ROWS * SLICES * WARP;
static_assert(LATENT_THREADS == BLOCK_N * LANES_PER_ROW && LANES_PER_ROW * VEC == LATENT_PLANE_WIDTH);

/* A chunk, and its part of the workspace beside the absorbed queries. */
struct chunk_params {
    struct latent_chunk chunk;
    int splits;            /* how many run side by side; 1 if they run one after another */
    float *acc;            /* [splits][rows][heads][absorbed pitch]: the results of splits that run side by side */
    softmax_state *states; /* [splits][rows][heads] */
    const char **lists;    /* [rows][list_stride]: the addresses of the selected keys */
    int *counts;           /* [rows]: the lengths of those lists */
    int list_stride;
};

/* Each thread lists the keys of a range of the mask's words. The grid has a block for each row of the chunk. */
__global__ void LAUNCH_BOUNDS(LATENT_THREADS) list_selected_keys_kernel(latent_params p, chunk_params c)
{
    int(&warp_counts)[LATENT_THREADS / WARP] = shared<int[LATENT_THREADS / WARP]>();
    const int row = c.chunk.first_row + blockIdx.x, segment = p.batch.row_segments[row];
    if (segment < 0)
        return;
    const int position = p.batch.positions[row], words = position / 32 + 1, share = CEIL_DIV(words, LATENT_THREADS);
    const int first_word = threadIdx.x * share, end_word = MIN(first_word + share, words);
    int count = 0;
    for (int word = first_word; word < end_word; word++)
        count += __popc(latent_selected(&p.op.selection, row, position, word));
    int end = count;
    UNROLLED
    for (int distance = 1; distance < WARP; distance *= 2) {
        int before = __shfl_up_sync(ALL_LANES, end, distance);
        end += lane_index() >= distance ? before : 0;
    }
    if (lane_index() == WARP - 1)
        warp_counts[warp_index()] = end;
    __syncthreads();
    for (int warp = 0; warp < warp_index(); warp++)
        end += warp_counts[warp];
    if (threadIdx.x == LATENT_THREADS - 1)
        c.counts[blockIdx.x] = MIN(end, p.op.max_selected);
    const char **list = c.lists + (size_t)blockIdx.x * c.list_stride;
    for (int word = first_word, index = end - count; word < end_word; word++)
        for (uint32_t bits = latent_selected(&p.op.selection, row, position, word); bits && index < p.op.max_selected;
             bits &= bits - 1)
            list[index++] = latent_key_at(&p.keys, p.batch.segments, segment, 32 * word + __ffs((int)bits) - 1);
}

/* BLOCK_N keys, or a tile's queries. LATENT is the latent's size after padding with zeros. A slice's row has its share
 * of the latent, and then its share of the rotary key. */
template <int LATENT> struct key_stage {
    static constexpr int VALUES = LATENT / SLICES, ROPE = MAX_ROPE / SLICES, WIDTH = VALUES + ROPE;
    struct {
        tile_row<WIDTH> rows[BLOCK_N];
        bf16 padding[ROPE]; /* puts the slices of a rotary key in different banks */
    } slices[SLICES];
};

template <int LATENT> struct latent_shared {
    key_stage<LATENT> stages[2];
    float4 terms[LATENT_THREADS / WARP][BLOCK_N / 8][WARP]; /* each warp's term of the scores */
};

/* Starts to fill a stage. Each LANES_PER_ROW threads copy one row, and pass the addresses of that row. */
template <int LATENT>
INLINE void load_stage_async(key_stage<LATENT> &stage, const latent_shape &shape, const char *latent,
                             size_t part_stride, const bf16 *rope)
{
    const int row = threadIdx.x / LANES_PER_ROW, column = threadIdx.x % LANES_PER_ROW * VEC;
    auto place = [&](int i) { return &stage.slices[i / stage.VALUES].rows[row][i % stage.VALUES]; };
    const char *from = latent + column * sizeof(bf16);
    if (shape.latent == LATENT && is_aligned(from)) {
        UNROLLED
        for (int i = 0; i < LATENT; i += LATENT_PLANE_WIDTH, from += part_stride)
            cp_async(place(i + column), from, sizeof(uint4));
    } else {
        ROLLED
        for (int i = column; i < LATENT; i += LATENT_PLANE_WIDTH, from += part_stride)
            copy_vector_async(place(i), (const bf16 *)(i < shape.latent ? from : latent), shape.latent - i);
    }
    copy_vector_async(&stage.slices[column / stage.ROPE].rows[row][stage.VALUES + column % stage.ROPE],
                      column < shape.rope ? rope + column : rope, shape.rope - column);
}

/* Sets the scores to the sum of the slices' terms. The lane's row r keeps only the first visible[r] of them. */
INLINE void add_terms(float (&scores)[BLOCK_N / 8][4], const float4 (*terms)[BLOCK_N / 8][WARP],
                      const int (&visible)[2])
{
    clear(scores);
    UNROLLED
    for (int j = 0; j < BLOCK_N / 8; j++) {
        UNROLLED
        for (int slice = 0; slice < SLICES; slice++) {
            const float4 term = terms[slice][j][lane_index()];
            scores[j][0] += term.x, scores[j][1] += term.y, scores[j][2] += term.z, scores[j][3] += term.w;
        }
        UNROLLED
        for (int i = 0; i < 4; i++)
            scores[j][i] = acc_column(j, i) < visible[i / 2] ? scores[j][i] : -INFINITY;
    }
}

/* Merges a finished split into the total, and begins the next. */
template <int VALUES> INLINE void merge_split(split_acc<VALUES> &total, split_acc<VALUES> &running)
{
    UNROLLED
    for (int r = 0; r < 2; r++) {
        running.states[r].sum = warp_reduce_sum<QUAD>(running.states[r].sum);
        const merge_scales scales = merge_states(total.states[r], running.states[r]);
        total.states[r] = running.states[r];
        UNROLLED
        for (int n = 0; n < VALUES / QUAD; n++) {
            float &sum = total.acc[n / 2][2 * r + n % 2];
            sum = merged(sum, running.acc[n / 2][2 * r + n % 2], scales);
        }
    }
    begin_split(running);
}

/* A query's row within the chunk, and its head. */
struct chunk_query {
    int row, head;
};

/* An index past the end counts as the last query. */
INLINE chunk_query query_in(const chunk_params &c, const latent_tile &tile, int index)
{
    const unsigned clamped = MIN(index, tile.queries - 1), heads = tile.heads;
    return {tile.first_row - c.chunk.first_row + (int)(clamped / heads), tile.first_head + (int)(clamped % heads)};
}

INLINE int key_count(const latent_params &p, const chunk_params &c, int row)
{
    return p.op.selection.bits ? c.counts[row] : p.batch.positions[c.chunk.first_row + row] + 1;
}

INLINE size_t split_index(const latent_params &p, const chunk_params &c, int split, chunk_query query)
{
    return ((size_t)split * c.chunk.rows + query.row) * p.op.shape.heads + query.head;
}

INLINE void store_logsumexp(const latent_params &p, const chunk_params &c, chunk_query query, softmax_state state)
{
    if (p.op.logsumexps)
        p.op.logsumexps[(size_t)(c.chunk.first_row + query.row) * p.op.shape.heads + query.head] = logsumexp(state);
}

/* Stores a warp's result: in the place of its absorbed queries, or as one of the splits that run side by side. */
template <int VALUES>
INLINE void store_result(const latent_params &p, const chunk_params &c, const latent_tile &tile, int split,
                         const split_acc<VALUES> &result, void *staging)
{
    const int first_query = warp_index() / SLICES * WARP_ROWS, first_column = warp_index() % SLICES * VALUES;
    const int columns = MIN(p.op.shape.latent - first_column, VALUES);
    const bool stores_state = first_column == 0 && threadIdx.x % QUAD == 0;
    UNROLLED
    for (int r = 0; r < 2; r++) {
        const chunk_query query = query_in(c, tile, first_query + acc_row(r));
        if (first_query + acc_row(r) >= tile.queries)
            continue;
        if (c.splits == 1) {
            if (stores_state)
                store_logsumexp(p, c, query, result.states[r]);
            continue;
        }
        const size_t at = split_index(p, c, split, query);
        if (stores_state)
            c.states[at] = result.states[r];
        UNROLLED
        for (int j = 0; j < VALUES / 8; j++)
            if (acc_column(j, 0) < columns)
                *(float2 *)&c.acc[at * c.chunk.absorbed.pitch + first_column + acc_column(j, 0)] = {
                    result.acc[j][2 * r], result.acc[j][2 * r + 1]};
    }
    if (c.splits > 1)
        return;
    store_acc<VALUES>(result.acc, {output_scale(result.states[0]), output_scale(result.states[1])},
                      (tile_row<VALUES> *)staging, columns, [&](int row) {
                          const chunk_query query = query_in(c, tile, first_query + row);
                          bf16 *to = head_in(c.chunk.absorbed, query.row, query.head) + first_column;
                          return first_query + row < tile.queries ? to : NULL;
                      });
}

/* The grid is [split][slot]. A stage's rows past the last query or key repeat that one. */
template <int LATENT>
__global__ void LAUNCH_BOUNDS(LATENT_THREADS) latent_forward_kernel(latent_params p, chunk_params c)
{
    constexpr int VALUES = key_stage<LATENT>::VALUES, WIDTH = key_stage<LATENT>::WIDTH;
    latent_shared<LATENT> &smem = shared<latent_shared<LATENT>>();
    const int slots = latent_tile_slots(&c.chunk), split = blockIdx.x / slots, begin = split * SPLIT_SIZE;
    const latent_tile tile = latent_tile_at(&p.batch, &c.chunk, p.op.shape.heads, blockIdx.x % slots);
    if (tile.queries == 0)
        return;
    const int last_row = query_in(c, tile, TILE_QUERIES).row;
    const int end = MIN(key_count(p, c, last_row), c.splits > 1 ? begin + SPLIT_SIZE : INT32_MAX);
    if (begin >= end)
        return;

    /* A key's address is found one step before it is needed, to hide the latency. */
    auto key_at = [&](int first) -> const char * {
        const int index = MIN(first + (int)threadIdx.x / LANES_PER_ROW, end - 1);
        return p.op.selection.bits ? c.lists[(size_t)last_row * c.list_stride + index]
                                   : latent_key_at(&p.keys, p.batch.segments, tile.segment, index);
    };
    const char *key = key_at(begin);
    auto load_keys = [&](key_stage<LATENT> &stage, int first) {
        load_stage_async(stage, p.op.shape, key, p.keys.part_stride, (const bf16 *)(key + p.keys.rope_offset));
        cp_async_commit();
        key = key_at(first + BLOCK_N);
    };
    const chunk_query loaded = query_in(c, tile, threadIdx.x / LANES_PER_ROW);
    load_stage_async(smem.stages[1], p.op.shape, (const char *)head_in(c.chunk.absorbed, loaded.row, loaded.head),
                     LATENT_PLANE_WIDTH * sizeof(bf16),
                     query_rope(p.op.shape, p.op.q, c.chunk.first_row + loaded.row, loaded.head));
    load_keys(smem.stages[0], begin);
    cp_async_wait<0>();
    __syncthreads();

    const int slice = warp_index() % SLICES, first_query = warp_index() / SLICES * WARP_ROWS;
    const bool has_queries = first_query < tile.queries;
    const int counts[] = {key_count(p, c, query_in(c, tile, first_query + acc_row(0)).row),
                          key_count(p, c, query_in(c, tile, first_query + acc_row(1)).row)};
    a_operand<WIDTH> q;
    init_a_operand(q, smem.stages[1].slices[slice].rows + first_query);
    split_acc<VALUES> running, total;
    begin_split(running);
    begin_split(total);
    int current = 0;
    for (int first = begin; first < end; first += BLOCK_N, current ^= 1) {
        MAIN_LOOP
        cp_async_wait<0>();
        __syncthreads();
        if (first + BLOCK_N < end)
            load_keys(smem.stages[current ^ 1], first + BLOCK_N);
        const tile_row<WIDTH> *keys = smem.stages[current].slices[slice].rows;
        float scores[BLOCK_N / 8][4];
        if (has_queries) {
            gemm_transposed(scores, q, keys);
            UNROLLED
            for (int j = 0; j < BLOCK_N / 8; j++)
                smem.terms[warp_index()][j][lane_index()] = {scores[j][0], scores[j][1], scores[j][2], scores[j][3]};
        }
        __syncthreads();
        if (!has_queries)
            continue;
        add_terms(scores, smem.terms + warp_index() - slice, {counts[0] - first, counts[1] - first});
        softmax_step(running, scores, 0, p.op.scale * LOG2_E);
        softmax_step(running, scores, 1, p.op.scale * LOG2_E);
        unsigned probabilities[BLOCK_N / 16][4];
        acc_to_a_fragments(probabilities, scores);
        gemm_accumulate<VALUES>(running.acc, probabilities, keys);
        if ((first + BLOCK_N) % SPLIT_SIZE == 0 || first + BLOCK_N >= end)
            merge_split(total, running);
    }
    if (has_queries)
        store_result(p, c, tile, split, total, smem.stages[current].slices[slice].rows + first_query);
}

/* A thread takes two columns of a query. */
static void merge_splits(struct device *device, const latent_params &p, const chunk_params &c, size_t bytes)
{
    const unsigned heads = p.op.shape.heads, pairs = CEIL_DIV(p.op.shape.latent, 2);
    for_each(device, (size_t)c.chunk.rows * heads * pairs, bytes, [=] __device__(size_t item) {
        const unsigned index = (unsigned)item / pairs, column = (unsigned)item % pairs * 2;
        const chunk_query query = {(int)(index / heads), (int)(index % heads)};
        if (p.batch.row_segments[c.chunk.first_row + query.row] < 0)
            return;
        const int pitch = c.chunk.absorbed.pitch, splits = CEIL_DIV(key_count(p, c, query.row), SPLIT_SIZE);
        softmax_state state;
        const float2 sum = merge_pair(state, c.states + index, c.acc + (size_t)index * pitch + column,
                                      (size_t)c.chunk.rows * heads, pitch, splits);
        *(unsigned *)(head_in(c.chunk.absorbed, query.row, query.head) + column) =
            scale_and_pack(sum.x, sum.y, output_scale(state));
        if (column == 0)
            store_logsumexp(p, c, query, state);
    });
}

static chunk_params chunk_params_of(const struct device *device, const struct latent_attention *op, int first_row)
{
    int splits = op->batch->rows <= max_split_rows(device, op) ? CEIL_DIV(max_keys(op), SPLIT_SIZE) : 1;
    const row_bytes bytes = row_bytes_of(op, splits);
    int rows = (int)(workspace_for(op, max_chunk_rows(device), splits) / total_of(bytes));
    const latent_chunk chunk = latent_chunk_at(op, first_row, rows, TILE_QUERIES);
    char *acc = (char *)op->workspace + chunk.rows * bytes.absorbed, *lists = acc + chunk.rows * bytes.acc;
    char *states = lists + chunk.rows * bytes.list, *counts = states + chunk.rows * bytes.states;
    return {chunk,
            splits,
            (float *)acc,
            (softmax_state *)states,
            (const char **)lists,
            (int *)counts,
            (int)(bytes.list / sizeof(char *))};
}

template <int LATENT>
static void launch_forward(struct device *device, const latent_params &p, const chunk_params &c, size_t bytes)
{
    static_assert(sizeof(latent_shared<LATENT>) <= 99 * KIB);
    launch(device, latent_forward_kernel<LATENT>,
           {(size_t)c.splits * latent_tile_slots(&c.chunk), LATENT_THREADS, sizeof(latent_shared<LATENT>)}, bytes, p,
           c);
}

static void attend(struct device *device, const struct latent_attention *op, const chunk_params &c)
{
    const latent_params p = latent_params_of(op);
    const row_bytes bytes = row_bytes_of(op, c.splits);
    const size_t rows = c.chunk.rows, queries = rows * op->shape.heads;
    const size_t lists = op->selection.bits ? rows * bytes.list : 0, partials = rows * (bytes.acc + bytes.states);
    if (op->selection.bits)
        launch(device, list_selected_keys_kernel, {rows, LATENT_THREADS, LATENT_THREADS / WARP * sizeof(int)},
               lists + rows * op->selection.stride * sizeof(uint32_t), p, c);
    size_t keys = MIN(p.batch.paged ? p.batch.attended_positions : p.batch.context + c.chunk.first_row + rows,
                      rows * max_keys(op));
    size_t read =
        rows * bytes.absorbed + lists + (queries * op->shape.rope + keys * op->compressed.width) * sizeof(bf16);
    size_t written = rows * bytes.absorbed + (op->logsumexps ? queries * sizeof(float) : 0);
    (op->shape.latent <= LATENT_PLANE_WIDTH
         ? launch_forward<LATENT_PLANE_WIDTH>
         : launch_forward<MAX_LATENT>)(device, p, c, read + (c.splits > 1 ? partials : written));
    if (c.splits > 1)
        merge_splits(device, p, c, partials + written);
}

static void latent_forward(struct device *device, const struct latent_attention *op)
{
    for (int row = 0; row < op->batch->rows;) {
        const chunk_params c = chunk_params_of(device, op, row);
        const head_product keys = latent_key_product(op, &c.chunk), values = latent_value_product(op, &c.chunk);
        multiply_heads(device, &keys);
        attend(device, op, c);
        multiply_heads(device, &values);
        row += c.chunk.rows;
    }
}

void cuda_install_latent(struct device *device)
{
    latent_heads_install(device);
    device->latent.forward = latent_forward;
    device->latent.multiply_heads = multiply_heads;
}
