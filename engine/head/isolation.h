/* Lets a request that is suspected of crashing the workers run alone (see SUSPECT_CRASHES), while any number of other
 * requests may run together.
 *
 * It is like a readers-writer lock that is granted in the order of asking. Unlike with such a lock, no thread has to
 * wait for it, and one thread may leave for another that has entered. It is guarded by the engine's lock. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/queue.h>

/* A place in the queue. Its owner sets `notify` and `context`, and zeroes the rest. */
struct isolation_ticket {
    void (*notify)(void *context); /* called when the ticket has been granted */
    void *context;
    enum { TICKET_UNUSED, TICKET_WAITING, TICKET_GRANTED } state;
    bool alone;
    TAILQ_ENTRY(isolation_ticket) link;
};

struct isolation {
    TAILQ_HEAD(, isolation_ticket) waiting;
    int entered; /* this includes the tickets that have been granted */
    bool alone;  /* the one that has entered runs alone */
};

/* Enters if that overtakes nobody, and returns whether it did. */
bool isolation_try_enter(struct isolation *isolation, bool alone);

/* Enters and returns true, or else queues the ticket. Once it is notified, its owner must call this function again or
 * isolation_cancel, because others wait meanwhile. */
bool isolation_enter(struct isolation *isolation, struct isolation_ticket *ticket, bool alone);
void isolation_cancel(struct isolation *isolation, struct isolation_ticket *ticket);

void isolation_leave(struct isolation *isolation);
