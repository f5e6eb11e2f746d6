#include "launcher/placement/placement.h"

#include "base/text.h"

#include <limits.h>
#include <sys/param.h>

#define MOST_HOSTS_SHOWN 4

/* Where to look for the cores of a site that has a GPU. */
static bool beside_gpu(const struct stock *stock, const struct site *site, struct locality *out)
{
    for (int i = 0; i < stock->gpus.count; i++) {
        if (portion_has(&site->gpus, i)) {
            const int16_t *path = stock->gpus.each[i].locality.path;
            *out = (struct locality){{path[LEVEL_SOCKET], path[LEVEL_NUMA], -1, -1}};
            return true;
        }
    }
    return false;
}

static void give_back(struct stock *stocks, const struct bundle *bundles, const struct site *sites, int count)
{
    for (int i = 0; i < count; i++) {
        struct stock *stock = &stocks[sites[i].host];
        (void)bundle_add(&stock->amounts, &bundles[i], 1);
        units_give_back(&stock->cpus, &sites[i].cpus);
        units_give_back(&stock->gpus, &sites[i].gpus);
    }
}

/* A free GPU of the socket that has most cores left for it, or else most GPUs. NULL if there is none. */
static const struct locality *find_roomy_gpu(const struct stock *stock)
{
    const struct locality *best = NULL;
    int most = -1;
    for (const struct unit *gpu = stock->gpus.each; gpu < stock->gpus.each + stock->gpus.count; gpu++) {
        int room = gpu->free < AMOUNT_ONE ? -1
                                          : MAX_GPUS * units_free_near(&stock->cpus, &gpu->locality, 1) +
                                                units_free_near(&stock->gpus, &gpu->locality, 1);
        if (room > most) {
            best = &gpu->locality;
            most = room;
        }
    }
    return best;
}

/* All of them, or none. */
static bool take(struct stock *stocks, int host, const struct bundle *bundles, struct site *sites, int count)
{
    struct stock *stock = &stocks[host];
    struct bundle total;
    if (!request_total(&(struct resource_request){bundles, count}, &total) ||
        bundle_holds(&stock->amounts, &total) == 0)
        return false;
    struct locality for_gpus =
        units_choose(&stock->gpus, total.gpu, total.gpu >= AMOUNT_ONE ? find_roomy_gpu(stock) : NULL);
    struct locality for_cpus = units_choose(&stock->cpus, total.cpu, NULL);
    for (int i = 0; i < count; i++) {
        struct site *site = &sites[i];
        *site = (struct site){.host = host};
        (void)bundle_add(&stock->amounts, &bundles[i], -1);
        bool ok = units_take(&stock->gpus, bundles[i].gpu, &for_gpus, &site->gpus);
        struct locality place = for_cpus;
        if (!beside_gpu(stock, site, &place) &&
            units_free_near(&stock->cpus, &place, LEVEL_OUTER) * AMOUNT_ONE < bundles[i].cpu)
            place = units_choose(&stock->cpus, bundles[i].cpu, &for_cpus);
        if (!ok || !units_take(&stock->cpus, bundles[i].cpu, &place, &site->cpus)) {
            give_back(stocks, bundles, sites, i + 1);
            return false;
        }
    }
    return true;
}

/* How many of the bundles, from the first on, the host could take. It only has to beat `least`. */
static int capacity(struct stock *stocks, int host, const struct bundle *bundles, struct site *scratch, int count,
                    int least)
{
    struct bundle total = {0};
    int covered = 0;
    while (covered < count && bundle_add(&total, &bundles[covered], 1) &&
           bundle_holds(&stocks[host].amounts, &total) > 0)
        covered++;
    for (; covered > least; covered--) { /* parts of cores and GPUs may be scattered */
        if (take(stocks, host, bundles, scratch, covered)) {
            give_back(stocks, bundles, scratch, covered);
            return covered;
        }
    }
    return 0;
}

/* The fullest host that takes all that are left, or else the one that takes most. Returns how many it took. */
static int pack_some(struct stock *stocks, int hosts, const struct bundle *bundles, struct site *sites, int count)
{
    int best = 0, most = 0, least_room = INT_MAX;
    for (int host = 0; host < hosts; host++) {
        int room = bundle_holds(&stocks[host].amounts, bundles);
        if (room == 0 || (most == count && room >= least_room))
            continue;
        int taken = capacity(stocks, host, bundles, sites, count, MIN(most, count - 1));
        if (taken > 0) {
            best = host;
            most = taken;
            least_room = room;
        }
    }
    return most > 0 && take(stocks, best, bundles, sites, most) ? most : 0;
}

