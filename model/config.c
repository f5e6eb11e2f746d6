#include "model/config.h"

#include "base/memory.h"

#define FUSED_QKV "linear_attn.in_proj_qkv.weight"
#define FUSED_GATE_UP "mlp.experts.gate_up_proj"

const struct projection_kind projection_kinds[PROJECTION_COUNT] = {
    [PROJECTION_Q] = {"self_attn.q_proj", BLOCK_ATTENTION},
    [PROJECTION_K] = {"self_attn.k_proj", BLOCK_ATTENTION, .fused = true},
    [PROJECTION_V] = {"self_attn.v_proj", BLOCK_ATTENTION, .fused = true},
    [PROJECTION_O] = {"self_attn.o_proj", BLOCK_ATTENTION, .row_parallel = true},
    [PROJECTION_DELTA_Q] = {"linear_attn.in_proj_q", BLOCK_DELTA, .tensor = FUSED_QKV},
    [PROJECTION_DELTA_K] = {"linear_attn.in_proj_k", BLOCK_DELTA, .tensor = FUSED_QKV, .fused = true},
    [PROJECTION_DELTA_V] = {"linear_attn.in_proj_v", BLOCK_DELTA, .tensor = FUSED_QKV, .fused = true},
    [PROJECTION_DELTA_Z] = {"linear_attn.in_proj_z", BLOCK_DELTA, .fused = true},
    [PROJECTION_DELTA_OUT] = {"linear_attn.out_proj", BLOCK_DELTA, .row_parallel = true},
    [PROJECTION_DELTA_A] = {"linear_attn.in_proj_a", BLOCK_DELTA, .frozen = true, .fp32_output = true},
    [PROJECTION_DELTA_B] = {"linear_attn.in_proj_b", BLOCK_DELTA, .frozen = true, .fused = true, .fp32_output = true},
    [PROJECTION_GATE] = {"mlp.gate_proj", BLOCK_MLP},
    [PROJECTION_UP] = {"mlp.up_proj", BLOCK_MLP, .fused = true},
    [PROJECTION_DOWN] = {"mlp.down_proj", BLOCK_MLP, .row_parallel = true},
    [PROJECTION_SHARED_GATE] = {"mlp.shared_expert.gate_proj", BLOCK_SHARED_EXPERT},
    [PROJECTION_SHARED_UP] = {"mlp.shared_expert.up_proj", BLOCK_SHARED_EXPERT, .fused = true},
    [PROJECTION_SHARED_DOWN] = {"mlp.shared_expert.down_proj", BLOCK_SHARED_EXPERT, .row_parallel = true},
    [PROJECTION_SHARED_SCALE] = {"mlp.shared_expert_gate", BLOCK_SHARED_EXPERT, .frozen = true, .fp32_output = true},
    [PROJECTION_EXPERT_GATE] = {"mlp.experts.w1", BLOCK_EXPERTS, .per_expert = true, .tensor = FUSED_GATE_UP},
    [PROJECTION_EXPERT_UP] = {"mlp.experts.w3", BLOCK_EXPERTS, .per_expert = true, .tensor = FUSED_GATE_UP,
                              .fused = true},
    [PROJECTION_EXPERT_DOWN] = {"mlp.experts.w2", BLOCK_EXPERTS, .row_parallel = true, .per_expert = true,
                                .tensor = "mlp.experts.down_proj"},
    [PROJECTION_ROUTER] = {"mlp.gate", BLOCK_EXPERTS, .frozen = true, .fp32_output = true},
    [PROJECTION_UNEMBED] = {"lm_head", BLOCK_OUTPUT, .fp32_output = true},
};

int projection_fused_count(enum projection first)
{
    int size = 1;
    while (first + size < PROJECTION_COUNT && projection_kinds[first + size].fused)
        size++;
    return size;
}

/* Comparing bytes is safe because a config is zeroed, padding included, before it is filled in. */
bool config_equal(const struct model_config *a, const struct model_config *b)
{
    return memcmp((const char *)a, (const char *)b, sizeof *a) == 0;
}

int config_count(const struct model_config *config, enum block block, int end)
{
    int count = 0;
    for (int layer = 0; layer < end; layer++)
        count += config_has(config, layer, block);
    return count;
}

