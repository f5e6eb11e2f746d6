/* Latent attention's forward pass. A task takes one tile of queries (kernels/latent_tiles.h), and goes through their
 * keys in blocks. Each block is first copied together, from pages, from ancestors or from selected positions.
 *
 * The scores are computed transposed, so that each query has a lane of its own and no key has to be transposed. The
 * softmax is online. Blocks are counted from a query's first key, and a masked key multiplies its sums by 1 and adds 0.
 * A query therefore gets the same bits wherever its keys come from, and whichever queries share its tile. */
#include "kernels/cpu/ops/matmul.h"
#include "kernels/latent_tiles.h"

#define TILE_QUERIES 48 /* a multiple of LANES */
#define BLOCK_KEYS 96
#define CHUNK_ROWS_PER_THREAD 128
#define MAX_CHUNK_BYTES (128 * MIB)

/* One thread's part of the workspace, and the state of its tile's softmax. */
struct scratch {
    float scores[BLOCK_KEYS][TILE_QUERIES];
    float maxima[TILE_QUERIES], totals[TILE_QUERIES];
    size_t width, stride; /* of a key, in floats; the stride is a multiple of LANES */
    float *queries;       /* panels, [TILE_QUERIES / LANES][stride][LANES] */
    float *keys;          /* [BLOCK_KEYS][stride] */
    float *sums;          /* [TILE_QUERIES][stride]: of the weighted latents */
};

struct attend_args {
    const struct latent_attention *op;
    struct latent_keys keys;
    struct latent_chunk chunk;
    float *scratch;
};

/* The stride is an odd number of cache lines, so that the rows do not fall into the same cache sets. */
static size_t key_stride(const struct latent_shape *shape)
{
    return (CEIL_DIV((size_t)shape->latent + (size_t)shape->rope, LANES) | 1) * LANES;
}

static size_t scratch_floats(const struct latent_shape *shape)
{
    return (2 * TILE_QUERIES + BLOCK_KEYS) * key_stride(shape);
}

static int chunk_rows(const struct device *device, const struct latent_attention *op)
{
    size_t fitting = MAX(MAX_CHUNK_BYTES / latent_absorbed_bytes(&op->shape, DTYPE_F32), 1);
    return (int)MIN(fitting, (size_t)MIN(op->batch->rows, CHUNK_ROWS_PER_THREAD * device->threads));
}

/* The absorbed queries come first in the workspace, and the threads' scratch memory follows. */
static size_t absorbed_floats(const struct device *device, const struct latent_attention *op)
{
    size_t bytes = (size_t)chunk_rows(device, op) * latent_absorbed_bytes(&op->shape, DTYPE_F32);
    return ROUND_UP(bytes / sizeof(float), LANES);
}

static size_t latent_workspace(const struct device *device, const struct latent_attention *op)
{
    return (absorbed_floats(device, op) + (size_t)device->threads * scratch_floats(&op->shape)) * sizeof(float);
}

struct query {
    size_t row, head;
    float *absorbed;
};

static struct query query_in(const struct latent_chunk *chunk, const struct latent_tile *tile, size_t index)
{
    size_t row = (size_t)tile->first_row + index / (size_t)tile->heads;
    size_t head = (size_t)tile->first_head + index % (size_t)tile->heads;
    float *absorbed = tensor_floats(chunk->absorbed.first, row - (size_t)chunk->first_row);
    return (struct query){row, head, absorbed + head * (size_t)chunk->absorbed.pitch};
}

/* Puts the scaled queries in panels, by way of the memory of the sums, and starts their softmax. */
static void load_queries(const struct attend_args *args, const struct latent_tile *tile, struct scratch *scratch)
{
    const struct latent_attention *op = args->op;
    size_t latent = (size_t)op->shape.latent, key = (size_t)op->shape.key, rope = (size_t)op->shape.rope;
    size_t stride = scratch->stride, lanes = ROUND_UP((size_t)tile->queries, LANES);
    memset(scratch->sums, 0, lanes * stride * sizeof(float));
    for (size_t i = 0; i < (size_t)tile->queries; i++) {
        struct query query = query_in(&args->chunk, tile, i);
        row_scale(query.absorbed, latent, op->scale, scratch->sums + i * stride);
        row_scale(tensor_floats(op->q, query.row) + query.head * (key + rope) + key, rope, op->scale,
                  scratch->sums + i * stride + latent);
    }
    for (size_t i = 0; i < lanes; i += LANES) {
        for (size_t k = 0; k < scratch->width; k += LANES)
            transpose_square(scratch->sums + i * stride + k, stride, scratch->queries + i * stride + k * LANES, LANES);
        vec_store(scratch->maxima + i, vec_splat(-INFINITY));
        vec_store(scratch->totals + i, vec_zero());
    }
}

static void copy_parts(const char *from, size_t part_stride, size_t count, float *to)
{
    for (size_t i = 0; i < count; i += LANES) {
        const float *part = (const float *)(from + i / LATENT_PLANE_WIDTH * part_stride);
        vec_store_partial(to + i, count - i, vec_load_partial(part + i % LATENT_PLANE_WIDTH, count - i));
    }
}

/* Returns the first position from `position` on that the tile attends to, or else one that is beyond `last`. */
static int next_position(const struct selection_mask *mask, const struct latent_tile *tile, int position, int last)
{
    for (; mask->bits && position <= last; position = ROUND_UP(position + 1, 32)) {
        uint32_t bits = latent_selected(mask, tile->first_row, last, position / 32) >> position % 32;
        if (bits)
            return position + __builtin_ctz(bits);
    }
    return position;
}

