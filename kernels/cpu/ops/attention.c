/* Attention's forward pass, and the pages of the KV cache.
 *
 * A query gets its whole row of scores, whose softmax is summed in lanes fixed by absolute position; its output is one
 * chain over the positions. A hidden position adds an exact zero. So the bits are the same whether the keys lie in the
 * batch or in pages, and whichever queries share the block. Memory is one block of rows, never the whole square. */
#include "kernels/cpu/ops/attention.h"

#define TASK_TOKENS 128 /* of one segment and one key head */

/* The cache is [layer][keys or values][head][page][KV_PAGE * padded size], keys in panels and values in rows. */
static size_t page_floats(int head_size)
{
    return KV_PAGE * padded_size(head_size);
}

static float *cache_plane(const struct kv_cache *cache, int layer, enum head_layout layout, size_t head)
{
    size_t plane = (2 * (size_t)layer + layout) * (size_t)cache->heads + head;
    return cache->data + plane * (size_t)cache->pages * page_floats(cache->head_size);
}

static size_t kv_page_size(const struct kv_cache *cache)
{
    return 2 * (size_t)cache->layers * (size_t)cache->heads * page_floats(cache->head_size) * sizeof(float);
}

static void kv_copy_page(struct device *device, const struct kv_cache *cache, int to, int from)
{
    (void)device;
    size_t floats = page_floats(cache->head_size);
    float *plane = cache->data;
    for (int i = 0; i < 2 * cache->layers * cache->heads; i++, plane += (size_t)cache->pages * floats)
        memcpy(plane + (size_t)to * floats, plane + (size_t)from * floats, floats * sizeof *plane);
}

/* The index of a position in a plane. Without pages, the positions lie in order. */
static size_t slot_of(const struct segment *segment, size_t position)
{
    return segment->pages ? (size_t)segment->pages[position / KV_PAGE] * KV_PAGE + position % KV_PAGE : position;
}

static void store_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct attention *op = context;
    size_t heads = (size_t)op->heads.keys, size = (size_t)op->heads.size, padded = padded_size(op->heads.size);
    for (size_t task = begin; task < end; task++) {
        const struct segment *segment = &op->segments[task / heads];
        if (!segment->pages)
            continue;
        float *keys = cache_plane(op->cache, op->layer, HEAD_PANELS, task % heads);
        float *values = cache_plane(op->cache, op->layer, HEAD_ROWS, task % heads);
        for (size_t i = 0; i < (size_t)segment->rows; i++) {
            size_t slot = slot_of(segment, (size_t)segment->position + i);
            size_t source = (((size_t)segment->first_row + i) * heads + task % heads) * size;
            for (size_t k = 0; k < size; k++)
                keys[(slot / LANES * padded + k) * LANES + slot % LANES] = op->k[source + k];
            memcpy(values + slot * padded, op->v + source, size * sizeof *values);
        }
    }
}

void attention_collect(const struct attention *op, const struct segment *segment, const float *source, size_t head,
                       size_t count, enum head_layout layout, float *to)
{
    size_t size = (size_t)op->heads.size, padded = padded_size(op->heads.size);
    for (size_t first = 0; first < count; first += LANES, to += LANES * padded) {
        const float *from[LANES] = {0};
        for (size_t i = 0; i < LANES && first + i < count; i++)
            from[i] = source + (row_at(op, segment, first + i) * (size_t)op->heads.keys + head) * size;
        for (size_t k = 0; k < size; k += LANES) {
            float square[LANES][LANES];
            for (size_t i = 0; i < LANES; i++)
                vec_store(layout == HEAD_ROWS ? to + i * padded + k : square[i],
                          from[i] ? vec_load_some(from[i] + k, size - k) : vec_zero());
            if (layout == HEAD_PANELS)
                transpose_square(square[0], LANES, to + k * LANES, LANES);
        }
    }
}

/* One thread's part of the workspace. */
struct scratch {
    float *keys, *values; /* [context] each, for a segment without pages */
    float *queries, *out; /* [block][padded size] */
    float *scores;        /* [block][score_stride] */
    size_t score_stride;
};

static size_t block_rows(const struct head_shape *heads)
{
    return (size_t)MAX(QUERY_BLOCK, heads->group);
}

/* The odd stride keeps a block's rows out of each other's cache sets. */
static size_t scratch_floats(const struct head_shape *heads, size_t context)
{
    return 2 * (context + block_rows(heads)) * padded_size(heads->size) + block_rows(heads) * (context + LANES);
}

static struct scratch scratch_for(const struct attention *op, size_t context, int thread)
{
    size_t padded = padded_size(op->heads.size);
    struct scratch scratch = {.score_stride = context + LANES};
    scratch.keys = (float *)op->workspace + (size_t)thread * scratch_floats(&op->heads, context);
    scratch.values = scratch.keys + context * padded;
    scratch.queries = scratch.values + context * padded;
    scratch.out = scratch.queries + block_rows(&op->heads) * padded;
    scratch.scores = scratch.out + block_rows(&op->heads) * padded;
    return scratch;
}

static size_t attention_workspace(struct device *device, const struct head_shape *heads, int rows, int context,
                                  bool backward)
{
    size_t threads = (size_t)pool_threads(cpu_of(device)->pool), padded = ROUND_UP((size_t)context, KEY_BLOCK);
    size_t floats = threads * scratch_floats(heads, padded);
    if (backward)
        floats = MAX(floats, attention_backward_floats(heads, threads, (size_t)rows, padded));
    return floats * sizeof(float);
}

