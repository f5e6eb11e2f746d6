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
 * whichever queries share its block.
 *
 * In a row chunk, the context may be longer than the workspace holds. A task then goes through it in spans. It needs
 * each query's maximum before any of its sums, so it computes the scores of all spans but the first twice. */
#include "kernels/cpu/ops/attention.h"

#define TASK_TOKENS 128
#define MIN_TASK_TOKENS 16
#define MIN_SPAN 2048 /* positions; a multiple of KEY_BLOCK, and more than a task's tokens and a page */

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

/* What one query's softmax has so far. */
struct softmax {
    float sums[LANES];
    float maximum;
};

/* One thread's part of the workspace. */
struct scratch {
    float *keys, *values; /* [span][padded size]: gathered copies, for an unpaged segment */
    float *queries, *out; /* [block][padded size] */
    float *scores;        /* [block][score_stride] */
    size_t score_stride;
    struct softmax *softmaxes; /* [task's tokens][heads] */
};

static size_t block_rows(const struct head_shape *heads)
{
    return (size_t)MAX(QUERY_BLOCK, heads->group);
}

/* Returns the most positions in a span. Only a row chunk can have a longer context. */
static size_t span_size(const struct batch_description *batch)
{
    size_t limit = (size_t)MAX(MIN_SPAN, ROUND_UP(batch->rows, KEY_BLOCK));
    return batch->paged ? padded_context(batch) : MIN(padded_context(batch), limit);
}

static size_t gathered_floats(const struct head_shape *heads, const struct batch_description *batch)
{
    return batch->paged ? 0 : span_size(batch) * padded_head_size(heads->size);
}

/* The scores' stride is the span + LANES, so that the rows of a block do not fall into the same cache sets. */
static size_t scratch_floats(const struct head_shape *heads, const struct batch_description *batch)
{
    size_t queries = (size_t)MIN(batch->max_segment_rows, TASK_TOKENS) * (size_t)heads->group;
    return 2 * gathered_floats(heads, batch) +
           block_rows(heads) * (2 * padded_head_size(heads->size) + span_size(batch) + LANES) +
           ROUND_UP(queries * sizeof(struct softmax) / sizeof(float), LANES);
}

static struct scratch scratch_for(const struct attention *op, int thread)
{
    size_t block = block_rows(&op->heads), padded = padded_head_size(op->heads.size);
    struct scratch scratch = {.score_stride = span_size(op->batch) + LANES};
    scratch.keys = (float *)op->workspace + (size_t)thread * scratch_floats(&op->heads, op->batch);
    scratch.values = scratch.keys + gathered_floats(&op->heads, op->batch);
    scratch.queries = scratch.values + gathered_floats(&op->heads, op->batch);
    scratch.out = scratch.queries + block * padded;
    scratch.scores = scratch.out + block * padded;
    scratch.softmaxes = (struct softmax *)(scratch.scores + block * scratch.score_stride);
    return scratch;
}

static size_t attention_workspace(const struct device *device, const struct head_shape *heads,
                                  const struct batch_description *batch, bool backward)
{
    size_t threads = (size_t)device->threads, floats = threads * scratch_floats(heads, batch);
    if (backward)
        floats = MAX(floats, attention_backward_floats(heads, threads, batch));
    return floats * sizeof(float);
}

/* A block of queries, and a span of their keys. The queries are some tokens of a segment, with all the query heads of
 * one key head. In the scratch memory, their rows are ordered by token and then by head. */
struct block {
    const struct segment *segment;
    struct token_range tokens;
    size_t key_head, first_head, heads;
    struct softmax *softmaxes; /* [rows] */
    size_t span_start;         /* the position that comes first in the scratch memory */
    size_t begin, end;         /* the span's positions that the tokens may attend to; `begin` starts a page */
};

/* Returns the head of q or of `out` for one of the block's rows. */
static float *block_head(const struct attention *op, const struct block *block, struct tensor tensor, size_t row)
{
    return head_at(op, tensor, block->tokens.first_row + row / block->heads, block->first_head + row % block->heads);
}

/* Consecutive positions whose keys, or values, are contiguous in memory. */
struct kv_range {
    size_t first, count;
    const float *data;
};

/* Returns the part of attention_next_keys that is contiguous with its start. */
static struct kv_range next_contiguous_range(const struct attention *op, const struct block *block,
                                             const struct scratch *scratch, enum head_layout layout, size_t first)
{
    struct key_range keys = attention_next_keys(op, block->tokens, first, block->end);
    size_t padded = padded_head_size(op->heads.size), count = KV_PAGE;
    if (keys.count == 0)
        return (struct kv_range){0};
    if (!op->batch->paged)
        return (struct kv_range){keys.first, keys.count,
                                 (layout == HEAD_ROWS ? scratch->values : scratch->keys) +
                                     (keys.first - block->span_start) * padded};
    const float *data = plane_at(op, block->segment, keys.first, block->key_head, layout);
    while (count < keys.count &&
           plane_at(op, block->segment, keys.first + count, block->key_head, layout) == data + count * padded)
        count += KV_PAGE;
    return (struct kv_range){keys.first, MIN(count, keys.count), data};
}

