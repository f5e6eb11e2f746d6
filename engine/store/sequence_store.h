/* The records that samples make with record_stability_info. A record has the digests of a sample's prompt and
 * completions, and a summary of the softmax behind each sampled token (kernels/ops/logits.h).
 *
 * Records are large and short-lived, so they have a database of their own, sequences.db, which is created with the
 * first one. No replay reads it. If it is found damaged, it is deleted, and an empty one takes its place.
 *
 * A record is in one of three states:
 *
 *   WRITING   Its sample is being decoded, and adds parts. A restart drops it.
 *   SERVED    It is whole, and was synced before the client could get the sample's result.
 *   DROPPED   It has expired, or made room, or its sample or session has ended. Its parts are being deleted.
 *
 * Any thread may call these functions, and they may wait for the disk. */
#pragma once

#include "base/buffer.h"
#include "engine/request.h"

/* A completion's summaries are stored in parts of this many tokens. Only its last part may be shorter. */
#define RECORD_PART_TOKENS 128

struct sequence_store;

/* A record expires `lifetime` seconds after its last use, and each tenant's records may take `limit` bytes. All
 * records together may take only a share of the disk's free space. */
struct sequence_store *sequence_store_create(const char *directory, double lifetime, size_t limit, struct error *err);
void sequence_store_destroy(struct sequence_store *store);

/* Names a record that is being written. */
struct record_key {
    int64_t number;
    const char *tenant, *session;
};

/* Gives each attempt at a record a number of its own, so that one which was dropped is never mistaken for a later one.
 * This function does not wait. */
struct record_key sequence_store_new_key(struct sequence_store *store, const char *tenant, const char *session);

/* Call the next three functions between these two. They write in one transaction, which is synced if
 * `finishes_records`. */
bool sequence_store_begin(struct sequence_store *store, bool finishes_records, struct error *err);
bool sequence_store_end(struct sequence_store *store);

/* Adds a part, after dropping old records if they are in the way. Fails, with the transaction unharmed, if the
 * others are too new for that. */
bool sequence_store_add_part(struct sequence_store *store, const struct record_key *key, int completion, int part,
                             const struct buffer *cells, struct error *err);

/* Makes the record SERVED, under the id of its sample's future. Fails, with the transaction unharmed, unless the record
 * still has all `size` bytes of its parts. */
bool sequence_store_finish(struct sequence_store *store, const struct record_key *key, const char *sample, size_t size,
                           const struct buffer *digests, struct error *err);

void sequence_store_drop(struct sequence_store *store, const struct record_key *key);

/* Leaves a record for sequence_store_expire to drop. This is for when the transaction that was to end it has failed. */
void sequence_store_drop_later(struct sequence_store *store, const struct record_key *key);

/* Gives the number and the digests of a sample's record. The number is 0 if there is no such record. */
bool sequence_store_find(struct sequence_store *store, const char *sample, int64_t *number, struct buffer *digests,
                         struct error *err);

/* Starts the lifetime of these records again. From now on they may make room for others. */
void sequence_store_mark_used(struct sequence_store *store, const int64_t *numbers, size_t count);

/* Reads one part of a record. `cells` is left empty if the record has gone. */
bool sequence_store_read_part(struct sequence_store *store, int64_t number, int completion, int part,
                              struct buffer *cells, struct error *err);

/* Replaces `session`, which is empty at first, with the next one that has records. Returns false after the last. */
bool sequence_store_next_session(struct sequence_store *store, char session[ID_SIZE]);

/* Each of these does a bounded amount of work, and returns whether there may be more. The first drops records that
 * have expired, the second drops those of a session, and the third deletes what has been dropped. */
bool sequence_store_expire(struct sequence_store *store);
bool sequence_store_drop_session(struct sequence_store *store, const char *session);
bool sequence_store_collect(struct sequence_store *store);

/* Returns the bytes that a tenant's records take, or 0 if that cannot be read. */
size_t sequence_store_usage(struct sequence_store *store, const char *tenant);
