#include "launcher/placement/rank_placement.h"

#include "base/text.h"
#include "launcher/placement/host_allocator.h"
#include "launcher/placement/pipeline_stages.h"
#include "launcher/placement/sizing.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* One attempt to place every group. */
struct attempt {
    struct rank_placement *placement;
    const struct options *options;
    bool default_gpu; /* give one GPU to each worker whose group has no bundle */
    struct host_allocator allocator;
    struct buffer claims;           /* struct claim *, one for each placed replica */
    struct slot *slots[MAX_GROUPS]; /* [replicas][ranks_per_replica] */
};

bool rank_placement_init(struct rank_placement *placement, int hosts, int ranks, struct error *err)
{
    *placement = (struct rank_placement){.host_count = hosts, .rank_count = ranks};
    placement->hosts = arena_new(&placement->arena, (size_t)hosts, sizeof *placement->hosts, err);
    placement->ranks = arena_new(&placement->arena, (size_t)ranks, sizeof *placement->ranks, err);
    return placement->hosts && placement->ranks;
}

void rank_placement_free(struct rank_placement *placement)
{
    arena_free(&placement->arena);
}

static bool override_resources(struct bundle *bundle, const struct bundle *overrides, struct error *err)
{
    for (int i = 0; i < overrides->custom_count; i++)
        if (!bundle_set(bundle, overrides->custom[i].name, overrides->custom[i].amount, err))
            return false;
    return true;
}

/* Applies the options to the hosts, counts each host's workers, and hides the GPUs that none of them can see. */
static bool complete_hosts(struct rank_placement *placement, const struct options *options, struct error *err)
{
    bool ok = true;
    for (struct host *host = placement->hosts; ok && host < placement->hosts + placement->host_count; host++) {
        host->hidden_gpus = UINT64_MAX;
        host->memory = options->host_memory ? (int64_t)options->host_memory : host->memory;
        ok = override_resources(&host->custom, &options->resources, err);
    }
    for (int i = 0; ok && i < options->host_rule_count; i++) {
        struct hostlist named = {0};
        ok = hostlist_parse(&named, options->host_rules[i].hosts, err);
        for (struct host *host = placement->hosts; ok && host < placement->hosts + placement->host_count; host++)
            ok = !hostlist_find(&named, host->name) ||
                 override_resources(&host->custom, &options->host_rules[i].resources, err);
        hostlist_free(&named);
    }
    for (int rank = 0; rank < placement->rank_count; rank++) {
        struct placed_rank *placed = &placement->ranks[rank];
        struct host *host = &placement->hosts[placed->host];
        placed->group = placed->replica = placed->replica_rank = -1;
        if (rank > 0 || placement->rank_count == 1) {
            placed->local_rank = host->ranks++;
            host->hidden_gpus &= ~placed->visible_gpus;
        }
    }
    const struct host *first = &placement->hosts[placement->ranks[0].host];
    for (int i = 0; i < first->processor_count; i++) /* the head reserves nothing, and may run anywhere */
        bitmask_add(&placement->ranks[0].cpus, first->processors[i].os_index);
    return ok;
}

/* Takes each group's number of replicas from --sizes if that gives them, and otherwise from the number of ranks. */
static bool count_replicas(struct rank_placement *placement, const struct options *options, struct error *err)
{
    int replicas[MAX_GROUPS], ceilings[MAX_GROUPS] = {0}, workers = 0;
    bool from_launcher = strchr(options->sizes, '/');
    char *next = (char *)options->sizes;
    for (int i = 0; from_launcher && i < options->group_count; i++) {
        replicas[i] = (int)strtol(next + (*next == ','), &next, 10);
        ceilings[i] = (int)strtol(next + (*next == '/'), &next, 10);
        workers += replicas[i] > 0 ? replicas[i] * options->groups[i].ranks_per_replica : placement->rank_count;
    }
    if (from_launcher && workers != MAX(placement->rank_count - 1, 1))
        return fail(err, ERROR_USER, "the groups have changed since tinkerd launch read them: start it again");
    if (!from_launcher && !sizing_replicas(options, placement->rank_count, replicas, err))
        return false;
    for (int i = 0, first = 0; i < options->group_count; first += replicas[i++])
        placement->groups[i] = (struct placed_group){
            {replicas[i], options->groups[i].ranks_per_replica}, first, MAX(ceilings[i], replicas[i])};
    return true;
}

