/* The index arithmetic of latent attention (kernels/ops/latent.h) that all devices share: where a key is stored, and
 * how the forward pass divides its queries. */
#pragma once

#include "base/memory.h"
#include "kernels/ops/latent.h"

/* Where the keys are, in bytes. A key consists of parts of LATENT_PLANE_WIDTH elements. In a page, a plane has one part
 * of each position. Without pages, a key's parts lie end to end in its row of `keys`. */
struct latent_keys {
    char *rows;         /* NULL in a paged batch */
    size_t first_plane; /* from a page's address to the layer's first plane */
    size_t key_stride, part_stride;
    size_t rope_offset; /* from the latent's first part to the rotary key's */
};

static inline struct latent_keys latent_keys_of(const struct latent_attention *op)
{
    size_t element = dtype_size(op->q.dtype), part = LATENT_PLANE_WIDTH * element, plane = op->cache.plane_stride;
    struct latent_keys in_pages = {NULL, (size_t)op->cache.first_plane * plane, part, plane,
                                   (size_t)latent_planes(op->shape.latent) * plane};
    struct latent_keys in_rows = {(char *)op->keys.data, 0, op->keys.stride * element, part,
                                  (size_t)op->shape.latent * element};
    return op->batch->paged ? in_pages : in_rows;
}

/* Returns the first part of the key at `position` of a segment's sequence. */
static inline HOST_DEVICE char *latent_key_at(const struct latent_keys *keys, const struct segment *segments,
                                              int segment, int position)
{
    const struct segment *holder = &segments[segment];
    if (!keys->rows)
        return (char *)holder->pages[position / KV_PAGE] + keys->first_plane +
               (size_t)(position % KV_PAGE) * keys->key_stride;
    while (position < holder->position)
        holder = &segments[holder->parent];
    return keys->rows + (holder->first_row + position - holder->position) * (ptrdiff_t)keys->key_stride;
}

/* Returns the column of the first element of the pair that an angle rotates, or with `second` that of the other. */
static inline HOST_DEVICE int latent_pair_column(const struct latent_attention *op, int angle, int second)
{
    return op->interleaved ? 2 * angle + second : angle + second * (op->shape.rope / 2);
}

/* Returns the word of a row's selection that has the positions from 32 * word on, without those after `position`. */
static inline HOST_DEVICE uint32_t latent_selected(const struct selection_mask *mask, int row, int position, int word)
{
    uint32_t bits = mask->bits[(size_t)row * mask->stride + (size_t)word];
    return word < position / 32 ? bits : bits & UINT32_MAX >> (31 - position % 32);
}

/* The absorbed queries are several times as wide as q, so the forward pass takes a "chunk" of the batch's rows at a
 * time. It multiplies their queries by K, replaces each absorbed query with its weighted sum of latents, and multiplies
 * those by V. A "tile" is queries of a chunk that attend to the same keys: some heads of consecutive rows of one
 * segment, ordered by row and then by head. Rows with a selection do not share tiles. */
struct latent_chunk {
    int first_row, rows;
    struct head_view absorbed; /* in the workspace; its row 0 is for `first_row` */
    int tile_rows, tile_heads; /* of a whole tile */
    int tiles_per_row;
};

/* Returns the bytes that one row of a chunk's absorbed queries takes. */
static inline size_t latent_absorbed_bytes(const struct latent_shape *shape, enum dtype activations)
{
    return (size_t)shape->heads * tensor_stride(shape->latent) * dtype_size(activations);
}

/* Returns the chunk of up to `max_rows` rows from `first_row` on, with tiles of up to `queries` queries. */
static inline struct latent_chunk latent_chunk_at(const struct latent_attention *op, int first_row, int max_rows,
                                                  int queries)
{
    int heads = op->shape.heads, pitch = (int)tensor_stride(op->shape.latent);
    int rows = MIN(max_rows, op->batch->rows - first_row);
    struct tensor absorbed = {op->workspace, op->q.dtype, rows, op->shape.latent, (size_t)heads * (size_t)pitch};
    struct latent_chunk chunk = {first_row,           rows,
                                 {absorbed, pitch},   op->selection.bits ? 1 : MAX(queries / heads, 1),
                                 MIN(heads, queries), CEIL_DIV(heads, queries)};
    return chunk;
}

/* These return the products with K and with V. */
static inline struct head_product latent_key_product(const struct latent_attention *op,
                                                     const struct latent_chunk *chunk)
{
    struct tensor q = tensor_rows(op->q, chunk->first_row, chunk->rows);
    struct head_product product = {op->shape.heads, op->key_weights,
                                   head_view_of(q, 0, op->shape.key, op->shape.key + op->shape.rope), chunk->absorbed};
    return product;
}

static inline struct head_product latent_value_product(const struct latent_attention *op,
                                                       const struct latent_chunk *chunk)
{
    struct tensor out = tensor_rows(op->out, chunk->first_row, chunk->rows);
    struct head_product product = {op->shape.heads, op->value_weights, chunk->absorbed,
                                   head_view_of(out, 0, op->shape.value, op->shape.value)};
    return product;
}

struct latent_tile {
    int queries; /* 0 if there is no tile, and then the other fields are undefined */
    int segment, first_row, position;
    int first_head, heads;
};

/* A chunk has a slot for each tile that could start at one of its rows. */
static inline HOST_DEVICE int latent_tile_slots(const struct latent_chunk *chunk)
{
    return chunk->rows * chunk->tiles_per_row;
}

/* Returns the tile in a slot. The last rows come first, because they attend to the most keys. */
static inline HOST_DEVICE struct latent_tile latent_tile_at(const struct batch_description *batch,
                                                            const struct latent_chunk *chunk, int heads, int slot)
{
    int end = chunk->first_row + chunk->rows, row = end - 1 - slot / chunk->tiles_per_row;
    int first_head = slot % chunk->tiles_per_row * chunk->tile_heads;
    struct latent_tile tile = {
        0, batch->row_segments[row], row, 0, first_head, MIN(chunk->tile_heads, heads - first_head)};
    if (tile.segment < 0)
        return tile;
    const struct segment *segment = &batch->segments[tile.segment];
    tile.position = segment->position + row - segment->first_row;
    if ((row - MAX(segment->first_row, chunk->first_row)) % chunk->tile_rows == 0)
        tile.queries = MIN(chunk->tile_rows, MIN(end, segment->first_row + segment->rows) - row) * tile.heads;
    return tile;
}
