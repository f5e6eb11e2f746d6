#include "launcher/placement/pipeline_stages.h"

#include "launcher/placement/memory_budgets.h"
#include "model/stages.h"

#include <sys/param.h>

int pipeline_stages_fixed(const struct options *options, int group)
{
    const struct group_settings *settings = &options->groups[group];
    int kept = options->kept_stages[group];
    if (settings->pipeline_stages > 0)
        return settings->pipeline_stages;
    return kept > 0 && settings->ranks_per_replica % kept == 0 ? kept : 0; /* the configuration may have been edited */
}

int pipeline_stages_at_most(int ranks, int limit)
{
    int stages = MIN(ranks, limit);
    while (ranks % stages != 0)
        stages--;
    return stages;
}

static int greatest_common_divisor(int a, int b)
{
    while (b > 0) {
        int remainder = a % b;
        a = b;
        b = remainder;
    }
    return a;
}

/* A stage must begin wherever a replica's ranks move on to another host. */
int pipeline_stages_for_hosts(const struct rank_placement *placement, int group)
{
    const struct group_layout *layout = &placement->groups[group].layout;
    int stage_size = layout->ranks_per_replica;
    for (int i = 1; i < group_layout_workers(layout); i++)
        if (placement->ranks[layout->ranks[i]].host != placement->ranks[layout->ranks[i - 1]].host)
            stage_size = greatest_common_divisor(stage_size, i);
    return layout->ranks_per_replica / stage_size;
}

void pipeline_stages_set(struct rank_placement *placement, int group, int stages, const struct model_config *config)
{
    struct group_layout *layout = &placement->groups[group].layout;
    layout->stages = stages;
    for (int i = 0; i < group_layout_workers(layout); i++) {
        struct placed_rank *placed = &placement->ranks[layout->ranks[i]];
        placed->stages = stages;
        placed->stage = placed->replica_rank / (layout->ranks_per_replica / stages);
        placed->layers = config ? stages_layers(config, placed->stage, stages) : (struct range){0};
    }
}

/* Lowers a group's stages to at most `limit`, unless they are fixed. Returns whether they have changed. */
static bool lower_stages(struct rank_placement *placement, const struct options *options, int group, int limit)
{
    const struct group_layout *layout = &placement->groups[group].layout;
    if (limit < 1 || layout->stages <= limit || pipeline_stages_fixed(options, group))
        return false;
    pipeline_stages_set(placement, group, pipeline_stages_at_most(layout->ranks_per_replica, limit), NULL);
    return true;
}

/* If nothing fits, the error is that of the first attempt, which has the stages that the user expects. */
bool pipeline_stages_fit(struct rank_placement *placement, const struct options *options,
                         const struct model_config *configs, struct error *err)
{
    for (int i = 0; i < options->group_count; i++)
        lower_stages(placement, options, i, stages_max(&configs[i]));
    struct error later;
    for (struct error *failure = err; !memory_budgets_assign(placement, options, configs, failure); failure = &later) {
        bool lowered = false;
        for (int i = 0; i < options->group_count; i++)
            lowered = lower_stages(placement, options, i, placement->groups[i].layout.stages - 1) || lowered;
        if (!lowered)
            return false;
    }
    for (int i = 0; i < options->group_count; i++)
        pipeline_stages_set(placement, i, placement->groups[i].layout.stages, &configs[i]);
    return true;
}