/* How many positions from `first` lie side by side, up to a block of them. */
static size_t run_length(const struct segment *segment, size_t first, size_t end)
{
    size_t count = KV_PAGE;
    while (count < KEY_BLOCK && first + count < end &&
           slot_of(segment, first + count) == slot_of(segment, first) + count)
        count += KV_PAGE;
    return MIN(count, end - first);
}

/* Some tokens of a segment, with the query heads of one key head. Its rows are [token][head]. */
struct block {
    const struct segment *segment;
    size_t first_token, tokens, first_head, heads;
    const float *keys, *values;
};

static void attend(const struct attention *op, const struct block *block, const struct scratch *scratch)
{
    const struct segment *segment = block->segment;
    size_t size = (size_t)op->heads.size, padded = padded_size(op->heads.size), rows = block->tokens * block->heads;
    size_t first_position = (size_t)segment->position + block->first_token, end = first_position + block->tokens;
    size_t first_query =
        ((size_t)segment->first_row + block->first_token) * (size_t)op->heads.queries + block->first_head;

    for (size_t row = 0; row < rows; row++) {
        size_t query = first_query + row / block->heads * (size_t)op->heads.queries + row % block->heads;
        row_scale(op->q + query * size, size, 1 / sqrtf((float)size), scratch->queries + row * padded);
    }
    for (size_t first = 0, count; first < end; first += count) {
        count = run_length(segment, first, end);
        product_in_place(&(struct product){
            .rows = rows,
            .columns = ROUND_UP(count, LANES),
            .depth = size,
            .a = left_rows(scratch->queries, padded),
            .b = right_panels(block->keys + slot_of(segment, first) * padded, DTYPE_F32, padded),
            .c = scratch->scores + first,
            .c_stride = scratch->score_stride,
        });
    }
    for (size_t row = 0; row < rows; row++) {
        size_t query = first_query + row / block->heads * (size_t)op->heads.queries + row % block->heads;
        size_t visible = first_position + row / block->heads + 1, whole = ROUND_UP(visible, LANES);
        float *scores = scratch->scores + row * scratch->score_stride;
        for (size_t i = visible; i < MAX(whole, end); i++)
            scores[i] = i < whole ? -INFINITY : 0;
        float maximum = row_max(scores, whole), sum = row_exp(scores, whole, maximum, 1, scores);
        op->log_sums[query] = maximum + logf(sum);
        scratch->queries[row] = 1 / sum; /* the queries are no longer needed */
    }
    for (size_t first = 0, count; first < end; first += count) {
        count = run_length(segment, first, end);
        product_in_place(&(struct product){
            .rows = rows,
            .columns = padded,
            .depth = count,
            .a = left_rows(scratch->scores + first, scratch->score_stride),
            .b = right_rows(block->values + slot_of(segment, first) * padded, padded),
            .c = scratch->out,
            .c_stride = padded,
            .mode = first > 0 ? PRODUCT_CONTINUE : PRODUCT_SET,
        });
    }
    for (size_t row = 0; row < rows; row++) {
        size_t query = first_query + row / block->heads * (size_t)op->heads.queries + row % block->heads;
        row_scale(scratch->out + row * padded, size, scratch->queries[row], op->out + query * size);
    }
}

struct job {
    const struct attention *op;
    size_t context;
    size_t parts; /* tasks that the longest segment is cut into, for each key head */
};

static void attention_task(const void *context, size_t begin, size_t end, int thread)
{
    const struct job *job = context;
    const struct attention *op = job->op;
    struct scratch scratch = scratch_for(op, job->context, thread);
    size_t key_heads = (size_t)op->heads.keys, per_part = key_heads * (size_t)op->segment_count;
    for (size_t task = begin; task < end; task++) {
        /* Late tokens cost the most, so they go first. */
        size_t head = task % key_heads, first = (job->parts - 1 - task / per_part) * TASK_TOKENS;
        struct block block = {
            .segment = &op->segments[task % per_part / key_heads], .keys = scratch.keys, .values = scratch.values};
        size_t last = MIN(first + TASK_TOKENS, (size_t)block.segment->rows);
        if (first >= last)
            continue;
        if (block.segment->pages) {
            block.keys = cache_plane(op->cache, op->layer, HEAD_PANELS, head);
            block.values = cache_plane(op->cache, op->layer, HEAD_ROWS, head);
        } else {
            size_t count = (size_t)block.segment->position + last;
            attention_collect(op, block.segment, op->k, head, count, HEAD_PANELS, scratch.keys);
            attention_collect(op, block.segment, op->v, head, count, HEAD_ROWS, scratch.values);
        }
        block.first_head = first_query_head(&op->heads, head);
        block.heads = MAX(first_query_head(&op->heads, head + 1) - block.first_head, 1);
        for (block.first_token = first; block.first_token < last; block.first_token += block.tokens) {
            block.tokens = MIN(block_rows(&op->heads) / block.heads, last - block.first_token);
            attend(op, &block, &scratch);
        }
    }
}

static void attention(struct device *device, const struct attention *op)
{
    struct pool *pool = cpu_of(device)->pool;
    struct job job = {.op = op, .context = padded_context(op)};
    for (int i = 0; i < op->segment_count; i++)
        job.parts = MAX(job.parts, CEIL_DIV((size_t)op->segments[i].rows, TASK_TOKENS));
    size_t per_part = (size_t)op->segment_count * (size_t)op->heads.keys;
    if (op->cache)
        pool_run(pool, per_part, (size_t)op->heads.keys, store_task, op);
    pool_run(pool, job.parts * per_part, 1, attention_task, &job);
}

void attention_install(struct device *device)
{
    device->kv_page_size = kv_page_size;
    device->kv_copy_page = kv_copy_page;
    device->attention_workspace = attention_workspace;
    device->attention = attention;
    device->attention_backward = attention_backward;
}
