/* The indexer of sparse attention.
 *
 * In `score`, a block keeps the keys of BLOCK_M groups in registers, 16 per warp, and the queries of a tile of rows
 * stream past them. The query heads are the columns of the product, so one row alone fills the tensor cores, and a lane
 * adds up most heads in its own registers. In `select`, a block takes a row and finds its threshold by radix select. */
#include "kernels/cuda/attention/head_tiles.cuh"

static_assert(MAX_INDEX_HEAD_SIZE <= GPU_MAX_HEAD_SIZE);

/* The argument of every kernel here. It holds a copy of the host structure that `op` points to. */
struct indexer_params {
    struct indexer op;
    struct batch_description batch;
};

/* In `prepare`, a warp takes one query head or one key. Each lane holds the elements in pairs that RoPE rotates. */
constexpr int LANE_ELEMENTS = MAX_INDEX_HEAD_SIZE / WARP;

INLINE int pair_of(int element)
{
    return element / 2 * WARP + lane_index();
}

/* Calls visit(element, column) for each of the lane's elements that the head has. */
template <class Visit> INLINE void visit_elements(const struct indexer &op, Visit visit)
{
    UNROLLED
    for (int i = 0; i < LANE_ELEMENTS; i++) {
        int pair = pair_of(i), half = op.angles.width / 2;
        int column = pair < half && !op.interleaved ? pair + i % 2 * half : 2 * pair + i % 2;
        if (column < op.shape.size)
            visit(i, column);
    }
}

INLINE void add_head(const struct indexer &op, float (&x)[LANE_ELEMENTS], const bf16 *head)
{
    visit_elements(op, [&](int i, int column) { x[i] += low_to_float(head[column]); });
}

INLINE void store_head(const struct indexer &op, bf16 *head, const float (&x)[LANE_ELEMENTS])
{
    visit_elements(op, [&](int i, int column) { head[column] = (bf16)pack_bf16(x[i], 0); });
}

/* Applies an RMS norm, or with a bias a LayerNorm. */
INLINE void normalize(const struct indexer &op, float (&x)[LANE_ELEMENTS], const float *weight, const float *bias)
{
    float sum = 0, squares = 0;
    visit_elements(op, [&](int i, int) { sum += x[i]; });
    float mean = bias ? __fdividef(warp_reduce_sum(sum), (float)op.shape.size) : 0;
    visit_elements(op, [&](int i, int) { squares = fmaf(x[i] - mean, x[i] - mean, squares); });
    float scale = rsqrtf(__fdividef(warp_reduce_sum(squares), (float)op.shape.size) + op.epsilon);
    visit_elements(
        op, [&](int i, int column) { x[i] = fmaf((x[i] - mean) * scale, weight[column], bias ? bias[column] : 0); });
}

/* angle_of(pair) returns the pair's cosine and sine. */
template <class Angle> INLINE void rotate(const struct indexer &op, float (&x)[LANE_ELEMENTS], Angle angle_of)
{
    UNROLLED
    for (int i = 0; i < LANE_ELEMENTS; i += 2) {
        if (pair_of(i) >= op.angles.width / 2)
            continue;
        float2 angle = angle_of(pair_of(i));
        float first = x[i], second = x[i + 1];
        x[i] = fmaf(first, angle.x, -second * angle.y);
        x[i + 1] = fmaf(second, angle.x, first * angle.y);
    }
}

INLINE void prepare_query(const struct indexer &op, int row, int head)
{
    bf16 *query = bf16_row(op.q, row) + head * op.shape.size;
    const float *angles = tensor_floats(op.angles, row);
    float x[LANE_ELEMENTS] = {};
    add_head(op, x, query);
    if (op.query_norm)
        normalize(op, x, op.query_norm, NULL);
    rotate(op, x, [&](int pair) { return float2{angles[pair], angles[op.angles.width / 2 + pair]}; });
    store_head(op, query, x);
}

