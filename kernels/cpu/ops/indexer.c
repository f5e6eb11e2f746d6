/* The indexer of sparse attention.
 *
 * A task of `score` packs a block of keys once, and multiplies the queries of a tile of rows with it. A score is one
 * chain over the head size and then one over the heads, wherever its key is stored. The selection is a radix select, so
 * nothing is sorted. */
#include "kernels/cpu/ops/matmul.h"

#define TILE_ROWS 64
#define BLOCK_GROUPS 64 /* a multiple of LANES */
#define RADIX_BITS 8

/* Applies an RMS norm in place, or with a bias a LayerNorm. */
static void normalize(const struct indexer *op, const float *weight, const float *bias, float *x)
{
    size_t size = (size_t)op->shape.size;
    vec sum = vec_zero();
    for (size_t i = 0; bias && i < size; i += LANES)
        sum = vec_add(sum, vec_load_partial(x + i, size - i));
    vec mean = vec_splat(vec_sum(sum) / (float)size);
    for (size_t i = 0; bias && i < size; i += LANES)
        vec_store_partial(x + i, size - i, vec_sub(vec_load_partial(x + i, size - i), mean));
    vec scale = vec_splat(1 / sqrtf(row_dot(x, x, size) / (float)size + op->epsilon));
    for (size_t i = 0, left = size; i < size; i += LANES, left -= LANES)
        vec_store_partial(x + i, left,
                          vec_fma(vec_mul(vec_load_partial(x + i, left), scale), vec_load_partial(weight + i, left),
                                  bias ? vec_load_partial(bias + i, left) : vec_zero()));
}

static void rotate(const struct indexer *op, const float *angles, float *x)
{
    size_t half = (size_t)op->angles.width / 2, step = op->interleaved ? 2 : 1, partner = op->interleaved ? 1 : half;
    for (size_t i = 0; i < half; i++, x += step) {
        float first = x[0], second = x[partner];
        x[0] = first * angles[i] - second * angles[half + i];
        x[partner] = second * angles[i] + first * angles[half + i];
    }
}

static void prepare_key(const struct indexer *op, int segment, int position)
{
    const struct batch_description *batch = op->batch;
    size_t size = (size_t)op->shape.size;
    int first = position - position % op->shape.group;
    if (position + 1 < first + op->shape.group) {
        if (batch->paged)
            memcpy(indexer_key(op, batch, segment, position), indexer_projected_key(op, batch, segment, position),
                   size * sizeof(float));
        return;
    }
    float key[MAX_INDEX_HEAD_SIZE] = {0}, angles[MAX_INDEX_HEAD_SIZE] = {0};
    for (int member = first; member <= position; member++)
        row_add(key, indexer_projected_key(op, batch, segment, member), size, key);
    row_scale(key, size, 1 / (float)op->shape.group, key);
    normalize(op, op->key_norm, op->key_bias, key);
    for (int i = 0, half = op->angles.width / 2; i < half; i++) {
        angles[i] = cosf((float)first * op->frequencies[i]) * op->amplitude;
        angles[half + i] = sinf((float)first * op->frequencies[i]) * op->amplitude;
    }
    rotate(op, angles, key);
    memcpy(indexer_key(op, batch, segment, position), key, size * sizeof *key);
}

static void prepare_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct indexer *op = argument;
    for (size_t row = begin; row < end && op->batch->row_segments[row] >= 0; row++) {
        prepare_key(op, op->batch->row_segments[row], op->batch->positions[row]);
        for (int column = 0; op->q.data && column < op->q.width; column += op->shape.size) {
            float *query = tensor_floats(op->q, row) + column;
            if (op->query_norm)
                normalize(op, op->query_norm, NULL, query);
            rotate(op, tensor_floats(op->angles, row), query);
        }
    }
}

static void indexer_prepare(struct device *device, const struct indexer *op)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->batch->rows,
                    rows_per_task((size_t)op->shape.heads * (size_t)op->shape.size), prepare_task, op);
}

struct chunk_args {
    const struct indexer *op;
    int first_row;
    struct tensor scores;
    struct selection_mask mask;
    int tile_rows;
};

/* Packs the keys of the groups [first, end) as a matmul's panels, with zeros up to a multiple of LANES groups. */
static void pack_keys(const struct indexer *op, int segment, int first, int end, float *panels)
{
    size_t size = (size_t)op->shape.size;
    for (; first < end; first += LANES) {
        const float *keys[LANES] = {0};
        for (int i = 0; i < MIN(end - first, LANES); i++)
            keys[i] = indexer_key(op, op->batch, segment, (first + i + 1) * op->shape.group - 1);
        for (size_t k = 0; k < size; k += LANES, panels += (size_t)LANES * LANES) {
            float square[LANES][LANES];
            for (size_t i = 0; i < LANES; i++)
                vec_store(square[i], keys[i] ? vec_load_partial(keys[i] + k, size - k) : vec_zero());
            transpose_square(square[0], LANES, panels, LANES);
        }
    }
}

