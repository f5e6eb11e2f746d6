/* The pages of the KV cache, and who holds them.
 *
 * A full page is remembered by its tokens and the page before it, and stays after its sequence has ended: that is the
 * prefix cache. By batch invariance, a page that is found has the bits that computing it again would give. */
#pragma once

#include "model/model.h"
#include "model/sample/job.h"

struct pages {
    struct device *device;
    struct kv_cache cache;
    struct page *all;
    TAILQ_HEAD(, page) unused, remembered; /* held by nobody; the latter with the least recently used first */
    struct page **buckets;
    int touched; /* pages that have ever been used; they go first, so that a light load stays in the same memory */
    int remembered_count; /* that nobody holds */
    int free_count;       /* the same, with those that are empty */
    uint64_t serials;
};

/* As many pages as fit in `budget` bytes on every rank of the replica. Collective. */
bool pages_create(struct pages *pages, const struct model *model, size_t budget, struct error *err);
void pages_destroy(struct pages *pages);

/* How many more pages a sequence needs to hold `length` tokens. */
int pages_missing(const struct sequence *sequence, int length);

/* Gives it those, which must be free. A sample that has none yet starts from its prompt's, which must be complete. */
void pages_grow(struct pages *pages, struct sequence *sequence, int length);

void pages_release(struct pages *pages, struct sequence *sequence);

/* Gives a prompt that has no pages those of its start that are remembered, up to so many tokens. */
void pages_recall(struct pages *pages, struct sequence *prompt, int length);

/* Call when the sequence has more tokens in its pages than the `before` that it had. */
void pages_remember(struct pages *pages, const struct sequence *sequence, int before);

/* For weights that are gone. */
void pages_forget(struct pages *pages, uint64_t cache_key);
