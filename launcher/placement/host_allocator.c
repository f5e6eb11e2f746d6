#include "launcher/placement/host_allocator.h"

#include "base/text.h"

#include <limits.h>
#include <sys/param.h>

#define MAX_HOSTS_SHOWN 4

/* Gives the socket and NUMA node of the slot's first GPU, where its cores should be. Returns false if it has no GPU. */
static bool gpu_locality(const struct host_state *state, const struct slot *slot, struct locality *out)
{
    for (int i = 0; i < state->gpus.count; i++) {
        if (unit_share_has(&slot->gpus, i)) {
            const int16_t *path = state->gpus.items[i].locality.path;
            *out = (struct locality){{path[LEVEL_SOCKET], path[LEVEL_NUMA], -1, -1}};
            return true;
        }
    }
    return false;
}

static void release_slots(struct host_state *states, const struct bundle *bundles, const struct slot *slots, int count)
{
    for (int i = 0; i < count; i++) {
        struct host_state *state = &states[slots[i].host];
        (void)bundle_add(&state->amounts, &bundles[i], 1);
        hardware_units_release(&state->cpus, &slots[i].cpus);
        hardware_units_release(&state->gpus, &slots[i].gpus);
    }
}

/* Returns the locality of a free GPU on the socket that has the most free cores, with ties going to the socket that
 * has the most free GPUs. Returns NULL if no GPU is free. */
static const struct locality *find_gpu_with_most_free_cores(const struct host_state *state)
{
    const struct locality *best = NULL;
    int best_score = -1;
    for (const struct hardware_unit *gpu = state->gpus.items; gpu < state->gpus.items + state->gpus.count; gpu++) {
        int score = gpu->free < AMOUNT_ONE ? -1
                                           : MAX_GPUS * hardware_units_count_free(&state->cpus, &gpu->locality, 1) +
                                                 hardware_units_count_free(&state->gpus, &gpu->locality, 1);
        if (score > best_score) {
            best = &gpu->locality;
            best_score = score;
        }
    }
    return best;
}

/* Allocates all of the bundles on one host, or none of them. */
static bool allocate_on_host(struct host_state *states, int host, const struct bundle *bundles, struct slot *slots,
                             int count)
{
    struct host_state *state = &states[host];
    struct bundle total;
    if (!resource_request_total(&(struct resource_request){bundles, count}, &total) ||
        bundle_fit_count(&state->amounts, &total) == 0)
        return false;
    struct locality for_gpus = hardware_units_choose(
        &state->gpus, total.gpu, total.gpu >= AMOUNT_ONE ? find_gpu_with_most_free_cores(state) : NULL);
    struct locality for_cpus = hardware_units_choose(&state->cpus, total.cpu, NULL);
    for (int i = 0; i < count; i++) {
        struct slot *slot = &slots[i];
        *slot = (struct slot){.host = host};
        (void)bundle_add(&state->amounts, &bundles[i], -1);
        bool ok = hardware_units_take(&state->gpus, bundles[i].gpu, &for_gpus, &slot->gpus);
        struct locality target = for_cpus;
        if (!gpu_locality(state, slot, &target) &&
            hardware_units_count_free(&state->cpus, &target, LEVEL_OUTER) * AMOUNT_ONE < bundles[i].cpu)
            target = hardware_units_choose(&state->cpus, bundles[i].cpu, &for_cpus);
        if (!ok || !hardware_units_take(&state->cpus, bundles[i].cpu, &target, &slot->cpus)) {
            release_slots(states, bundles, slots, i + 1);
            return false;
        }
    }
    return true;
}

/* Returns how many of the leading bundles fit on the host in runs of `together`, or 0 if that is no more than
 * `count_to_beat`. Nothing stays allocated, but `trial_slots` is overwritten. */
static int count_fitting(struct host_state *states, int host, const struct bundle *bundles, struct slot *trial_slots,
                         int count, int together, int count_to_beat)
{
    struct bundle total = {0};
    int covered = 0;
    while (covered < count && bundle_add(&total, &bundles[covered], 1) &&
           bundle_fit_count(&states[host].amounts, &total) > 0)
        covered++;
    /* The totals may suffice while cores and GPUs are too fragmented. */
    for (covered -= covered % together; covered > count_to_beat; covered -= together) {
        if (allocate_on_host(states, host, bundles, trial_slots, covered)) {
            release_slots(states, bundles, trial_slots, covered);
            return covered;
        }
    }
    return 0;
}

/* Allocates the bundles on the fullest host that fits them all, or else as many runs of `together` as possible on one
 * host. Returns how many bundles were allocated. */
static int pack_on_one_host(struct host_state *states, int hosts, const struct bundle *bundles, struct slot *slots,
                            int count, int together)
{
    int best = 0, best_count = 0, min_capacity = INT_MAX;
    for (int host = 0; host < hosts; host++) {
        int spare_capacity = bundle_fit_count(&states[host].amounts, bundles);
        if (spare_capacity == 0 || (best_count == count && spare_capacity >= min_capacity))
            continue;
        int taken = count_fitting(states, host, bundles, slots, count, together, MIN(best_count, count - 1));
        if (taken > 0) {
            best = host;
            best_count = taken;
            min_capacity = spare_capacity;
        }
    }
    return best_count > 0 && allocate_on_host(states, best, bundles, slots, best_count) ? best_count : 0;
}

