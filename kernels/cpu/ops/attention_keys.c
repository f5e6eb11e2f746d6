/* What attention's forward and backward passes share: finding the keys that some queries attend to, copying them
 * together, and masking the scores of the others. */
#include "kernels/cpu/ops/attention.h"

void attention_gather(const struct attention *op, const struct segment *segment, bool values, size_t head, size_t begin,
                      size_t end, enum head_layout layout, float *to)
{
    struct key_rows rows = attention_key_rows(op);
    size_t size = (size_t)op->heads.size, padded = padded_head_size(op->heads.size);
    for (size_t first = begin / KV_PAGE * KV_PAGE; first < end; first += LANES, to += LANES * padded) {
        const float *from[LANES] = {0};
        for (size_t i = MAX(begin, first) - first; i < LANES && first + i < end; i++)
            from[i] =
                head_at(op, values ? rows.v : rows.k, (size_t)(row_at(op, segment, first + i) - rows.first_row), head);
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

struct key_range attention_next_keys(const struct attention *op, struct token_range tokens, size_t first, size_t end)
{
    size_t count = 0;
    end = MIN(end, tokens.first_position + tokens.count);
    while (first < end && !selects_from_page(op, tokens, first))
        first += KV_PAGE;
    if (first >= end)
        return (struct key_range){end, 0};
    while (count < KEY_BLOCK && first + count < end && selects_from_page(op, tokens, first + count))
        count += KV_PAGE;
    return (struct key_range){first, MIN(count, end - first)};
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
        selected &= count < KV_PAGE ? (1U << count) - 1 : UINT32_MAX;
        for (; selected; selected &= selected - 1)
            kept[__builtin_ctz(selected)] = scores[page + (size_t)__builtin_ctz(selected)];
        memcpy(scores + page, kept, count * sizeof *scores);
    }
}
