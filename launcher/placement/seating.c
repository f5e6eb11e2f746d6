#include "launcher/placement/seating.h"

#include "base/text.h"
#include "launcher/placement/placement.h"
#include "launcher/placement/sizing.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* One try at placing everything. */
struct attempt {
    struct seating *seating;
    const struct options *options;
    bool gives_gpus; /* one each, to workers without a bundle */
    struct placement placement;
    struct buffer claims;
    struct site *sites[MAX_GROUPS]; /* [replicas][ranks_per_replica] */
};

bool seating_init(struct seating *seating, int hosts, int ranks, struct error *err)
{
    *seating = (struct seating){.host_count = hosts, .rank_count = ranks};
    seating->hosts = arena_new(&seating->arena, (size_t)hosts, sizeof *seating->hosts, err);
    seating->seats = arena_new(&seating->arena, (size_t)ranks, sizeof *seating->seats, err);
    return seating->hosts && seating->seats;
}

void seating_free(struct seating *seating)
{
    arena_free(&seating->arena);
}

static bool overrule(struct bundle *bundle, const struct bundle *with, struct error *err)
{
    for (int i = 0; i < with->custom_count; i++)
        if (!bundle_set(bundle, with->custom[i].name, with->custom[i].amount, err))
            return false;
    return true;
}

static bool complete_hosts(struct seating *seating, const struct options *options, struct error *err)
{
    bool ok = true;
    for (struct host *host = seating->hosts; ok && host < seating->hosts + seating->host_count; host++) {
        host->hidden_gpus = UINT64_MAX;
        host->memory = options->host_memory ? (int64_t)options->host_memory : host->memory;
        ok = overrule(&host->custom, &options->resources, err);
    }
    for (int i = 0; ok && i < options->host_rule_count; i++) {
        struct hostlist named = {0};
        ok = hostlist_parse(&named, options->host_rules[i].hosts, err);
        for (struct host *host = seating->hosts; ok && host < seating->hosts + seating->host_count; host++)
            ok = !hostlist_find(&named, host->name) || overrule(&host->custom, &options->host_rules[i].resources, err);
        hostlist_free(&named);
    }
    for (int rank = 0; rank < seating->rank_count; rank++) {
        struct seat *seat = &seating->seats[rank];
        struct host *host = &seating->hosts[seat->host];
        seat->group = seat->replica = seat->member = -1;
        if (rank > 0 || seating->rank_count == 1) {
            seat->turn = host->ranks++;
            host->hidden_gpus &= ~seat->visible_gpus;
        }
    }
    const struct host *first = &seating->hosts[seating->seats[0].host];
    for (int i = 0; i < first->processor_count; i++) /* the head reserves nothing, and may run anywhere */
        mask_add(&seating->seats[0].cpus, first->processors[i].os_index);
    return ok;
}

static bool count_replicas(struct seating *seating, const struct options *options, struct error *err)
{
    int replicas[MAX_GROUPS], ceilings[MAX_GROUPS] = {0}, workers = 0;
    bool dictated = strchr(options->sizes, '/');
    char *next = (char *)options->sizes;
    for (int i = 0; dictated && i < options->group_count; i++) {
        replicas[i] = (int)strtol(next + (*next == ','), &next, 10);
        ceilings[i] = (int)strtol(next + (*next == '/'), &next, 10);
        workers += replicas[i] > 0 ? replicas[i] * options->groups[i].ranks_per_replica : seating->rank_count;
    }
    if (dictated && workers != MAX(seating->rank_count - 1, 1))
        return fail(err, ERROR_USER, "the groups have changed since tinkerd launch read them: start it again");
    if (!dictated && !sizing_replicas(options, seating->rank_count, replicas, err))
        return false;
    for (int i = 0, first = 0; i < options->group_count; first += replicas[i++])
        seating->groups[i] = (struct seated_group){
            {replicas[i], options->groups[i].ranks_per_replica}, first, MAX(ceilings[i], replicas[i])};
    return true;
}

