/* Bidirectional attention, in which every row of a segment attends to all of its rows.
 *
 * No KV cache has to reproduce these results, so the softmax is online as in FlashAttention, and the scratch memory
 * does not grow with the segment. A task takes some of a segment's queries for one head. It copies the keys and values
 * together, KEYS at a time, and applies each such block to all of its queries, QUERIES at a time.
 *
 * The products are transposed, so that each query has one lane of a vector:
 *
 *     scores[key][query]  = keys[key][:] . queries[:][query]
 *     out[element][query] = values[:][element] . probabilities[:][query]
 *
 * The softmax thus needs no sums across lanes, and a head need not be padded. A query's bits depend only on its own
 * segment, since the blocks of keys count from the segment's first row. */
#include "kernels/cpu/ops/attention.h"

#define QUERIES ((size_t)4 * LANES) /* the width of the matmul's widest tile */
#define KEYS ((size_t)96)           /* whole strips of the matmul, whose scores fit in the level 1 cache */
#define MAX_TASK_BLOCKS 8           /* of queries; enough to hide the cost of copying the keys */

/* What a block of queries keeps from one block of keys to the next. */
struct query_block {
    float *queries, *out;    /* [head size][QUERIES]; the queries are scaled, and `out` is not yet normalized */
    float *maxima, *sums;    /* [QUERIES] */
    size_t first_row, count; /* in the batch */
};

/* One thread's part of the workspace. */
struct scratch {
    float *scores;        /* [KEYS][QUERIES] */
    float *weighted;      /* [head size][QUERIES]: one block's weighted values */
    float *keys, *values; /* [KEYS][head size] */
    float *query_blocks;
};

static size_t query_block_floats(size_t size)
{
    return (2 * size + 2) * QUERIES;
}

static size_t scratch_floats(size_t size)
{
    return (KEYS + size) * QUERIES + 2 * KEYS * size + MAX_TASK_BLOCKS * query_block_floats(size);
}

size_t attention_bidirectional_workspace(const struct device *device, const struct head_shape *heads)
{
    return (size_t)device->threads * scratch_floats((size_t)heads->size) * sizeof(float);
}

static struct scratch scratch_for(const struct attention *op, int thread)
{
    size_t size = (size_t)op->heads.size;
    struct scratch scratch = {(float *)op->workspace + (size_t)thread * scratch_floats(size)};
    scratch.weighted = scratch.scores + KEYS * QUERIES;
    scratch.keys = scratch.weighted + size * QUERIES;
    scratch.values = scratch.keys + KEYS * size;
    scratch.query_blocks = scratch.values + KEYS * size;
    return scratch;
}

/* Sets up a block in `memory`. Its lanes from `count` on hold queries of zeros. */
static struct query_block begin_block(const struct attention *op, size_t head, size_t first_row, size_t count,
                                      float *memory)
{
    size_t size = (size_t)op->heads.size;
    struct query_block block = {memory, memory + size * QUERIES, .first_row = first_row, .count = count};
    block.maxima = block.out + size * QUERIES;
    block.sums = block.maxima + QUERIES;
    memset(memory, 0, query_block_floats(size) * sizeof *memory);
    mask_all(block.maxima, QUERIES);
    float scale = attention_scale(op);
    for (size_t query = 0; query < count; query++) {
        const float *q = head_at(op, op->q, first_row + query, head);
        for (size_t i = 0; i < size; i++)
            block.queries[i * QUERIES + query] = q[i] * scale;
    }
    return block;
}

static void end_block(const struct attention *op, size_t head, const struct query_block *block)
{
    for (size_t query = 0; query < block->count; query++) {
        float *out = head_at(op, op->out, block->first_row + query, head), factor = 1 / block->sums[query];
        for (size_t i = 0; i < (size_t)op->heads.size; i++)
            out[i] = block->out[i * QUERIES + query] * factor;
    }
}

/* Turns the scores of the LANES queries from `query` on into unnormalized probabilities, and updates their maxima and
 * sums. Returns the factors that bring their earlier terms to the new maxima. */
static vec exponentiate(const struct query_block *block, size_t query, size_t keys, float *scores)
{
    vec old_maximum = vec_load(block->maxima + query), maximum = old_maximum, sum = vec_zero();
    for (size_t key = 0; key < keys; key++)
        maximum = vec_max(vec_load(scores + key * QUERIES + query), maximum);
    for (size_t key = 0; key < keys; key++) {
        vec term = vec_exp(vec_sub(vec_load(scores + key * QUERIES + query), maximum));
        vec_store(scores + key * QUERIES + query, term);
        sum = vec_add(sum, term);
    }
    vec rescale = vec_exp(vec_sub(old_maximum, maximum));
    vec_store(block->maxima + query, maximum);
    vec_store(block->sums + query, vec_fma(vec_load(block->sums + query), rescale, sum));
    return rescale;
}

