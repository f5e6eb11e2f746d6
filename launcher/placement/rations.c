#include "launcher/placement/rations.h"

#include "base/text.h"
#include "launcher/placement/sizing.h"
#include "model/lora/adapter.h"

/* Workers whose bundle has memory get that. The rest divide what is left in proportion to their needs. */
static bool share_host_memory(struct seating *seating, int host, const struct options *options,
                              const struct model_config *configs, struct error *err)
{
    struct host_load loads[MAX_GROUPS] = {0};
    double left = (double)seating->hosts[host].memory, wanted = 0, needs[MAX_GROUPS];
    for (const struct seat *seat = seating->seats; seat < seating->seats + seating->rank_count; seat++) {
        if (seat->host != host || seat->group < 0)
            continue;
        loads[seat->group].workers++;
        loads[seat->group].threads = MAX(loads[seat->group].threads, seat->threads);
    }
    for (int i = 0; i < options->group_count; i++) {
        const struct group_settings *group = &options->groups[i];
        loads[i].name = seating->hosts[host].name;
        loads[i].memory = (size_t)group->bundle.memory * (size_t)loads[i].workers;
        needs[i] = (double)sizing_needed(&configs[i], &loads[i], group->ranks_per_replica,
                                         options_token_budget(options, false));
        left -= (double)loads[i].memory;
        wanted += loads[i].memory ? 0 : needs[i];
    }
    for (int i = 0; i < options->group_count; i++) {
        if (loads[i].workers > 0 && !loads[i].memory)
            loads[i].memory = (size_t)(left * needs[i] / wanted);
        struct host_load checked = loads[i];
        if (text_equal(options->groups[i].device, "cuda"))
            checked.memory = SIZE_MAX; /* the model will be on the GPUs, and each worker checks its own */
        if (checked.workers > 0 && !sizing_check(&configs[i], &checked, options->groups[i].ranks_per_replica,
                                                 options_token_budget(options, false), err))
            return options->group_count > 1 && fail_within(err, "group %s", options->groups[i].name);
    }
    for (struct seat *seat = seating->seats; seat < seating->seats + seating->rank_count; seat++) {
        if (seat->host != host || seat->group < 0)
            continue;
        int size = options->groups[seat->group].ranks_per_replica;
        seat->needed_memory =
            sizing_needed(&configs[seat->group], &(struct host_load){.workers = 1, .threads = seat->threads}, size,
                          options_token_budget(options, false));
        seat->spare_memory = sizing_spare_memory(&configs[seat->group], &loads[seat->group], size);
    }
    return true;
}

bool rations_deal(struct seating *seating, const struct options *options, const struct model_config *configs,
                  struct error *err)
{
    for (int i = 0; i < options->group_count; i++)
        for (int part = 0; part < 3; part++)
            seating->groups[i].lora_sizes[part] =
                lora_parameter_count(&configs[i], &(struct lora_config){1, part == 0, part == 1, part == 2});
    for (int host = 0; host < seating->host_count; host++)
        if (!share_host_memory(seating, host, options, configs, err))
            return false;
    return true;
}
