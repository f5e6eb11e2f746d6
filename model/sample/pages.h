/* The pages of the KV cache, and who holds them.
 *
 * A full page is remembered by its tokens and the page before it, and stays after its sequence has ended: that is the
 * prefix cache. By batch invariance, a page that is found has the bits that computing it again would give. */
#pragma once

#include "model/model.h"
#include "model/sample/decode_job.h"
#include "model/sample/states.h"

struct pages {
    struct memory_pool *pool;
    struct states states;
    size_t plane_size, page_size; /* the latter as the pool counts it */
    int planes;                   /* of a page: see struct kv_layout */

    void **slabs;   /* the allocations that hold the pages */
    int slab_pages; /* in each */
    int count, max_count, in_use;

    struct page *all; /* [most], of which the first `initialized` have ever been used */
    int initialized;
    TAILQ_HEAD(, page) empty, evictable; /* held by nobody; the latter with the least recently used first */
    TAILQ_HEAD(, page) unbacked;         /* without memory */
    int evictable_count, max_evictable;
    struct page **buckets;
    size_t bucket_count;
    uint64_t last_serial;
};

/* It starts without pages, and may have `budget` bytes of them. Collective, but it does not agree on success. The
 * caller makes the states. */
bool pages_create(struct pages *pages, struct model *model, size_t budget, struct error *err);
void pages_destroy(struct pages *pages);

/* The bytes of the slabs that hold so many pages. */
size_t pages_size_of(const struct pages *pages, int count);

/* Collective. */
bool pages_add_slab(struct pages *pages);

/* Keeps the slabs for `count` pages, which must be no fewer than are held. Pages may move. */
void pages_shrink(struct pages *pages, int count);

size_t pages_plane_stride(const struct pages *pages);

/* Sets the sequence's addresses, which are good until pages are next added or removed. */
void pages_resolve_addresses(const struct pages *pages, struct sequence *sequence);

bool pages_needs_state(const struct pages *pages, const struct sequence *sequence);

/* How many more pages it needs to hold its tokens. */
int pages_missing(const struct sequence *sequence);

/* How far a step may take it. In a recurrent model, a prompt pauses wherever a checkpoint is due. */
int pages_next_stop(const struct pages *pages, const struct sequence *sequence);

/* Gives it those and its state, which must be free. A sample that has none yet starts from its prompt's, which must be
 * complete. */
void pages_allocate(struct pages *pages, struct sequence *sequence);

void pages_release(struct pages *pages, struct sequence *sequence);

/* Gives a prompt that has no pages those of its start that are remembered, up to so many tokens. */
void pages_match_prefix(struct pages *pages, struct sequence *prompt, int length);

/* Call when the sequence has more tokens in its pages than the `computed_before` that it had. */
void pages_add_to_prefix_cache(struct pages *pages, const struct sequence *sequence, int computed_before);

/* For weights that are gone. */
void pages_invalidate_prefixes(struct pages *pages, uint64_t cache_key);
