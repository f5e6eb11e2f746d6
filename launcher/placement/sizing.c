#include "launcher/placement/sizing.h"

#include "base/text.h"
#include "kernels/cpu/cpu.h"
#include "launcher/slurm.h"
#include "model/transformer/memory_plan.h"

#define MIN_ADVISED_BUDGET 128 /* a smaller micro-batch would waste the device */

/* Returns whether the replicas use up every worker rank. */
static bool distribute_replicas(const struct options *options, int ranks, int *replicas)
{
    int left = MAX(ranks - 1, 1);
    for (int i = 0; i < options->group_count; i++) {
        replicas[i] = MAX(options->groups[i].min_replicas, 1);
        left -= replicas[i] * options->groups[i].ranks_per_replica;
    }
    for (int before = 0; left != before;) {
        before = left;
        for (int i = 0; i < options->group_count; i++) {
            const struct group_settings *group = &options->groups[i];
            if (left >= group->ranks_per_replica && replicas[i] != group->max_replicas) {
                replicas[i]++;
                left -= group->ranks_per_replica;
            }
        }
    }
    return left == 0;
}

/* Appends the replicas that a group may have to a message. */
static void describe_group(const struct group_settings *group, char *text, size_t size)
{
    int fewest = MAX(group->min_replicas, 1);
    text_append(text, size, "%sgroup %s needs %d", text[0] ? "; " : "", group->name, fewest);
    if (group->max_replicas <= 0)
        text_append(text, size, " or more");
    else if (group->max_replicas > fewest)
        text_append(text, size, " to %d", group->max_replicas);
    text_append(text, size, " replica(s) of %d rank(s)", group->ranks_per_replica);
}

bool sizing_replicas(const struct options *options, int ranks, int replicas[MAX_GROUPS], struct error *err)
{
    if (distribute_replicas(options, ranks, replicas))
        return true;
    char nearest[64] = "", sizes[512] = "";
    int fewer = ranks - 1, more = ranks + 1, search_range = 0;
    for (const struct group_settings *group = options->groups; group < options->groups + options->group_count;
         group++) {
        search_range += MAX(group->min_replicas, 1) * group->ranks_per_replica;
        describe_group(group, sizes, sizeof sizes);
    }
    while (fewer > 1 && !distribute_replicas(options, fewer, replicas))
        fewer--;
    while (more <= ranks + search_range && !distribute_replicas(options, more, replicas))
        more++;
    if (fewer > 1)
        text_format(nearest, sizeof nearest, "%d", fewer);
    if (more <= ranks + search_range)
        text_append(nearest, sizeof nearest, "%s%d", nearest[0] ? " or " : "", more);
    return fail(err, ERROR_USER,
                "%d rank(s) are the head and %d worker(s), which do not make whole replicas (%s): start %s ranks%s",
                ranks, ranks - 1, sizes, nearest,
                slurm_job() ? " (for tinkerd launch, ask Slurm for one task fewer: the head needs none)" : "");
}

/* Distributes the workers evenly over the hosts. The head is not counted, because it reserves nothing. A replica
 * stays on one host under strict_pack, and under pack if there are enough replicas for every host to have one. */
static void distribute_ranks(const struct options *options, const int *replicas, struct hostlist *hosts)
{
    int total = 0;
    for (int i = 0; i < options->group_count; i++)
        total += replicas[i];
    for (int i = 0; i < options->group_count; i++) {
        enum strategy strategy = options->groups[i].strategy;
        int size = options->groups[i].ranks_per_replica;
        int ranks_together =
            strategy == STRATEGY_STRICT_PACK || (strategy == STRATEGY_PACK && total >= hosts->count) ? size : 1;
        for (int left = replicas[i] * size; left > 0; left -= ranks_together) {
            struct listed_host *emptiest = hosts->hosts;
            for (struct listed_host *host = hosts->hosts; host < hosts->hosts + hosts->count; host++)
                emptiest = host->ranks < emptiest->ranks ? host : emptiest;
            emptiest->ranks += ranks_together;
        }
    }
}

