/* The pages of each sequence in the KV cache, and the prefix cache.
 *
 * There are two kinds of pages. "Full" pages are for the layers that attend to all earlier positions, and a sequence
 * has them for its whole length. "Window" pages are for the layers with a sliding window. A sequence has those only for
 * the window and for the rows of its next step, and gives the others up as it goes on.
 *
 * A page that has been filled enters the prefix cache, and stays there after its sequence has given it up. A full page
 * is found there by its tokens and images, the page before it and the job's `cache_key`, which keeps adapters and
 * tenants apart. A window page is found by the full page of the same positions. By batch invariance, a page that is
 * found has the same bits as computing it again would give. */
#pragma once

#include "model/sample/decode_job.h"
#include "model/sample/page_pool.h"

struct pages {
    struct page_pool pools[PAGE_KINDS];
    struct states states;
    struct copies copies;
    int window;      /* the longest sliding window of any layer, or 0 */
    int window_step; /* with a window, the most rows of one sequence in a step */
};

/* A number of pages of each kind. */
struct page_counts {
    int of[PAGE_KINDS];
};

/* Starts without pages, and allows up to `budget` bytes of them. It is collective, but may fail on some ranks only, so
 * the caller must agree on the result. The caller also creates `states`. */
bool pages_create(struct pages *pages, struct model *model, size_t budget, struct error *err);
void pages_destroy(struct pages *pages);

/* Returns the bytes of the slabs that so many pages take. */
size_t pages_size_of(const struct pages *pages, struct page_counts counts);

/* Returns whether the pools' own limits allow so many pages. */
bool pages_allow(const struct pages *pages, struct page_counts counts);

/* Writes the device addresses of the sequence's first `count` pages of one kind, with NULL for those that it has given
 * up. They are valid until a slab is next freed. */
void pages_list_addresses(const struct pages *pages, const struct sequence *sequence, enum page_kind kind, int count,
                          void **out);

/* Returns whether the model is recurrent and the sequence has no state yet. */
bool pages_needs_state(const struct pages *pages, const struct sequence *sequence);

/* Returns how many pages the sequence needs for its next step, with those that it has or shares with its prompt. */
struct page_counts pages_needed(const struct pages *pages, const struct sequence *sequence);

/* Returns how many of those it neither has nor shares. */
struct page_counts pages_missing(const struct pages *pages, const struct sequence *sequence);

/* Returns the position up to which a step may compute the sequence. That is its length, except that it ends
 * with the sequence's window pages, and that in a recurrent model a prompt's segment ends wherever its state is to be
 * cached. */
int pages_segment_end(const struct pages *pages, const struct sequence *sequence);

/* Gives the sequence its missing pages and its state, which cache_reserve must have made available. A completion
 * without pages starts from those of its prompt, which must be fully computed. */
void pages_allocate(struct pages *pages, struct sequence *sequence);

/* Takes away the sequence's pages and state. If it is scheduled again, its tokens are computed again. */
void pages_release(struct pages *pages, struct sequence *sequence);

/* Searches the prefix cache for the first `length` tokens of a prompt that has no pages yet. The prompt gets the pages
 * that match, and its `matched` and `computed` are set. */
void pages_match_prefix(struct pages *pages, struct sequence *prompt, int length);

/* Adds to the prefix cache the pages that the sequence has filled since it had `computed_before` tokens computed.
 * The sequence then gives up the pages that its window has left. */
void pages_advance(struct pages *pages, struct sequence *sequence, int computed_before);

/* Evicts the unreferenced pages that have this cache key, because the adapter's weights are gone. */
void pages_invalidate_prefixes(struct pages *pages, uint64_t cache_key);