/* Turns a block's scores into weights, and rescales the sums so far to the new maxima. */
static void softmax_step(struct scratch *scratch, size_t queries, size_t keys, size_t latent, bool is_first)
{
    for (size_t i = 0; i < queries; i += LANES) {
        vec before = vec_load(scratch->maxima + i), maximum = before, total = vec_zero();
        for (size_t key = 0; key < keys; key++)
            maximum = vec_max(vec_load(&scratch->scores[key][i]), maximum);
        for (size_t key = 0; key < keys; key++) {
            vec weight = vec_exp(vec_sub(vec_load(&scratch->scores[key][i]), maximum));
            vec_store(&scratch->scores[key][i], weight);
            total = vec_add(total, weight);
        }
        float factors[LANES];
        vec_store(factors, vec_exp(vec_sub(before, maximum)));
        vec_store(scratch->maxima + i, maximum);
        vec_store(scratch->totals + i, vec_fma(vec_load(scratch->totals + i), vec_load(factors), total));
        for (size_t lane = 0; !is_first && lane < MIN(queries - i, LANES); lane++) {
            float *sums = scratch->sums + (i + lane) * scratch->stride;
            if (factors[lane] != 1)
                row_scale(sums, latent, factors[lane], sums);
        }
    }
}

static void attend(const struct attend_args *args, const struct latent_tile *tile, struct scratch *scratch)
{
    const struct latent_attention *op = args->op;
    size_t queries = (size_t)tile->queries, latent = (size_t)op->shape.latent, stride = scratch->stride;
    int last = tile->position + tile->queries / tile->heads - 1;
    int position = next_position(&op->selection, tile, 0, last);
    load_queries(args, tile, scratch);
    for (bool is_first = true; position <= last; is_first = false) {
        size_t count = 0;
        int positions[BLOCK_KEYS];
        for (; count < BLOCK_KEYS && position <= last; count++) {
            const char *key = latent_key_at(&args->keys, op->batch->segments, tile->segment, position);
            copy_parts(key, args->keys.part_stride, latent, scratch->keys + count * stride);
            copy_parts(key + args->keys.rope_offset, args->keys.part_stride, (size_t)op->shape.rope,
                       scratch->keys + count * stride + latent);
            positions[count] = position;
            position = next_position(&op->selection, tile, position + 1, last);
        }
        matmul_serial(
            &(struct matmul){count, ROUND_UP(queries, LANES), scratch->width, matmul_a_rows(scratch->keys, stride),
                             matmul_b_panels(scratch->queries, DTYPE_F32, stride), scratch->scores[0], TILE_QUERIES});
        for (size_t key = 0; key < count; key++)
            for (int hidden = 0; hidden < MAX(positions[key] - tile->position, 0) * tile->heads; hidden++)
                scratch->scores[key][hidden] = -INFINITY;
        softmax_step(scratch, queries, count, latent, is_first);
        matmul_serial(&(struct matmul){queries, latent, count, matmul_a_transposed(scratch->scores[0], TILE_QUERIES),
                                       matmul_b_rows(scratch->keys, stride), scratch->sums, stride,
                                       is_first ? MATMUL_SET : MATMUL_CONTINUE});
    }
    for (size_t i = 0; i < queries; i++) {
        struct query query = query_in(&args->chunk, tile, i);
        row_scale(scratch->sums + i * stride, latent, 1 / scratch->totals[i], query.absorbed);
        if (op->logsumexps)
            op->logsumexps[query.row * (size_t)op->shape.heads + query.head] =
                scratch->maxima[i] + logf(scratch->totals[i]);
    }
}

static void attend_task(const void *argument, size_t begin, size_t end, int thread)
{
    const struct attend_args *args = argument;
    const struct latent_shape *shape = &args->op->shape;
    _Alignas(LANES * sizeof(float)) struct scratch scratch;
    scratch.width = (size_t)shape->latent + (size_t)shape->rope;
    scratch.stride = key_stride(shape);
    scratch.queries = args->scratch + (size_t)thread * scratch_floats(shape);
    scratch.keys = scratch.queries + TILE_QUERIES * scratch.stride;
    scratch.sums = scratch.keys + BLOCK_KEYS * scratch.stride;
    for (size_t slot = begin; slot < end; slot++) {
        struct latent_tile tile = latent_tile_at(args->op->batch, &args->chunk, shape->heads, (int)slot);
        if (tile.queries > 0)
            attend(args, &tile, &scratch);
    }
}

static void latent_forward(struct device *device, const struct latent_attention *op)
{
    struct attend_args args = {op, latent_keys_of(op), .scratch = (float *)op->workspace + absorbed_floats(device, op)};
    for (int row = 0, rows = chunk_rows(device, op); row < op->batch->rows; row += rows) {
        /* In decoding a few sequences, small tiles keep more threads busy. */
        bool has_few_queries = rows * op->shape.heads < device->threads * TILE_QUERIES;
        args.chunk = latent_chunk_at(op, row, rows, has_few_queries ? LANES : TILE_QUERIES);
        struct head_product keys = latent_key_product(op, &args.chunk), values = latent_value_product(op, &args.chunk);
        device->latent.multiply_heads(device, &keys);
        thread_pool_run(cpu_of(device)->thread_pool, (size_t)latent_tile_slots(&args.chunk), 1, attend_task, &args);
        device->latent.multiply_heads(device, &values);
    }
}

void latent_install(struct device *device)
{
    latent_heads_install(device);
    device->latent.workspace = latent_workspace;
    device->latent.forward = latent_forward;
}