static bool place_group(struct attempt *attempt, int index, struct error *err)
{
    const struct group_settings *group = &attempt->options->groups[index];
    const struct layout *layout = &attempt->seating->groups[index].layout;
    struct arena *arena = &attempt->placement.arena;
    size_t size = (size_t)layout->ranks_per_replica;
    struct bundle bundle = group->bundle, *bundles = arena_new(arena, size, sizeof bundle, err);
    struct site *sites = attempt->sites[index] = arena_new(arena, (size_t)layout_workers(layout), sizeof *sites, err);
    if (!bundles || !sites || !bundle_set(&bundle, RANKS_RESOURCE, AMOUNT_ONE, err))
        return false;
    if (attempt->gives_gpus && !group->has_bundle && !text_equal(group->device, "cpu"))
        bundle.gpu = AMOUNT_ONE;
    for (size_t i = 0; i < size; i++)
        bundles[i] = bundle;

    struct resource_request request = {bundles, (int)size, group->strategy};
    for (int replica = 0; replica < layout->replicas; replica++) {
        struct claim *claim = manager_request(&attempt->placement.manager, &request, err);
        const struct site *grant = claim ? manager_acquire(claim) : NULL;
        if (claim && !grant) {
            placement_explain(&attempt->placement, &request, err);
            manager_cancel(claim);
        }
        if (!grant)
            return fail_within(err, "replica %d of group %s does not fit", replica, group->name);
        memcpy(sites + (size_t)replica * size, grant, size * sizeof *sites);
        if (!buffer_append(&attempt->claims, &claim, sizeof(struct claim *), err)) {
            manager_free(claim);
            return false;
        }
    }
    return true;
}

/* The choosier a group, the earlier it is placed. */
static int64_t choosiness(const struct group_settings *group)
{
    bool strict = group->strategy == STRATEGY_STRICT_PACK || group->strategy == STRATEGY_STRICT_SPREAD;
    int64_t kinds = 8 * (group->bundle.custom_count > 0) + 4 * (group->bundle.gpu > 0) + 2 * strict +
                    !bundle_is_empty(&group->bundle);
    return kinds << 32 | group->ranks_per_replica;
}

static bool place_groups(struct attempt *attempt, struct error *err)
{
    const struct options *options = attempt->options;
    for (int placed = 0; placed < options->group_count; placed++) {
        int next = -1;
        for (int i = 0; i < options->group_count; i++)
            if (!attempt->sites[i] &&
                (next < 0 || choosiness(&options->groups[i]) > choosiness(&options->groups[next])))
                next = i;
        if (next < 0 || !place_group(attempt, next, err))
            return false;
    }
    return true;
}

/* The host's first free rank that sees the GPUs. Of those, one that sees fewest others. */
static struct seat *find_rank(struct seating *seating, int host, uint64_t gpus)
{
    struct seat *best = NULL;
    for (struct seat *seat = seating->seats + (seating->rank_count > 1); seat < seating->seats + seating->rank_count;
         seat++)
        if (seat->host == host && seat->group < 0 && (seat->visible_gpus & gpus) == gpus &&
            (!best || (gpus && __builtin_popcountll(seat->visible_gpus) < __builtin_popcountll(best->visible_gpus))))
            best = seat;
    return best;
}

static bool assign_ranks(struct attempt *attempt, int group, bool with_gpus, struct error *err)
{
    struct seating *seating = attempt->seating;
    struct layout *layout = &seating->groups[group].layout;
    if (!layout->ranks &&
        !(layout->ranks = arena_new(&seating->arena, (size_t)layout_workers(layout), sizeof(int), err)))
        return false;
    for (int i = 0; i < layout_workers(layout); i++) {
        const struct site *site = &attempt->sites[group][i];
        uint64_t gpus = site->gpus.whole.words[0] | (uint64_t)(site->gpus.fraction > 0) << site->gpus.partial;
        if ((gpus != 0) != with_gpus)
            continue;
        struct seat *seat = find_rank(seating, site->host, gpus);
        if (!seat)
            return fail(err, ERROR_USER,
                        "no rank on %s sees the GPUs that it would need: let every task see all of the job's",
                        seating->hosts[site->host].name);
        seat->group = group;
        seat->replica = i / layout->ranks_per_replica;
        seat->member = i % layout->ranks_per_replica;
        seat->gpus = gpus;
        if (gpus)
            text_copy(seat->gpu_address, sizeof seat->gpu_address,
                      seating->hosts[site->host].gpus[__builtin_ctzll(gpus)].address);
        ((int *)layout->ranks)[i] = (int)(seat - seating->seats);
    }
    return true;
}