/* Allocates the bundles on the host that has the fewest bundles of this request, with ties going to the emptiest
 * host. With `strictly`, the host must have none. Returns how many were allocated: all or 0. */
static int spread_to_one_host(struct host_state *states, int hosts, const struct bundle *bundles, struct slot *slots,
                              int count, bool strictly)
{
    int best = -1, min_used = strictly ? 0 : INT_MAX, max_capacity = 0;
    for (int host = 0; host < hosts; host++) {
        int used = states[host].used_by_request, spare_capacity = bundle_fit_count(&states[host].amounts, bundles);
        if (spare_capacity > 0 && (used < min_used || (used == min_used && spare_capacity > max_capacity)) &&
            count_fitting(states, host, bundles, slots, count, count, 0)) {
            best = host;
            min_used = used;
            max_capacity = spare_capacity;
        }
    }
    if (best < 0 || !allocate_on_host(states, best, bundles, slots, count))
        return 0;
    states[best].used_by_request += count;
    return count;
}

static bool place_request(struct host_state *states, int hosts, const struct resource_request *request,
                          struct slot *slots)
{
    bool packs = request->strategy == STRATEGY_PACK || request->strategy == STRATEGY_STRICT_PACK;
    bool apart = request->strategy == STRATEGY_STRICT_SPREAD;
    int together = apart ? 1 : MAX(request->together, 1);
    for (int host = 0; host < hosts; host++)
        states[host].used_by_request = 0;
    for (int placed = 0; placed < request->count;) {
        const struct bundle *next = request->bundles + placed;
        int left = request->count - placed;
        int more = packs ? pack_on_one_host(states, hosts, next, slots + placed, left, together)
                         : spread_to_one_host(states, hosts, next, slots + placed, MIN(together, left), apart);
        placed += more;
        if (more == 0 && together > 1) {
            together = 1;
            continue;
        }
        if (more == 0 || (request->strategy == STRATEGY_STRICT_PACK && placed < request->count)) {
            release_slots(states, request->bundles, slots, placed);
            return false;
        }
    }
    return true;
}

static void explain(const struct host_allocator *allocator, const struct host_state *states,
                    const struct resource_request *request, struct error *err)
{
    char available[700] = "";
    const struct bundle *requested = request->bundles;
    for (int host = 0; host < MIN(allocator->host_count, MAX_HOSTS_SHOWN); host++) {
        text_append(available, sizeof available, "; %s has %s", allocator->hosts[host].name,
                    bundle_text(&allocator->initial[host].amounts, requested).text);
        if (bundle_fit_count(&states[host].amounts, requested) <
            bundle_fit_count(&allocator->initial[host].amounts, requested))
            text_append(available, sizeof available, " (left: %s)", bundle_text(&states[host].amounts, requested).text);
    }
    if (allocator->host_count > MAX_HOSTS_SHOWN)
        text_append(available, sizeof available, "; and there are %d more hosts",
                    allocator->host_count - MAX_HOSTS_SHOWN);
    error_set(err, ERROR_USER, "it asks for %d x (%s), with the strategy %s%s", request->count,
              bundle_text(requested, NULL).text, strategy_names[request->strategy], available);
}

void host_allocator_explain(const struct host_allocator *allocator, const struct resource_request *request,
                            struct error *err)
{
    explain(allocator, allocator->current, request, err);
}

static bool could_fit(struct manager *manager, const struct resource_request *request, void *grant, struct error *err)
{
    struct host_allocator *allocator = (struct host_allocator *)manager;
    bool fits = place_request(allocator->initial, allocator->host_count, request, grant);
    if (fits)
        release_slots(allocator->initial, request->bundles, grant, request->count);
    else
        explain(allocator, allocator->initial, request, err);
    return fits;
}

static bool reserve(struct manager *manager, const struct resource_request *request, void *grant)
{
    struct host_allocator *allocator = (struct host_allocator *)manager;
    return place_request(allocator->current, allocator->host_count, request, grant);
}

static void release(struct manager *manager, const struct resource_request *request, const void *grant)
{
    release_slots(((struct host_allocator *)manager)->current, request->bundles, grant, request->count);
}

/* Returns whether the processor begins a new cpu, rather than being an SMT sibling that counts with the previous
 * one. */
static bool starts_new_cpu(const struct host_allocator *allocator, const struct host *host, int processor)
{
    return processor == 0 || allocator->counts_smt_threads ||
           locality_closeness(&host->processors[processor - 1].locality, &host->processors[processor].locality) <
               LEVEL_COUNT;
}

