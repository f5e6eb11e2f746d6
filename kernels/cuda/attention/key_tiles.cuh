/* The index arithmetic by which a block of the dk/dv kernel finds its keys, and the segments that attend to them. */
#pragma once

#include "kernels/cuda/attention/attention.cuh"

/* The keys of a block: consecutive positions of a segment, or of the context, which is the start of segment 0's
 * sequence. */
struct key_tile {
    int segment, position;
    int keys; /* the first BLOCK_N of these are the block's; not positive for a spare slot */
};

/* Returns false if the context's keys from `position` on lie before the sliding windows of all who continue them. */
INLINE bool context_is_attended(const attention_params &p, int position)
{
    for (int i = 0; i < p.batch.segment_count && p.batch.segments[i].position > position; i++)
        if (p.batch.segments[i].position - p.window < position + BLOCK_N - 1)
            return true;
    return false;
}

/* The context's tiles come first, because the most queries attend to them. */
template <bool CHUNKED> INLINE key_tile find_key_tile(const attention_params &p, int slot)
{
    const int context_slots = CHUNKED ? CEIL_DIV(max_context_keys(p), BLOCK_N) : 0;
    if (CHUNKED && slot < context_slots) {
        int position = segment_positions_before(p.batch.segments, 0, p.keys.first_row) + slot * BLOCK_N;
        int end = segment_positions_before(p.batch.segments, 0, MIN(p.keys.first_row + p.keys.k.rows, 0));
        return {0, position, context_is_attended(p, position) ? end - position : 0};
    }
    const tile_start tile = find_tile(p.batch, {1, BLOCK_N}, slot - context_slots);
    const struct segment &segment = p.batch.segments[tile.segment];
    return {tile.segment, segment.position + tile.first, segment.rows - tile.first};
}

/* Returns the position at which the path to a descendant branches off a segment, or INT32_MAX if the two are the
 * same. */
INLINE int branch_position(const attention_params &p, int segment, int descendant)
{
    int position = INT32_MAX;
    for (; descendant != segment; descendant = p.batch.segments[descendant].parent)
        position = MIN(position, p.batch.segments[descendant].position);
    return position;
}

/* Moves on to the next segment of queries, and sets the position at which their sequence branches off that of the keys.
 * Returns false if no more segments can attend to the keys. In a row chunk, each segment branches off the sequence of
 * the one before it (see kernels/batch.h), so the position only ever falls. */
template <bool CHUNKED>
INLINE bool next_branch(const attention_params &p, const key_tile &tile, int segment, int &branch)
{
    if (segment > (CHUNKED ? p.batch.segment_count - 1 : tile.segment + p.batch.segments[tile.segment].descendants))
        return false;
    if constexpr (!CHUNKED) {
        branch = branch_position(p, tile.segment, segment);
        return true;
    }
    int start = p.batch.segments[segment].position;
    if (segment > tile.segment || start > tile.position)
        branch = MIN(branch, start);
    return branch > tile.position;
}