INLINE void prepare_key(const indexer_params &p, int segment, int position)
{
    const struct indexer &op = p.op;
    bool ends_group = (position + 1) % op.shape.group == 0;
    if (!ends_group && !p.batch.paged)
        return;
    int first = ends_group ? position + 1 - op.shape.group : position;
    float x[LANE_ELEMENTS] = {};
    ROLLED
    for (int member = first; member <= position; member++)
        add_head(op, x, (const bf16 *)indexer_projected_key(&op, &p.batch, segment, member));
    if (ends_group) {
        visit_elements(op, [&](int i, int) { x[i] = __fdividef(x[i], (float)op.shape.group); });
        normalize(op, x, op.key_norm, op.key_bias);
        rotate(op, x, [&](int pair) {
            float cosine, sine;
            cosine_and_sine((float)first * op.frequencies[pair], cosine, sine);
            return float2{cosine * op.amplitude, sine * op.amplitude};
        });
    }
    store_head(op, (bf16 *)indexer_key(&op, &p.batch, segment, position), x);
}

static void indexer_prepare(struct device *device, const struct indexer *op)
{
    const indexer_params p = {*op, *op->batch};
    int queries = op->q.data ? op->shape.heads : 0;
    size_t vectors = (size_t)(1 + !!op->query_norm + !!op->key_bias) * op->shape.size * sizeof(float);
    size_t bytes = 2 * tensor_bytes(op->q) + (queries ? tensor_bytes(op->angles) : 0) + vectors + tensor_bytes(op->k) +
                   tensor_bytes(op->k) / (p.batch.paged ? 1 : op->shape.group);
    for_each<WARP>(device, (size_t)p.batch.rows * (queries + 1), bytes, [=] __device__(size_t item, int) {
        int row = (int)(item / (queries + 1)), head = (int)(item % (queries + 1));
        if (p.batch.row_segments[row] < 0)
            return;
        if (head < queries)
            prepare_query(p.op, row, head);
        else
            prepare_key(p, p.batch.row_segments[row], p.batch.positions[row]);
    });
}

/* The rows of the batch that `score` and `select` work on. */
struct score_chunk {
    int first_row;
    struct tensor scores;
};

constexpr int MAX_TILE_ROWS = 64;
constexpr int MMA_COLUMNS = 8; /* a row's query heads are padded with zeros to a multiple of this */

template <int HEAD_SIZE> struct score_shared {
    tile_row<HEAD_SIZE> keys[BLOCK_M], queries[2][BLOCK_N];
};

/* Returns the query with this index among those of some rows, which are numbered [row][padded head]. */
INLINE query padded_query(const struct indexer &op, indexer_rows rows, unsigned index)
{
    unsigned padded_heads = ROUND_UP(op.shape.heads, MMA_COLUMNS);
    int row = rows.first + (int)(index / padded_heads), head = (int)(index % padded_heads);
    return {row < rows.end && head < op.shape.heads, row, head};
}

/* Adds the weighted heads of the MMA_COLUMNS queries from `first` on to the lane's sums for its two keys. After a row's
 * last head, it stores the row's scores and clears the sums. */
INLINE void add_heads(const indexer_params &p, const score_chunk &chunk, query first, int first_group,
                      const float (&products)[4], float (&sums)[2])
{
    UNROLLED
    for (int i = 0; i < 4; i++) {
        int head = first.head + acc_column(0, i);
        float weight = p.op.weights.data && head < p.op.shape.heads ? tensor_floats(p.op.weights, first.row)[head] : 1;
        sums[i / 2] = fmaf(fmaxf(products[i], 0), weight, sums[i / 2]);
    }
    if (first.head + MMA_COLUMNS < p.op.shape.heads)
        return;
    float upper = warp_reduce_sum<QUAD>(sums[0]), lower = warp_reduce_sum<QUAD>(sums[1]);
    int which = lane_index() % QUAD, group = first_group + warp_index() * WARP_ROWS + acc_row(which);
    if (which < 2 && (group + 1) * p.op.shape.group <= p.batch.positions[first.row] + 1)
        tensor_floats(chunk.scores, first.row - chunk.first_row)[group] = which ? lower : upper;
    sums[0] = sums[1] = 0;
}

