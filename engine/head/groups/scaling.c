#include "engine/head/groups/scaling.h"

#include <sys/param.h>

const char *const replica_state_names[] = {"active", "draining", "parked"};

int scaling_count(const struct scaling *scaling, enum replica_state state)
{
    int count = 0;
    for (int i = 0; i < scaling->count; i++)
        count += scaling->replicas[i].state == state;
    return count;
}

static int first_in(const struct scaling *scaling, enum replica_state state)
{
    for (int i = 0; i < scaling->count; i++)
        if (scaling->replicas[i].state == state)
            return i;
    return -1;
}

struct scaling_action scaling_next(const struct scaling *scaling, double now)
{
    int active = scaling_count(scaling, REPLICA_ACTIVE), draining = first_in(scaling, REPLICA_DRAINING);
    int needed = MAX(MIN(MAX(scaling->min_active, scaling->wanted), scaling->max_active), scaling->needed_for_claims);
    if (active == 0 && draining >= 0 && needed > 0)
        return (struct scaling_action){SCALING_RESUME, draining};
    if (active < needed && first_in(scaling, REPLICA_PARKED) >= 0)
        return (struct scaling_action){SCALING_WAKE, first_in(scaling, REPLICA_PARKED)};

    for (int i = scaling->count - 1; i >= 0; i--) {
        const struct replica *replica = &scaling->replicas[i];
        if (replica->state == REPLICA_DRAINING && !replica->busy && !replica->runs &&
            (active > 0 || !scaling->adapters))
            return (struct scaling_action){SCALING_PARK, i};
        bool idle = !replica->busy && now - replica->since >= scaling->idle_timeout;
        bool takes_over = active == 1 && draining >= 0; /* it has to take over a draining replica's work */
        if (replica->state == REPLICA_ACTIVE && active > needed && !takes_over &&
            (idle || active > scaling->max_active))
            return (struct scaling_action){SCALING_DRAIN, i};
    }
    return (struct scaling_action){SCALING_NONE};
}