/* The emptiest of the hosts that have fewest of this request. */
static int spread_one(struct stock *stocks, int hosts, const struct bundle *bundle, struct site *site, bool strictly)
{
    int best = -1, fewest = strictly ? 0 : INT_MAX, most_room = 0;
    for (int host = 0; host < hosts; host++) {
        int used = stocks[host].used_by_request, room = bundle_holds(&stocks[host].amounts, bundle);
        if (room > 0 && (used < fewest || (used == fewest && room > most_room)) &&
            capacity(stocks, host, bundle, site, 1, 0)) {
            best = host;
            fewest = used;
            most_room = room;
        }
    }
    if (best < 0 || !take(stocks, best, bundle, site, 1))
        return 0;
    stocks[best].used_by_request++;
    return 1;
}

static bool place(struct stock *stocks, int hosts, const struct resource_request *request, struct site *sites)
{
    bool packs = request->strategy == STRATEGY_PACK || request->strategy == STRATEGY_STRICT_PACK;
    for (int host = 0; host < hosts; host++)
        stocks[host].used_by_request = 0;
    for (int placed = 0; placed < request->count;) {
        const struct bundle *next = request->bundles + placed;
        int more = packs ? pack_some(stocks, hosts, next, sites + placed, request->count - placed)
                         : spread_one(stocks, hosts, next, sites + placed, request->strategy == STRATEGY_STRICT_SPREAD);
        placed += more;
        if (more == 0 || (request->strategy == STRATEGY_STRICT_PACK && placed < request->count)) {
            give_back(stocks, request->bundles, sites, placed);
            return false;
        }
    }
    return true;
}

static void explain(const struct placement *placement, const struct stock *stocks,
                    const struct resource_request *request, struct error *err)
{
    char there[700] = "";
    const struct bundle *asked = request->bundles;
    for (int host = 0; host < MIN(placement->host_count, MOST_HOSTS_SHOWN); host++) {
        text_append(there, sizeof there, "; %s has %s", placement->hosts[host].name,
                    bundle_text(&placement->idle[host].amounts, asked).text);
        if (bundle_holds(&stocks[host].amounts, asked) < bundle_holds(&placement->idle[host].amounts, asked))
            text_append(there, sizeof there, " (left: %s)", bundle_text(&stocks[host].amounts, asked).text);
    }
    if (placement->host_count > MOST_HOSTS_SHOWN)
        text_append(there, sizeof there, "; and there are %d more hosts", placement->host_count - MOST_HOSTS_SHOWN);
    error_set(err, ERROR_USER, "it asks for %d x (%s), with the strategy %s%s", request->count,
              bundle_text(asked, NULL).text, strategy_names[request->strategy], there);
}

void placement_explain(const struct placement *placement, const struct resource_request *request, struct error *err)
{
    explain(placement, placement->now, request, err);
}

static bool could_fit(struct manager *manager, const struct resource_request *request, void *grant, struct error *err)
{
    struct placement *placement = (struct placement *)manager;
    bool fits = place(placement->idle, placement->host_count, request, grant);
    if (fits)
        give_back(placement->idle, request->bundles, grant, request->count);
    else
        explain(placement, placement->idle, request, err);
    return fits;
}

static bool reserve(struct manager *manager, const struct resource_request *request, void *grant)
{
    struct placement *placement = (struct placement *)manager;
    return place(placement->now, placement->host_count, request, grant);
}

static void release(struct manager *manager, const struct resource_request *request, const void *grant)
{
    give_back(((struct placement *)manager)->now, request->bundles, grant, request->count);
}

static bool starts_cpu(const struct placement *placement, const struct host *host, int processor)
{
    return processor == 0 || placement->counts_siblings ||
           locality_closeness(&host->processors[processor - 1].locality, &host->processors[processor].locality) <
               LEVEL_COUNT;
}

