/* Attention's backward pass. As in FlashAttention, the probabilities P are recomputed from the saved logsumexps, for
 * QUERY_BLOCK queries and KEY_BLOCK keys at a time. With q already multiplied by the softmax scale:
 *
 *     P = exp(q k' - logsumexp)      dscores = P * (dout v' - dout . out)
 *     dq += dscores k                dk += dscores' q                       dv += P' dout
 *
 * A sink is part of the logsumexp and has no value, so it needs nothing more.
 *
 * A task is one query head of one tree of segments, and writes its own copy of dk and dv. The copies of the query heads
 * that share a key head are summed afterwards, in order, so no result depends on the threads' timing. */
#include "kernels/cpu/ops/attention.h"

#define SCORE_STRIDE ((size_t)KEY_BLOCK + LANES)

struct backward_args {
    const struct attention *op;
    struct tensor dout, dqkv;
    float *head_dk, *head_dv; /* [rows][query heads][head size]: each query head's own dk and dv */
    float *scratch;
    size_t context;
};

struct scratch {
    float *key_panels, *value_panels, *key_rows, *dk, *dv; /* [context][padded size] */
    float *q, *dout, *dq;                                  /* [QUERY_BLOCK][padded size] */
    float *probabilities, *dscores;                        /* [QUERY_BLOCK][SCORE_STRIDE] */
};

static size_t scratch_floats(const struct head_shape *heads, size_t context)
{
    return (5 * context + (size_t)3 * QUERY_BLOCK) * padded_head_size(heads->size) + 2 * SCORE_STRIDE * QUERY_BLOCK;
}

static size_t per_head_floats(const struct head_shape *heads, size_t rows)
{
    return ROUND_UP(rows * (size_t)heads->queries * (size_t)heads->size, LANES);
}

size_t attention_backward_floats(const struct head_shape *heads, size_t threads, size_t rows, size_t context)
{
    return 2 * per_head_floats(heads, rows) + threads * scratch_floats(heads, context);
}

