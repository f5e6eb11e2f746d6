#include "launcher/placement/memory_report.h"

#include "base/text.h"
#include "kernels/cpu/cpu.h"
#include "launcher/placement/sizing.h"

#define LARGEST_GPU_MEMORY (288 * GIB) /* a B300's */

/* One group's worker that has the least memory. */
struct worker_memory {
    struct device device;
    struct host_load load;
    struct memory_plan plan;
    size_t host_share; /* of the memory of the host that has the least for each worker */
    size_t image_cache;
};

static void plan_worker(const struct rank_placement *placement, const struct options *options, int group,
                        const struct model_config *config, struct worker_memory *out)
{
    const struct group_layout *layout = &placement->groups[group].layout;
    const struct placed_rank *poorest = &placement->ranks[layout->ranks[0]];
    out->host_share = SIZE_MAX;
    for (int i = 0; i < group_layout_workers(layout); i++) {
        const struct placed_rank *placed = &placement->ranks[layout->ranks[i]];
        const struct host *host = &placement->hosts[placed->host];
        poorest = placed->pool_size < poorest->pool_size ? placed : poorest;
        out->host_share = MIN(out->host_share, (size_t)host->memory / (size_t)host->ranks);
    }
    if (text_equal(options->groups[group].device, "cuda")) {
        out->load = sizing_planned_gpu(options, group, layout, config, &out->device);
        out->plan = memory_plan_make(&out->load.options);
        out->image_cache = sizing_image_cache(&options->groups[group], config, true, 0);
        return;
    }
    out->image_cache = poorest->image_cache;
    out->device = cpu_for_planning(MAX(poorest->threads, 1));
    out->load = (struct host_load){.workers = 1, .options = sizing_options(options, layout, config, &out->device)};
    out->plan = memory_plan_make(&out->load.options);
    out->load.options.memory = out->plan.weights + poorest->pool_size;
}

static json_t *bytes(size_t size)
{
    return json_integer((json_int_t)size);
}

static json_t *describe_parts(const struct memory_plan *plan)
{
    const struct pass_buffer_parts *pass = &plan->pass;
    return json_pack("{so so so so so so}", "weights", bytes(plan->weights), "libraries", bytes(plan->libraries), "run",
                     bytes(plan->run.pool), "saved_inputs", bytes(pass->inputs), "keys_and_values",
                     bytes(pass->carried), "workspace", bytes(pass->total - pass->inputs - pass->carried));
}

static json_t *describe_smallest_layout(const struct host_load *gpu)
{
    struct group_layout smallest;
    return sizing_smallest_layout(gpu, &smallest)
               ? json_pack("{si si}", "ranks_per_replica", smallest.ranks_per_replica, "pipeline_stages",
                           smallest.stages)
               : json_null();
}

/* Returns NULL for a model that has no vision model at all. */
static json_t *describe_images(const struct worker_memory *worker)
{
    const struct memory_plan_options *planned = &worker->load.options;
    const struct vision_config *vision = &planned->config->vision;
    if (!vision_is_served(vision))
        return vision->refusal[0] ? json_pack("{ss}", "refusal", vision->refusal) : NULL;
    return json_pack("{so so si so}", "weights", bytes(worker->plan.vision_weights), "workspace",
                     bytes(worker->plan.encoder), "tokens", memory_plan_image_tokens(planned), "cache",
                     bytes(worker->image_cache));
}

