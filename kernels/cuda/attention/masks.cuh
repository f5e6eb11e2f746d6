/* Which of a step's BLOCK_N positions a query attends to, as a word with a bit for each. That follows from the causal
 * mask, the sliding window and, in the kernels that are compiled as SPARSE, the selection mask. */
#pragma once

#include "kernels/cuda/attention/head_tiles.cuh"

static_assert(BLOCK_N == 32, "a step has one word of a selection mask");

/* Returns a word whose lowest `count` bits are set. `count` may be any number. */
INLINE unsigned low_bits(int count)
{
    return count >= BLOCK_N ? ~0U : (1U << MAX(count, 0)) - 1;
}

/* Returns the word of the selection mask that holds a position. */
INLINE unsigned selection_word(const attention_params &p, int row, int position)
{
    return p.op.selection.bits[(size_t)(unsigned)row * (unsigned)p.op.selection.stride + (unsigned)position / BLOCK_N];
}

/* What a lane needs for masking the two rows of its accumulators, when those are queries. */
struct query_masks {
    int visible[2]; /* see visible_positions */
    int row_offset; /* a query's row in the batch is its `visible` plus this */
};

INLINE query_masks masks_of(const query_list &queries, int first_query)
{
    return {
        {visible_positions(queries, first_query + acc_row(0)), visible_positions(queries, first_query + acc_row(1))},
        queries.first_row - queries.position - 1};
}

/* The positions of one step that the lane's two queries attend to. */
struct step_mask {
    bool is_full; /* they attend to all, as in most steps, and `bits` is not set */
    unsigned bits[2];
};

template <bool SPARSE> INLINE step_mask mask_of_step(const attention_params &p, const query_masks &masks, int first)
{
    step_mask mask = {!SPARSE && first + BLOCK_N <= masks.visible[0] && first >= masks.visible[1] - p.window};
    if (mask.is_full)
        return mask;
    UNROLLED
    for (int r = 0; r < 2; r++) {
        int visible = masks.visible[r] - first;
        mask.bits[r] = low_bits(visible) & ~low_bits(visible - p.window);
        if constexpr (SPARSE)
            mask.bits[r] &= selection_word(p, masks.visible[r] + masks.row_offset, first);
    }
    return mask;
}

/* Returns false if the warp can skip a step because its queries select nothing from it. The whole warp must call it. */
template <bool SPARSE> INLINE bool warp_selects(const attention_params &p, const query_masks &masks, int first)
{
    if constexpr (SPARSE) {
        step_mask mask = mask_of_step<SPARSE>(p, masks, first);
        return __any_sync(ALL_LANES, mask.bits[0] | mask.bits[1]);
    }
    return true;
}

/* Takes the positions outside [begin, end) out of the mask of the step at `first`. */
INLINE step_mask limit_mask(step_mask mask, int first, int begin, int end)
{
    if (first >= begin && first + BLOCK_N <= end)
        return mask;
    unsigned inside = low_bits(end - first) & ~low_bits(begin - first);
    return {false, {mask.is_full ? inside : mask.bits[0] & inside, mask.is_full ? inside : mask.bits[1] & inside}};
}

/* Sets the scores of the positions that a query does not attend to to minus infinity. */
INLINE void apply_mask(float (&scores)[BLOCK_N / 8][4], const step_mask &mask)
{
    if (mask.is_full)
        return;
    UNROLLED
    for (int n = 0; n < BLOCK_N / 2; n++) {
        int j = n / 4, i = n % 4;
        scores[j][i] = mask.bits[i / 2] >> acc_column(0, 0) >> (8 * j + i % 2) & 1 ? scores[j][i] : -INFINITY;
    }
}

/* The batch rows of a block's queries. */
struct tile_rows {
    int first, last;
};

INLINE tile_rows rows_of_tile(const query_list &queries, int first)
{
    return {query_in(queries, first).row, query_in(queries, MIN(first + BLOCK_M, queries.count) - 1).row};
}

/* Returns false if no query of the block selects a position of the step, whose keys and values need then not be loaded.
 * Each warp finds that out for itself. */
template <bool SPARSE> INLINE bool tile_selects(const attention_params &p, tile_rows rows, int first)
{
    if constexpr (SPARSE) {
        unsigned bits = 0;
        ROLLED
        for (int row = rows.first + lane_index(); row <= rows.last; row += WARP)
            bits |= selection_word(p, row, first);
        return __any_sync(ALL_LANES, bits);
    }
    return true;
}

/* Returns a row's selection for BLOCK_N positions from any `position` on. */
INLINE unsigned selection_from(const attention_params &p, int row, int position)
{
    unsigned shift = (unsigned)position % BLOCK_N, low = selection_word(p, row, position);
    bool has_high = shift > 0 && (unsigned)position / BLOCK_N + 1 < p.op.selection.stride;
    return low >> shift | (has_high ? selection_word(p, row, position + BLOCK_N) << (BLOCK_N - shift) : 0);
}