/* Computes the block's scores, from the position `begin` on, without masking them. */
static void compute_scores(const struct attention *op, const struct block *block, const struct scratch *scratch)
{
    size_t size = (size_t)op->heads.size, padded = padded_head_size(op->heads.size);
    size_t rows = block->tokens.count * block->heads;
    for (size_t row = 0; row < rows; row++)
        row_scale(block_head(op, block, op->q, row), size, attention_scale(op), scratch->queries + row * padded);
    for (struct kv_range range = next_contiguous_range(op, block, scratch, HEAD_PANELS, block->begin); range.count > 0;
         range = next_contiguous_range(op, block, scratch, HEAD_PANELS, range.first + range.count))
        matmul_serial(&(struct matmul){
            .rows = rows,
            .columns = ROUND_UP(range.count, LANES),
            .depth = size,
            .a = matmul_a_rows(scratch->queries, padded),
            .b = matmul_b_panels(range.data, DTYPE_F32, padded),
            .c = scratch->scores + (range.first - block->begin),
            .c_stride = scratch->score_stride,
        });
}

/* Masks the scores of one of the block's rows up to its own position, and returns their number, a multiple of LANES. */
static size_t mask_row(const struct attention *op, const struct block *block, size_t row, float *scores)
{
    size_t token = row / block->heads, end = MIN(block->tokens.first_position + token + 1, block->end);
    size_t count = ROUND_UP(MAX(end, block->begin) - block->begin, LANES);
    attention_mask(op, block->tokens, token, (struct key_range){block->begin, count}, scores);
    return count;
}

static void raise_maximum(struct softmax *softmax, const float *scores, size_t count)
{
    float maximum = row_max(scores, count);
    softmax->maximum = MAX(maximum, softmax->maximum);
}

static void find_maxima(const struct attention *op, const struct block *block, const struct scratch *scratch)
{
    compute_scores(op, block, scratch);
    for (size_t row = 0; row < block->tokens.count * block->heads; row++) {
        float *scores = scratch->scores + row * scratch->score_stride;
        raise_maximum(&block->softmaxes[row], scores, mask_row(op, block, row, scores));
    }
}

/* Turns the scores of one of the block's rows into unnormalized probabilities, and adds them to its sums. */
static void exponentiate(const struct attention *op, const struct block *block, size_t row, bool is_first_span,
                         float *scores)
{
    struct softmax *softmax = &block->softmaxes[row];
    size_t count = mask_row(op, block, row, scores);
    if (is_first_span)
        raise_maximum(softmax, scores, count);
    vec sums = vec_load(softmax->sums), maximum = vec_splat(softmax->maximum);
    for (size_t i = 0; i < count; i += LANES) {
        vec term = vec_exp(vec_sub(vec_load(scores + i), maximum));
        vec_store(scores + i, term);
        sums = vec_add(sums, term);
    }
    vec_store(softmax->sums, sums);
    for (size_t i = count; i < block->end - block->begin; i++)
        scores[i] = 0;
}

/* Returns the denominator of the softmax of one of the block's rows, and stores its log. */
static float end_softmax(const struct attention *op, const struct block *block, size_t row)
{
    const struct softmax *softmax = &block->softmaxes[row];
    size_t batch_row = block->tokens.first_row + row / block->heads, head = block->first_head + row % block->heads;
    float sum = vec_sum(vec_load(softmax->sums));
    if (op->sinks)
        sum += row_exp(&op->sinks[head], 1, softmax->maximum, 1, NULL);
    if (op->logsumexps)
        op->logsumexps[batch_row * (size_t)op->heads.queries + head] = softmax->maximum + logf(sum);
    return sum;
}

/* Adds a span's weighted values to the block's output, which is normalized after the last span. */
static void attend(const struct attention *op, const struct block *block, const struct scratch *scratch)
{
    size_t size = (size_t)op->heads.size, padded = padded_head_size(op->heads.size);
    size_t rows = block->tokens.count * block->heads;
    bool is_first_span = block->begin == first_visible_page(op, block->tokens.first_position);
    bool is_last_span = block->end == block->tokens.first_position + block->tokens.count;
    compute_scores(op, block, scratch);
    memset(scratch->out, 0, rows * padded * sizeof(float));
    for (size_t row = 0; row < rows; row++) {
        exponentiate(op, block, row, is_first_span, scratch->scores + row * scratch->score_stride);
        if (!is_first_span)
            memcpy(scratch->out + row * padded, block_head(op, block, op->out, row), size * sizeof(float));
    }
    for (struct kv_range range = next_contiguous_range(op, block, scratch, HEAD_ROWS, block->begin); range.count > 0;
         range = next_contiguous_range(op, block, scratch, HEAD_ROWS, range.first + range.count))
        matmul_serial(&(struct matmul){
            .rows = rows,
            .columns = padded,
            .depth = range.count,
            .a = matmul_a_rows(scratch->scores + (range.first - block->begin), scratch->score_stride),
            .b = matmul_b_rows(range.data, padded),
            .c = scratch->out,
            .c_stride = padded,
            .mode = MATMUL_CONTINUE,
        });
    for (size_t row = 0; row < rows; row++)
        row_scale(scratch->out + row * padded, size, is_last_span ? 1 / end_softmax(op, block, row) : 1,
                  block_head(op, block, op->out, row));
}

