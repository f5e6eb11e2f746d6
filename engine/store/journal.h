/* The journal holds every request that a run has acknowledged, in order. It is both the run's queue and its redo
 * log.
 *
 * A run's state is its snapshot, plus the entries after the snapshot that changed the run. An entry is committed
 * before its request is acknowledged, and its result, unless that is a failure, is committed before a client can read
 * it.
 *
 * Damage never changes a replay unnoticed. Checksums cover the run's settings and snapshot, and each entry's state,
 * request and result. Each entry names the one before it, and the run names its last, so a missing entry shows too. */
#pragma once

#include "engine/store/records.h"
#include "engine/store/unstored.h"

/* These numbers are stored in the database. */
enum entry_state {
    ENTRY_PENDING = 0,
    ENTRY_NO_OP = 1,         /* answered, and no replay needs it: it changed nothing, or the snapshot covers it */
    ENTRY_APPLIED = 2,       /* answered, and a replay must execute it again */
    ENTRY_LOST_GRADIENT = 3, /* a forward_backward whose gradient is missing or partial, so its step must fail */
    ENTRY_LOST_STEP = 4,     /* an optim_step that the server could not store or carry out */
    ENTRY_DAMAGED = 5,       /* the entry has changed or is missing, so the run cannot get past this point */
};

static inline enum entry_state entry_state_of_unstored(enum unstored_kind kind)
{
    return kind == UNSTORED_GRADIENT ? ENTRY_LOST_GRADIENT : ENTRY_LOST_STEP;
}

/* How a forward_backward used the replicas. That decides the order of the gradient's sums, so a replay must repeat
 * it. */
struct replica_usage {
    int replicas; /* how many shared the request; 0 until it has been executed */
    bool reduced; /* the step's gradient so far was first reduced onto one replica */
};

struct journal_entry {
    int64_t number; /* 0 for none */
    enum entry_state state;
    struct replica_usage replica_usage;
    char file[STORE_FILE_NAME_SIZE]; /* the file that a REQUEST_LOAD read, which is kept for replays */
    struct buffer request;
    size_t unread_size; /* the size of a request that was too large to be read with its entry, or 0 */
};

/* Gives the number of the run's entry with this seq_id, or 0 if there is none, and the highest seq_id so far. A
 * `seq_id` of 0 finds the entry that created the run. */
bool journal_find(struct store *store, int64_t run, int64_t seq_id, int64_t *entry, int64_t *highest_seq_id,
                  struct error *err);

/* Commits a pending entry and gives its number. A `seq_id` of 0 means none. Entries that stand for the run's unstored
 * requests go before it, and `unstored` is then cleared. */
bool journal_append(struct store *store, int64_t run, int64_t seq_id, const struct buffer *request,
                    struct unstored *unstored, int64_t *entry, struct error *err);

/* These read the run's first entry after number `after` that is not a no-op, or that is pending. For journal_next,
 * `after` must be an entry of the run or that of its snapshot. Damage is no failure, but gives an ENTRY_DAMAGED. The
 * request is read only if it has `max_size` bytes at most. The caller frees it. */
bool journal_next(struct store *store, int64_t run, int64_t after, size_t max_size, struct journal_entry *out,
                  struct error *err);
bool journal_next_pending(struct store *store, int64_t run, int64_t after, size_t max_size, struct journal_entry *out,
                          struct error *err);

/* Reads the request of an entry that has an `unread_size`. */
bool journal_read_request(struct store *store, struct journal_entry *entry, struct error *err);

/* Fails with the error that describes an ENTRY_DAMAGED. */
bool journal_fail_damaged(const struct store *store, int64_t entry, struct error *err);

/* An entry's new state and encoded result, and the checkpoint or sampler that it made, if any. They are committed
 * together. */
struct journal_answer {
    enum entry_state state;
    struct replica_usage replica_usage;
    struct buffer result;
    const struct checkpoint_record *checkpoint;
    const struct sampler_record *sampler;
};

bool journal_store_answer(struct store *store, int64_t entry, const struct journal_answer *answer, struct error *err);

/* Reads the result of one of the tenant's entries, and the id of its run. `result` stays empty if the entry is pending,
 * unknown or forgotten, and the caller frees it in any case. A damaged result fails with ERROR_USER. */
bool journal_read_result(struct store *store, const char *tenant, int64_t entry, char run[ID_SIZE], bool *pending,
                         struct buffer *result, struct error *err);
bool journal_forget_results(struct store *store, const int64_t *entries, size_t count, struct error *err);

struct snapshot_record {
    char file[STORE_FILE_NAME_SIZE]; /* empty if the run starts from its seed */
    int64_t entry;
};

/* Fails with ERROR_USER if the run's row is damaged, or if `tinkerd recover` has held the run back. */
bool journal_read_snapshot(struct store *store, int64_t run, struct snapshot_record *out, struct error *err);

/* Makes this the run's snapshot, and trims the journal up to it. Unread results and the latest seq_ids are kept. */
bool journal_write_snapshot(struct store *store, int64_t run, const struct snapshot_record *snapshot,
                            struct error *err);