static struct scratch scratch_for(const struct backward_args *args, int thread)
{
    size_t padded = padded_head_size(args->op->heads.size), positions = args->context * padded,
           block = QUERY_BLOCK * padded;
    struct scratch scratch;
    scratch.key_panels = args->scratch + (size_t)thread * scratch_floats(&args->op->heads, args->context);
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

/* A block of consecutive queries of one head. */
struct block {
    struct token_range tokens;
    size_t size, padded;
    float logsumexps[QUERY_BLOCK];
    float dout_dot_out[QUERY_BLOCK]; /* each query's mean of dP, weighted by P */
};

/* Adds to dk and dv the terms for a block of queries and some keys. `dq_mode` says whether dq is set or added to. */
static void key_block_backward(const struct attention *op, const struct block *block, const struct scratch *scratch,
                               struct key_range keys, enum matmul_mode dq_mode)
{
    size_t rows = block->tokens.count, count = keys.count;
    size_t padded = block->padded, offset = keys.first * padded, columns = ROUND_UP(count, LANES);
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

static void segment_backward(const struct backward_args *args, const struct segment *segment, size_t head,
                             const struct scratch *scratch)
{
    const struct attention *op = args->op;
    size_t size = (size_t)op->heads.size, padded = padded_head_size(op->heads.size), heads = (size_t)op->heads.queries;
    size_t key_head = (head + (size_t)op->heads.group_offset) / (size_t)op->heads.group, end = segment_end(segment);
    size_t begin = first_visible_page(op, (size_t)segment->position);
    float scale = attention_scale(op);
    attention_gather(op, segment, op->k, key_head, begin, end, HEAD_PANELS, scratch->key_panels);
    attention_gather(op, segment, attention_values(op, op->qkv), key_head, begin, end, HEAD_PANELS,
                     scratch->value_panels);
    attention_gather(op, segment, op->k, key_head, begin, end, HEAD_ROWS, scratch->key_rows);
    memset(scratch->dk + begin * padded, 0, (end - begin) * padded * sizeof(float));
    memset(scratch->dv + begin * padded, 0, (end - begin) * padded * sizeof(float));

    struct block block = {.size = size, .padded = padded};
    for (size_t position = (size_t)segment->position; position < end; position += block.tokens.count) {
        size_t first_row = row_at(op, segment, position);
        block.tokens = (struct token_range){first_row, position, MIN(end - position, QUERY_BLOCK)};
        for (size_t row = 0; row < block.tokens.count; row++) {
            const float *q = head_at(op, op->q, first_row + row, head);
            const float *dout = head_at(op, args->dout, first_row + row, head);
            for (size_t i = 0; i < size; i += LANES) {
                vec_store(scratch->q + row * padded + i, vec_mul(vec_load_partial(q + i, size - i), vec_splat(scale)));
                vec_store(scratch->dout + row * padded + i, vec_load_partial(dout + i, size - i));
            }
            block.logsumexps[row] = op->logsumexps[(first_row + row) * heads + head];
            block.dout_dot_out[row] = row_dot(dout, head_at(op, op->out, first_row + row, head), size);
        }
        enum matmul_mode dq_mode = MATMUL_SET;
        for (struct key_range keys = attention_next_keys(op, block.tokens, first_visible_page(op, position));
             keys.count > 0; keys = attention_next_keys(op, block.tokens, keys.first + keys.count)) {
            key_block_backward(op, &block, scratch, keys, dq_mode);
            dq_mode = MATMUL_ADD;
        }
        for (size_t row = 0; row < block.tokens.count; row++)
            row_scale(scratch->dq + row * padded, size, scale, query_at(op, args->dqkv, first_row + row, head));
    }

    /* A segment is handled before its descendants. So it sets dk and dv at its own rows, and adds to them at its
     * ancestors' rows. */
    for (size_t position = begin; position < end; position++) {
        size_t index = (row_at(op, segment, position) * heads + head) * size;
        const float *dk = scratch->dk + position * padded, *dv = scratch->dv + position * padded;
        if (position >= (size_t)segment->position) {
            memcpy(args->head_dk + index, dk, size * sizeof *dk);
            memcpy(args->head_dv + index, dv, size * sizeof *dv);
        } else {
            row_add(args->head_dk + index, dk, size, args->head_dk + index);
            row_add(args->head_dv + index, dv, size, args->head_dv + index);
        }
    }
}

static void tree_task(const void *argument, size_t begin, size_t end, int thread)
{
    const struct backward_args *args = argument;
    const struct attention *op = args->op;
    struct scratch scratch = scratch_for(args, thread);
    for (size_t task = begin; task < end; task++) {
        const struct segment *root = &op->batch->segments[task / (size_t)op->heads.queries];
        for (int i = 0; root->parent < 0 && root->rows > 0 && i <= root->descendants; i++)
            segment_backward(args, root + i, task % (size_t)op->heads.queries, &scratch);
    }
}

struct group_args {
    const struct head_shape *heads;
    const float *per_query;
    struct tensor per_key;
};

static void group_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct group_args *args = argument;
    const struct head_shape *heads = args->heads;
    size_t size = (size_t)heads->size;
    for (size_t index = begin; index < end; index++) {
        size_t row = index / (size_t)heads->keys, key_head = index % (size_t)heads->keys;
        float *sum = memset(tensor_floats(args->per_key, row) + key_head * size, 0, size * sizeof *sum);
        for (size_t head = first_query_head(heads, key_head); head < first_query_head(heads, key_head + 1); head++)
            row_add(sum, args->per_query + (row * (size_t)heads->queries + head) * size, size, sum);
    }
}

void attention_sum_groups(struct device *device, const struct head_shape *heads, const float *per_query,
                          struct tensor per_key)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)per_key.rows * (size_t)heads->keys,
                    rows_per_task((size_t)heads->size), group_task, &(struct group_args){heads, per_query, per_key});
}

void attention_backward(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv)
{
    const struct batch_description *batch = op->batch;
    size_t per_head = per_head_floats(&op->heads, (size_t)batch->rows);
    float *workspace = op->workspace;
    struct backward_args args = {
        op, dout, dqkv, workspace, workspace + per_head, workspace + 2 * per_head, padded_context(batch)};
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)batch->segment_count * (size_t)op->heads.queries, 1, tree_task,
                    &args);
    attention_sum_groups(device, &op->heads, args.head_dk, attention_keys(op, dqkv));
    attention_sum_groups(device, &op->heads, args.head_dv, attention_values(op, dqkv));
}
