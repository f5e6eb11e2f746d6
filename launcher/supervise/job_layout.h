/* Which hosts each replica is on: what the head tells tinkerd launch, and what that makes of it for the next job.
 *
 * The file `layout` of the state directory is JSON: {"head": HOST, "replicas": [{"group": N, "hosts": [HOST, ...]}]},
 * with a host for each rank and the parked replicas last. A head that stops in order to be resized adds "wish":
 * {"group", "replicas", "ceiling"}. */
#pragma once

#include "launcher/placement/rank_placement.h"

#include <jansson.h>

struct resize_request {
    int group, replicas, ceiling;
};

/* For the head. The engine and the wish may be NULL. A failure is only logged: the job then comes back as it was. */
void job_layout_write(const struct options *options, const struct rank_placement *placement, struct engine *engine,
                      const struct resize_request *request);

/* For the launcher. Zeroed, it knows of no job. */
struct job_layout {
    json_t *job;      /* as in the file */
    json_t *released; /* replicas that have been given up, whose hosts could have them again */
    int ceilings[MAX_GROUPS];
    bool changed; /* since the first job, so that the command line no longer describes it */
};

/* Takes the file away, if a job has left one. */
void job_layout_load(struct job_layout *layout, const char *state_directory);
struct job_layout job_layout_copy(const struct job_layout *layout);
void job_layout_free(struct job_layout *layout);

/* Gives up the last replicas of the group, or adds some: spare ones, and then on the hosts with the fewest ranks. */
bool job_layout_apply_resize(struct job_layout *layout, const struct hostlist *known, struct error *err);

/* Gives up every replica that has a rank on one of the hosts, unless that would leave a group without any. */
bool job_layout_remove_hosts(struct job_layout *layout, const struct options *options, const struct hostlist *lost,
                             struct error *err);

/* For hosts that cannot be had again. */
void job_layout_forget_released(struct job_layout *layout);

/* The hosts with their ranks, the head's first, and the text of --sizes. */
bool job_layout_describe(const struct job_layout *layout, const struct options *options, struct hostlist *hosts,
                         char *sizes, size_t size, struct error *err);
