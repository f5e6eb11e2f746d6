#include "model/stages.h"

#include "base/memory.h"

#include <math.h>

#define TYPICAL_CONTEXT 512 /* positions that a token attends to */

/* The layers at which a stage may begin, and the multiply-adds for one token of all layers before each. One more entry
 * stands for the end of the model. */
struct cuts {
    int count;
    int layers[MAX_LAYERS + 1];
    double work_before[MAX_LAYERS + 1];
};

static double block_work(const struct block_spec *block)
{
    int context = block->cache.window > 0 ? MIN(block->cache.window, TYPICAL_CONTEXT) : TYPICAL_CONTEXT;
    double work = (double)block->cache.attention_work * context;
    for (int i = 0; i < block->tensor_count; i++)
        work += (double)tensor_spec_work(&block->tensors[i]);
    return work;
}

static void find_cuts(const struct model_config *config, struct cuts *out)
{
    struct shard whole = config_unsharded(config);
    double work = 0;
    out->count = 0;
    for (int layer = 0; layer <= config->layers; layer++) {
        bool may_begin = layer < config->layers;
        out->layers[out->count] = layer;
        out->work_before[out->count] = work;
        for (int block = 0; block < config->block_count; block++) {
            if (!config_has(config, layer, block))
                continue;
            work += block_work(&whole.blocks[block]);
            may_begin = may_begin && !whole.blocks[block].borrows_selection;
        }
        out->count += may_begin || layer == 0;
    }
    out->work_before[out->count] = work;
}

int stages_max(const struct model_config *config)
{
    struct cuts cuts;
    find_cuts(config, &cuts);
    return cuts.count;
}

/* Returns the cut that ends a stage which begins at the cut `first`, and which `later` stages follow. */
static int end_of_stage(const struct cuts *cuts, int first, int later)
{
    if (later == 0)
        return cuts->count;
    /* The shortest possible last stage may be more than an equal share. The others then divide the rest. */
    const double *before = cuts->work_before;
    double share =
        fmin((before[cuts->count] - before[first]) / (later + 1), (before[cuts->count - 1] - before[first]) / later);
    int end = first + 1;
    while (end < cuts->count - later && (before[end] + before[end + 1]) / 2 < before[first] + share)
        end++;
    return end;
}

struct range stages_layers(const struct model_config *config, int stage, int stages)
{
    struct cuts cuts = {0};
    find_cuts(config, &cuts);
    int first = 0, end = 0;
    for (int each = 0; each <= stage; each++) {
        first = end;
        end = end_of_stage(&cuts, first, stages - 1 - each);
    }
    return (struct range){cuts.layers[first], cuts.layers[end] - cuts.layers[first]};
}