/* The KV cache gets what a run, its smallest pass and a sampler leave. */
static json_t *describe_worker(const struct options *options, int group, const struct worker_memory *worker)
{
    const struct memory_plan_options *planned = &worker->load.options;
    const struct memory_plan *plan = &worker->plan;
    bool on_gpu = device_is_gpu(&worker->device);
    size_t needed = memory_plan_needed(plan, 1), pool = memory_plan_pool_size(plan, 1, planned->memory);
    size_t left = planned->memory - MIN(needed + plan->sampler.pool, planned->memory);
    size_t cache = MIN(left, sizing_limits(options, pool, on_gpu).kv_cache);
    int length = memory_plan_sequence_length(planned);
    return json_pack(
        "{ss ss ss si si si ss si si so so sb so so so sI s{so so} so* so*}", "group", options->groups[group].name,
        "model", options->groups[group].model, "device", on_gpu ? "cuda" : "cpu", "ranks_per_replica",
        planned->ranks_per_replica, "pipeline_stages", planned->stages, "lora_rank", planned->lora_rank, "optimizer",
        optimizer_kind_of(planned->optimizer)->name, "sequence_length", length, "token_budget", planned->token_budget,
        "available", bytes(planned->memory), "needed", bytes(needed), "fits", needed <= planned->memory, "parts",
        describe_parts(plan), "sampler", bytes(plan->sampler.pool), "kv_cache", bytes(cache), "kv_cache_tokens",
        (json_int_t)((double)cache / (double)plan->sequence_cache * length), "host", "offloaded",
        bytes(plan->run.offloaded + plan->sampler.offloaded), "snapshot", bytes(plan->run.copy), "smallest_layout",
        on_gpu ? describe_smallest_layout(&worker->load) : NULL, "images", describe_images(worker));
}

static void add_warnings(json_t *warnings, const char *group, const struct worker_memory *worker)
{
    const struct memory_plan *plan = &worker->plan;
    size_t on_host = plan->run.offloaded + plan->sampler.offloaded + plan->run.copy + worker->image_cache;
    size_t needed = memory_plan_needed(plan, 1), memory = worker->load.options.memory;
    if (on_host > worker->host_share)
        json_array_append_new(
            warnings, json_sprintf("in group %s, a worker needs %s of host memory for a run%s, and has %s", group,
                                   text_size((double)on_host).text, worker->image_cache ? " and the image cache" : "",
                                   text_size((double)worker->host_share).text));
    if (needed <= memory && needed + plan->sampler.pool + plan->sequence_cache > memory)
        json_array_append_new(warnings,
                              json_sprintf("in group %s, a sampler and its KV cache do not fit beside a training "
                                           "pass, so the two would take turns: a larger replica would be faster",
                                           group));
}

/* Without --gpu-memory the GPUs may be larger than assumed, so a model that some GPU could hold only gets a warning. */
static bool check_gpu(const struct options *options, int group, const struct worker_memory *worker, json_t *warnings,
                      struct error *err)
{
    if (sizing_check(&worker->load, &worker->plan, err) || sizing_fail_in_group(options, group, err))
        return true;
    if (options->gpu_memory ||
        memory_plan_needed(&worker->plan, 1) > sizing_gpu_share(&options->groups[group], LARGEST_GPU_MEMORY))
        return false;
    json_array_append_new(warnings, json_string(err->message));
    return true;
}

bool memory_report_add(json_t *report, const struct rank_placement *placement, const struct options *options,
                       const struct model_config *configs, int gpus_per_host, struct error *err)
{
    json_t *list = json_array(), *warnings = json_object_get(report, "warnings");
    if (json_object_set_new(report, "memory", list) != 0)
        return fail(err, ERROR_SERVER, "out of memory");
    bool all_fit = true, has_gpus = false;
    for (int i = 0; i < options->group_count; i++) {
        struct worker_memory worker;
        plan_worker(placement, options, i, &configs[i], &worker);
        worker.load.gpus_per_host = gpus_per_host;
        if (json_array_append_new(list, describe_worker(options, i, &worker)) != 0)
            return fail(err, ERROR_SERVER, "out of memory");
        if (!device_is_gpu(&worker.device))
            continue;
        has_gpus = true;
        add_warnings(warnings, options->groups[i].name, &worker);
        all_fit = all_fit && check_gpu(options, i, &worker, warnings, err);
    }
    if (has_gpus && !options->gpu_memory)
        json_array_append_new(warnings, json_sprintf("this plan assumes GPUs of %zuG: for others, give --gpu-memory",
                                                     DEFAULT_GPU_MEMORY / GIB));
    return all_fit;
}
