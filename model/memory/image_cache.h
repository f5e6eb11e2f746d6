/* Keeps the encodings of images in host memory, so that an image that comes again need not be encoded again. An
 * encoding is found only by the tenant that it was made for. By batch invariance, it has the bits that encoding it
 * again would give.
 *
 * Those that are in use are always kept. The others give way, the least recently used first, whenever all together
 * exceed the budget. Each rank has a cache of its own, and nothing here is collective. */
#pragma once

#include "model/input.h"

#include <sys/queue.h>

struct encoding {
    TAILQ_ENTRY(encoding) link; /* while it has no references */
    char key[16 + IMAGE_DIGEST_SIZE];
    int references;
    bool is_computed; /* whoever fills in the rows sets this; until then, the last release frees it */
    size_t size;      /* of the whole structure */
    char rows[];      /* a whole tensor of activations, with a row for each of the image's tokens */
};

struct image_cache {
    size_t budget, size; /* bytes */
    struct table by_key;
    TAILQ_HEAD(, encoding) unused; /* the least recently used first */
};

void image_cache_init(struct image_cache *cache, size_t budget);

/* No encoding may have references left. A zeroed structure may be destroyed too. */
void image_cache_destroy(struct image_cache *cache);

/* Returns a new reference to the tenant's encoding of an image. If there is none, it adds one that is not computed,
 * with `row_size` bytes for each token. Returns NULL for lack of memory. */
struct encoding *image_cache_hold(struct image_cache *cache, uint64_t tenant, const struct image *image,
                                  size_t row_size, struct error *err);

/* Gives up a reference. `encoding` may be NULL. */
void image_cache_release(struct image_cache *cache, struct encoding *encoding);