/* Sets a row's scores for the first `count` of the packed keys. */
static void score_row(const struct indexer *op, size_t row, const float *panels, size_t count, float *scores)
{
    size_t heads = (size_t)op->shape.heads, size = (size_t)op->shape.size;
    float products[MAX_INDEX_HEADS][BLOCK_GROUPS];
    matmul_serial(&(struct matmul){
        .rows = heads,
        .columns = ROUND_UP(count, LANES),
        .depth = size,
        .a = matmul_a_rows(tensor_floats(op->q, row), size),
        .b = matmul_b_panels(panels, DTYPE_F32, ROUND_UP(size, LANES)),
        .c = products[0],
        .c_stride = BLOCK_GROUPS,
    });
    for (size_t i = 0; i < count; i += LANES) {
        vec sum = vec_zero();
        for (size_t head = 0; head < heads; head++)
            sum = vec_fma(vec_max(vec_load(products[head] + i), vec_zero()),
                          vec_splat(op->weights.data ? tensor_floats(op->weights, row)[head] : 1), sum);
        vec_store_partial(scores + i, count - i, sum);
    }
}

static void score_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct chunk_args *args = argument;
    const struct indexer *op = args->op;
    size_t blocks = CEIL_DIV((size_t)args->scores.width, BLOCK_GROUPS);
    _Alignas(64) float panels[BLOCK_GROUPS * MAX_INDEX_HEAD_SIZE];
    for (size_t task = begin; task < end; task++) {
        int first_group = (int)(task % blocks) * BLOCK_GROUPS;
        struct indexer_rows rows = {.end = args->first_row + (int)(task / blocks) * args->tile_rows};
        for (int tile_end = MIN(rows.end + args->tile_rows, args->first_row + args->scores.rows);
             rows.end < tile_end;) {
            rows = indexer_rows_at(op->shape, op->batch, rows.end, tile_end, first_group);
            /* The last row has the most groups, so its keys serve the others. */
            for (int row = rows.end - 1; row >= rows.first; row--) {
                int count = MIN(indexer_groups_at(op->shape, op->batch->positions[row]) - first_group, BLOCK_GROUPS);
                if (row == rows.end - 1)
                    pack_keys(op, rows.segment, first_group, first_group + count, panels);
                score_row(op, (size_t)row, panels, (size_t)count,
                          tensor_floats(args->scores, (size_t)(row - args->first_row)) + first_group);
            }
        }
    }
}

static void indexer_score(struct device *device, const struct indexer *op, int first_row, struct tensor scores)
{
    struct chunk_args args = {op, first_row, scores, .tile_rows = MIN(op->batch->max_segment_rows, TILE_ROWS)};
    size_t tasks = (size_t)CEIL_DIV(scores.rows, args.tile_rows) * CEIL_DIV((size_t)scores.width, BLOCK_GROUPS);
    thread_pool_run(cpu_of(device)->thread_pool, tasks, 1, score_task, &args);
}

/* Maps a float to an unsigned integer that sorts in the same order. */
static uint32_t radix_key(float value)
{
    uint32_t bits;
    value += 0; /* turns -0 into +0, so that the two tie */
    memcpy(&bits, &value, sizeof bits);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

/* The best scores are those whose radix key is above `key`, and the first `ties` of those whose key equals it. */
struct threshold {
    uint32_t key;
    int ties;
};

/* Each round counts the values of the keys' next RADIX_BITS bits, and fixes those bits of the threshold. */
static struct threshold radix_select(const float *scores, int count, int wanted)
{
    struct threshold threshold = {0, wanted};
    for (int shift = 32 - RADIX_BITS; shift >= 0; shift -= RADIX_BITS) {
        int histogram[1 << RADIX_BITS] = {0};
        for (int i = 0; i < count; i++) {
            uint32_t digit = (radix_key(scores[i]) ^ threshold.key) >> shift;
            if (digit < COUNT_OF(histogram))
                histogram[digit]++;
        }
        uint32_t digit = COUNT_OF(histogram) - 1;
        for (; digit > 0 && histogram[digit] < threshold.ties; digit--)
            threshold.ties -= histogram[digit];
        threshold.key |= digit << shift;
    }
    return threshold;
}

static void select_row(struct indexer_shape shape, int position, const float *scores, uint32_t *bits)
{
    int groups = indexer_groups_at(shape, position);
    memset(bits, 0xff, ((size_t)position / 32 + 1) * sizeof *bits);
    if (groups <= shape.budget)
        return;
    struct threshold threshold = radix_select(scores, groups, shape.budget);
    for (int group = 0; group < groups; group++) {
        uint32_t key = radix_key(scores[group]);
        uint32_t is_dropped = key == threshold.key ? threshold.ties-- <= 0 : key < threshold.key;
        for (int member = group * shape.group; member < (group + 1) * shape.group; member++)
            bits[member / 32] &= ~(is_dropped << member % 32);
    }
}

static void select_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct chunk_args *args = argument;
    const struct batch_description *batch = args->op->batch;
    for (size_t i = begin, row = (size_t)args->first_row + i; i < end && batch->row_segments[row] >= 0; i++, row++)
        select_row(args->op->shape, batch->positions[row], tensor_floats(args->scores, i),
                   args->mask.bits + row * args->mask.stride);
}

static void indexer_select(struct device *device, const struct indexer *op, int first_row, struct tensor scores,
                           struct selection_mask mask)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)scores.rows, rows_per_task((size_t)op->batch->max_context),
                    select_task, &(struct chunk_args){op, first_row, scores, mask});
}

void indexer_install(struct device *device)
{
    device->indexer = (struct indexer_ops){indexer_prepare, indexer_score, indexer_select};
}