/* Runs `attend` or `find_maxima` on each block of a task's queries, for the span that begins at position `start`. */
static void run_span(const struct attention *op, const struct block *task, const struct scratch *scratch, size_t start,
                     void (*run)(const struct attention *, const struct block *, const struct scratch *))
{
    size_t end = MIN(start + span_size(op->batch), task->end);
    if (!op->batch->paged)
        attention_gather(op, task->segment, false, task->key_head, start, end, HEAD_PANELS, scratch->keys);
    if (!op->batch->paged && run == attend)
        attention_gather(op, task->segment, true, task->key_head, start, end, HEAD_ROWS, scratch->values);
    struct block block = *task;
    block.span_start = start;
    for (size_t token = 0; token < task->tokens.count; token += block.tokens.count) {
        block.tokens = (struct token_range){task->tokens.first_row + token, task->tokens.first_position + token,
                                            MIN(block_rows(&op->heads) / block.heads, task->tokens.count - token)};
        block.softmaxes = task->softmaxes + token * block.heads;
        block.begin = MAX(start, first_visible_page(op, block.tokens.first_position));
        block.end = MIN(end, block.tokens.first_position + block.tokens.count);
        if (block.begin < block.end)
            run(op, &block, scratch);
    }
}

/* Computes the output of `count` tokens of a segment, from its token `first` on, for one key head. */
static void attend_tokens(const struct attention *op, const struct segment *segment, size_t first, size_t count,
                          size_t key_head, const struct scratch *scratch)
{
    size_t position = (size_t)segment->position + first, span = span_size(op->batch);
    struct block task = {segment,
                         {(size_t)segment->first_row + first, position, count},
                         key_head,
                         first_query_head(&op->heads, key_head),
                         .softmaxes = scratch->softmaxes,
                         .begin = first_visible_page(op, position),
                         .end = position + count};
    task.heads = MAX(first_query_head(&op->heads, key_head + 1) - task.first_head, 1);
    for (size_t row = 0; row < count * task.heads; row++)
        task.softmaxes[row] =
            (struct softmax){.maximum = op->sinks ? op->sinks[task.first_head + row % task.heads] : -INFINITY};
    for (size_t start = task.begin + span; start < task.end; start += span)
        run_span(op, &task, scratch, start, find_maxima);
    for (size_t start = task.begin; start < task.end; start += span)
        run_span(op, &task, scratch, start, attend);
}

struct attention_args {
    const struct attention *op;
    size_t tokens; /* of a task */
    size_t parts;  /* the number of tasks for the longest segment and one key head */
};

static void attention_task(const void *argument, size_t begin, size_t end, int thread)
{
    const struct attention_args *args = argument;
    const struct attention *op = args->op;
    struct scratch scratch = scratch_for(op, thread);
    size_t key_heads = (size_t)op->heads.keys, per_part = key_heads * (size_t)op->batch->segment_count;
    for (size_t task = begin; task < end; task++) {
        /* Late tokens have the most keys, so their tasks go first to balance the threads. */
        const struct segment *segment = &op->batch->segments[task % per_part / key_heads];
        size_t first = (args->parts - 1 - task / per_part) * args->tokens, rows = (size_t)segment->rows;
        if (first < rows)
            attend_tokens(op, segment, first, MIN(args->tokens, rows - first), task % key_heads, &scratch);
    }
}

/* A row chunk has few rows for the work that its context makes, so its tasks are smaller if threads would be idle. */
static size_t task_tokens(const struct device *device, const struct attention *op)
{
    int tokens = TASK_TOKENS;
    while (op->batch->context > 0 && tokens > MIN_TASK_TOKENS &&
           op->batch->rows / tokens * op->heads.keys < 3 * (device->threads - 1))
        tokens /= 2;
    return (size_t)tokens;
}

static void attention_forward(struct device *device, const struct attention *op)
{
    if (op->bidirectional) {
        attention_bidirectional(device, op);
        return;
    }
    size_t tokens = task_tokens(device, op), per_part = (size_t)op->batch->segment_count * (size_t)op->heads.keys;
    struct attention_args args = {op, tokens, CEIL_DIV((size_t)op->batch->max_segment_rows, tokens)};
    thread_pool_run(cpu_of(device)->thread_pool, args.parts * per_part, 1, attention_task, &args);
}

void attention_install(struct device *device)
{
    heads_install(device);
    device->attention.workspace = attention_workspace;
    device->attention.bidirectional_workspace = attention_bidirectional_workspace;
    device->attention.forward = attention_forward;
    device->attention.backward = attention_backward;
}