/* Scores BLOCK_M groups for some rows of one segment. */
template <int HEAD_SIZE>
INLINE void score_rows(const indexer_params &p, const score_chunk &chunk, indexer_rows rows, int first_group)
{
    score_shared<HEAD_SIZE> &smem = shared<score_shared<HEAD_SIZE>>();
    const struct indexer_shape shape = p.op.shape;
    int groups = indexer_groups_at(shape, p.batch.positions[rows.end - 1]);
    gather_async<HEAD_SIZE>(smem.keys, BLOCK_M, shape.size, [&](int key) {
        int group = first_group + key;
        return group < groups ? (bf16 *)indexer_key(&p.op, &p.batch, rows.segment, (group + 1) * shape.group - 1)
                              : NULL;
    });
    auto load_queries = [&](int step) {
        gather_async<HEAD_SIZE>(smem.queries[step % 2], BLOCK_N, shape.size, [&](int index) {
            query q = padded_query(p.op, rows, step * BLOCK_N + index);
            return q.exists ? bf16_row(p.op.q, q.row) + q.head * shape.size : NULL;
        });
        cp_async_commit();
    };
    load_queries(0);

    a_operand<HEAD_SIZE> keys;
    float sums[2] = {};
    int steps = CEIL_DIV((rows.end - rows.first) * ROUND_UP(shape.heads, MMA_COLUMNS), BLOCK_N);
    for (int step = 0; step < steps; step++) {
        MAIN_LOOP
        cp_async_wait<0>();
        __syncthreads();
        if (step + 1 < steps)
            load_queries(step + 1);
        if (step == 0)
            init_a_operand(keys, smem.keys + warp_index() * WARP_ROWS);
        float products[BLOCK_N / MMA_COLUMNS][4];
        gemm_transposed(products, keys, smem.queries[step % 2]);
        UNROLLED
        for (int j = 0; j < BLOCK_N / MMA_COLUMNS; j++)
            if (query first = padded_query(p.op, rows, step * BLOCK_N + j * MMA_COLUMNS); first.exists)
                add_heads(p, chunk, first, first_group, products[j], sums);
    }
    __syncthreads();
}

/* The grid is [tile of rows][block of groups]. A tile may have rows of several segments. */
template <int HEAD_SIZE>
__global__ void LAUNCH_BOUNDS(ATTENTION_THREADS) index_score_kernel(indexer_params p, score_chunk chunk, int tile_rows)
{
    unsigned blocks = CEIL_DIV(chunk.scores.width, BLOCK_M);
    int first_group = (int)(blockIdx.x % blocks) * BLOCK_M;
    int row = chunk.first_row + (int)(blockIdx.x / blocks) * tile_rows;
    for (int end = MIN(row + tile_rows, chunk.first_row + chunk.scores.rows); row < end;) {
        indexer_rows rows = indexer_rows_at(p.op.shape, &p.batch, row, end, first_group);
        if (rows.first < rows.end)
            score_rows<HEAD_SIZE>(p, chunk, rows, first_group);
        row = rows.end;
    }
}

/* Estimates the sum of the contexts of a chunk's rows, as if all segments were alike. */
static size_t chunk_positions(const struct batch_description *batch, struct tensor scores)
{
    return (batch->attended_positions - (size_t)(batch->rows - batch->segment_count) / 2) * scores.rows /
           batch->segment_count;
}

template <int HEAD_SIZE>
static void launch_score(struct device *device, const struct indexer *op, int first_row, struct tensor scores)
{
    const struct batch_description *batch = op->batch;
    int tile_rows = MIN(batch->max_segment_rows, MAX_TILE_ROWS);
    size_t blocks = (size_t)CEIL_DIV(scores.rows, tile_rows) * CEIL_DIV(scores.width, BLOCK_M);
    size_t keys = (batch->paged ? batch->attended_positions : (size_t)batch->context + batch->rows) / op->shape.group;
    size_t bytes = tensor_bytes(tensor_rows(op->q, 0, scores.rows)) +
                   tensor_bytes(tensor_rows(op->weights, 0, scores.rows)) + keys * op->shape.size * sizeof(bf16) +
                   chunk_positions(batch, scores) / op->shape.group * sizeof(float);
    launch(device, index_score_kernel<HEAD_SIZE>, {blocks, ATTENTION_THREADS, sizeof(score_shared<HEAD_SIZE>)}, bytes,
           indexer_params{*op, *batch}, score_chunk{first_row, scores}, tile_rows);
}

