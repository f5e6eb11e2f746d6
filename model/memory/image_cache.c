#include "model/memory/image_cache.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdlib.h>

void image_cache_init(struct image_cache *cache, size_t budget)
{
    *cache = (struct image_cache){budget, .unused = TAILQ_HEAD_INITIALIZER(cache->unused)};
}

static void forget(struct image_cache *cache, struct encoding *encoding)
{
    table_remove(&cache->by_key, encoding->key);
    cache->size -= encoding->size;
    free(encoding);
}

static void shrink(struct image_cache *cache, size_t limit)
{
    for (struct encoding *oldest = TAILQ_FIRST(&cache->unused), *next; oldest && cache->size > limit; oldest = next) {
        next = TAILQ_NEXT(oldest, link);
        TAILQ_REMOVE(&cache->unused, oldest, link);
        forget(cache, oldest);
    }
}

void image_cache_destroy(struct image_cache *cache)
{
    shrink(cache, 0);
    table_free(&cache->by_key);
}

struct encoding *image_cache_hold(struct image_cache *cache, uint64_t tenant, const struct image *image,
                                  size_t row_size, struct error *err)
{
    struct encoding wanted = {.references = 1,
                              .size = sizeof wanted + (size_t)token_grid_count(image->grid) * row_size};
    text_format(wanted.key, sizeof wanted.key, "%016" PRIx64 "%s", tenant, image->digest);
    struct encoding *encoding = table_get(&cache->by_key, wanted.key);
    if (encoding) {
        if (encoding->references++ == 0)
            TAILQ_REMOVE(&cache->unused, encoding, link);
        return encoding;
    }
    if (wanted.size <= cache->budget) /* one that will not be kept displaces no other */
        shrink(cache, cache->budget - wanted.size);
    if (!(encoding = memory_new(1, wanted.size, err)))
        return NULL;
    *encoding = wanted;
    if (!table_add(&cache->by_key, encoding->key, encoding, err)) {
        free(encoding);
        return NULL;
    }
    cache->size += encoding->size;
    return encoding;
}

void image_cache_release(struct image_cache *cache, struct encoding *encoding)
{
    if (!encoding || --encoding->references > 0)
        return;
    if (encoding->is_computed && encoding->size <= cache->budget)
        TAILQ_INSERT_TAIL(&cache->unused, encoding, link);
    else
        forget(cache, encoding);
    shrink(cache, cache->budget);
}
