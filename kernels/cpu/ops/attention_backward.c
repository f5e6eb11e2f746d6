/* Attention's backward pass. As in FlashAttention, the probabilities P are recomputed from the saved logsumexps, for
 * QUERY_BLOCK queries and KEY_BLOCK keys at a time. With q already multiplied by the softmax scale:
 *
 *     P = exp(q k' - logsumexp)      dscores = P * (dout v' - dout . out)
 *     dq += dscores k                dk += dscores' q                       dv += P' dout
 *
 * A sink is part of the logsumexp and has no value, so it needs nothing more.
 *
 * A task is one query head of one tree of segments, and writes its own copy of dk and dv. The copies of the query heads
 * that share a key head are summed afterwards, in order, so no result depends on the threads' timing.
 *
 * A row chunk does that for one "slab" of key rows at a time, so that the copies do not grow with its context: first
 * for its own rows, and then for as many of the context's at a time. Any other batch is a single slab. */
#include "kernels/cpu/ops/attention.h"

#define SCORE_STRIDE ((size_t)KEY_BLOCK + LANES)

struct backward_args {
    const struct attention *op;
    struct tensor dout, dqkv;
    float *head_dk, *head_dv; /* [slab's rows][query heads][head size]: each query head's own dk and dv */
    float *scratch;
    int first_row, end_row; /* of the slab */
    bool adds_dq;           /* an earlier slab has set dq */
};

struct scratch {
    float *key_panels, *value_panels, *key_rows, *dk, *dv; /* [slab_positions][padded size] */
    float *q, *dout, *dq;                                  /* [QUERY_BLOCK][padded size] */
    float *probabilities, *dscores;                        /* [QUERY_BLOCK][SCORE_STRIDE] */
};

/* Returns the most rows in a slab. */
static int slab_rows(const struct batch_description *batch)
{
    return MAX(batch->rows, MIN(batch->context_rows, KEY_BLOCK));
}

/* Returns the most positions of a sequence in a slab, counting from the start of a page, in whole blocks of keys. */
static size_t slab_positions(const struct batch_description *batch)
{
    return MIN(padded_context(batch), ROUND_UP((size_t)slab_rows(batch) + KV_PAGE, KEY_BLOCK));
}

static size_t scratch_floats(const struct head_shape *heads, const struct batch_description *batch)
{
    return (5 * slab_positions(batch) + (size_t)3 * QUERY_BLOCK) * padded_head_size(heads->size) +
           2 * SCORE_STRIDE * QUERY_BLOCK;
}

static size_t per_head_floats(const struct head_shape *heads, const struct batch_description *batch)
{
    return ROUND_UP((size_t)slab_rows(batch) * (size_t)heads->queries * (size_t)heads->size, LANES);
}

size_t attention_backward_floats(const struct head_shape *heads, size_t threads, const struct batch_description *batch)
{
    return 2 * per_head_floats(heads, batch) + threads * scratch_floats(heads, batch);
}

static struct scratch scratch_for(const struct backward_args *args, int thread)
{
    size_t padded = padded_head_size(args->op->heads.size), positions = slab_positions(args->op->batch) * padded,
           block = QUERY_BLOCK * padded;
    struct scratch scratch;
    scratch.key_panels = args->scratch + (size_t)thread * scratch_floats(&args->op->heads, args->op->batch);
    scratch.value_panels = scratch.key_panels + positions;
    scratch.key_rows = scratch.value_panels + positions;
    scratch.dk = scratch.key_rows + positions;
    scratch.dv = scratch.dk + positions;
    scratch.q = scratch.dv + positions;
    scratch.dout = scratch.q + block;
    scratch.dq = scratch.dout + block;
    scratch.probabilities = scratch.dq + block;
    scratch.dscores = scratch.probabilities + QUERY_BLOCK * SCORE_STRIDE;
    return scratch;
}

/* The positions [first, end) of a segment's sequence that are in the slab, from the segment's first visible page on. */
struct slab_keys {
    size_t first, end;
    size_t page; /* the start of the page that holds `first`, which comes first in the scratch memory */
};

