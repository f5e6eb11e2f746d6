/* The pages of the KV cache, and who holds them. */
#pragma once

#include "model/model.h"
#include "model/sample/job.h"

struct pages {
    struct device *device;
    struct kv_cache cache;
    int *free; /* a stack, so that a light load keeps touching the same memory */
    int free_count;
};

/* As many pages as fit in `budget` bytes on every rank of the replica. Collective. */
bool pages_create(struct pages *pages, const struct model *model, size_t budget, struct error *err);
void pages_destroy(struct pages *pages);

/* How many more pages a sequence needs to hold `length` tokens. */
int pages_missing(const struct sequence *sequence, int length);

/* Gives it those, which must be free. A sample that has none yet starts from its prompt's, which must be complete. */
void pages_grow(struct pages *pages, struct sequence *sequence, int length);

/* Takes back all of a sequence's own. A prompt must outlast the samples that borrow from it. */
void pages_release(struct pages *pages, struct sequence *sequence);
