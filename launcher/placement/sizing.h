/* Computes how many replicas a job's ranks make, and whether a model fits in a host's or a GPU's memory. These
 * functions depend only on their arguments. */
#pragma once

#include "engine/command.h"
#include "launcher/options/options.h"
#include "launcher/placement/hostlist.h"
#include "model/transformer/memory_plan.h"

/* Computes each group's number of replicas. Each group gets its minimum, and then replicas are added round-robin up
 * to each group's maximum. Fails if the ranks do not make whole replicas, and names the nearest rank counts that do. */
bool sizing_replicas(const struct options *options, int ranks, int replicas[MAX_GROUPS], struct error *err);

/* Appends how many replicas of which size each group may have to `text`, for a message. */
void sizing_describe_groups(const struct options *options, char *text, size_t size);

/* Computes the number of ranks for a job that has not started: -n, or else the sum of the hosts' ranks, or else
 * enough for every group's maximum. If the hosts have no rank counts, distributes the ranks over them. */
bool sizing_ranks(const struct options *options, struct hostlist *hosts, int *ranks, struct error *err);

#define DEFAULT_GPUS_PER_HOST 8
#define DEFAULT_GPU_MEMORY (80 * GIB)

/* A host with the workers of one group on it, or a GPU with its worker. */
struct host_load {
    const char *name;
    int workers;
    struct memory_plan_options options; /* their `memory` is what these workers may use together */
    int gpus_per_host;                  /* with a GPU: the most ranks to advise for a stage; 0 for the default */
};

/* Returns what to plan for a group of that layout, except for the memory. */
struct memory_plan_options sizing_options(const struct options *options, const struct group_layout *layout,
                                          const struct model_config *config, struct device *device);

/* Returns how many of a GPU's bytes a worker may use, whose bundle may have a fraction of a GPU. */
size_t sizing_gpu_share(const struct group_settings *group, size_t memory);

/* Describes a worker of the group on a GPU of --gpu-memory, which is made in `device` and needs no CUDA. */
struct host_load sizing_planned_gpu(const struct options *options, int group, const struct group_layout *layout,
                                    const struct model_config *config, struct device *device);

/* Returns the memory limits of a worker that has `pool_size` bytes beside its weights and libraries. */
struct memory_limits sizing_limits(const struct options *options, size_t pool_size, bool on_gpu);

/* Returns the host memory in which a worker caches the encodings of images. On a CPU, it comes out of the `surplus`
 * that the worker has beyond the least that training needs. */
size_t sizing_image_cache(const struct group_settings *group, const struct model_config *config, bool on_gpu,
                          size_t surplus);

/* Makes the memory plan. Fails if the model cannot have such stages or such long sequences, or is beyond the device's
 * limits. */
bool sizing_plan(const struct memory_plan_options *options, struct memory_plan *out, struct error *err);

/* Fails unless the host's plan fits in its memory. `err` then names the smallest layout that would fit, and a token
 * budget and a LoRA rank that would fit instead. */
bool sizing_check(const struct host_load *host, const struct memory_plan *plan, struct error *err);

/* Finds the replica with the fewest ranks that fits on such hosts, and returns whether there is one. Each of its stages
 * is within a host's GPUs and within config_max_ranks, and it has the fewest stages with which it fits. */
bool sizing_smallest_layout(const struct host_load *host, struct group_layout *out);

/* Adds the group's name to an error if there are several groups, and returns false. */
bool sizing_fail_in_group(const struct options *options, int group, struct error *err);
