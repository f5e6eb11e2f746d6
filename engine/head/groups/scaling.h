/* Decides when replicas wake, drain and park. The decision is a pure function, which the scaler in group.c acts on.
 *
 * An active replica takes work. A draining one takes no new work, and waits for its gradients and samples to move to
 * others. Both are awake. A parked one has freed its model and memory; waking it loads them again. */
#pragma once

#include <stdbool.h>

enum replica_state { REPLICA_ACTIVE, REPLICA_DRAINING, REPLICA_PARKED };
extern const char *const replica_state_names[];

struct replica {
    enum replica_state state;
    int busy;     /* how many pieces of work it has */
    int runs;     /* runs that have acquired it, for a request or to hold part of their gradient */
    double since; /* when it was last busy, woke or parked */
};

struct scaling {
    struct replica *replicas;
    int count;
    int min_active, max_active; /* limits on the number of active replicas */
    int needed_for_claims;      /* replicas needed to provide the granted resources; this overrules `max_active` */
    int wanted;                 /* replicas that queued work could use */
    int adapters;               /* how many the workers hold; the last replica can park only when there are none */
    double idle_timeout;
};

struct scaling_action {
    enum {
        SCALING_NONE,
        SCALING_WAKE,
        SCALING_RESUME,
        SCALING_DRAIN,
        SCALING_PARK
    } kind; /* SCALING_RESUME makes a draining replica active again, when no other is */
    int replica;
};

/* Returns the next thing to do. Apply it and ask again, until it is SCALING_NONE. */
struct scaling_action scaling_next(const struct scaling *scaling, double now);
int scaling_count(const struct scaling *scaling, enum replica_state state);
