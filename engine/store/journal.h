/* The journal: every request that a run has acknowledged, in order. It is both the run's queue and its redo log.
 *
 * A run's state is its snapshot, followed by the entries after it that had an effect. An entry is committed before its
 * request is acknowledged, and its result before that is served. */
#pragma once

#include "engine/store/records.h"

/* The numbers are stored. */
enum entry_state {
    ENTRY_PENDING = 0,
    ENTRY_NO_OP = 1,       /* answered, and left the run as it was: never replayed */
    ENTRY_APPLIED = 2,     /* answered, and changed the run */
    ENTRY_FAILED_STEP = 3, /* training that the server failed to do, so that the step which follows must fail too */
};

/* How training was shared out, which decides the order of its gradient's sums. */
struct replica_usage {
    int replicas; /* 0 until it has been done */
    bool reduced; /* the step's gradient so far was first summed onto one of them */
};

struct entry {
    int64_t number; /* 0 for none */
    enum entry_state state;
    int attempts;
    struct replica_usage replica_usage;
    char file[STORE_FILE_NAME_SIZE]; /* that it pinned */
    struct buffer request;
};

/* The entry that has this seq_id, or 0 (with a seq_id of 0: the run's first), and the highest seq_id so far. */
bool journal_find(struct store *store, int64_t run, int64_t seq_id, int64_t *entry, int64_t *highest_seq_id,
                  struct error *err);

/* A seq_id of 0 is none. With `after_loss`, a spoiled entry goes first, for training that could not be stored at all.
 */
bool journal_append(struct store *store, int64_t run, int64_t seq_id, const struct buffer *request, bool after_loss,
                    int64_t *entry, struct error *err);

/* The run's first entry after number `after` that is not inert or, with `pending_only`, not answered. The caller frees
 * its request. */
bool journal_next(struct store *store, int64_t run, int64_t after, bool pending_only, struct entry *out,
                  struct error *err);

/* Not synced: it has only to outlive the process that the entry may be about to kill. */
bool journal_set_attempts(struct store *store, int64_t entry, int attempts, struct error *err);

/* An entry's answer, and the rows that come into being with it. */
struct answer {
    enum entry_state state;
    struct replica_usage replica_usage;
    struct buffer result;
    const struct checkpoint_record *checkpoint;
    const struct sampler_record *sampler;
};

bool journal_answer(struct store *store, int64_t entry, const struct answer *answer, struct error *err);

/* `result` stays empty if there is none to be had. */
bool journal_read_result(struct store *store, const char *tenant, int64_t entry, bool *pending, struct buffer *result,
                         struct error *err);
bool journal_forget_results(struct store *store, const int64_t *entries, size_t count, struct error *err);

struct snapshot_record {
    char file[STORE_FILE_NAME_SIZE]; /* empty if the run starts from its seed */
    int64_t entry;
};

bool journal_read_snapshot(struct store *store, int64_t run, struct snapshot_record *out, struct error *err);

/* Also trims the journal up to the snapshot, keeping unread results and the latest seq_ids. */
bool journal_write_snapshot(struct store *store, int64_t run, const struct snapshot_record *snapshot,
                            struct error *err);
