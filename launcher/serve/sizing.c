#include "launcher/serve/sizing.h"

#include "base/text.h"
#include "model/files/weights.h"

#define TYPICAL_LORA_RANK 32

bool sizing_layout(int ranks, int ranks_per_replica, struct layout *out, struct error *err)
{
    int workers = MAX(ranks - 1, 1), replicas = workers / ranks_per_replica;
    *out = (struct layout){ranks > 1, replicas, ranks_per_replica};
    if (workers % ranks_per_replica == 0)
        return true;
    char fewer[32] = "";
    if (replicas > 0)
        text_format(fewer, sizeof fewer, "%d or ", 1 + replicas * ranks_per_replica);
    return fail(err, ERROR_USER,
                "with -n %d, the ranks beside the head do not make whole replicas of %d: start %s%d ranks", ranks,
                ranks_per_replica, fewer, 1 + (replicas + 1) * ranks_per_replica);
}

/* The last rank's slice is the largest. */
static size_t slice_bytes(const struct model_config *config, int ranks_per_replica)
{
    struct slice slice = config_slice(config, ranks_per_replica - 1, ranks_per_replica);
    return weights_estimate(config, &slice);
}

/* Workers of a host that have the same slice map the same file. */
static size_t weight_bytes(const struct model_config *config, const struct host_load *host, int ranks_per_replica)
{
    return (size_t)MIN(host->workers, ranks_per_replica) * slice_bytes(config, ranks_per_replica);
}

/* The least that training takes: one typical adapter, and a micro-batch with every layer recomputed. */
static size_t working_bytes(const struct model_config *config, int ranks_per_replica, int token_budget)
{
    size_t adapter =
        ADAPTER_ARRAYS * adapter_layout(config, &(struct lora_config){TYPICAL_LORA_RANK, true, true, true}).count;
    size_t sliced = 4 * (size_t)config->mlp_size + 8 * (size_t)config->query_heads * (size_t)config->head_size;
    size_t row = (size_t)(config->layers + 6) * (size_t)config->hidden_size + sliced / (size_t)ranks_per_replica;
    return (adapter + (size_t)token_budget * row) * sizeof(float);
}

static size_t needed_bytes(const struct model_config *config, const struct host_load *host, int ranks_per_replica,
                           int token_budget)
{
    return weight_bytes(config, host, ranks_per_replica) +
           (size_t)host->workers * working_bytes(config, ranks_per_replica, token_budget);
}

bool sizing_check(const struct model_config *config, const struct host_load *host, int ranks_per_replica,
                  int token_budget, struct error *err)
{
    int most = config_most_ranks(config);
    if (ranks_per_replica > most)
        return fail(err, ERROR_USER,
                    "--ranks-per-replica is %d, but each rank needs an attention head of its own, so %d is the most "
                    "for this model",
                    ranks_per_replica, most);
    size_t needed = needed_bytes(config, host, ranks_per_replica, token_budget);
    if (needed <= host->memory)
        return true;

    char advice[160] = "no replica size would make it fit: put fewer workers on each host, or find larger hosts";
    for (int size = most; size > ranks_per_replica; size--)
        if (needed_bytes(config, host, size, token_budget) <= host->memory)
            text_format(advice, sizeof advice,
                        "the smallest replica that fits, with as many workers to a host, is --ranks-per-replica %d",
                        size);
    return fail(err, ERROR_USER,
                "the model does not fit on %s: its %d worker(s) would need about %s, with %s of weights each, and it "
                "has %s (see --host-memory); %s",
                host->name, host->workers, text_size((double)needed).text,
                text_size((double)slice_bytes(config, ranks_per_replica)).text, text_size((double)host->memory).text,
                advice);
}

size_t sizing_spare_memory(const struct model_config *config, const struct host_load *host, int ranks_per_replica)
{
    return (host->memory - MIN(weight_bytes(config, host, ranks_per_replica), host->memory)) /
           (size_t)MAX(host->workers, 1);
}