bool sizing_ranks(const struct options *options, struct hostlist *hosts, int *ranks, struct error *err)
{
    int listed = 0, numbered = 0, max_job_ranks = 1, replicas[MAX_GROUPS];
    for (int i = 0; i < hosts->count; i++) {
        listed += hosts->hosts[i].ranks;
        numbered += hosts->hosts[i].ranks > 0;
    }
    for (int i = 0; i < options->group_count && max_job_ranks; i++)
        max_job_ranks = options->groups[i].max_replicas > 0
                            ? max_job_ranks + options->groups[i].max_replicas * options->groups[i].ranks_per_replica
                            : 0;
    *ranks = options->ranks ? options->ranks : listed ? listed : max_job_ranks;
    if (*ranks == 0)
        return fail(err, ERROR_USER,
                    "-n is missing: give the number of ranks, which is one for the head and one for each worker, or "
                    "set `replicas` for every group in a --config file");
    if (numbered > 0 && (numbered < hosts->count || listed != *ranks))
        return fail(err, ERROR_USER,
                    "--hosts: give every host its number of ranks, or none; with the head they must add up to %d",
                    *ranks);
    if (!sizing_replicas(options, *ranks, replicas, err))
        return false;
    if (hosts->count > 0 && numbered == 0) {
        distribute_ranks(options, replicas, hosts);
        hosts->hosts[0].ranks += *ranks > 1;
    }
    return true;
}

static struct memory_plan plan_for(const struct model_config *config, const struct host_load *host,
                                   int ranks_per_replica, int token_budget)
{
    struct device cpu = cpu_for_planning(MAX(host->threads, 1));
    return memory_plan_make(&(struct memory_plan_options){config, host->gpu ? host->gpu : &cpu, ranks_per_replica,
                                                          MAX(host->group_ranks, ranks_per_replica), token_budget,
                                                          host->memory});
}

/* Returns the bytes of weights and libraries. Workers of a host that have the same shard map the same file, so each
 * shard counts once. */
static size_t fixed_bytes(const struct memory_plan *plan, const struct host_load *host, int ranks_per_replica)
{
    return (size_t)MIN(host->workers, ranks_per_replica) * plan->weights + (size_t)host->workers * plan->libraries;
}

size_t sizing_needed(const struct model_config *config, const struct host_load *host, int ranks_per_replica,
                     int token_budget)
{
    struct memory_plan plan = plan_for(config, host, ranks_per_replica, token_budget);
    return fixed_bytes(&plan, host, ranks_per_replica) + (size_t)host->workers * (plan.adapter + plan.pass_buffer);
}

/* Writes which change of options would make the model fit. */
static void format_advice(const struct model_config *config, const struct host_load *host, int ranks_per_replica,
                          int token_budget, char *out, size_t size)
{
    int ranks = ranks_per_replica + 1, max_ranks = config_max_ranks(config), budget = token_budget / 2;
    while (ranks <= max_ranks && sizing_needed(config, host, ranks, token_budget) > host->memory)
        ranks++;
    while (budget >= MIN_ADVISED_BUDGET && sizing_needed(config, host, ranks_per_replica, budget) > host->memory)
        budget /= 2;
    if (ranks <= max_ranks)
        text_format(out, size, "the smallest replica that fits%s is --ranks-per-replica %d",
                    host->gpu ? "" : ", with as many workers to a host,", ranks);
    else
        text_format(out, size, "no replica size would make it fit: %s",
                    host->gpu ? "find larger GPUs" : "put fewer workers on each host, or find larger hosts");
    if (budget >= MIN_ADVISED_BUDGET)
        text_append(out, size, "; or else give --token-budget %d", budget);
}

bool sizing_check(const struct model_config *config, const struct host_load *host, int ranks_per_replica,
                  int token_budget, struct error *err)
{
    int max_ranks = config_max_ranks(config);
    if (ranks_per_replica > max_ranks)
        return fail(
            err, ERROR_USER,
            "--ranks-per-replica is %d, but each rank needs a head (in Mamba-2, a group of heads), and an expert "
            "if there are any, of its own, so %d is the most for this model",
            ranks_per_replica, max_ranks);
    size_t needed = sizing_needed(config, host, ranks_per_replica, token_budget);
    if (needed <= host->memory)
        return true;

    char advice[200];
    format_advice(config, host, ranks_per_replica, token_budget, advice, sizeof advice);
    return fail(err, ERROR_USER,
                "the model does not fit on %s: its %d worker(s) would need about %s, with %s of weights each, and it "
                "has %s; %s",
                host->name, host->workers, text_size((double)needed).text,
                text_size((double)plan_for(config, host, ranks_per_replica, token_budget).weights).text,
                text_size((double)host->memory).text, advice);
}

size_t sizing_pool_size(const struct model_config *config, const struct host_load *host, int ranks_per_replica)
{
    struct memory_plan plan = plan_for(config, host, ranks_per_replica, 1);
    return (host->memory - MIN(fixed_bytes(&plan, host, ranks_per_replica), host->memory)) /
           (size_t)MAX(host->workers, 1);
}