/* Copies a replica's slots in the order of its ranks, which is host after host. Those that make no whole stage on their
 * host come last, so that they do not cut later stages in two. */
static void order_slots(const struct slot *grant, int count, int hosts, int stage_size, struct slot *out)
{
    for (int leftovers = 0; leftovers < 2; leftovers++) {
        for (int host = 0; host < hosts; host++) {
            int on_host = 0;
            for (int i = 0; i < count; i++)
                on_host += grant[i].host == host;
            for (int i = 0, seen = 0; i < count; i++)
                if (grant[i].host == host && (seen++ >= on_host - on_host % stage_size) == leftovers)
                    *out++ = grant[i];
        }
    }
}

static bool place_group(struct attempt *attempt, int index, struct error *err)
{
    const struct group_settings *group = &attempt->options->groups[index];
    const struct group_layout *layout = &attempt->placement->groups[index].layout;
    struct arena *arena = &attempt->allocator.arena;
    size_t size = (size_t)layout->ranks_per_replica;
    struct bundle bundle = group->bundle, *bundles = arena_new(arena, size, sizeof bundle, err);
    struct slot *slots = attempt->slots[index] =
        arena_new(arena, (size_t)group_layout_workers(layout), sizeof *slots, err);
    if (!bundles || !slots || !bundle_set(&bundle, RANKS_RESOURCE, AMOUNT_ONE, err))
        return false;
    if (attempt->default_gpu && !group->has_bundle && !text_equal(group->device, "cpu"))
        bundle.gpu = AMOUNT_ONE;
    for (size_t i = 0; i < size; i++)
        bundles[i] = bundle;

    int fixed_stages = pipeline_stages_fixed(attempt->options, index);
    int stage_size = fixed_stages ? (int)size / fixed_stages : 1;
    /* Kept stages do not steer the allocator, so that a restarted job has the replicas that it had. */
    struct resource_request request = {bundles, (int)size, group->strategy, group->pipeline_stages ? stage_size : 1};
    for (int replica = 0; replica < layout->replicas; replica++) {
        struct claim *claim = manager_request(&attempt->allocator.manager, &request, err);
        const struct slot *grant = claim ? manager_acquire(claim) : NULL;
        if (claim && !grant) {
            host_allocator_explain(&attempt->allocator, &request, err);
            manager_cancel(claim);
        }
        if (!grant)
            return fail_within(err, "replica %d of group %s does not fit", replica, group->name);
        order_slots(grant, (int)size, attempt->placement->host_count, stage_size, slots + (size_t)replica * size);
        if (!buffer_append(&attempt->claims, &claim, sizeof(struct claim *), err)) {
            manager_free_claim(claim);
            return false;
        }
    }
    return true;
}

/* Groups with more constraints, and then those with larger replicas, have a higher priority and are placed first. */
static int64_t placement_priority(const struct group_settings *group)
{
    bool strict = group->strategy == STRATEGY_STRICT_PACK || group->strategy == STRATEGY_STRICT_SPREAD;
    int64_t constraints = 8 * (group->bundle.custom_count > 0) + 4 * (group->bundle.gpu > 0) + 2 * strict +
                          !bundle_is_empty(&group->bundle);
    return constraints << 32 | group->ranks_per_replica;
}

