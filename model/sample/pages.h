/* The pages of the KV cache, and who holds them.
 *
 * A full page is remembered by its tokens and the page before it, and stays after its sequence has ended: that is the
 * prefix cache. By batch invariance, a page that is found has the bits that computing it again would give. */
#pragma once

#include "model/model.h"
#include "model/sample/job.h"
#include "model/sample/states.h"

struct pages {
    struct device *device;
    struct kv_cache cache;
    struct states states;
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

/* Whether the sequence can be given what it needs to hold its tokens, with so many pages to spare. */
bool pages_suffice(const struct pages *pages, const struct sequence *sequence, int spare);

/* How many more pages that takes. */
int pages_missing(const struct sequence *sequence);

/* How far a step may take it. In a recurrent model, a prompt pauses wherever a checkpoint is due. */
int pages_next_stop(const struct pages *pages, const struct sequence *sequence);

/* Gives it those, which must be free. A sample that has none yet starts from its prompt's, which must be complete. */
void pages_grow(struct pages *pages, struct sequence *sequence);

void pages_release(struct pages *pages, struct sequence *sequence);

/* Gives a prompt that has no pages those of its start that are remembered, up to so many tokens. */
void pages_recall(struct pages *pages, struct sequence *prompt, int length);

/* Call when the sequence has more tokens in its pages than the `before` that it had. */
void pages_remember(struct pages *pages, const struct sequence *sequence, int before);

/* For weights that are gone. */
void pages_forget(struct pages *pages, uint64_t cache_key);