static struct slab_keys slab_keys_of(const struct backward_args *args, int index)
{
    const struct segment *segments = args->op->batch->segments;
    size_t first = (size_t)segment_positions_before(segments, index, args->first_row);
    size_t end = (size_t)segment_positions_before(segments, index, args->end_row);
    first = MAX(first, first_visible_page(args->op, (size_t)segments[index].position));
    return first < end ? (struct slab_keys){first, end, first / KV_PAGE * KV_PAGE} : (struct slab_keys){0};
}

/* A block of consecutive queries of one head. */
struct block {
    struct token_range tokens;
    struct slab_keys slab;
    size_t size, padded;
    float logsumexps[QUERY_BLOCK];
    float dout_dot_out[QUERY_BLOCK]; /* each query's mean of dP, weighted by P */
};

/* Adds to dq, dk and dv the terms for a block of queries and some keys. `dq_mode` says whether dq is set instead. */
static void key_block_backward(const struct attention *op, const struct block *block, const struct scratch *scratch,
                               struct key_range keys, enum matmul_mode dq_mode)
{
    size_t rows = block->tokens.count, count = keys.count;
    size_t padded = block->padded, offset = (keys.first - block->slab.page) * padded, columns = ROUND_UP(count, LANES);
    matmul_serial(&(struct matmul){
        .rows = rows,
        .columns = columns,
        .depth = block->size,
        .a = matmul_a_rows(scratch->q, padded),
        .b = matmul_b_panels(scratch->key_panels + offset, DTYPE_F32, padded),
        .c = scratch->probabilities,
        .c_stride = SCORE_STRIDE,
    });
    matmul_serial(&(struct matmul){
        .rows = rows,
        .columns = columns,
        .depth = block->size,
        .a = matmul_a_rows(scratch->dout, padded),
        .b = matmul_b_panels(scratch->value_panels + offset, DTYPE_F32, padded),
        .c = scratch->dscores,
        .c_stride = SCORE_STRIDE,
    });
    for (size_t row = 0; row < rows; row++) {
        float *probabilities = scratch->probabilities + row * SCORE_STRIDE,
              *dscores = scratch->dscores + row * SCORE_STRIDE;
        attention_mask(op, block->tokens, row, (struct key_range){keys.first, columns}, probabilities);
        mask_all(probabilities, MAX(block->slab.first, keys.first) - keys.first);
        mask_all(probabilities + count, columns - count);
        for (size_t i = 0; i < columns; i += LANES) {
            vec p = vec_exp(vec_sub(vec_load(probabilities + i), vec_splat(block->logsumexps[row])));
            vec_store(probabilities + i, p);
            vec_store(dscores + i, vec_mul(p, vec_sub(vec_load(dscores + i), vec_splat(block->dout_dot_out[row]))));
        }
    }
    matmul_serial(&(struct matmul){
        .rows = rows,
        .columns = padded,
        .depth = count,
        .a = matmul_a_rows(scratch->dscores, SCORE_STRIDE),
        .b = matmul_b_rows(scratch->key_rows + offset, padded),
        .c = scratch->dq,
        .c_stride = padded,
        .mode = dq_mode,
    });
    matmul_serial(&(struct matmul){
        .rows = count,
        .columns = padded,
        .depth = rows,
        .a = matmul_a_transposed(scratch->dscores, SCORE_STRIDE),
        .b = matmul_b_rows(scratch->q, padded),
        .c = scratch->dk + offset,
        .c_stride = padded,
        .mode = MATMUL_ADD,
    });
    matmul_serial(&(struct matmul){
        .rows = count,
        .columns = padded,
        .depth = rows,
        .a = matmul_a_transposed(scratch->probabilities, SCORE_STRIDE),
        .b = matmul_b_rows(scratch->dout, padded),
        .c = scratch->dv + offset,
        .c_stride = padded,
        .mode = MATMUL_ADD,
    });
}

