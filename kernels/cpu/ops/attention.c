/* Attention's forward pass, and the stores into the KV cache.
 *
 * A task takes up to TASK_TOKENS tokens of one segment, with all the query heads of one key head, and works through
 * them in blocks. For each block it computes the scores against the earlier keys, their softmax, and the weighted
 * values. Memory is thus needed for one block's rows of scores, and never for the whole square. Pages that lie before
 * the block's sliding windows, or from which it selects nothing, are skipped.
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
                      size_t begin, size_t end, enum head_layout layout, float *to)
{
    size_t size = (size_t)op->heads.size, padded = padded_head_size(op->heads.size);
    to += begin * padded;
    for (size_t first = begin; first < end; first += LANES, to += LANES * padded) {
        const float *from[LANES] = {0};
        for (size_t i = 0; i < LANES && first + i < end; i++)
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

_Static_assert(KV_PAGE == 32, "a page has one word of a selection mask");

/* Returns false if none of the tokens selects a position in the page that starts at `first`. */
static bool selects_from_page(const struct attention *op, struct token_range tokens, size_t first)
{
    for (size_t i = 0; op->selection.bits && i < tokens.count; i++)
        if (op->selection.bits[(tokens.first_row + i) * op->selection.stride + first / KV_PAGE])
            return true;
    return !op->selection.bits;
}

struct key_range attention_next_keys(const struct attention *op, struct token_range tokens, size_t first)
{
    size_t end = tokens.first_position + tokens.count, count = 0;
    while (first < end && !selects_from_page(op, tokens, first))
        first += KV_PAGE;
    if (first >= end)
        return (struct key_range){end, 0};
    while (count < KEY_BLOCK && first + count < end && selects_from_page(op, tokens, first + count))
        count += KV_PAGE;
    return (struct key_range){first, MIN(count, end - first)};
}

static void mask_all(float *scores, size_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        vec_store_partial(scores + i, count - i, vec_splat(-INFINITY));
}