static bool place_groups(struct attempt *attempt, struct error *err)
{
    const struct options *options = attempt->options;
    for (int placed = 0; placed < options->group_count; placed++) {
        int next = -1;
        for (int i = 0; i < options->group_count; i++)
            if (!attempt->slots[i] &&
                (next < 0 || placement_priority(&options->groups[i]) > placement_priority(&options->groups[next])))
                next = i;
        if (next < 0 || !place_group(attempt, next, err))
            return false;
    }
    return true;
}

/* Returns the host's first unassigned rank that can see all of `gpus`, or NULL. If GPUs are needed, prefers the rank
 * that sees the fewest. */
static struct placed_rank *find_free_rank(struct rank_placement *placement, int host, uint64_t gpus)
{
    struct placed_rank *best = NULL;
    for (struct placed_rank *placed = placement->ranks + (placement->rank_count > 1);
         placed < placement->ranks + placement->rank_count; placed++)
        if (placed->host == host && placed->group < 0 && (placed->visible_gpus & gpus) == gpus &&
            (!best || (gpus && __builtin_popcountll(placed->visible_gpus) < __builtin_popcountll(best->visible_gpus))))
            best = placed;
    return best;
}

/* Assigns a rank to each of the group's slots that has GPUs, or to each that has none. */
static bool assign_ranks(struct attempt *attempt, int group, bool with_gpus, struct error *err)
{
    struct rank_placement *placement = attempt->placement;
    struct group_layout *layout = &placement->groups[group].layout;
    if (!layout->ranks &&
        !(layout->ranks = arena_new(&placement->arena, (size_t)group_layout_workers(layout), sizeof(int), err)))
        return false;
    for (int i = 0; i < group_layout_workers(layout); i++) {
        const struct slot *slot = &attempt->slots[group][i];
        uint64_t gpus = slot->gpus.whole.words[0] | (uint64_t)(slot->gpus.fraction > 0) << slot->gpus.partial;
        if ((gpus != 0) != with_gpus)
            continue;
        struct placed_rank *placed = find_free_rank(placement, slot->host, gpus);
        if (!placed)
            return fail(err, ERROR_USER,
                        "no rank on %s sees the GPUs that it would need: let every task see all of the job's",
                        placement->hosts[slot->host].name);
        placed->group = group;
        placed->replica = i / layout->ranks_per_replica;
        placed->replica_rank = i % layout->ranks_per_replica;
        placed->gpus = gpus;
        if (gpus)
            text_copy(placed->gpu_address, sizeof placed->gpu_address,
                      placement->hosts[slot->host].gpus[__builtin_ctzll(gpus)].address);
        ((int *)layout->ranks)[i] = (int)(placed - placement->ranks);
    }
    return true;
}

static struct slot *slot_of(const struct attempt *attempt, const struct placed_rank *placed)
{
    return &attempt->slots[placed->group]
                          [placed->replica * attempt->placement->groups[placed->group].layout.ranks_per_replica +
                           placed->replica_rank];
}

/* Sets the processors and the number of threads of each worker on the host. */
static bool assign_cores(struct attempt *attempt, int host, struct error *err)
{
    struct rank_placement *placement = attempt->placement;
    struct placed_rank *first = placement->ranks + (placement->rank_count > 1),
                       *end = placement->ranks + placement->rank_count;
    struct slot **without_cores =
        arena_new(&attempt->allocator.arena, (size_t)placement->hosts[host].ranks, sizeof(struct slot *), err);
    int count = 0;
    if (!without_cores)
        return false;
    for (struct placed_rank *placed = first; placed < end; placed++)
        if (placed->host == host && attempt->options->groups[placed->group].bundle.cpu == 0)
            without_cores[count++] = slot_of(attempt, placed);
    bool enough = host_allocator_divide_free_cores(&attempt->allocator, without_cores, count);
    for (struct placed_rank *placed = first; placed < end; placed++) {
        if (placed->host != host)
            continue;
        const struct group_settings *group = &attempt->options->groups[placed->group];
        host_allocator_slot_processors(&attempt->allocator, slot_of(attempt, placed), &placed->cpus);
        placed->shares_cores = !enough && group->bundle.cpu == 0;
        for (int cpu = 0; !group->threads && cpu < attempt->allocator.current[host].cpus.count; cpu++)
            placed->threads += unit_share_has(&slot_of(attempt, placed)->cpus, cpu);
        placed->threads = group->threads ? group->threads : MAX(placed->threads, 1);
    }
    return true;
}

