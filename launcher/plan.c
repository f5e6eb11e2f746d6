/* tinkerd plan: prints the rank placement of a job and where its memory goes, without starting it. */
#include "base/text.h"
#include "launcher/group_model.h"
#include "launcher/placement/memory_budgets.h"
#include "launcher/placement/memory_report.h"
#include "launcher/placement/pipeline_stages.h"
#include "launcher/placement/planned_hosts.h"
#include "launcher/placement/report.h"
#include "launcher/placement/sizing.h"
#include "launcher/print.h"
#include "launcher/subcommands.h"

#include <stdio.h>

struct job_plan {
    struct options options; /* as given, with what the plan has chosen */
    bool has_models;        /* every group has one; otherwise there is only a placement */
    bool chose_ranks;       /* nothing said how many ranks the job has */
    struct model_config configs[MAX_GROUPS];
    struct planned_hardware hardware;
    struct hostlist hosts;
    struct rank_placement placement;
};

/* Only each model's config.json is needed, and the index of its weights is checked if it is there. */
static bool read_models(struct job_plan *plan, struct error *err)
{
    static struct hub hub;
    const struct options *options = &plan->options;
    for (int i = 0; i < options->group_count; i++) {
        struct model_location location = {0};
        if (!options->groups[i].model[0])
            return !options->gpu_memory || fail(err, ERROR_USER, "--gpu-memory needs a --model to plan for");
        if (!hub_from_environment(&hub, err) ||
            !group_model_describe(&hub, options, i, true, &location, &plan->configs[i], err))
            return false;
    }
    plan->has_models = true;
    return true;
}

/* Returns whether the group is meant for GPUs, given whether the hosts have any. */
static bool wants_gpus(const struct group_settings *group, bool hosts_have_gpus)
{
    if (!text_equal(group->device, "auto"))
        return text_equal(group->device, "cuda");
    return group->has_bundle ? group->bundle.gpu > 0 : hosts_have_gpus;
}

static bool check_gpu_memory(const struct options *options, struct error *err)
{
    if (!options->gpu_memory)
        return true;
    if (options->gpu_memory < GIB)
        return fail(err, ERROR_USER,
                    "--gpu-memory is %s: give a GPU's whole memory with its unit, such as 80G or 46068M",
                    text_size((double)options->gpu_memory).text);
    for (int i = 0; i < options->group_count; i++)
        if (wants_gpus(&options->groups[i], true))
            return true;
    return fail(err, ERROR_USER, "--gpu-memory is given, but --device or the groups' bundles rule out GPUs");
}

/* Gives the job the fewest replicas that its groups allow. A group for GPUs that was given no layout gets the smallest
 * that fits, and keeps replicas of one rank if none does. */
static bool choose_ranks(struct job_plan *plan, struct error *err)
{
    struct options *options = &plan->options;
    bool hosts_have_gpus = options->gpu_memory || (plan->hardware.host.gpu_count > 0 && plan->hardware.visible_gpus);
    int64_t ranks = 1;
    for (int i = 0; i < options->group_count; i++) {
        struct group_settings *group = &options->groups[i];
        struct group_layout layout = {MAX(group->min_replicas, 1), 1, .stages = 1};
        if (!group->has_ranks_per_replica && !group->pipeline_stages && wants_gpus(group, hosts_have_gpus)) {
            struct device device;
            struct memory_plan unused;
            struct host_load gpu = sizing_planned_gpu(options, i, &layout, &plan->configs[i], &device);
            gpu.gpus_per_host = plan->hardware.gpus_per_host;
            if (!sizing_plan(&gpu.options, &unused, err))
                return sizing_fail_in_group(options, i, err);
            if (sizing_smallest_layout(&gpu, &layout)) {
                group->ranks_per_replica = layout.ranks_per_replica;
                group->pipeline_stages = layout.stages;
            }
        }
        group->max_replicas = layout.replicas;
        ranks += (int64_t)layout.replicas * group->ranks_per_replica;
    }
    options->ranks = (int)MIN(ranks, MAX_JOB_RANKS);
    plan->chose_ranks = true;
    return ranks <= MAX_JOB_RANKS || fail(err, ERROR_USER, "the groups need more than %d ranks", MAX_JOB_RANKS);
}

static bool is_size_open(const struct job_plan *plan)
{
    bool has_all_maximums = true;
    for (int i = 0; i < plan->options.group_count; i++)
        has_all_maximums = has_all_maximums && plan->options.groups[i].max_replicas > 0;
    return !plan->options.ranks && plan->hosts.count == 0 && !has_all_maximums;
}