static struct site *site_of(const struct attempt *attempt, const struct seat *seat)
{
    return &attempt->sites[seat->group][seat->replica * attempt->seating->groups[seat->group].layout.ranks_per_replica +
                                        seat->member];
}

static bool assign_cores(struct attempt *attempt, int host, struct error *err)
{
    struct seating *seating = attempt->seating;
    struct seat *first = seating->seats + (seating->rank_count > 1), *end = seating->seats + seating->rank_count;
    struct site **coreless =
        arena_new(&attempt->placement.arena, (size_t)seating->hosts[host].ranks, sizeof(struct site *), err);
    int count = 0;
    if (!coreless)
        return false;
    for (struct seat *seat = first; seat < end; seat++)
        if (seat->host == host && attempt->options->groups[seat->group].bundle.cpu == 0)
            coreless[count++] = site_of(attempt, seat);
    bool enough = placement_deal_rest(&attempt->placement, coreless, count);
    for (struct seat *seat = first; seat < end; seat++) {
        if (seat->host != host)
            continue;
        const struct group_settings *group = &attempt->options->groups[seat->group];
        placement_processors(&attempt->placement, site_of(attempt, seat), &seat->cpus);
        seat->shares_cores = !enough && group->bundle.cpu == 0;
        for (int cpu = 0; !group->threads && cpu < attempt->placement.now[host].cpus.count; cpu++)
            seat->threads += portion_has(&site_of(attempt, seat)->cpus, cpu);
        seat->threads = group->threads ? group->threads : MAX(seat->threads, 1);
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

/* A replica offers its bundles, and its ranks' share of what their hosts have and no bundle mentions. A group offers
 * what its poorest replica does. */
static void work_out_offer(struct seating *seating, const struct options *options, int group)
{
    const struct layout *layout = &seating->groups[group].layout;
    struct bundle *offer = &seating->groups[group].offer;
    for (int replica = 0; replica < layout->replicas; replica++) {
        struct bundle total = {0};
        (void)bundle_add(&total, &options->groups[group].bundle, layout->ranks_per_replica);
        for (int i = 0; i < layout->ranks_per_replica; i++) {
            const struct host *host =
                &seating->hosts[seating->seats[layout->ranks[replica * layout->ranks_per_replica + i]].host];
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

static bool finish(struct attempt *attempt, struct error *err)
{
    int groups = attempt->options->group_count;
    bool ok = true;
    for (int i = 0; ok && i < 2 * groups; i++)
        ok = assign_ranks(attempt, i % groups, i < groups, err);
    for (int host = 0; ok && host < attempt->seating->host_count; host++)
        ok = assign_cores(attempt, host, err);
    for (int i = 0; ok && i < groups; i++)
        work_out_offer(attempt->seating, attempt->options, i);
    return ok;
}

/* GPUs before none, and whole cores before SMT siblings. */
bool seating_place(struct seating *seating, const struct options *options, struct error *err)
{
    if (!complete_hosts(seating, options, err) || !count_replicas(seating, options, err))
        return false;
    bool placed = false, ok = false;
    for (int tried = 0; !placed && tried < 4; tried++) {
        struct attempt attempt = {seating, options, .gives_gpus = tried < 2};
        placed = placement_init(&attempt.placement, seating->hosts, seating->host_count, tried % 2, err) &&
                 place_groups(&attempt, err);
        ok = placed && finish(&attempt, err);
        for (size_t i = 0; i < attempt.claims.size / sizeof(struct claim *); i++)
            manager_free(((struct claim **)attempt.claims.data)[i]);
        buffer_free(&attempt.claims);
        placement_free(&attempt.placement);
    }
    return ok;
}
