#include "engine/head/sequences/digests.h"

#include "engine/head/state.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#define MAX_BYTES_PER_TENANT (32 * MIB)
#define TABLE_OVERHEAD 64 /* counted for each sample's slot in its session's table */

struct digest digest_of(struct model_input input, int first, int length)
{
    return (struct digest){length, XXH3_64bits(input.tokens + first, (size_t)length * sizeof *input.tokens) +
                                       input_images_hash(input.images, first, first + length)};
}

static size_t size_of(const char *id, size_t count)
{
    return sizeof(struct sample_digests) + count * sizeof(struct digest) + strlen(id) + 1;
}

struct sample_digests *digests_create(const char *id, const struct sampling_params *sampling,
                                      const struct sample_result *result, struct error *err)
{
    size_t count = 1 + (size_t)result->count;
    struct sample_digests *sample = memory_new(1, size_of(id, count), err);
    if (!sample)
        return NULL;
    sample->id = memcpy(sample->digests + count, id, strlen(id) + 1);
    sample->recorded = sampling->records;
    sample->count = count;
    sample->digests[0] =
        digest_of((struct model_input){sampling->prompt, .images = sampling->images}, 0, sampling->prompt_length);
    for (int i = 0; i < result->count; i++)
        sample->digests[1 + i] =
            digest_of((struct model_input){result->completions[i].tokens}, 0, result->completions[i].length);
    return sample;
}

static void forget(struct sample_digests *sample)
{
    struct tenant_digests *own = &sample->session->tenant->digests;
    table_remove(&sample->session->digests.by_id, sample->id);
    TAILQ_REMOVE(&own->list, sample, link);
    own->bytes -= size_of(sample->id, sample->count) + TABLE_OVERHEAD;
    free(sample);
}

void digests_add(struct session *session, struct sample_digests *digests)
{
    struct tenant_digests *own = &session->tenant->digests;
    struct sample_digests *earlier = table_get(&session->digests.by_id, digests->id);
    if (earlier) /* its result was dropped, and the client has sent the request again */
        forget(earlier);
    struct error ignored;
    if (!table_add(&session->digests.by_id, digests->id, digests, &ignored)) {
        session->digests.is_incomplete = true;
        free(digests);
        return;
    }
    digests->session = session;
    TAILQ_INSERT_TAIL(&own->list, digests, link);
    own->bytes += size_of(digests->id, digests->count) + TABLE_OVERHEAD;
    for (struct sample_digests *oldest = TAILQ_FIRST(&own->list), *next; own->bytes > MAX_BYTES_PER_TENANT;
         oldest = next) {
        next = TAILQ_NEXT(oldest, link);
        oldest->session->digests.is_incomplete = true;
        forget(oldest);
    }
}

void digests_clear(struct session *session)
{
    struct sample_digests *sample;
    table_foreach (sample, &session->digests.by_id)
        forget(sample);
    table_free(&session->digests.by_id);
}
