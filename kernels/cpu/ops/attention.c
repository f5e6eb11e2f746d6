/* Attention's forward pass, and the stores into the KV cache.
 *
 * A task takes up to TASK_TOKENS tokens of one segment, with all the query heads of one key head, and works through
 * them in blocks. For each block it computes the scores against all earlier keys, their softmax, and the weighted
 * values. Memory is thus needed for one block's rows of scores, and never for the whole square.
 *
 * Unlike in FlashAttention, the softmax is not online, so that the order of its sums is fixed. Position p always goes
 * into lane p % LANES of the denominator, the weighted values are summed in order of position, and a masked position
 * adds an exact zero. A query therefore gets the same bits whether its keys come from the batch or from pages, and
 * whichever queries share its block. */
#include "kernels/cpu/ops/attention.h"

#define TASK_TOKENS 128

/* Returns one head's plane in the page that holds `position`: the keys for HEAD_PANELS, or the values for HEAD_ROWS. */
static float *plane_at(const struct attention *op, const struct segment *segment, size_t position, size_t head,
                       enum head_layout layout)
{
    return (float *)segment->pages[position / KV_PAGE] +
           attention_plane_offset(op, layout == HEAD_ROWS, (int)head) / sizeof(float);
}

static void store_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct attention *op = argument;
    struct tensor v = attention_values(op, op->qkv);
    size_t heads = (size_t)op->heads.keys, size = (size_t)op->heads.size, padded = padded_head_size(op->heads.size);
    for (size_t task = begin; task < end; task++) {
        const struct segment *segment = &op->batch->segments[task / heads];
        for (size_t i = 0, head = task % heads; i < (size_t)segment->rows; i++) {
            size_t row = (size_t)segment->first_row + i, position = (size_t)segment->position + i;
            size_t slot = position % KV_PAGE;
            const float *key = head_at(op, op->k, row, head);
            float *keys = plane_at(op, segment, position, head, HEAD_PANELS);
            float *values = plane_at(op, segment, position, head, HEAD_ROWS);
            for (size_t k = 0; k < size; k++)
                keys[(slot / LANES * padded + k) * LANES + slot % LANES] = key[k];
            memcpy(values + slot * padded, head_at(op, v, row, head), size * sizeof *values);
        }
    }
}

void attention_store(struct device *device, const struct attention *op)
{
    size_t heads = (size_t)op->heads.keys;
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->batch->segment_count * heads, heads, store_task, op);
}

void attention_gather(const struct attention *op, const struct segment *segment, struct tensor source, size_t head,
                      size_t count, enum head_layout layout, float *to)
{
    size_t size = (size_t)op->heads.size, padded = padded_head_size(op->heads.size);
    for (size_t first = 0; first < count; first += LANES, to += LANES * padded) {
        const float *from[LANES] = {0};
        for (size_t i = 0; i < LANES && first + i < count; i++)
            from[i] = head_at(op, source, row_at(op, segment, first + i), head);
        for (size_t k = 0; k < size; k += LANES) {
            float square[LANES][LANES];
            for (size_t i = 0; i < LANES; i++)
                vec_store(layout == HEAD_ROWS ? to + i * padded + k : square[i],
                          from[i] ? vec_load_partial(from[i] + k, size - k) : vec_zero());
            if (layout == HEAD_PANELS)
                transpose_square(square[0], LANES, to + k * LANES, LANES);
        }
    }
}

/* One thread's part of the workspace. */
struct scratch {
    float *keys, *values; /* [context][padded size]: gathered copies, for an unpaged segment */
    float *queries, *out; /* [block][padded size] */
    float *scores;        /* [block][score_stride] */
    size_t score_stride;
};

static size_t block_rows(const struct head_shape *heads)
{
    return (size_t)MAX(QUERY_BLOCK, heads->group);
}

/* The scores' stride is context + LANES, so that the rows of a block do not fall into the same cache sets. */
static size_t scratch_floats(const struct head_shape *heads, size_t context)
{
    return 2 * (context + block_rows(heads)) * padded_head_size(heads->size) + block_rows(heads) * (context + LANES);
}

static struct scratch scratch_for(const struct attention *op, size_t context, int thread)
{
    size_t padded = padded_head_size(op->heads.size);
    struct scratch scratch = {.score_stride = context + LANES};
    scratch.keys = (float *)op->workspace + (size_t)thread * scratch_floats(&op->heads, context);
    scratch.values = scratch.keys + context * padded;
    scratch.queries = scratch.values + context * padded;
    scratch.out = scratch.queries + block_rows(&op->heads) * padded;
    scratch.scores = scratch.out + block_rows(&op->heads) * padded;
    return scratch;
}

static size_t attention_workspace(const struct device *device, const struct head_shape *heads,
                                  const struct batch_description *batch, bool backward)
{
    size_t threads = (size_t)device->threads, context = padded_context(batch);
    size_t floats = threads * scratch_floats(heads, context);
    if (backward)
        floats = MAX(floats, attention_backward_floats(heads, threads, (size_t)batch->rows, context));
    return floats * sizeof(float);
}

/* A block of queries: some tokens of a segment, with all the query heads of one key head. In the scratch memory, its
 * rows are ordered by token and then by head. */
struct block {
    const struct segment *segment;
    size_t first_token, tokens, key_head, first_head, heads;
};

/* Consecutive positions whose keys, or values, are contiguous in memory. */
struct kv_range {
    const float *data;
    size_t count;
};

/* Returns the longest contiguous range that starts at position `first`, which must be a multiple of KV_PAGE. The range
 * has at most KEY_BLOCK positions, and stops at `end`. */
