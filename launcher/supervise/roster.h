/* Which hosts each replica is on: what the head tells tinkerd launch, and what that makes of it for the next job.
 *
 * The file `roster` of the state directory is JSON: {"head": HOST, "replicas": [{"group": N, "hosts": [HOST, ...]}]},
 * with a host for each rank and the parked replicas last. A head that stops in order to be resized adds "wish":
 * {"group", "replicas", "ceiling"}. */
#pragma once

#include "launcher/placement/seating.h"

#include <jansson.h>

struct roster_wish {
    int group, replicas, ceiling;
};

/* For the head. The engine and the wish may be NULL. A failure is only logged: the job then comes back as it was. */
void roster_write(const struct options *options, const struct seating *seating, struct engine *engine,
                  const struct roster_wish *wish);

/* For the launcher. Zeroed, it knows of no job. */
struct roster {
    json_t *job;   /* as in the file */
    json_t *spare; /* replicas that have been given up, whose hosts could have them again */
    int ceilings[MAX_GROUPS];
    bool changed; /* since the first job, so that the command line no longer describes it */
};

/* Takes the file away, if a job has left one. */
void roster_collect(struct roster *roster, const char *state_directory);
struct roster roster_copy(const struct roster *roster);
void roster_free(struct roster *roster);

/* Gives up the last replicas of the group, or adds some: spare ones, and then on the hosts with the fewest ranks. */
bool roster_grant_wish(struct roster *roster, const struct hostlist *known, struct error *err);

/* Gives up every replica that has a rank on one of the hosts, unless that would leave a group without any. */
bool roster_lose_hosts(struct roster *roster, const struct options *options, const struct hostlist *lost,
                       struct error *err);

/* For hosts that cannot be had again. */
void roster_forget_spares(struct roster *roster);

/* The hosts with their ranks, the head's first, and the text of --sizes. */
bool roster_describe(const struct roster *roster, const struct options *options, struct hostlist *hosts, char *sizes,
                     size_t size, struct error *err);
