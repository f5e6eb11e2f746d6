/* When replicas wake, drain and park: a function of plain data. */
#pragma once

#include <stdbool.h>

enum replica_state { REPLICA_ACTIVE, REPLICA_DRAINING, REPLICA_PARKED };
extern const char *const replica_state_names[];

struct replica {
    enum replica_state state;
    int busy;               /* requests that it is working on */
    int runs_with_gradient; /* runs that may have gradient on it */
    double since;           /* when it was last busy, woke or parked */
};

struct scaling {
    struct replica *replicas;
    int count;
    int min_active, max_active; /* active ones */
    int admitted;               /* how many it takes to provide what the admitted runs hold; this overrules `most` */
    int wanted;                 /* by queued work */
    int adapters;               /* that the workers hold; the last replica cannot park with any */
    double idle_timeout;
};

struct scaling_action {
    enum {
        SCALING_NONE,
        SCALING_WAKE,
        SCALING_RESUME,
        SCALING_DRAIN,
        SCALING_PARK
    } kind; /* only a last replica resumes from draining */
    int replica;
};

struct scaling_action scaling_next(const struct scaling *scaling, double now);
int scaling_count(const struct scaling *scaling, enum replica_state state);
