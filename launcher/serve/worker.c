/* Runs a rank as a worker: sets up its device and memory limits, and locates its model's files. */
#include "engine/worker/worker.h"

#include "base/file.h"
#include "base/log.h"
#include "base/progress.h"
#include "collectives/message.h"
#include "launcher/devices.h"
#include "launcher/group_model.h"
#include "launcher/placement/pipeline_stages.h"
#include "launcher/placement/sizing.h"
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

/* Binds the rank before creating the device, so that the device's host memory comes from the rank's own NUMA node.
 * It sets `cpus` to the processors of the rank's threads. The call is collective over the group. */
static bool make_device(const struct rank *rank, int *cpus, struct chosen_device *out, struct error *err)
{
    const struct placed_rank *placed = &rank->placed;
    if (!binding_set_affinity(rank->topology, &placed->cpus, communicator_rank(rank->world) != 0)) {
        error_set_errno(err, "cannot bind rank %d to its processors", communicator_rank(rank->world));
        log_warning("%s", err->message);
    }
    binding_prefer_memory(rank->topology, &placed->cpus);
    binding_assign_threads(rank->topology, &placed->cpus, placed->threads, cpus);
    struct device_request request = {
        .kind = rank->options.groups[placed->group].device,
        .cpu = {placed->threads, cpus, binding_cache_size(rank->topology, cpus[0]), options_kernels(&rank->options)},
        /* WSL and some sandboxes have GPUs that do not show on the PCI bus, and so are missing from the placement. */
        .gpu = placed->visible_gpus || rank->options.groups[placed->group].has_bundle ? placed->gpu_address : NULL,
        .local_rank = placed->local_rank,
    };
    return devices_choose(&request, rank->group, out, err);
}

static bool attach_communicators(const struct rank *rank, const struct chosen_device *chosen, struct error *err)
{
    tensors_attach_children(rank->group, chosen->device, chosen->transport);
    return collective_agree(rank->replica, tensors_attach(rank->stage, chosen->device, chosen->transport, err), err) &&
           tensors_attach(rank->pipeline, chosen->device, chosen->transport, err);
}

/* The head has divided the hosts' memory, but only the worker can find out how much memory its GPU has. */
static bool find_pool_size(const struct rank *rank, const struct model_config *config, struct device *device,
                           int stages, size_t *pool_size, struct error *err)
{
    const struct group_settings *group = &rank->options.groups[rank->placed.group];
    *pool_size = rank->placed.pool_size;
    if (!device_is_gpu(device))
        return true;
    struct group_layout layout = {communicator_size(rank->group) / group->ranks_per_replica, group->ranks_per_replica,
                                  .stages = stages};
    struct host_load gpu = {device->name, 1, sizing_options(&rank->options, &layout, config, device)};
    gpu.options.memory = sizing_gpu_share(group, device->memory);
    struct memory_plan plan;
    if (!sizing_plan(&gpu.options, &plan, err))
        return false;
    *pool_size = memory_plan_pool_size(&plan, 1, gpu.options.memory);
    return sizing_check(&gpu, &plan, err);
}

/* Returns the stages that the head has chosen, unless they are not fixed and only fewer fit on the group's GPUs.
 * Returns 0 if none fit. The call is collective over the group. */
static int find_stages(const struct rank *rank, const struct model_config *config, struct device *device)
{
    const struct placed_rank *placed = &rank->placed;
    for (int limit = placed->stages; limit > 0;) {
        int stages = pipeline_stages_at_most(communicator_size(rank->replica), limit);
        size_t pool_size;
        struct error ignored;
        if (collective_minimum(rank->group, find_pool_size(rank, config, device, stages, &pool_size, &ignored)))
            return stages;
        limit = pipeline_stages_fixed(&rank->options, placed->group) ? 0 : stages - 1;
    }
    return 0;
}