void attention_mask(const struct attention *op, struct token_range tokens, size_t token, struct key_range keys,
                    float *scores)
{
    size_t position = tokens.first_position + token, start = (size_t)window_start(op->window, (int)position);
    size_t visible = MIN(MAX(position + 1, keys.first) - keys.first, keys.count);
    if (start > keys.first)
        mask_all(scores, MIN(start - keys.first, keys.count));
    mask_all(scores + visible, keys.count - visible);
    if (!op->selection.bits)
        return;
    const uint32_t *words = op->selection.bits + (tokens.first_row + token) * op->selection.stride;
    for (size_t page = 0; page < visible; page += KV_PAGE) {
        uint32_t selected = words[(keys.first + page) / KV_PAGE];
        float kept[KV_PAGE];
        mask_all(kept, KV_PAGE);
        size_t count = MIN(visible - page, KV_PAGE);
        for (selected &= UINT32_MAX >> (KV_PAGE - count); selected; selected &= selected - 1)
            kept[__builtin_ctz(selected)] = scores[page + (size_t)__builtin_ctz(selected)];
        memcpy(scores + page, kept, count * sizeof *scores);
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
    struct token_range tokens;
    size_t key_head, first_head, heads;
};

/* Consecutive positions whose keys, or values, are contiguous in memory. */
struct kv_range {
    size_t first, count;
    const float *data;
};

/* Returns the part of attention_next_keys that is contiguous with its start. */
static struct kv_range next_contiguous_range(const struct attention *op, const struct block *block,
                                             const struct scratch *scratch, enum head_layout layout, size_t first)
{
    struct key_range keys = attention_next_keys(op, block->tokens, first);
    size_t padded = padded_head_size(op->heads.size), count = KV_PAGE;
    if (!op->batch->paged || keys.count == 0)
        return (struct kv_range){keys.first, keys.count,
                                 (layout == HEAD_ROWS ? scratch->values : scratch->keys) + keys.first * padded};
    const float *data = plane_at(op, block->segment, keys.first, block->key_head, layout);
    while (count < keys.count &&
           plane_at(op, block->segment, keys.first + count, block->key_head, layout) == data + count * padded)
        count += KV_PAGE;
    return (struct kv_range){keys.first, MIN(count, keys.count), data};
}

/* Turns the scores of one of the block's rows into unnormalized probabilities, and returns their sum. */
static float softmax(const struct attention *op, const struct block *block, size_t row, float *scores)
{
    struct token_range tokens = block->tokens;
    size_t token = row / block->heads, head = block->first_head + row % block->heads;
    size_t begin = first_visible_page(op, tokens.first_position), end = tokens.first_position + tokens.count;
    size_t count = ROUND_UP(tokens.first_position + token + 1, LANES) - begin;
    attention_mask(op, tokens, token, (struct key_range){begin, count}, scores + begin);
    for (size_t i = begin + count; i < end; i++)
        scores[i] = 0;
    float maximum = row_max(scores + begin, count);
    if (op->sinks)
        maximum = MAX(maximum, op->sinks[head]);
    float sum = row_exp(scores + begin, count, maximum, 1, scores + begin);
    if (op->sinks)
        sum += row_exp(&op->sinks[head], 1, maximum, 1, NULL);
    if (op->logsumexps)
        op->logsumexps[(tokens.first_row + token) * (size_t)op->heads.queries + head] = maximum + logf(sum);
    return sum;
}

/* Computes the output of one block of queries. */
static void attend(const struct attention *op, const struct block *block, const struct scratch *scratch)
{
    size_t size = (size_t)op->heads.size, padded = padded_head_size(op->heads.size);
    size_t rows = block->tokens.count * block->heads, first_row = block->tokens.first_row;
    size_t begin = first_visible_page(op, block->tokens.first_position);

    for (size_t row = 0; row < rows; row++)
        row_scale(head_at(op, op->q, first_row + row / block->heads, block->first_head + row % block->heads), size,
                  attention_scale(op), scratch->queries + row * padded);
    for (struct kv_range range = next_contiguous_range(op, block, scratch, HEAD_PANELS, begin); range.count > 0;
         range = next_contiguous_range(op, block, scratch, HEAD_PANELS, range.first + range.count))
        matmul_serial(&(struct matmul){
            .rows = rows,
            .columns = ROUND_UP(range.count, LANES),
            .depth = size,
            .a = matmul_a_rows(scratch->queries, padded),
            .b = matmul_b_panels(range.data, DTYPE_F32, padded),
            .c = scratch->scores + range.first,
            .c_stride = scratch->score_stride,
        });
    for (size_t row = 0; row < rows; row++) /* reuses the queries' memory, which is no longer needed */
        scratch->queries[row] = 1 / softmax(op, block, row, scratch->scores + row * scratch->score_stride);
    enum matmul_mode mode = MATMUL_SET;
    for (struct kv_range range = next_contiguous_range(op, block, scratch, HEAD_ROWS, begin); range.count > 0;
         range = next_contiguous_range(op, block, scratch, HEAD_ROWS, range.first + range.count)) {
        matmul_serial(&(struct matmul){
            .rows = rows,
            .columns = padded,
            .depth = range.count,
            .a = matmul_a_rows(scratch->scores + range.first, scratch->score_stride),
            .b = matmul_b_rows(range.data, padded),
            .c = scratch->out,
            .c_stride = padded,
            .mode = mode,
        });
        mode = MATMUL_CONTINUE;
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
        size_t position = (size_t)block.segment->position;
        if (!op->batch->paged) {
            size_t from = first_visible_page(op, position + first), to = position + last;
            attention_gather(op, block.segment, op->k, head, from, to, HEAD_PANELS, scratch.keys);
            attention_gather(op, block.segment, attention_values(op, op->qkv), head, from, to, HEAD_ROWS,
                             scratch.values);
        }
        block.first_head = first_query_head(&op->heads, head);
        block.heads = MAX(first_query_head(&op->heads, head + 1) - block.first_head, 1);
        for (size_t token = first; token < last; token += block.tokens.count) {
            block.tokens = (struct token_range){(size_t)block.segment->first_row + token, position + token,
                                                MIN(block_rows(&op->heads) / block.heads, last - token)};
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
