#include "launcher/placement/memory_budgets.h"

#include "base/text.h"
#include "launcher/placement/sizing.h"
#include "model/lora/adapter.h"

/* A worker whose bundle specifies memory gets that amount. The other workers divide the remaining memory in
 * proportion to their needs. */
static bool divide_host_memory(struct rank_placement *placement, int host, const struct options *options,
                               const struct model_config *configs, struct error *err)
{
    struct host_load loads[MAX_GROUPS] = {0};
    double left = (double)placement->hosts[host].memory, total_need = 0, needs[MAX_GROUPS];
    for (const struct placed_rank *placed = placement->ranks; placed < placement->ranks + placement->rank_count;
         placed++) {
        if (placed->host != host || placed->group < 0)
            continue;
        loads[placed->group].workers++;
        loads[placed->group].threads = MAX(loads[placed->group].threads, placed->threads);
    }
    for (int i = 0; i < options->group_count; i++) {
        const struct group_settings *group = &options->groups[i];
        loads[i].name = placement->hosts[host].name;
        loads[i].memory = (size_t)group->bundle.memory * (size_t)loads[i].workers;
        needs[i] = (double)sizing_needed(&configs[i], &loads[i], group->ranks_per_replica,
                                         options_token_budget(options, false));
        left -= (double)loads[i].memory;
        total_need += loads[i].memory ? 0 : needs[i];
    }
    for (int i = 0; i < options->group_count; i++) {
        if (loads[i].workers > 0 && !loads[i].memory)
            loads[i].memory = (size_t)(left * needs[i] / total_need);
        struct host_load checked = loads[i];
        if (text_equal(options->groups[i].device, "cuda"))
            checked.memory = SIZE_MAX; /* the model will be on the GPUs, whose memory each worker checks */
        if (checked.workers > 0 && !sizing_check(&configs[i], &checked, options->groups[i].ranks_per_replica,
                                                 options_token_budget(options, false), err))
            return options->group_count > 1 && fail_within(err, "group %s", options->groups[i].name);
    }
    for (struct placed_rank *placed = placement->ranks; placed < placement->ranks + placement->rank_count; placed++) {
        if (placed->host != host || placed->group < 0)
            continue;
        int size = options->groups[placed->group].ranks_per_replica;
        placed->needed_memory =
            sizing_needed(&configs[placed->group], &(struct host_load){.workers = 1, .threads = placed->threads}, size,
                          options_token_budget(options, false));
        placed->pool_size = sizing_pool_size(&configs[placed->group], &loads[placed->group], size);
    }
    return true;
}

bool memory_budgets_assign(struct rank_placement *placement, const struct options *options,
                           const struct model_config *configs, struct error *err)
{
    for (int i = 0; i < options->group_count; i++)
        for (int part = 0; part < 3; part++)
            placement->groups[i].lora_sizes[part] =
                lora_parameter_count(&configs[i], &(struct lora_config){1, part == 0, part == 1, part == 2});
    for (int host = 0; host < placement->host_count; host++)
        if (!divide_host_memory(placement, host, options, configs, err))
            return false;
    return true;
}
