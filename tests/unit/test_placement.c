/* Property tests of the two resource managers, the budget and the host allocator, on random hosts and requests. */
#include "engine/resources/budget.h"
#include "launcher/placement/host_allocator.h"
#include "tests/unit/unit.h"

#include <string.h>

#define MAX_HOSTS 5
#define MAX_BUNDLES 6
#define MAX_CLAIMS 24

static void make_host(struct host *host)
{
    int sockets = unit_between(1, 3), nodes = unit_between(1, 2), cores = unit_between(1, 6),
        threads = unit_between(1, 2), gpus = unit_between(0, 3);
    *host = (struct host){"host", .ranks = unit_between(0, 12), .memory = unit_between(1, 64) * (int64_t)GIB};
    assert_ok(bundle_set(&host->custom, "special", unit_between(0, 4) * AMOUNT_ONE, &unit_error));
    for (int node = 0; node < sockets * nodes; node++) {
        int16_t socket = (int16_t)(node / nodes);
        for (int i = 0; i < cores * threads; i++)
            if (host->processor_count == 0 || unit_between(0, 9) > 0) /* the job may not use every processor */
                host->processors[host->processor_count++] =
                    (struct processor){{{socket, (int16_t)node, 0, (int16_t)(node * cores + i / threads)}},
                                       (int16_t)(3 * (node * cores * threads + i))};
        for (int i = 0; i < gpus; i++)
            host->gpus[host->gpu_count++].locality = (struct locality){{socket, (int16_t)node, 0, (int16_t)(i / 2)}};
    }
    host->hidden_gpus = (uint64_t)unit_between(0, 1);
}

static int64_t random_amount(int max)
{
    return unit_between(0, 2) == 0 ? unit_between(0, 3 * max) * AMOUNT_ONE / 3 : unit_between(0, max) * AMOUNT_ONE;
}

struct test_claim {
    struct claim *claim;
    struct bundle bundles[MAX_BUNDLES];
    struct resource_request request;
};

static void make_request(struct test_claim *entry)
{
    entry->request = (struct resource_request){entry->bundles, unit_between(1, MAX_BUNDLES),
                                               unit_between(0, STRATEGY_COUNT - 1), unit_between(0, 3)};
    bool alike = unit_between(0, 1);
    for (int i = 0; i < entry->request.count; i++) {
        struct bundle *bundle = &entry->bundles[i];
        *bundle =
            (struct bundle){random_amount(3), unit_between(0, 1) * random_amount(1), unit_between(0, 4) * (int64_t)GIB};
        assert_ok(bundle_set(bundle, "special", (unit_between(0, 3) == 0) * random_amount(1), &unit_error));
        assert_ok(bundle_set(bundle, RANKS_RESOURCE, AMOUNT_ONE, &unit_error));
        if (alike)
            *bundle = entry->bundles[0];
    }
}

/* Takes the entry's next step: makes a random request, cancels a waiting claim, or acquires and frees a ready one. */
static void random_step(struct manager *manager, struct test_claim *entry)
{
    if (!entry->claim) {
        make_request(entry);
        entry->claim = manager_request(manager, &entry->request, &unit_error);
        assert_true(entry->claim || strstr(unit_error.message, "it asks for"));
    } else if (!manager_claim_is_ready(entry->claim)) {
        assert_null(manager_acquire(entry->claim));
        assert_true(manager_cancel(entry->claim));
        entry->claim = NULL;
    } else {
        assert_non_null(manager_acquire(entry->claim));
        assert_false(manager_cancel(entry->claim));
        manager_free_claim(entry->claim);
        entry->claim = NULL;
    }
}

/* Adds a share to the usage of its host's units, checks that no unit is overcommitted, and returns the share's size. */
static int64_t add_to_usage(const struct unit_share *share, int64_t *used, const struct hardware_units *initial)
{
    int64_t size = 0;
    for (int i = 0; i < initial->count; i++) {
        int64_t part = bitmask_has(&share->whole, i) * AMOUNT_ONE + (i == share->partial ? share->fraction : 0);
        size += part;
        used[i] += part;
        assert_true(used[i] <= initial->items[i].free);
    }
    return size;
}