/* Computes the terms of a block of queries for all the slab's keys. */
static void query_block_backward(const struct backward_args *args, struct block *block, size_t head,
                                 const struct scratch *scratch)
{
    const struct attention *op = args->op;
    size_t size = block->size, padded = block->padded, first_row = block->tokens.first_row;
    float scale = attention_scale(op);
    for (size_t row = 0; row < block->tokens.count; row++) {
        const float *q = head_at(op, op->q, first_row + row, head);
        const float *dout = head_at(op, args->dout, first_row + row, head);
        for (size_t i = 0; i < size; i += LANES) {
            vec_store(scratch->q + row * padded + i, vec_mul(vec_load_partial(q + i, size - i), vec_splat(scale)));
            vec_store(scratch->dout + row * padded + i, vec_load_partial(dout + i, size - i));
        }
        block->logsumexps[row] = op->logsumexps[(first_row + row) * (size_t)op->heads.queries + head];
        block->dout_dot_out[row] = row_dot(dout, head_at(op, op->out, first_row + row, head), size);
    }
    enum matmul_mode dq_mode = MATMUL_SET;
    size_t begin = MAX(block->slab.page, first_visible_page(op, block->tokens.first_position));
    for (struct key_range keys = attention_next_keys(op, block->tokens, begin, block->slab.end); keys.count > 0;
         keys = attention_next_keys(op, block->tokens, keys.first + keys.count, block->slab.end)) {
        key_block_backward(op, block, scratch, keys, dq_mode);
        dq_mode = MATMUL_ADD;
    }
    if (dq_mode == MATMUL_SET)
        memset(scratch->dq, 0, block->tokens.count * padded * sizeof(float));
    for (size_t row = 0; row < block->tokens.count; row++) {
        float *term = scratch->dq + row * padded, *dq = query_at(op, args->dqkv, first_row + row, head);
        row_scale(term, size, scale, args->adds_dq ? term : dq);
        if (args->adds_dq)
            row_add(dq, term, size, dq);
    }
}

/* Returns where a query head's copy of dk or dv has a row of the slab. */
static size_t head_offset(const struct backward_args *args, int row, size_t head)
{
    const struct head_shape *heads = &args->op->heads;
    return ((size_t)(row - args->first_row) * (size_t)heads->queries + head) * (size_t)heads->size;
}

static void segment_backward(const struct backward_args *args, int index, size_t head, const struct scratch *scratch)
{
    const struct attention *op = args->op;
    const struct segment *segment = &op->batch->segments[index];
    size_t size = (size_t)op->heads.size, padded = padded_head_size(op->heads.size);
    size_t key_head = (head + (size_t)op->heads.group_offset) / (size_t)op->heads.group;
    struct slab_keys slab = slab_keys_of(args, index);
    if (slab.end == 0 && args->adds_dq)
        return;
    attention_gather(op, segment, false, key_head, slab.first, slab.end, HEAD_PANELS, scratch->key_panels);
    attention_gather(op, segment, true, key_head, slab.first, slab.end, HEAD_PANELS, scratch->value_panels);
    attention_gather(op, segment, false, key_head, slab.first, slab.end, HEAD_ROWS, scratch->key_rows);
    memset(scratch->dk, 0, (slab.end - slab.page) * padded * sizeof(float));
    memset(scratch->dv, 0, (slab.end - slab.page) * padded * sizeof(float));

    struct block block = {.slab = slab, .size = size, .padded = padded};
    for (size_t token = 0, rows = (size_t)segment->rows; token < rows; token += block.tokens.count) {
        block.tokens = (struct token_range){(size_t)segment->first_row + token, (size_t)segment->position + token,
                                            MIN(rows - token, QUERY_BLOCK)};
        query_block_backward(args, &block, head, scratch);
    }

    /* A segment is handled before its descendants. So it sets dk and dv at its own rows, and adds to them at its
     * ancestors' rows. */
    for (size_t position = slab.first; position < slab.end; position++) {
        size_t from = (position - slab.page) * padded, to = head_offset(args, row_at(op, segment, position), head);
        if (position >= (size_t)segment->position) {
            memcpy(args->head_dk + to, scratch->dk + from, size * sizeof(float));
            memcpy(args->head_dv + to, scratch->dv + from, size * sizeof(float));
        } else {
            row_add(args->head_dk + to, scratch->dk + from, size, args->head_dk + to);
            row_add(args->head_dv + to, scratch->dv + from, size, args->head_dv + to);
        }
    }
}