/* If the model fits in no stages, this takes the vision model out of the config, and tries again. */
static int choose_stages(const struct rank *rank, struct model_config *config, struct device *device)
{
    const struct placed_rank *placed = &rank->placed;
    bool has_vision = vision_is_served(&config->vision);
    if (!has_vision && (placed->stages == 1 || pipeline_stages_fixed(&rank->options, placed->group)))
        return placed->stages;
    int stages = find_stages(rank, config, device);
    if (stages == 0 && has_vision) {
        group_model_drop_vision(config);
        stages = find_stages(rank, config, device);
    }
    return stages > 0 ? stages : placed->stages;
}

/* The hosts need not share a cache, so each fetches the files that the head has. */
static bool fetch_model(const struct rank *rank, const struct model_config *config, struct model_location *location,
                        struct error *err)
{
    const struct group_settings *group = &rank->options.groups[rank->placed.group];
    if (!location->commit[0]) /* a folder */
        return true;
    if (!hub_locate(&rank->hub, group->model, group->revision, rank_needed_files(rank), location, err))
        return false;
    if (vision_is_served(&config->vision))
        (void)hub_fetch_processor(&rank->hub, group->model, location); /* a failure leaves the group without images */
    return true;
}

/* Cuts the replica into stages, whose number the group's first rank tells the head. The call is collective. */
static void form_stages(struct rank *rank, int stages)
{
    int replica_rank = rank->placed.replica_rank, stage_size = communicator_size(rank->replica) / stages;
    rank->stage = communicator_split(rank->replica, replica_rank / stage_size, replica_rank);
    rank->pipeline = communicator_split(rank->replica, replica_rank % stage_size, replica_rank);
    progress_set_stage(replica_rank / stage_size);
    if (communicator_rank(rank->group) == 0)
        message_send(rank->world, 0, TAG_REPORT, &stages, sizeof stages);
}

void *worker_serve(void *argument)
{
    struct rank *rank = argument;
    const struct options *options = &rank->options;
    const struct group_settings *group = &options->groups[rank->placed.group];
    struct model_location location = rank->locations[rank->placed.group];
    struct model_config config = rank->configs[rank->placed.group];
    struct chosen_device chosen;
    char cache_directory[PATH_MAX];
    int cpus[rank->placed.threads];
    struct worker_options worker = {
        .world = rank->world,
        .group = rank->group,
        .replica = rank->replica,
        .device_reason = chosen.reason.message,
        .model = {{location.directory, cache_directory, options->random_weights, rank->placed.threads,
                   .vision_refusal = config.vision.refusal},
                  .replica = rank->replica,
                  .no_graphs = options->no_graphs},
    };
    struct error *err = &worker.failure;
    bool has_device = make_device(rank, cpus, &chosen, err);
    int stages = has_device ? choose_stages(rank, &config, chosen.device) : rank->placed.stages;
    form_stages(rank, stages);
    worker.model.stage = rank->stage;
    worker.model.pipeline = rank->pipeline;
    size_t pool_size = 0;
    if (has_device && attach_communicators(rank, &chosen, err) &&
        find_pool_size(rank, &config, chosen.device, stages, &pool_size, err) &&
        choose_cache_directory(options, cache_directory, err) && fetch_model(rank, &config, &location, err))
        worker.model.device = chosen.device;
    bool on_gpu = chosen.device && device_is_gpu(chosen.device);
    /* A CPU device has pinned this thread, and new threads would inherit that. For a GPU it must stay unpinned. */
    worker.model.source.cpus = on_gpu ? NULL : cpus;
    worker.model.limits = sizing_limits(options, pool_size, on_gpu);
    worker.model.limits.image_cache = on_gpu ? sizing_image_cache(group, &config, true, 0) : rank->placed.image_cache;
    worker_run(&worker);
    tensors_detach(rank->pipeline);
    tensors_detach(rank->stage);
    tensors_detach(rank->group);
    if (chosen.device)
        chosen.device->destroy(chosen.device);
    return NULL;
}