/* Checks every ready claim against its request and the hosts' capacity, and returns how many claims are ready. */
static int check_grants(const struct host_allocator *allocator, const struct test_claim *claims)
{
    int64_t cpus[MAX_HOSTS][128] = {0}, gpus[MAX_HOSTS][MAX_GPUS] = {0};
    struct bundle used[MAX_HOSTS] = {0};
    int granted = 0;
    for (const struct test_claim *entry = claims; entry < claims + MAX_CLAIMS; entry++) {
        const struct slot *slots = entry->claim ? manager_acquire(entry->claim) : NULL;
        granted += slots != NULL;
        for (int i = 0; slots && i < entry->request.count; i++) {
            int host = slots[i].host;
            assert_int_equal(add_to_usage(&slots[i].cpus, cpus[host], &allocator->initial[host].cpus),
                             entry->bundles[i].cpu);
            assert_int_equal(add_to_usage(&slots[i].gpus, gpus[host], &allocator->initial[host].gpus),
                             entry->bundles[i].gpu);
            assert_true(bundle_add(&used[host], &entry->bundles[i], 1));
            assert_true(bundle_fit_count(&allocator->initial[host].amounts, &used[host]) > 0);
            assert_true(entry->request.strategy != STRATEGY_STRICT_PACK || host == slots[0].host);
            for (int j = 0; j < i; j++)
                assert_true(entry->request.strategy != STRATEGY_STRICT_SPREAD || host != slots[j].host);
        }
    }
    return granted;
}

static void assert_same_state(const struct host_state *a, const struct host_state *b)
{
    struct bundle difference = a->amounts;
    assert_true(bundle_add(&difference, &b->amounts, -1) && bundle_is_empty(&difference));
    for (int i = 0; i < a->cpus.count; i++)
        assert_int_equal(a->cpus.items[i].free, b->cpus.items[i].free);
    for (int i = 0; i < a->gpus.count; i++)
        assert_int_equal(a->gpus.items[i].free, b->gpus.items[i].free);
}

TEST(grants_are_whole_disjoint_and_true_to_their_strategy_and_freeing_restores_everything)
{
    struct host *hosts = unit_new(MAX_HOSTS, sizeof *hosts);
    struct test_claim *claims = unit_new(MAX_CLAIMS, sizeof *claims);
    int granted = 0;
    for (int round = 0; round < 60; round++) {
        int count = unit_between(1, MAX_HOSTS);
        for (int i = 0; i < count; i++)
            make_host(&hosts[i]);
        struct host_allocator allocator, untouched;
        assert_ok(host_allocator_init(&allocator, hosts, count, round % 2, &unit_error));
        assert_ok(host_allocator_init(&untouched, hosts, count, round % 2, &unit_error));
        for (int step = 0; step < 80; step++) {
            random_step(&allocator.manager, &claims[unit_between(0, MAX_CLAIMS - 1)]);
            granted += check_grants(&allocator, claims);
        }
        for (int i = 0; i < MAX_CLAIMS; i++) {
            manager_free_claim(claims[i].claim);
            claims[i].claim = NULL;
        }
        for (int i = 0; i < count; i++) {
            assert_same_state(&allocator.current[i], &untouched.current[i]);
            assert_same_state(&allocator.initial[i], &untouched.current[i]);
        }
        host_allocator_free(&allocator);
        host_allocator_free(&untouched);
    }
    assert_true(granted > 5000);
}