static bool place_ranks(struct job_plan *plan, struct error *err)
{
    const struct options *options = &plan->options;
    int ranks;
    if (!planned_hosts_describe(options, &plan->hardware, err) || !planned_hosts_list(options, &plan->hosts, err) ||
        (plan->has_models && is_size_open(plan) && !choose_ranks(plan, err)) ||
        !sizing_ranks(options, &plan->hosts, &ranks, err))
        return false;
    bool one_gpu_each = plan->hardware.is_imaginary || options->gpu_memory;
    for (int i = 0; plan->chose_ranks && i < options->group_count; i++)
        one_gpu_each = one_gpu_each || wants_gpus(&options->groups[i], plan->hardware.host.gpu_count > 0);
    return (plan->hosts.count > 0 ||
            planned_hosts_add(options, &plan->hardware, ranks, one_gpu_each, &plan->hosts, err)) &&
           planned_hosts_place(options, &plan->hardware, &plan->hosts, ranks, &plan->placement, err);
}

/* Decides --device auto as the workers would if they had the CUDA module, which this machine need not have. */
static bool choose_devices(struct job_plan *plan, struct error *err)
{
    struct options *options = &plan->options;
    for (int i = 0; i < options->group_count; i++) {
        struct group_settings *group = &options->groups[i];
        bool has_gpus = memory_budgets_has_gpus(&plan->placement, i);
        if (!wants_gpus(group, has_gpus || options->gpu_memory))
            continue;
        text_copy(group->device, sizeof group->device, "cuda");
        if (!has_gpus && options->gpu_memory && plan->hardware.host.gpu_count > 0)
            return fail(
                err, ERROR_USER, "not every worker of group %s gets a GPU, with %d on each host: give more --hosts%s",
                group->name, plan->hardware.host.gpu_count, plan->hardware.is_imaginary ? ", or --gpus-per-host" : "");
    }
    return true;
}

/* Workers on GPUs take fewer stages than their hosts suggest if only those fit, unless the number is fixed. */
static void choose_gpu_stages(struct job_plan *plan, int group)
{
    const struct options *options = &plan->options;
    struct group_layout layout = plan->placement.groups[group].layout;
    if (!text_equal(options->groups[group].device, "cuda") || layout.stages == 1 ||
        pipeline_stages_fixed(options, group))
        return;
    for (int limit = layout.stages; limit > 0; limit = layout.stages - 1) {
        layout.stages = pipeline_stages_at_most(layout.ranks_per_replica, limit);
        struct device device;
        struct host_load gpu = sizing_planned_gpu(options, group, &layout, &plan->configs[group], &device);
        struct memory_plan memory;
        struct error ignored;
        if (sizing_plan(&gpu.options, &memory, &ignored) && memory_plan_needed(&memory, 1) <= gpu.options.memory) {
            pipeline_stages_set(&plan->placement, group, layout.stages, NULL);
            return;
        }
    }
}

static bool assign_memory(struct job_plan *plan, struct error *err)
{
    for (int i = 0; i < plan->options.group_count; i++)
        choose_gpu_stages(plan, i);
    return pipeline_stages_fit(&plan->placement, &plan->options, plan->configs, err);
}

/* The cores and GPUs of imaginary hosts would tell the reader nothing. */
static void forget_hardware(struct rank_placement *placement)
{
    for (struct placed_rank *placed = placement->ranks; placed < placement->ranks + placement->rank_count; placed++) {
        placed->cpus = (struct bitmask){0};
        placed->gpus = 0;
        placed->threads = 0;
    }
}

/* A model that does not fit on its GPUs still gets a report, which shows why. */
static bool print_plan(struct job_plan *plan, struct error *err)
{
    const struct options *options = &plan->options;
    json_t *report = report_make(&plan->placement, options, NULL);
    if (!report)
        return fail(err, ERROR_SERVER, "out of memory");
    bool ok = !plan->has_models ||
              memory_report_add(report, &plan->placement, options, plan->configs, plan->hardware.gpus_per_host, err);
    if (plan->chose_ranks && plan->hardware.is_imaginary && !options->json) {
        json_object_del(report, "ranks");
        json_object_del(report, "replicas");
    }
    if (ok || err->kind == ERROR_USER)
        print_report(report, options->json);
    fflush(stdout); /* so that an error comes after the report */
    json_decref(report);
    return ok;
}

bool subcommand_plan(const struct options *options, struct error *err)
{
    static struct job_plan plan;
    plan.options = *options;
    bool ok = check_gpu_memory(options, err) && read_models(&plan, err) && place_ranks(&plan, err) &&
              choose_devices(&plan, err) && (!plan.has_models || assign_memory(&plan, err));
    if (ok && plan.hardware.is_imaginary)
        forget_hardware(&plan.placement);
    ok = ok && print_plan(&plan, err);
    rank_placement_free(&plan.placement);
    hostlist_free(&plan.hosts);
    return ok;
}