static struct kv_range contiguous_range_at(const struct attention *op, const struct block *block,
                                           const struct scratch *scratch, enum head_layout layout, size_t first,
                                           size_t end)
{
    size_t padded = padded_head_size(op->heads.size), max_count = MIN(end - first, KEY_BLOCK), count = KV_PAGE;
    if (!op->batch->paged)
        return (struct kv_range){(layout == HEAD_ROWS ? scratch->values : scratch->keys) + first * padded, max_count};
    const float *data = plane_at(op, block->segment, first, block->key_head, layout);
    while (count < max_count &&
           plane_at(op, block->segment, first + count, block->key_head, layout) == data + count * padded)
        count += KV_PAGE;
    return (struct kv_range){data, MIN(count, max_count)};
}

/* Computes the output of one block of queries. */
static void attend(const struct attention *op, const struct block *block, const struct scratch *scratch)
{
    const struct segment *segment = block->segment;
    size_t size = (size_t)op->heads.size, padded = padded_head_size(op->heads.size),
           rows = block->tokens * block->heads;
    size_t first_position = (size_t)segment->position + block->first_token, end = first_position + block->tokens;
    size_t first_row = (size_t)segment->first_row + block->first_token;
    struct kv_range range;

    for (size_t row = 0; row < rows; row++)
        row_scale(head_at(op, op->q, first_row + row / block->heads, block->first_head + row % block->heads), size,
                  1 / sqrtf((float)size), scratch->queries + row * padded);
    for (size_t first = 0; first < end; first += range.count) {
        range = contiguous_range_at(op, block, scratch, HEAD_PANELS, first, end);
        matmul_serial(&(struct matmul){
            .rows = rows,
            .columns = ROUND_UP(range.count, LANES),
            .depth = size,
            .a = matmul_a_rows(scratch->queries, padded),
            .b = matmul_b_panels(range.data, DTYPE_F32, padded),
            .c = scratch->scores + first,
            .c_stride = scratch->score_stride,
        });
    }
    for (size_t row = 0; row < rows; row++) {
        size_t query =
            (first_row + row / block->heads) * (size_t)op->heads.queries + block->first_head + row % block->heads;
        size_t visible = first_position + row / block->heads + 1, padded_visible = ROUND_UP(visible, LANES);
        float *scores = scratch->scores + row * scratch->score_stride;
        for (size_t i = visible; i < MAX(padded_visible, end); i++)
            scores[i] = i < padded_visible ? -INFINITY : 0;
        float maximum = row_max(scores, padded_visible), sum = row_exp(scores, padded_visible, maximum, 1, scores);
        if (op->logsumexps)
            op->logsumexps[query] = maximum + logf(sum);
        scratch->queries[row] = 1 / sum; /* reuses the queries' memory, which is no longer needed */
    }
    for (size_t first = 0; first < end; first += range.count) {
        range = contiguous_range_at(op, block, scratch, HEAD_ROWS, first, end);
        matmul_serial(&(struct matmul){
            .rows = rows,
            .columns = padded,
            .depth = range.count,
            .a = matmul_a_rows(scratch->scores + first, scratch->score_stride),
            .b = matmul_b_rows(range.data, padded),
            .c = scratch->out,
            .c_stride = padded,
            .mode = first > 0 ? MATMUL_CONTINUE : MATMUL_SET,
        });
    }
    for (size_t row = 0; row < rows; row++)
        row_scale(scratch->out + row * padded, size, scratch->queries[row],
                  head_at(op, op->out, first_row + row / block->heads, block->first_head + row % block->heads));
}

struct attention_args {
    const struct attention *op;
    size_t context;
    size_t parts; /* the number of tasks for the longest segment and one key head */
};

static void attention_task(const void *argument, size_t begin, size_t end, int thread)
{
    const struct attention_args *args = argument;
    const struct attention *op = args->op;
    struct scratch scratch = scratch_for(op, args->context, thread);
    size_t key_heads = (size_t)op->heads.keys, per_part = key_heads * (size_t)op->batch->segment_count;
    for (size_t task = begin; task < end; task++) {
        /* Late tokens have the most keys, so their tasks go first to balance the threads. */
        size_t head = task % key_heads, first = (args->parts - 1 - task / per_part) * TASK_TOKENS;
        struct block block = {.segment = &op->batch->segments[task % per_part / key_heads], .key_head = head};
        size_t last = MIN(first + TASK_TOKENS, (size_t)block.segment->rows);
        if (first >= last)
            continue;
        if (!op->batch->paged) {
            size_t count = (size_t)block.segment->position + last;
            attention_gather(op, block.segment, op->k, head, count, HEAD_PANELS, scratch.keys);
            attention_gather(op, block.segment, attention_values(op, op->qkv), head, count, HEAD_ROWS, scratch.values);
        }
        block.first_head = first_query_head(&op->heads, head);
        block.heads = MAX(first_query_head(&op->heads, head + 1) - block.first_head, 1);
        for (block.first_token = first; block.first_token < last; block.first_token += block.tokens) {
            block.tokens = MIN(block_rows(&op->heads) / block.heads, last - block.first_token);
            attend(op, &block, &scratch);
        }
    }
}

static void attention_forward(struct device *device, const struct attention *op)
{
    struct attention_args args = {op, padded_context(op->batch),
                                  CEIL_DIV((size_t)op->batch->max_segment_rows, TASK_TOKENS)};
    size_t per_part = (size_t)op->batch->segment_count * (size_t)op->heads.keys;
    thread_pool_run(cpu_of(device)->thread_pool, args.parts * per_part, 1, attention_task, &args);
}

void attention_install(struct device *device)
{
    heads_install(device);
    device->attention.workspace = attention_workspace;
    device->attention.forward = attention_forward;
    device->attention.backward = attention_backward;
}
