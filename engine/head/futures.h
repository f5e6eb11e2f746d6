/* Results that clients wait for. It is all in memory, and any thread may call it. */
#pragma once

#include "engine/request.h"

#include <sys/queue.h>

struct futures;
struct tenant;

struct future_id {
    char text[ID_SIZE + 64];
};

/* The future of a journal entry. Its id is the same after a restart. */
struct future_id future_of_entry(int64_t entry);

/* The entry whose future this is, or 0. */
int64_t future_entry(const char *id);

struct futures *futures_create(struct error *err);
void futures_destroy(struct futures *futures);

/* Adds a pending future, unless there is one with that id: `added` tells which. `run` may be empty. */
bool futures_add(struct futures *futures, const char *id, const struct tenant *tenant, const char *run, bool *added,
                 struct error *err);

/* Takes the encoded result and leaves the buffer empty. Only the first result counts. */
void futures_finish(struct futures *futures, const char *id, struct buffer *result);
void futures_finish_with(struct futures *futures, const char *id, struct result *result);
void futures_fail(struct futures *futures, const char *id, const struct error *error);

struct future_status {
    enum { FUTURE_UNKNOWN, FUTURE_PENDING, FUTURE_FINISHED } state;
    char run[ID_SIZE];
    bool is_young; /* of a run, and never polled before: the run may not have found out yet that it has to wait */
};

/* Copies a finished future's result, which stays available for a while because the reply may be lost. Another
 * tenant's future is unknown. */
bool futures_poll(struct futures *futures, const char *id, const struct tenant *tenant, struct future_status *status,
                  struct buffer *result, struct error *err);

struct waiter {
    void (*wake)(struct waiter *waiter); /* called once, with a lock held */
    double deadline;
    TAILQ_ENTRY(waiter) link;
    LIST_ENTRY(waiter) by_future;
};

/* Wakes the waiter when the future is no longer pending, which may be at once, or after about so many seconds. */
void futures_await(struct futures *futures, const char *id, double seconds, struct waiter *waiter);

/* Wakes all waiters, and from now on each new one at once. */
void futures_release_waiters(struct futures *futures);

/* The entries, as int64_t, whose results have been read and have since expired. Each is reported once. */
struct buffer futures_take_delivered(struct futures *futures);
