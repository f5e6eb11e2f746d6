/* Futures: the results that clients poll for. They are kept in memory, and any thread may call these functions. */
#pragma once

#include "engine/request.h"

#include <sys/queue.h>

struct futures;
struct tenant;

struct future_id {
    char text[ID_SIZE + 64];
};

/* Returns the id of a journal entry's future, which is the same after a restart. */
struct future_id future_of_entry(int64_t entry);

/* Returns the number of the journal entry that has this future, or 0 if the id is not an entry's. */
int64_t future_entry_number(const char *id);

struct futures *futures_create(struct error *err);
void futures_destroy(struct futures *futures);

/* Adds a pending future, unless one with that id exists; `added` tells which. `run` is the run's id, or empty for a
 * sample. */
bool futures_add(struct futures *futures, const char *id, const struct tenant *tenant, const char *run, bool *added,
                 struct error *err);

/* Finishes a future and wakes its waiters. It takes over the encoded result and leaves the buffer empty. A future
 * that is unknown or already finished is left as it is. */
void futures_finish(struct futures *futures, const char *id, struct buffer *result);
void futures_finish_with(struct futures *futures, const char *id, struct result *result);
void futures_fail(struct futures *futures, const char *id, const struct error *error);

struct future_status {
    enum { FUTURE_UNKNOWN, FUTURE_PENDING, FUTURE_FINISHED } state;
    char run[ID_SIZE];
    /* Set on the first poll of a run's future, and never for a sample. Such a poll waits only briefly, because the run
     * may turn out to be paused, and the client should hear of that soon. */
    bool is_first_poll;
};

/* Gives the future's status and, if it is finished, a copy of the encoded result. The result stays available for a
 * while, because the response may be lost. Another tenant's future counts as unknown. */
bool futures_poll(struct futures *futures, const char *id, const struct tenant *tenant, struct future_status *status,
                  struct buffer *result, struct error *err);

/* Returns whether the id is that of one of the tenant's unfinished samples. This does not count as a poll. */
bool futures_is_pending_sample(struct futures *futures, const char *id, const struct tenant *tenant);

/* A suspended poll. The caller owns it, and sets only `wake`. */
struct future_waiter {
    void (*wake)(struct future_waiter *waiter); /* called once, with the futures' lock held */
    double deadline;
    TAILQ_ENTRY(future_waiter) link;
    LIST_ENTRY(future_waiter) by_future;
};

/* Wakes the waiter when the future is no longer pending, which may be at once, or after about so many seconds. */
void futures_await(struct futures *futures, const char *id, double seconds, struct future_waiter *waiter);

/* Wakes all waiters, and from now on wakes each new one at once. This is for shutting down. */
void futures_release_waiters(struct futures *futures);

/* Returns the numbers (int64_t) of the journal entries whose results a client has read and that have since expired,
 * so that the journal can drop them too. Each entry is returned once. */
struct buffer futures_take_delivered(struct futures *futures);
