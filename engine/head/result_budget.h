/* One tenant's memory for results (--result-memory). It is plain data and decisions; futures.c locks it and acts on
 * them.
 *
 * Each of the tenant's futures has a holding, which is in one of these states:
 *
 *   State       Meaning
 *   NONE        The future is pending, and needs no memory yet.
 *   QUEUED      A sample waits for memory for its result.
 *   POLLED      Likewise, and a client is waiting for that result.
 *   RESERVED    The sample has started, and holds as much as its result can need.
 *   UNREAD      The result exists only in memory, and has not been sent.
 *   SENDING     At least one response is being made from the result.
 *   KEPT        The result exists only in memory. It is kept in case its response was lost, while there is room.
 *   JOURNALLED  The result is a copy of what the journal has, and is kept while there is room.
 *
 * Samples that nobody polls for may fill only half of the memory. The other half is for those that a client is waiting
 * for, whose results are sent at once. So a client can read its samples in any order, and loses none of them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/queue.h>

enum holding_state {
    HOLDING_NONE,
    HOLDING_QUEUED,
    HOLDING_POLLED,
    HOLDING_RESERVED,
    HOLDING_UNREAD,
    HOLDING_SENDING,
    HOLDING_KEPT,
    HOLDING_JOURNALLED,
    HOLDING_STATES,
};

/* A zeroed holding is in the state NONE. */
struct holding {
    enum holding_state state;
    size_t size;
    double since;     /* when it entered its state */
    double polled_at; /* when a client last polled for it */
    TAILQ_ENTRY(holding) link;
};

struct result_budget {
    size_t limit;
    struct {
        TAILQ_HEAD(, holding) list; /* the oldest first */
        size_t count, bytes;
    } in[HOLDING_STATES];
};

void result_budget_init(struct result_budget *budget, size_t limit);

/* Gives the holding a new state and size, and makes it the newest in that state. */
void result_budget_move(struct result_budget *budget, struct holding *holding, enum holding_state state, size_t size,
                        double now);

/* Returns whether `size` more bytes fit in the half of the memory that results may fill while nobody waits for them. */
bool result_budget_has_spare(const struct result_budget *budget, size_t size);

/* Returns whether so much is being sent that no further large result should be. */
bool result_budget_is_congested(const struct result_budget *budget);

/* Returns the queued or polled holding whose sample may start now, or NULL. */
struct holding *result_budget_next_to_start(struct result_budget *budget, double now);

/* Returns a holding whose result should be forgotten now, or NULL. */
struct holding *result_budget_next_to_drop(const struct result_budget *budget, double now);