TEST(a_budget_is_never_overdrawn_and_leaves_nobody_waiting_who_would_fit)
{
    struct test_claim *claims = unit_new(MAX_CLAIMS, sizeof *claims);
    struct bundle total = {20 * AMOUNT_ONE, 5 * AMOUNT_ONE, 64 * GIB};
    assert_ok(bundle_parse(&total, "{\"special\": 3.5, \"ranks\": 16}", &unit_error));
    struct budget budget;
    budget_init(&budget, &total);
    int waiting = 0;
    for (int step = 0; step < 2000; step++) {
        random_step(&budget.manager, &claims[unit_between(0, MAX_CLAIMS - 1)]);
        struct bundle left = total, requested;
        for (int pass = 0; pass < 2; pass++) {
            for (const struct test_claim *entry = claims; entry < claims + MAX_CLAIMS; entry++) {
                if (!entry->claim || manager_claim_is_ready(entry->claim) == pass)
                    continue;
                assert_true(resource_request_total(&entry->request, &requested));
                assert_true((bundle_fit_count(&left, &requested) > 0) == !pass);
                assert_true(bundle_add(&left, &requested, pass - 1));
                waiting += pass;
            }
        }
    }
    for (int i = 0; i < MAX_CLAIMS; i++)
        manager_free_claim(claims[i].claim);
    assert_true(waiting > 1000 && bundle_is_empty(&budget.used));
}

static struct claim *claim_memory(struct budget *budget, int64_t bytes)
{
    return manager_request(&budget->manager, &(struct resource_request){&(struct bundle){.memory = bytes}, 1},
                           &unit_error);
}

TEST(no_claim_overtakes_another_in_a_budget_that_is_first_in_first_out)
{
    struct budget budget;
    budget_init(&budget, &(struct bundle){.memory = 10});
    budget.manager.first_in_first_out = true;
    struct claim *first = claim_memory(&budget, 4), *second = claim_memory(&budget, 4);
    struct claim *large = claim_memory(&budget, 10), *small = claim_memory(&budget, 1);
    manager_free_claim(first);
    assert_false(manager_claim_is_ready(large) || manager_claim_is_ready(small));
    manager_free_claim(second);
    assert_true(manager_claim_is_ready(large) && !manager_claim_is_ready(small));
    manager_free_claim(large);
    struct claim *cancelled = claim_memory(&budget, 10), *behind = claim_memory(&budget, 1);
    assert_true(manager_claim_is_ready(small) && !manager_claim_is_ready(behind));
    assert_true(manager_cancel(cancelled) && manager_claim_is_ready(behind));
    manager_free_claim(small);
    manager_free_claim(behind);
}

TEST(an_empty_bundle_fits_on_a_host_with_nothing_left)
{
    struct host *host = unit_new(1, sizeof *host);
    struct host_allocator allocator;
    assert_ok(host_allocator_init(&allocator, host, 1, false, &unit_error));
    struct claim *claim =
        manager_request(&allocator.manager, &(struct resource_request){&(struct bundle){0}, 1}, &unit_error);
    assert_true(claim && manager_claim_is_ready(claim) && manager_cancel(claim));
    host_allocator_free(&allocator);
}

TEST(host_lists_are_read_as_slurm_writes_them)
{
    struct hostlist list = {0};
    struct buffer text = {0};
    assert_ok(hostlist_parse(&list, "cpu1:1,r[1-2]n[08-09,11]:4,cpu1.example:2", &unit_error) &&
              hostlist_format(&list, true, &text, &unit_error));
    assert_string_equal((char *)text.data, "cpu1:3,r1n08:4,r1n09:4,r1n11:4,r2n08:4,r2n09:4,r2n11:4");
    static const char *const wrong[] = {"",   "a,",  "a[",   "a[]",           "a[2-1]", "a[1,]",
                                        "a]", "a:0", "a:1x", "a[1-99999999]", "a b"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_false(hostlist_parse(&list, wrong[i], &unit_error));
    hostlist_free(&list);
    buffer_free(&text);
}

SUITE(placement, CASE(grants_are_whole_disjoint_and_true_to_their_strategy_and_freeing_restores_everything),
      CASE(a_budget_is_never_overdrawn_and_leaves_nobody_waiting_who_would_fit),
      CASE(no_claim_overtakes_another_in_a_budget_that_is_first_in_first_out),
      CASE(an_empty_bundle_fits_on_a_host_with_nothing_left), CASE(host_lists_are_read_as_slurm_writes_them))
