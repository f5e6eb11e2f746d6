/* A rank as a worker: its device, its budgets and its model's files. */
#include "engine/worker/worker.h"

#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "kernels/cpu/cpu.h"
#include "launcher/serve/binding.h"
#include "launcher/serve/rank.h"

#include <stdlib.h>

static bool choose_cache_directory(const struct options *options, char out[PATH_MAX], struct error *err)
{
    const char *user_cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (options->cache_directory[0])
        return file_path(out, err, "%s", options->cache_directory);
    if (user_cache && user_cache[0])
        return file_path(out, err, "%s/tinkerd/weights", user_cache);
    return file_path(out, err, "%s/.cache/tinkerd/weights", home ? home : ".");
}

/* Bound first, so that the memory it then touches comes from its own NUMA node. */
static struct device *make_device(const struct rank *rank, struct error *err)
{
    const struct seat *seat = &rank->seat;
    if (!binding_confine(rank->topology, &seat->cpus, communicator_rank(rank->world) != 0)) {
        error_set_errno(err, "cannot bind rank %d to its processors", communicator_rank(rank->world));
        log_warning("%s", err->message);
    }
    binding_prefer_memory(rank->topology, &seat->cpus);
    int *cpus = memory_new((size_t)seat->threads, sizeof *cpus, err);
    if (!cpus)
        return NULL;
    binding_deal_threads(rank->topology, &seat->cpus, seat->threads, cpus);
    const char *target = text_equal(rank->options.kernels, "auto") ? NULL : rank->options.kernels;
    struct device *device = cpu_create(
        &(struct cpu_options){seat->threads, cpus, binding_cache_size(rank->topology, cpus[0]), target}, err);
    free(cpus);
    return device;
}

void *worker_serve(void *argument)
{
    const struct rank *rank = argument;
    const struct options *options = &rank->options;
    size_t spare = rank->seat.spare_memory;
    struct model_location location = rank->locations[rank->seat.group];
    char cache_directory[PATH_MAX];
    struct worker_options worker = {
        .world = rank->world,
        .group = rank->group,
        .replica = rank->replica,
        .model_directory = location.directory,
        .cache_directory = cache_directory,
        .activation_budget = options->activation_memory ? options->activation_memory : spare / ACTIVATION_SHARE,
        .kv_cache_budget = options->kv_cache_memory ? options->kv_cache_memory : spare / KV_CACHE_SHARE,
    };
    bool is_folder = !location.commit[0];
    if (choose_cache_directory(options, cache_directory, &worker.failure) &&
        (is_folder ||
         hub_locate(&rank->hub, options->groups[rank->seat.group].model, HUB_EVERYTHING, &location, &worker.failure)))
        worker.device = make_device(rank, &worker.failure);
    worker_run(&worker);
    if (worker.device)
        worker.device->destroy(worker.device);
    return NULL;
}
