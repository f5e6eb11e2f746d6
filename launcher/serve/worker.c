/* A rank as a worker: its device, its budgets and its model's files. */
#include "engine/worker/worker.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/text.h"
#include "kernels/cpu/cpu.h"
#include "launcher/serve/rank.h"
#include "launcher/serve/sizing.h"

/* Of a worker's spare memory. The rest is for adapters, and for what is not ours. */
#define ACTIVATION_SHARE 3
#define KV_CACHE_SHARE 4

static bool choose_cache_directory(const struct options *options, char out[PATH_MAX], struct error *err)
{
    const char *user_cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (options->cache_directory[0])
        return file_path(out, err, "%s", options->cache_directory);
    if (user_cache && user_cache[0])
        return file_path(out, err, "%s/tinkerd/weights", user_cache);
    return file_path(out, err, "%s/.cache/tinkerd/weights", home ? home : ".");
}

void *worker_serve(void *argument)
{
    const struct rank *rank = argument;
    const struct options *options = &rank->options;
    const struct placement *placement = &rank->placement;
    struct host_load host = {placement->summary.host, placement->summary.host_memory, placement->summary.host_workers};
    size_t spare = sizing_spare_memory(&rank->config, &host, options->ranks_per_replica);
    struct model_location location = rank->location;
    char cache_directory[PATH_MAX];
    struct worker_options worker = {
        .world = rank->world,
        .workers = rank->workers,
        .replica = rank->replica,
        .model_directory = location.directory,
        .cache_directory = cache_directory,
        .activation_budget = options->activation_memory ? options->activation_memory : spare / ACTIVATION_SHARE,
        .kv_cache_budget = options->kv_cache_memory ? options->kv_cache_memory : spare / KV_CACHE_SHARE,
    };
    struct cpu_options cpu = {placement->summary.threads, placement->thread_cpus, placement->cache_size,
                              text_equal(options->kernels, "auto") ? NULL : options->kernels};

    /* Bound first, so that the memory it then touches comes from its own NUMA node. */
    placement_bind(placement, communicator_rank(rank->world) != 0);
    bool is_folder = !location.commit[0];
    if (choose_cache_directory(options, cache_directory, &worker.failure) &&
        (is_folder || hub_locate(&rank->hub, options->model, HUB_EVERYTHING, &location, &worker.failure)))
        worker.device = cpu_create(&cpu, &worker.failure);
    worker_run(&worker);
    if (worker.device)
        worker.device->destroy(worker.device);
    return NULL;
}