static bool fill_stock(struct placement *placement, const struct host *host, struct stock *stock, struct error *err)
{
    stock->cpus.each = arena_new(&placement->arena, (size_t)host->processor_count, sizeof(struct unit), err);
    stock->gpus.each = arena_new(&placement->arena, (size_t)host->gpu_count, sizeof(struct unit), err);
    if (!stock->cpus.each || !stock->gpus.each)
        return false;
    stock->amounts = host->custom;
    stock->amounts.memory = host->memory;
    for (int i = 0; i < host->processor_count; i++)
        if (starts_cpu(placement, host, i))
            stock->cpus.each[stock->cpus.count++] = (struct unit){host->processors[i].locality, AMOUNT_ONE};
    stock->amounts.cpu = stock->cpus.count * AMOUNT_ONE;
    for (int i = 0; i < host->gpu_count; i++) {
        stock->gpus.each[stock->gpus.count++] =
            (struct unit){host->gpus[i].locality, host->hidden_gpus >> i & 1 ? 0 : AMOUNT_ONE};
        stock->amounts.gpu += stock->gpus.each[i].free;
    }
    return bundle_set(&stock->amounts, RANKS_RESOURCE, host->ranks * AMOUNT_ONE, err);
}

bool placement_init(struct placement *placement, const struct host *hosts, int count, bool counts_siblings,
                    struct error *err)
{
    static const struct manager_kind kind = {sizeof(struct site), could_fit, reserve, release};
    *placement = (struct placement){.hosts = hosts, .host_count = count, .counts_siblings = counts_siblings};
    manager_init(&placement->manager, &kind);
    placement->now = arena_new(&placement->arena, (size_t)count, sizeof(struct stock), err);
    placement->idle = arena_new(&placement->arena, (size_t)count, sizeof(struct stock), err);
    bool ok = placement->now && placement->idle;
    for (int i = 0; ok && i < count; i++)
        ok = fill_stock(placement, &hosts[i], &placement->now[i], err) &&
             fill_stock(placement, &hosts[i], &placement->idle[i], err);
    return ok;
}

void placement_free(struct placement *placement)
{
    arena_free(&placement->arena);
}

void placement_processors(const struct placement *placement, const struct site *site, struct mask *out)
{
    const struct host *host = &placement->hosts[site->host];
    *out = (struct mask){0};
    for (int i = 0, cpu = -1; i < host->processor_count; i++) {
        cpu += starts_cpu(placement, host, i);
        if (portion_has(&site->cpus, cpu))
            mask_add(out, host->processors[i].os_index);
    }
}

/* One core each, in turn, of those nearest to the GPU. Free ones are preferred. */
static void share_cores(const struct stock *stock, struct site *site, int turn)
{
    struct locality place = {{-1}};
    int closeness = beside_gpu(stock, site, &place) ? LEVEL_OUTER : 0;
    while (closeness > 0 && units_free_near(&stock->cpus, &place, closeness) == 0)
        closeness--;
    int candidates = units_free_near(&stock->cpus, &place, closeness);
    int skipped = turn % MAX(candidates ? candidates : stock->cpus.count, 1);
    for (int i = 0; i < stock->cpus.count; i++) {
        const struct unit *unit = &stock->cpus.each[i];
        if ((!candidates || (unit->free == AMOUNT_ONE && locality_closeness(&unit->locality, &place) >= closeness)) &&
            skipped-- == 0)
            mask_add(&site->cpus.whole, i);
    }
}

/* A site with a GPU divides that socket's cores with the others there, as long as that leaves enough for the rest. */
static int fair_share(const struct stock *stock, struct site *const *sites, int count, struct locality *place)
{
    int free = units_free_near(&stock->cpus, place, 0), neighbours = 0;
    if (!beside_gpu(stock, sites[0], place)) {
        const struct unit *first = stock->cpus.each;
        while (first->free != AMOUNT_ONE)
            first++;
        *place = first->locality;
        return free / count;
    }
    struct locality other;
    for (int i = 0; i < count; i++)
        neighbours += beside_gpu(stock, sites[i], &other) && locality_closeness(place, &other) > 0;
    return MAX(MIN(units_free_near(&stock->cpus, place, 1) / MAX(neighbours, 1), free / count), 1);
}

bool placement_deal_rest(struct placement *placement, struct site *const *sites, int count)
{
    struct stock *stock = &placement->now[count > 0 ? sites[0]->host : 0];
    struct locality place = {0};
    bool enough = units_free_near(&stock->cpus, &place, 0) >= count;
    for (int i = 0; i < count; i++) {
        if (!enough) {
            share_cores(stock, sites[i], i);
            continue;
        }
        int cores = fair_share(stock, sites + i, count - i, &place);
        (void)units_take(&stock->cpus, cores * AMOUNT_ONE, &place, &sites[i]->cpus);
    }
    return enough;
}