int config_first_like(const struct model_config *config, int layer)
{
    return (int)((const uint8_t *)memchr(config->blocks, config->blocks[layer], (size_t)layer + 1) - config->blocks);
}

static struct range split_evenly(int total, int rank, int ranks)
{
    int first = shard_start(total, rank, ranks);
    return (struct range){first, shard_start(total, rank + 1, ranks) - first};
}

static struct range scale_range(struct range range, int size)
{
    return (struct range){range.first * size, range.count * size};
}

/* Returns the shape of a range of query heads, where each `group` of them shares a key head of `size` elements. Sets
 * `key_columns` to the key projection's outputs that these query heads need. */
static struct head_shape shard_heads(struct range heads, int group, int size, struct range *key_columns)
{
    struct range keys = {heads.first / group, CEIL_DIV(heads.first + heads.count, group) - heads.first / group};
    *key_columns = scale_range(keys, size);
    return (struct head_shape){heads.count, keys.count, size, group, heads.first % group};
}

struct shard config_shard(const struct model_config *config, int rank, int ranks)
{
    struct range queries = split_evenly(config->query_heads, rank, ranks),
                 values = split_evenly(config->delta_heads, rank, ranks), keys, delta_keys;
    struct head_shape heads = shard_heads(queries, config->query_heads / config->key_heads, config->head_size, &keys);
    int delta_group = config->delta_heads ? config->delta_heads / config->delta_key_heads : 1;
    struct head_shape delta_heads = shard_heads(values, delta_group, config->delta_key_size, &delta_keys);
    struct range hidden = {0, config->hidden_size}, mlp = split_evenly(config->mlp_size, rank, ranks),
                 expert = {0, config->expert_size};
    struct range attended = scale_range(queries, config->head_size),
                 delta_values = scale_range(values, config->delta_value_size);
    return (struct shard){
        .rank = rank,
        .ranks = ranks,
        .heads = heads,
        .delta_heads = delta_heads,

        .experts = split_evenly(config->experts, rank, ranks),
        .projections =
            {
                [PROJECTION_Q] = {scale_range(attended, 1 + config->gated_attention), hidden},
                [PROJECTION_K] = {keys, hidden},
                [PROJECTION_V] = {keys, hidden},
                [PROJECTION_O] = {hidden, attended},
                [PROJECTION_DELTA_Q] = {delta_keys, hidden},
                [PROJECTION_DELTA_K] = {delta_keys, hidden},
                [PROJECTION_DELTA_V] = {delta_values, hidden},
                [PROJECTION_DELTA_Z] = {delta_values, hidden},
                [PROJECTION_DELTA_OUT] = {hidden, delta_values},
                [PROJECTION_DELTA_A] = {values, hidden},
                [PROJECTION_DELTA_B] = {values, hidden},
                [PROJECTION_GATE] = {mlp, hidden},
                [PROJECTION_UP] = {mlp, hidden},
                [PROJECTION_DOWN] = {hidden, mlp},
                [PROJECTION_SHARED_GATE] = {mlp, hidden},
                [PROJECTION_SHARED_UP] = {mlp, hidden},
                [PROJECTION_SHARED_DOWN] = {hidden, mlp},
                [PROJECTION_SHARED_SCALE] = {{0, 1}, hidden},
                [PROJECTION_EXPERT_GATE] = {expert, hidden},
                [PROJECTION_EXPERT_UP] = {expert, hidden},
                [PROJECTION_EXPERT_DOWN] = {hidden, expert},
                [PROJECTION_ROUTER] = {{0, config->experts}, hidden},
                [PROJECTION_UNEMBED] = {split_evenly(config->vocab_size, rank, ranks), hidden},
            },
    };
}

int config_max_ranks(const struct model_config *config)
{
    const int split_sizes[] = {config->mlp_size, config->vocab_size, config->delta_heads, config->experts};
    int max_ranks = config->query_heads;
    for (size_t i = 0; i < COUNT_OF(split_sizes); i++)
        max_ranks = split_sizes[i] > 0 ? MIN(max_ranks, split_sizes[i]) : max_ranks;
    return max_ranks;
}
