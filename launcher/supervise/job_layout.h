/* The job layout records which hosts each replica is on. The head writes it to a file, and tinkerd launch reads it
 * and edits it to decide the hosts and size of the next job. The file is `roster` in the state directory:
 *
 *     {"head": HOST, "replicas": [{"group": N, "hosts": [HOST, ...]}], "stages": [N, ...]}
 *
 * A replica lists a host for each of its ranks, and the parked replicas come last. "stages" has each group's number of
 * pipeline stages, which all later jobs keep so that they round alike. A head that stops in order to be
 * resized adds its resize request, as "wish": {"group", "replicas", "ceiling"}. */
#pragma once

#include "launcher/placement/rank_placement.h"

#include <jansson.h>

/* Asks for a group to have `replicas` replicas. `ceiling` is how many it may grow back to when work queues up. */
struct resize_request {
    int group, replicas, ceiling;
};

/* Writes the file, on the head. `engine` and `request` may be NULL. A failure is only logged, and the job then
 * restarts at its old size. */
void job_layout_write(const struct options *options, const struct rank_placement *placement, struct engine *engine,
                      const struct resize_request *request);

/* The launcher's copy of the layout. A zeroed layout describes no job. */
struct job_layout {
    json_t *job;              /* the contents of the file, or NULL */
    json_t *released;         /* replicas that were removed, whose hosts are tried first when a group grows */
    int ceilings[MAX_GROUPS]; /* by group, as in struct resize_request; 0 if the group may not grow by itself */
    bool changed;             /* the layout differs from the first job's, which the command line describes */
};

/* Reads the file into the layout and deletes it. Does nothing if no job has left a valid file. */
void job_layout_load(struct job_layout *layout, const char *state_directory);

/* Returns a deep copy, without the resize request. */
struct job_layout job_layout_copy(const struct job_layout *layout);
void job_layout_free(struct job_layout *layout);

/* Carries out the head's resize request. Shrinking removes the group's last replicas. Growing restores released
 * replicas first, and then adds new ones on the hosts with the fewest ranks, among those in `known` or in the
 * layout. */
bool job_layout_apply_resize(struct job_layout *layout, const struct hostlist *known, struct error *err);

/* Removes every replica that has a rank on one of the `lost` hosts, and moves the head if its host is lost. Fails,
 * and changes nothing, if a group would be left without a replica. */
bool job_layout_remove_hosts(struct job_layout *layout, const struct options *options, const struct hostlist *lost,
                             struct error *err);

/* Forgets the released replicas and the ceilings. Call this function when the freed hosts cannot be used again. */
void job_layout_forget_released(struct job_layout *layout);

/* Writes the value of --kept-stages, which is empty if no job has left a layout. */
void job_layout_format_stages(const struct job_layout *layout, char *text, size_t size);

/* Adds the layout's hosts and their rank counts to `hosts`, with the head's host first, and writes the value of
 * --sizes to `sizes`. */
bool job_layout_describe(const struct job_layout *layout, const struct options *options, struct hostlist *hosts,
                         char *sizes, size_t size, struct error *err);
