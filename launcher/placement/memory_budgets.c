#include "launcher/placement/memory_budgets.h"

#include "base/text.h"
#include "launcher/devices.h"
#include "launcher/placement/sizing.h"

/* One group's workers on the current host. Hosts mostly are alike, so a plan is kept for the next one. */
struct group_load {
    struct host_load host;
    struct device cpu;
    struct memory_plan plan; /* for `cpu` */
    size_t gpu_needed;       /* by each worker, if the group will compute on GPUs; otherwise 0 */
};

/* Counts a group's workers on the host, and plans for the one that has the most threads. */
static bool describe_load(const struct rank_placement *placement, int host, int group, struct group_load *load,
                          struct error *err)
{
    int threads = 0;
    load->host.name = placement->hosts[host].name;
    load->host.workers = 0;
    for (const struct placed_rank *placed = placement->ranks; placed < placement->ranks + placement->rank_count;
         placed++) {
        if (placed->host != host || placed->group != group)
            continue;
        load->host.workers++;
        threads = MAX(threads, placed->threads);
    }
    if (load->host.workers == 0 || threads == load->cpu.threads)
        return true;
    load->cpu = cpu_for_planning(threads);
    return sizing_plan(&load->host.options, &load->plan, err);
}

/* A worker whose bundle specifies memory gets that amount. The other workers divide the remaining memory in
 * proportion to their needs. */
static bool divide_host_memory(struct rank_placement *placement, int host, const struct options *options,
                               struct group_load *loads, struct error *err)
{
    double left = (double)placement->hosts[host].memory, total_need = 0, needs[MAX_GROUPS];
    for (int i = 0; i < options->group_count; i++) {
        struct host_load *load = &loads[i].host;
        if (!describe_load(placement, host, i, &loads[i], err))
            return sizing_fail_in_group(options, i, err);
        load->options.memory = (size_t)options->groups[i].bundle.memory * (size_t)load->workers;
        needs[i] = (double)memory_plan_needed(&loads[i].plan, load->workers);
        left -= (double)load->options.memory;
        total_need += load->options.memory ? 0 : needs[i];
    }
    for (int i = 0; i < options->group_count; i++) {
        struct host_load *load = &loads[i].host;
        if (load->workers > 0 && !load->options.memory)
            load->options.memory = (size_t)(left * needs[i] / total_need);
        if (!loads[i].gpu_needed && !sizing_check(load, &loads[i].plan, err))
            return sizing_fail_in_group(options, i, err);
    }
    for (struct placed_rank *placed = placement->ranks; placed < placement->ranks + placement->rank_count; placed++) {
        if (placed->host != host || placed->group < 0)
            continue;
        const struct group_load *load = &loads[placed->group];
        placed->needed_memory = load->gpu_needed ? load->gpu_needed : memory_plan_needed(&load->plan, 1);
        placed->pool_size = memory_plan_pool_size(&load->plan, load->host.workers, load->host.options.memory);
        size_t least = load->plan.run.pool + load->plan.pass.total;
        placed->image_cache = sizing_image_cache(&options->groups[placed->group], load->host.options.config, false,
                                                 placed->pool_size - MIN(least, placed->pool_size));
        placed->pool_size -= placed->image_cache;
    }
    return true;
}

bool memory_budgets_has_gpus(const struct rank_placement *placement, int group)
{
    const struct group_layout *layout = &placement->groups[group].layout;
    for (int i = 0; i < group_layout_workers(layout); i++)
        if (!placement->ranks[layout->ranks[i]].gpus)
            return false;
    return true;
}

/* Checks a model against a GPU's limits. Only each worker can find out how much memory its GPU has, and checks that. */
static bool plan_for_gpus(const struct rank_placement *placement, const struct options *options, int group,
                          struct group_load *load, struct error *err)
{
    const char *kind = options->groups[group].device;
    if (text_equal(kind, "auto") ? !memory_budgets_has_gpus(placement, group) || !devices_have_module()
                                 : text_equal(kind, "cpu"))
        return true;
    struct device device;
    struct host_load gpu =
        sizing_planned_gpu(options, group, &placement->groups[group].layout, load->host.options.config, &device);
    struct memory_plan plan;
    if (!sizing_plan(&gpu.options, &plan, err))
        return sizing_fail_in_group(options, group, err);
    load->gpu_needed = memory_plan_needed(&plan, 1);
    return true;
}

bool memory_budgets_assign(struct rank_placement *placement, const struct options *options,
                           const struct model_config *configs, struct error *err)
{
    struct group_load loads[MAX_GROUPS] = {0};
    for (int i = 0; i < options->group_count; i++) {
        loads[i].host.options = sizing_options(options, &placement->groups[i].layout, &configs[i], &loads[i].cpu);
        if (!plan_for_gpus(placement, options, i, &loads[i], err))
            return false;
        for (int part = 0; part < 3; part++)
            placement->groups[i].lora_sizes[part] =
                lora_parameter_count(&configs[i], &(struct lora_config){1, part == 0, part == 1, part == 2});
    }
    for (int host = 0; host < placement->host_count; host++)
        if (!divide_host_memory(placement, host, options, loads, err))
            return false;
    return true;
}
