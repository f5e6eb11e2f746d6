/* How much memory the KV cache's pages and the recurrent states have. They take it from the model's pool as sequences
 * need it, and give it back when the pool asks. All these functions are collective. */
#pragma once

#include "model/sample/pages.h"

struct cache {
    struct pages pages;
    size_t budget; /* bytes, however much the pool has */
    int max_idle_states;
};

bool cache_create(struct cache *cache, struct model *model, struct error *err);
void cache_destroy(struct cache *cache); /* after every sequence has been released */

/* The bytes that it may have at present. */
size_t cache_limit(const struct cache *cache);

/* The bytes that sequences hold. */
size_t cache_in_use(const struct cache *cache);

/* The bytes that a sample would need if nothing but its prompt were there. */
size_t cache_min_size(const struct cache *cache, const struct sequence *sequence);

/* Whether the sequence can be given what it needs to hold its tokens, with so many pages to spare. If so, that is free.
 */
bool cache_reserve(struct cache *cache, const struct sequence *sequence, int spare);

/* Adds a slot, if there is room, so that the next state or checkpoint need not replace a checkpoint. */
void cache_add_spare_state(struct cache *cache);

/* To `limit` bytes, which must be no less than is needed. */
void cache_shrink(struct cache *cache, size_t limit);
