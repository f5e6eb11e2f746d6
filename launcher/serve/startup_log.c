#include "launcher/serve/startup_log.h"

#include "base/log.h"
#include "base/text.h"
#include "launcher/placement/report.h"
#include "launcher/placement/sizing.h"
#include "launcher/print.h"
#include "launcher/slurm.h"
#include "launcher/status_files.h"
#include "model/family.h"
#include "model/vision.h"

#include <sys/param.h>

#define MAX_RANKS_SHOWN 12

static void log_stages(const struct rank *rank, int group)
{
    const struct group_layout *layout = &rank->placement.groups[group].layout;
    if (layout->stages == 1)
        return;
    int stage_size = layout->ranks_per_replica / layout->stages;
    char layers[512] = "";
    for (int i = 0; i < layout->ranks_per_replica; i += stage_size)
        text_append(layers, sizeof layers, "%s%d", i ? " + " : "",
                    rank->placement.ranks[layout->ranks[i]].layers.count);
    log_info("group %s: a replica has %d pipeline stages of %d rank(s), with %s layers",
             rank->options.groups[group].name, layout->stages, stage_size, layers);
}

static void log_vision(const struct group_settings *settings, const struct model_config *config, size_t cache)
{
    const struct vision_config *vision = &config->vision;
    if (!vision_is_served(vision)) {
        if (vision->refusal[0] && family_of(config)->has_vision && !settings->text_only)
            log_warning("model %s takes no images: %s", settings->model, vision->refusal);
        else if (vision->refusal[0])
            log_info("model %s takes no images: %s", settings->model, vision->refusal);
        return;
    }
    log_info("model %s takes images, of about %d to %d tokens each; a worker may cache %s of their encodings",
             settings->model, vision_tokens_for_pixels(vision, vision->min_pixels),
             vision_tokens_for_pixels(vision, vision->max_pixels), text_size((double)cache).text);
    if (settings->image_cache_memory != SIZE_NOT_GIVEN && cache < settings->image_cache_memory)
        log_warning("group %s: a worker has too little memory for an --image-cache-memory of %s", settings->name,
                    text_size((double)settings->image_cache_memory).text);
}

static void log_group(const struct rank *rank, int index, const struct worker_report *reports)
{
    const struct group_settings *settings = &rank->options.groups[index];
    const struct model_config *config = &rank->configs[index];
    const struct placed_group *group = &rank->placement.groups[index];
    const struct worker_report *first = &reports[group->layout.ranks[0]];
    struct memory_limits limits = sizing_limits(&rank->options, first->pool_size, first->on_gpu);
    log_info("model %s: %s, %d layers, context length %d", settings->model, family_label(config), config->layers,
             config->context_length);
    if (rank->locations[index].commit[0])
        log_info("model %s: commit %s", settings->model, rank->locations[index].commit);
    log_vision(settings, config, first->image_cache);
    log_info("group %s: %d replica(s) of %d rank(s)", settings->name, group->layout.replicas,
             group->layout.ranks_per_replica);
    log_stages(rank, index);
    if (text_equal(settings->device, "auto"))
        log_info("group %s: --device auto chose %s: %s", settings->name, first->on_gpu ? "cuda" : "cpu",
                 first->device_reason);
    if (first->after_load.text[0])
        log_info("group %s computes on %s", settings->name, first->after_load.text);
    log_info("group %s: a worker has %s beside its weights, and may use %s for activations, %s for sampling, %s for "
             "adapters",
             settings->name, text_size((double)limits.pool).text, text_size((double)limits.activations).text,
             text_size((double)limits.kv_cache).text, text_size((double)limits.adapters).text);
    if (!bundle_is_empty(&group->offer))
        log_info("group %s: each replica offers %s", settings->name, bundle_text(&group->offer, NULL).text);
}

static void log_workers(const struct rank *rank, const struct worker_report *reports)
{
    const struct rank_placement *placement = &rank->placement;
    json_t *report = report_make(placement, &rank->options, NULL);
    for (int i = placement->rank_count > 1; i < MIN(placement->rank_count, 1 + MAX_RANKS_SHOWN); i++) {
        const struct placed_rank *placed = &placement->ranks[i];
        const json_t *described = json_array_get(json_object_get(report, "ranks"), (size_t)i);
        char stage[32] = "";
        if (placed->stages > 1)
            text_format(stage, sizeof stage, ", stage %d,", placed->stage);
        log_info("rank %d: replica %d%s on %s, cpus %s%s%s, %d thread(s), %s kernels, %s of weights", i,
                 placement->groups[placed->group].first_replica + placed->replica, stage,
                 placement->hosts[placed->host].name, list_text(json_object_get(described, "cpus")).text,
                 placed->gpus ? ", gpus " : "", list_text(json_object_get(described, "gpus")).text, placed->threads,
                 reports[i].device, text_size((double)reports[i].weight_bytes).text);
    }
    if (placement->rank_count > 1 + MAX_RANKS_SHOWN)
        log_info("and %d more workers: see tinkerd status", placement->rank_count - 1 - MAX_RANKS_SHOWN);
    for (size_t i = 0; i < json_array_size(json_object_get(report, "warnings")); i++)
        log_warning("%s", json_string_value(json_array_get(json_object_get(report, "warnings"), i)));
    json_decref(report);
}

void startup_log_write(const struct rank *rank, const struct worker_report *reports)
{
    const struct options *options = &rank->options;
    for (int i = 0; i < options->group_count; i++)
        log_group(rank, i, reports);
    log_workers(rank, reports);
    if (options->random_weights)
        log_warning("the weights are random (--random-weights): this server is good only for tests and measurements");
    if (slurm_job() && text_starts_with(options->host, "127."))
        log_warning("only this node can reach %s: give --host 0.0.0.0", options->host);
    slurm_log_tunnel(rank->placement.hosts[0].name, rank->listener.port);
    log_info("ready at %s, for clients and browsers; to connect: source %s/" SERVER_ENV, rank->listener.url,
             options->state_directory);
}
