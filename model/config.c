#include "model/config.h"

#include "base/memory.h"

const char *const projection_modules[PROJECTION_COUNT] = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj",
                                                          "self_attn.o_proj", "mlp.gate_proj",    "mlp.up_proj",
                                                          "mlp.down_proj",    "lm_head"};

/* A config is zeroed before it is filled in, padding included. */
bool config_equal(const struct model_config *a, const struct model_config *b)
{
    return memcmp((const char *)a, (const char *)b, sizeof *a) == 0;
}

static struct range deal(int total, int rank, int ranks)
{
    int first = (int)((int64_t)total * rank / ranks), end = (int)((int64_t)total * (rank + 1) / ranks);
    return (struct range){first, end - first};
}

struct slice config_slice(const struct model_config *config, int rank, int ranks)
{
    int group = config->query_heads / config->key_heads, size = config->head_size;
    struct range queries = deal(config->query_heads, rank, ranks);
    struct range keys = {queries.first / group, CEIL_DIV(queries.first + queries.count, group) - queries.first / group};
    struct range query_columns = {queries.first * size, queries.count * size};
    struct range key_columns = {keys.first * size, keys.count * size};
    struct range hidden = {0, config->hidden_size}, mlp = deal(config->mlp_size, rank, ranks);
    return (struct slice){
        .rank = rank,
        .heads = {queries.count, keys.count, size, group, queries.first % group},
        .projections =
            {
                [PROJECTION_Q] = {query_columns, hidden},
                [PROJECTION_K] = {key_columns, hidden},
                [PROJECTION_V] = {key_columns, hidden},
                [PROJECTION_O] = {hidden, query_columns},
                [PROJECTION_GATE] = {mlp, hidden},
                [PROJECTION_UP] = {mlp, hidden},
                [PROJECTION_DOWN] = {hidden, mlp},
                [PROJECTION_UNEMBED] = {deal(config->vocab_size, rank, ranks), hidden},
            },
    };
}

int config_most_ranks(const struct model_config *config)
{
    return MIN(config->query_heads, MIN(config->mlp_size, config->vocab_size));
}