/* Adds the terms of the `keys` keys in the scratch memory to a block of queries. */
static void attend(const struct query_block *block, const struct scratch *scratch, size_t size, size_t keys)
{
    size_t columns = ROUND_UP(block->count, LANES);
    vec rescales[QUERIES / LANES];
    matmul_serial(&(struct matmul){keys, columns, size, matmul_a_rows(scratch->keys, size),
                                   matmul_b_rows(block->queries, QUERIES), scratch->scores, QUERIES});
    for (size_t query = 0; query < columns; query += LANES)
        rescales[query / LANES] = exponentiate(block, query, keys, scratch->scores);
    matmul_serial(&(struct matmul){size, columns, keys, matmul_a_transposed(scratch->values, size),
                                   matmul_b_rows(scratch->scores, QUERIES), scratch->weighted, QUERIES});
    for (size_t query = 0; query < columns; query += LANES)
        for (size_t i = query; i < size * QUERIES; i += QUERIES)
            vec_store(block->out + i,
                      vec_fma(vec_load(block->out + i), rescales[query / LANES], vec_load(scratch->weighted + i)));
}

/* Computes one head of the output for `count` rows of a segment, from the batch's row `first_row` on. */
static void attend_rows(const struct attention *op, const struct segment *segment, size_t head, size_t first_row,
                        size_t count, const struct scratch *scratch)
{
    size_t size = (size_t)op->heads.size, block_count = CEIL_DIV(count, QUERIES);
    size_t key_head = ((size_t)op->heads.group_offset + head) / (size_t)op->heads.group;
    struct tensor v = attention_values(op, op->qkv);
    struct query_block blocks[MAX_TASK_BLOCKS];
    for (size_t i = 0; i < block_count; i++)
        blocks[i] = begin_block(op, head, first_row + i * QUERIES, MIN(QUERIES, count - i * QUERIES),
                                scratch->query_blocks + i * query_block_floats(size));
    for (size_t row = (size_t)segment->first_row, end = row + (size_t)segment->rows; row < end; row += KEYS) {
        size_t keys = MIN(KEYS, end - row);
        for (size_t key = 0; key < keys; key++) {
            memcpy(scratch->keys + key * size, head_at(op, op->k, row + key, key_head), size * sizeof(float));
            memcpy(scratch->values + key * size, head_at(op, v, row + key, key_head), size * sizeof(float));
        }
        for (size_t i = 0; i < block_count; i++)
            attend(&blocks[i], scratch, size, keys);
    }
    for (size_t i = 0; i < block_count; i++)
        end_block(op, head, &blocks[i]);
}

struct bidirectional_args {
    const struct attention *op;
    size_t rows;  /* of a task */
    size_t parts; /* the number of tasks for the longest segment and one head */
};

/* Consecutive tasks read the same keys, so the threads share them in the level 3 cache. */
static void bidirectional_task(const void *argument, size_t begin, size_t end, int thread)
{
    const struct bidirectional_args *args = argument;
    const struct attention *op = args->op;
    struct scratch scratch = scratch_for(op, thread);
    size_t heads = (size_t)op->heads.queries;
    for (size_t task = begin; task < end; task++) {
        const struct segment *segment = &op->batch->segments[task / args->parts / heads];
        size_t first = task % args->parts * args->rows, rows = (size_t)segment->rows;
        if (first < rows)
            attend_rows(op, segment, task / args->parts % heads, (size_t)segment->first_row + first,
                        MIN(args->rows, rows - first), &scratch);
    }
}

void attention_bidirectional(struct device *device, const struct attention *op)
{
    /* Tasks are smaller if the threads would otherwise get fewer than four each. */
    size_t heads = (size_t)op->heads.queries, rows = MAX_TASK_BLOCKS * QUERIES;
    while (rows > QUERIES && CEIL_DIV((size_t)op->batch->rows, rows) * heads < 4 * (size_t)device->threads)
        rows /= 2;
    struct bidirectional_args args = {op, rows, CEIL_DIV((size_t)op->batch->max_segment_rows, rows)};
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->batch->segment_count * heads * args.parts, 1,
                    bidirectional_task, &args);
}
