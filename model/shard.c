#include "model/shard.h"

#include "base/memory.h"
#include "model/block_kind.h"
#include "model/stages.h"

#include <math.h>

struct shard config_shard(const struct model_config *config, int rank, int ranks, int stages)
{
    struct split split = {rank % (ranks / stages), ranks / stages};
    int stage = rank / split.ranks;
    struct range layers = stages > 1 ? stages_layers(config, stage, stages) : range_whole(config->layers);
    struct shard shard = {split.rank, split.ranks, stage, stages, layers, split_range(split, config->vocab_size)};
    for (int block = 0; block < config->block_count; block++) {
        struct block_spec *spec = &shard.blocks[block];
        block_kind_of(config, block)->describe(config, config->blocks[block].settings, split, spec);
        for (int i = 0; i < MAX_BLOCK_TENSORS; i++)
            spec->tensor_count = spec->tensors[i].name ? i + 1 : spec->tensor_count;
        spec->first_slot = shard.slots_per_layer;
        shard.slots_per_layer += spec->tensor_count;
    }
    return shard;
}

int config_max_ranks(const struct model_config *config)
{
    struct shard whole = config_unsharded(config);
    int max_ranks = config->vocab_size;
    for (const struct block_spec *spec = whole.blocks; spec < whole.blocks + config->block_count; spec++)
        max_ranks = spec->max_ranks > 0 ? MIN(max_ranks, spec->max_ranks) : max_ranks;
    return max_ranks;
}

int config_rope_context(const struct model_config *config)
{
    struct shard whole = config_unsharded(config);
    int length = 0;
    for (int block = 0; block < config->block_count; block++)
        length = MAX(length, rope_context_length(&whole.blocks[block].rope));
    return length;
}

bool shard_next_tensor(const struct model_config *config, const struct shard *shard, struct tensor_cursor *at)
{
    at->index += at->spec != NULL;
    at->layer = MAX(at->layer, shard->layers.first);
    for (; at->layer < range_end(shard->layers) + shard_is_last_stage(shard); at->layer++, at->block = 0) {
        for (; at->block < config->block_count; at->block++, at->index = 0) {
            const struct block_spec *block = &shard->blocks[at->block];
            for (; config_has(config, at->layer, at->block) && at->index < block->tensor_count; at->index++) {
                at->spec = &block->tensors[at->index];
                at->slot = shard_slot(shard, at->layer, at->block, at->index);
                if (at->spec->name)
                    return true;
            }
        }
    }
    return false;
}

int shard_count_layers(const struct model_config *config, const struct shard *shard, int block, int end)
{
    const struct layer_set *layers = &config->blocks[block].layers;
    return layer_set_count(layers, MIN(end, range_end(shard->layers))) - layer_set_count(layers, shard->layers.first);
}

static struct cache_spec sum_caches(const struct model_config *config, const struct shard *shard, int layer, int block,
                                    bool windowed)
{
    struct cache_spec sum = {0};
    for (int other = 0; other < config->block_count; other++) {
        const struct cache_spec *cache = &shard->blocks[other].cache;
        int count = shard_count_layers(config, shard, other, layer + (other < block));
        sum.planes += (cache->window > 0) == windowed ? count * cache->planes : 0;
        sum.plane_width = MAX(sum.plane_width, cache->plane_width);
        sum.state_floats += (size_t)count * cache->state_floats;
        sum.window = MAX(sum.window, windowed && config_count(config, other) > 0 ? cache->window : 0);
    }
    return sum;
}

struct cache_spec shard_cache_before(const struct model_config *config, const struct shard *shard, int layer, int block)
{
    return sum_caches(config, shard, layer, block, shard->blocks[block].cache.window > 0);
}

struct cache_spec shard_cache(const struct model_config *config, const struct shard *shard)
{
    return sum_caches(config, shard, config->layers, 0, false);
}

struct cache_spec shard_window_cache(const struct model_config *config, const struct shard *shard)
{
    return sum_caches(config, shard, config->layers, 0, true);
}

int shard_ngram_block(const struct model_config *config, const struct shard *shard)
{
    int block = config->block_count - 1;
    while (block >= 0 && shard->blocks[block].ngrams.size == 0)
        block--;
    return block;
}

int tensor_spec_fused_count(const struct block_spec *block, int first)
{
    int count = 1;
    while (first + count < block->tensor_count && block->tensors[first + count].fused)
        count++;
    return count;
}

struct range split_range(struct split split, int total)
{
    int first = shard_start(total, split.rank, split.ranks);
    return (struct range){first, shard_start(total, split.rank + 1, split.ranks) - first};
}

struct head_split split_heads(struct split split, int query_heads, int key_heads, int size)
{
    int group = query_heads / key_heads;
    struct range queries = split_range(split, query_heads);
    struct range keys = {queries.first / group, CEIL_DIV(queries.first + queries.count, group) - queries.first / group};
    return (struct head_split){queries, keys, {queries.count, keys.count, size, group, queries.first % group}};
}

struct tensor_spec column_parallel(const char *name, enum lora_group lora, int outputs, int inputs, struct range part)
{
    return (struct tensor_spec){name, .outputs = outputs, inputs, {part, range_whole(inputs)}, .lora = lora};
}

struct tensor_spec row_parallel(const char *name, enum lora_group lora, int outputs, int inputs, struct range part)
{
    return (struct tensor_spec){name,         .outputs = outputs,  inputs, {range_whole(outputs), part},
                                .lora = lora, .row_parallel = true};
}

struct tensor_spec vector_spec(const char *name, int size, struct range part, struct distribution random)
{
    return (struct tensor_spec){name, true, 0, size, {{0, 1}, part}, .random = random};
}

struct tensor_spec norm_spec(const char *name, int size, bool zero_centered)
{
    struct distribution random = {zero_centered ? 0.0F : 1.0F, RANDOM_BIASES.amplitude};
    struct tensor_spec spec = vector_spec(name, size, range_whole(size), random);
    spec.addend = zero_centered;
    return spec;
}

struct distribution distribution_for_sum(double terms)
{
    return (struct distribution){0, (float)sqrt(3 / terms)};
}
