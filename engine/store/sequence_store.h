/* The records that samples make with record_stability_info. A record has the digests of a sample's prompt and
 * completions, and a summary of the softmax behind each sampled token (kernels/ops/logits.h).
 *
 * Records are large and short-lived, so they have a database of their own, sequences.db, which is created with the
 * first one. The journal never waits for it, and no replay reads it. If it is found damaged, it is begun again.
 *
 * A record is in one of three states:
 *
 *   WRITING   Its sample is being decoded, and adds parts. A restart drops it.
 *   SERVED    It is whole, and was synced before the client could get the sample's result.
 *   DROPPED   It has expired, or made room, or its sample or session has ended. Its parts are being deleted.
 *
 * Any thread may call these functions, and all of them may wait for the disk. */
#pragma once

#include "base/buffer.h"

#define SEQUENCE_STORE_FILE "sequences.db"

/* A completion's summaries are stored in parts of this many tokens. Only its last part may be shorter. */
#define RECORD_PART_TOKENS 128

struct sequence_store;

/* A record expires `lifetime` seconds after its last use, and each tenant's records may take `limit` bytes. */
struct sequence_store *sequence_store_create(const char *directory, double lifetime, size_t limit, struct error *err);
void sequence_store_destroy(struct sequence_store *store);

/* Names a record that is being written. */
struct record_key {
    int64_t number; /* random, so that an attempt that was dropped is never mistaken for a later one */
    const char *tenant, *session;
};

/* The functions between these two write in one transaction, which is synced if `finishes_records`. */
bool sequence_store_begin(struct sequence_store *store, bool finishes_records, struct error *err);
bool sequence_store_end(struct sequence_store *store);

/* Adds a part, after dropping old records of the tenant if they are in the way. Fails, with the transaction unharmed,
 * if the others are too new for that. */
bool sequence_store_add_part(struct sequence_store *store, const struct record_key *key, int completion, int part,
                             const struct buffer *cells, struct error *err);

/* Makes the record SERVED, under the id of its sample's future. Fails, with the transaction unharmed, unless the record
 * still has all `size` bytes of its parts. */
bool sequence_store_finish(struct sequence_store *store, const struct record_key *key, const char *sample, size_t size,
                           const struct buffer *digests, struct error *err);

void sequence_store_drop(struct sequence_store *store, const struct record_key *key);

/* Gives the number and the digests of a sample's record, and starts its lifetime again. The number is 0 if there is no
 * such record. */
bool sequence_store_use(struct sequence_store *store, const char *sample, int64_t *number, struct buffer *digests,
                        struct error *err);

/* Reads one part of a record. `cells` is left empty if the record has gone. */
bool sequence_store_read_part(struct sequence_store *store, int64_t number, int completion, int part,
                              struct buffer *cells, struct error *err);

/* Drops the records that have expired, and those of sessions that are not open. */
void sequence_store_expire(struct sequence_store *store, bool (*is_open)(void *context, const char *session),
                           void *context);

/* Deletes a bounded amount of what has been dropped, and returns whether there may be more. */
bool sequence_store_collect(struct sequence_store *store);

/* Returns the bytes that a tenant's records take, or 0 if that cannot be read. */
size_t sequence_store_usage(struct sequence_store *store, const char *tenant);