/* For the slab of the batch's own rows. In a row chunk, a tree may start with a segment that continues the context. */
static void tree_task(const void *argument, size_t begin, size_t end, int thread)
{
    const struct backward_args *args = argument;
    const struct attention *op = args->op;
    struct scratch scratch = scratch_for(args, thread);
    for (size_t task = begin; task < end; task++) {
        int index = (int)(task / (size_t)op->heads.queries);
        const struct segment *top = &op->batch->segments[index];
        bool starts_tree = top->rows > 0 && (top->parent < 0 || top->parent == op->batch->segment_count);
        for (int i = 0; starts_tree && i <= top->descendants; i++)
            segment_backward(args, index + i, task % (size_t)op->heads.queries, &scratch);
    }
}

/* For a slab of the context, which the chunk's trees share. So a task is one query head of all of them. */
static void context_task(const void *argument, size_t begin, size_t end, int thread)
{
    const struct backward_args *args = argument;
    struct scratch scratch = scratch_for(args, thread);
    for (size_t head = begin; head < end; head++) {
        for (int row = args->first_row; row < args->end_row; row++) {
            memset(args->head_dk + head_offset(args, row, head), 0, (size_t)args->op->heads.size * sizeof(float));
            memset(args->head_dv + head_offset(args, row, head), 0, (size_t)args->op->heads.size * sizeof(float));
        }
        for (int i = 0; i < args->op->batch->segment_count; i++)
            segment_backward(args, i, head, &scratch);
    }
}

struct group_args {
    const struct head_shape *heads;
    const float *per_query;
    struct tensor per_key;
    bool accumulates;
};

static void group_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct group_args *args = argument;
    const struct head_shape *heads = args->heads;
    size_t size = (size_t)heads->size;
    for (size_t index = begin; index < end; index++) {
        size_t row = index / (size_t)heads->keys, key_head = index % (size_t)heads->keys;
        float *sum = tensor_floats(args->per_key, row) + key_head * size;
        if (!args->accumulates)
            memset(sum, 0, size * sizeof *sum);
        for (size_t head = first_query_head(heads, key_head); head < first_query_head(heads, key_head + 1); head++)
            row_add(sum, args->per_query + (row * (size_t)heads->queries + head) * size, size, sum);
    }
}

static void sum_groups(struct device *device, struct group_args args)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)args.per_key.rows * (size_t)args.heads->keys,
                    rows_per_task((size_t)args.heads->size), group_task, &args);
}

void attention_sum_groups(struct device *device, const struct head_shape *heads, const float *per_query,
                          struct tensor per_key)
{
    sum_groups(device, (struct group_args){heads, per_query, per_key});
}

static void slab_backward(struct device *device, const struct backward_args *args, const struct key_rows *keys)
{
    const struct attention *op = args->op;
    size_t trees = args->end_row > 0 ? (size_t)op->batch->segment_count : 1;
    int first = args->first_row - keys->first_row, rows = args->end_row - args->first_row;
    thread_pool_run(cpu_of(device)->thread_pool, trees * (size_t)op->heads.queries, 1,
                    args->end_row > 0 ? tree_task : context_task, args);
    sum_groups(device,
               (struct group_args){&op->heads, args->head_dk, tensor_rows(keys->dk, first, rows), keys->accumulates});
    sum_groups(device,
               (struct group_args){&op->heads, args->head_dv, tensor_rows(keys->dv, first, rows), keys->accumulates});
}

/* Returns false if the slab lies before every sliding window, or has only rows of other sequences. */
static bool is_attended(const struct backward_args *args)
{
    for (int i = 0; i < args->op->batch->segment_count; i++)
        if (slab_keys_of(args, i).end > 0)
            return true;
    return false;
}

void attention_backward(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv)
{
    size_t per_head = per_head_floats(&op->heads, op->batch);
    float *workspace = op->workspace;
    struct key_rows keys = attention_key_rows(op);
    if (!keys.dk.data) {
        keys.dk = attention_keys(op, dqkv);
        keys.dv = attention_values(op, dqkv);
    }
    struct backward_args args = {op, dout, dqkv, workspace, workspace + per_head, workspace + 2 * per_head};
    for (args.end_row = keys.first_row + keys.k.rows; args.end_row > keys.first_row; args.end_row = args.first_row) {
        args.first_row = args.end_row > 0 ? 0 : MAX(args.end_row - slab_rows(op->batch), keys.first_row);
        if (!args.adds_dq || !keys.accumulates || is_attended(&args))
            slab_backward(device, &args, &keys);
        args.adds_dq = true;
    }
}
