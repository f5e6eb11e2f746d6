/* What the head remembers of each sample that it has served, so that it can check the spans that name its sequences:
 * the length and a hash of the prompt and of each completion.
 *
 * Digests are kept in memory, with their session. Each tenant has the newest that fit in a limit. Those of a recorded
 * sample are also in its record, which outlasts a restart. */
#pragma once

#include "base/buffer.h"
#include "base/table.h"
#include "model/sample/sampling.h"

#include <sys/queue.h>

struct session;

/* Part of the format of a record. */
struct digest {
    int64_t length;
    uint64_t hash;
};

/* The digests of one sample. */
struct sample_digests {
    TAILQ_ENTRY(sample_digests) link;
    struct session *session;
    const char *id; /* of the sample's future; it lies after `digests` */
    bool recorded;
    size_t count;
    struct digest digests[]; /* the prompt's, and then each completion's */
};

/* Part of a tenant. */
struct tenant_digests {
    TAILQ_HEAD(, sample_digests) list; /* the oldest first */
    size_t bytes;
};

/* Part of a session. */
struct session_digests {
    struct table by_id;
    bool is_incomplete; /* it lacks those of some samples that this start of the server has served */
};

/* Returns the digest of `length` positions of an input, from `first` on. */
struct digest digest_of(struct model_input input, int first, int length);

/* Returns the digests of a sample's result, for the caller to free or add, or NULL. */
struct sample_digests *digests_create(const char *id, const struct sampling_params *sampling,
                                      const struct sample_result *result, struct error *err);

/* Call the functions below with the engine's lock held. */

/* Gives the digests to a session, which frees them. */
void digests_add(struct session *session, struct sample_digests *digests);

/* Frees all of a session's digests. */
void digests_clear(struct session *session);
