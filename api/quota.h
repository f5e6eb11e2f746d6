/* A quota is an amount of something, such as memory, that the requests of one key share. Requests reserve parts of it,
 * first come, first served. The caller does the locking. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/queue.h>

struct reservation {
    struct quota *quota; /* NULL if nothing is reserved or asked for */
    size_t amount;
    void *owner;
    STAILQ_ENTRY(reservation) link;
};

struct quota {
    size_t capacity, used;
    STAILQ_HEAD(, reservation) queue;
    atomic_int waiters; /* the length of the queue; may be read without the lock */
};

void quota_init(struct quota *quota, size_t capacity);

/* Makes the reservation, whether or not there is room for it. */
void quota_reserve(struct quota *quota, size_t amount, struct reservation *reservation);

/* Makes the reservation, unless the quota lacks room or others are waiting. A quota that nobody uses has room for any
 * amount. */
bool quota_try_reserve(struct quota *quota, size_t amount, struct reservation *reservation);

/* Queues a reservation, for quota_grant_next to make. It must not be released before that. */
void quota_enqueue(struct quota *quota, size_t amount, struct reservation *reservation);

/* Makes the first reservation of the queue, if there is room for it or `regardless` is set, and returns its owner.
 * Otherwise returns NULL. */
void *quota_grant_next(struct quota *quota, bool regardless);

/* Gives a reservation's amount back to its quota, and leaves the reservation empty. */
void quota_release(struct reservation *reservation);