static void indexer_score(struct device *device, const struct indexer *op, int first_row, struct tensor scores)
{
    DISPATCH_HEAD_SIZE(op->shape.size, launch_score)(device, op, first_row, scores);
}

constexpr int SELECT_THREADS = 256;
constexpr int DIGIT_BITS = 4, DIGITS = 1 << DIGIT_BITS;

struct select_shared {
    int histogram[DIGITS][SELECT_THREADS], totals[DIGITS];
};

/* Returns a sort key that exactly `wanted` of the scores reach. Each round counts the values of the keys' next
 * DIGIT_BITS bits, and fixes those bits of the result. The keys are distinct, so the rounds end, mostly after a few. */
INLINE sort_key find_threshold(const float *scores, int count, int wanted)
{
    select_shared &smem = shared<select_shared>();
    sort_key threshold = 0;
    ROLLED
    for (int shift = 64 - DIGIT_BITS;; shift -= DIGIT_BITS) {
        for (int digit = 0; digit < DIGITS; digit++)
            smem.histogram[digit][threadIdx.x] = 0;
        for (int i = threadIdx.x * HALF_VEC; i < count; i += SELECT_THREADS * HALF_VEC) {
            float values[HALF_VEC];
            load_half_vector(values, scores + i, count - i);
            UNROLLED
            for (int k = 0; k < HALF_VEC; k++)
                if (sort_key digit = (sort_key_of(values[k], i + k) ^ threshold) >> shift;
                    digit < DIGITS && i + k < count)
                    smem.histogram[digit][threadIdx.x]++;
        }
        __syncthreads();
        for (int digit = warp_index(); digit < DIGITS; digit += SELECT_THREADS / WARP) {
            int total = 0;
            for (int i = lane_index(); i < SELECT_THREADS; i += WARP)
                total += smem.histogram[digit][i];
            total = warp_reduce_sum(total);
            if (lane_index() == 0)
                smem.totals[digit] = total;
        }
        __syncthreads();
        int digit = DIGITS - 1;
        for (; smem.totals[digit] < wanted; digit--)
            wanted -= smem.totals[digit];
        threshold |= (sort_key)digit << shift;
        if (smem.totals[digit] == wanted)
            return threshold;
    }
}

__global__ void LAUNCH_BOUNDS(SELECT_THREADS)
    index_select_kernel(indexer_params p, score_chunk chunk, struct selection_mask mask)
{
    int row = chunk.first_row + (int)blockIdx.x;
    if (p.batch.row_segments[row] < 0)
        return;
    const float *scores = tensor_floats(chunk.scores, blockIdx.x);
    int position = p.batch.positions[row], groups = indexer_groups_at(p.op.shape, position);
    bool selects_all = groups <= p.op.shape.budget;
    sort_key threshold = selects_all ? 0 : find_threshold(scores, groups, p.op.shape.budget);
    for (int word = warp_index(); word <= position / WARP; word += SELECT_THREADS / WARP) {
        int group = (word * WARP + lane_index()) / p.op.shape.group;
        unsigned bits =
            __ballot_sync(ALL_LANES, selects_all || group >= groups || sort_key_of(scores[group], group) >= threshold);
        if (lane_index() == 0)
            mask.bits[row * mask.stride + word] = bits;
    }
}

static void indexer_select(struct device *device, const struct indexer *op, int first_row, struct tensor scores,
                           struct selection_mask mask)
{
    size_t positions = chunk_positions(op->batch, scores);
    launch(device, index_select_kernel, {(size_t)scores.rows, SELECT_THREADS, sizeof(select_shared)},
           positions / op->shape.group * sizeof(float) + positions / 8, indexer_params{*op, *op->batch},
           score_chunk{first_row, scores}, mask);
}

void cuda_install_indexer(struct device *device)
{
    device->indexer = {indexer_prepare, indexer_score, indexer_select};
}