static bool init_host_state(struct host_allocator *allocator, const struct host *host, struct host_state *state,
                            struct error *err)
{
    state->cpus.items = arena_new(&allocator->arena, (size_t)host->processor_count, sizeof(struct hardware_unit), err);
    state->gpus.items = arena_new(&allocator->arena, (size_t)host->gpu_count, sizeof(struct hardware_unit), err);
    if (!state->cpus.items || !state->gpus.items)
        return false;
    state->amounts = host->custom;
    state->amounts.memory = host->memory;
    for (int i = 0; i < host->processor_count; i++)
        if (starts_new_cpu(allocator, host, i))
            state->cpus.items[state->cpus.count++] = (struct hardware_unit){host->processors[i].locality, AMOUNT_ONE};
    state->amounts.cpu = state->cpus.count * AMOUNT_ONE;
    for (int i = 0; i < host->gpu_count; i++) {
        state->gpus.items[state->gpus.count++] =
            (struct hardware_unit){host->gpus[i].locality, host->hidden_gpus >> i & 1 ? 0 : AMOUNT_ONE};
        state->amounts.gpu += state->gpus.items[i].free;
    }
    return bundle_set(&state->amounts, RANKS_RESOURCE, host->ranks * AMOUNT_ONE, err);
}

bool host_allocator_init(struct host_allocator *allocator, const struct host *hosts, int count, bool counts_smt_threads,
                         struct error *err)
{
    static const struct manager_ops ops = {sizeof(struct slot), could_fit, reserve, release};
    *allocator = (struct host_allocator){.hosts = hosts, .host_count = count, .counts_smt_threads = counts_smt_threads};
    manager_init(&allocator->manager, &ops);
    allocator->current = arena_new(&allocator->arena, (size_t)count, sizeof(struct host_state), err);
    allocator->initial = arena_new(&allocator->arena, (size_t)count, sizeof(struct host_state), err);
    bool ok = allocator->current && allocator->initial;
    for (int i = 0; ok && i < count; i++)
        ok = init_host_state(allocator, &hosts[i], &allocator->current[i], err) &&
             init_host_state(allocator, &hosts[i], &allocator->initial[i], err);
    return ok;
}

void host_allocator_free(struct host_allocator *allocator)
{
    arena_free(&allocator->arena);
}

void host_allocator_slot_processors(const struct host_allocator *allocator, const struct slot *slot,
                                    struct bitmask *out)
{
    const struct host *host = &allocator->hosts[slot->host];
    *out = (struct bitmask){0};
    for (int i = 0, cpu = -1; i < host->processor_count; i++) {
        cpu += starts_new_cpu(allocator, host, i);
        if (unit_share_has(&slot->cpus, cpu))
            bitmask_add(out, host->processors[i].os_index);
    }
}

/* Gives a slot one core that other slots may have too, chosen round-robin by `index` among the free cores nearest to
 * the slot's GPU. If no core is free, chooses among all cores. */
static void share_cores(const struct host_state *state, struct slot *slot, int index)
{
    struct locality target = {{-1}};
    int closeness = gpu_locality(state, slot, &target) ? LEVEL_OUTER : 0;
    while (closeness > 0 && hardware_units_count_free(&state->cpus, &target, closeness) == 0)
        closeness--;
    int candidates = hardware_units_count_free(&state->cpus, &target, closeness);
    int skipped = index % MAX(candidates ? candidates : state->cpus.count, 1);
    for (int i = 0; i < state->cpus.count; i++) {
        const struct hardware_unit *unit = &state->cpus.items[i];
        if ((!candidates || (unit->free == AMOUNT_ONE && locality_closeness(&unit->locality, &target) >= closeness)) &&
            skipped-- == 0)
            bitmask_add(&slot->cpus.whole, i);
    }
}

/* Returns how many cores slots[0] should get, and sets `target` to where. A slot with a GPU divides the cores of the
 * GPU's socket with the other slots there, but takes no more than an equal share of the host's free cores, so that
 * enough remain for the later slots. */
static int fair_share(const struct host_state *state, struct slot *const *slots, int count, struct locality *target)
{
    int free = hardware_units_count_free(&state->cpus, target, 0), neighbours = 0;
    if (!gpu_locality(state, slots[0], target)) {
        const struct hardware_unit *first = state->cpus.items;
        while (first->free != AMOUNT_ONE)
            first++;
        *target = first->locality;
        return free / count;
    }
    struct locality other;
    for (int i = 0; i < count; i++)
        neighbours += gpu_locality(state, slots[i], &other) && locality_closeness(target, &other) > 0;
    return MAX(MIN(hardware_units_count_free(&state->cpus, target, 1) / MAX(neighbours, 1), free / count), 1);
}

bool host_allocator_divide_free_cores(struct host_allocator *allocator, struct slot *const *slots, int count)
{
    struct host_state *state = &allocator->current[count > 0 ? slots[0]->host : 0];
    struct locality target = {0};
    bool enough = hardware_units_count_free(&state->cpus, &target, 0) >= count;
    for (int i = 0; i < count; i++) {
        if (!enough) {
            share_cores(state, slots[i], i);
            continue;
        }
        int cores = fair_share(state, slots + i, count - i, &target);
        (void)hardware_units_take(&state->cpus, cores * AMOUNT_ONE, &target, &slots[i]->cpus);
    }
    return enough;
}