static bool is_in_a_bundle(const struct options *options, const char *name)
{
    for (int i = 0; i < options->group_count; i++)
        if (bundle_get(&options->groups[i].bundle, name) > 0)
            return true;
    return false;
}

/* A replica offers the custom resources in its bundles, plus its ranks' share of the hosts' custom resources that no
 * bundle mentions. The group's offer is the minimum over its replicas. */
static void compute_offer(struct rank_placement *placement, const struct options *options, int group)
{
    const struct group_layout *layout = &placement->groups[group].layout;
    struct bundle *offer = &placement->groups[group].offer;
    for (int replica = 0; replica < layout->replicas; replica++) {
        struct bundle total = {0};
        (void)bundle_add(&total, &options->groups[group].bundle, layout->ranks_per_replica);
        for (int i = 0; i < layout->ranks_per_replica; i++) {
            const struct host *host =
                &placement->hosts[placement->ranks[layout->ranks[replica * layout->ranks_per_replica + i]].host];
            struct bundle share = host->custom;
            for (struct resource *each = share.custom; each < share.custom + share.custom_count; each++)
                each->amount = is_in_a_bundle(options, each->name) ? 0 : CEIL_DIV(each->amount, host->ranks);
            (void)bundle_add(&total, &share, 1);
        }
        if (replica == 0)
            *offer = total;
        for (struct resource *each = offer->custom; each < offer->custom + offer->custom_count; each++)
            each->amount = MIN(each->amount, bundle_get(&total, each->name));
    }
    offer->cpu = offer->gpu = offer->memory = 0;
}

/* Slots with GPUs get their ranks first, because only some ranks may see those GPUs. */
static bool assign_all(struct attempt *attempt, struct error *err)
{
    int groups = attempt->options->group_count;
    bool ok = true;
    for (int i = 0; ok && i < 2 * groups; i++)
        ok = assign_ranks(attempt, i % groups, i < groups, err);
    for (int host = 0; ok && host < attempt->placement->host_count; host++)
        ok = assign_cores(attempt, host, err);
    for (int i = 0; ok && i < groups; i++) {
        compute_offer(attempt->placement, attempt->options, i);
        int fixed = pipeline_stages_fixed(attempt->options, i);
        pipeline_stages_set(attempt->placement, i, fixed ? fixed : pipeline_stages_for_hosts(attempt->placement, i),
                            NULL);
    }
    return ok;
}

/* Makes up to four attempts: with a default GPU for each worker before without, and in each case counting whole
 * cores before SMT threads. */
bool rank_placement_compute(struct rank_placement *placement, const struct options *options, struct error *err)
{
    if (!complete_hosts(placement, options, err) || !count_replicas(placement, options, err))
        return false;
    bool placed = false, ok = false;
    for (int tried = 0; !placed && tried < 4; tried++) {
        struct attempt attempt = {placement, options, .default_gpu = tried < 2};
        placed = host_allocator_init(&attempt.allocator, placement->hosts, placement->host_count, tried % 2, err) &&
                 place_groups(&attempt, err);
        ok = placed && assign_all(&attempt, err);
        for (size_t i = 0; i < attempt.claims.size / sizeof(struct claim *); i++)
            manager_free_claim(((struct claim **)attempt.claims.data)[i]);
        buffer_free(&attempt.claims);
        host_allocator_free(&attempt.allocator);
    }
    return ok;
}
