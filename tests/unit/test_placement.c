/* Properties of the two resource managers, over made-up hosts and requests. */
#include "engine/resources/budget.h"
#include "launcher/placement/placement.h"
#include "tests/unit/unit.h"

#include <string.h>

#define MOST_HOSTS 5
#define MOST_BUNDLES 6
#define MOST_CLAIMS 24

static void make_host(struct host *host)
{
    int sockets = unit_between(1, 3), nodes = unit_between(1, 2), cores = unit_between(1, 6),
        threads = unit_between(1, 2), gpus = unit_between(0, 3);
    *host = (struct host){"host", .ranks = unit_between(0, 12), .memory = unit_between(1, 64) * (int64_t)GIB};
    assert_ok(bundle_set(&host->custom, "special", unit_between(0, 4) * AMOUNT_ONE, &unit_error));
    for (int node = 0; node < sockets * nodes; node++) {
        int16_t socket = (int16_t)(node / nodes);
        for (int i = 0; i < cores * threads; i++)
            if (host->processor_count == 0 || unit_between(0, 9) > 0) /* the job is not given them all */
                host->processors[host->processor_count++] =
                    (struct processor){{{socket, (int16_t)node, 0, (int16_t)(node * cores + i / threads)}},
                                       (int16_t)(3 * (node * cores * threads + i))};
        for (int i = 0; i < gpus; i++)
            host->gpus[host->gpu_count++].locality = (struct locality){{socket, (int16_t)node, 0, (int16_t)(i / 2)}};
    }
    host->hidden_gpus = (uint64_t)unit_between(0, 1);
}

static int64_t some_amount(int most)
{
    return unit_between(0, 2) == 0 ? unit_between(0, 3 * most) * AMOUNT_ONE / 3 : unit_between(0, most) * AMOUNT_ONE;
}

struct held {
    struct claim *claim;
    struct bundle bundles[MOST_BUNDLES];
    struct resource_request request;
};

static void make_request(struct held *held)
{
    held->request =
        (struct resource_request){held->bundles, unit_between(1, MOST_BUNDLES), unit_between(0, STRATEGY_COUNT - 1)};
    bool alike = unit_between(0, 1);
    for (int i = 0; i < held->request.count; i++) {
        struct bundle *bundle = &held->bundles[i];
        *bundle =
            (struct bundle){some_amount(3), unit_between(0, 1) * some_amount(1), unit_between(0, 4) * (int64_t)GIB};
        assert_ok(bundle_set(bundle, "special", (unit_between(0, 3) == 0) * some_amount(1), &unit_error));
        assert_ok(bundle_set(bundle, RANKS_RESOURCE, AMOUNT_ONE, &unit_error));
        if (alike)
            *bundle = held->bundles[0];
    }
}

/* Requests, acquires, cancels or frees a claim at random. */
static void stir(struct manager *manager, struct held *held)
{
    if (!held->claim) {
        make_request(held);
        held->claim = manager_request(manager, &held->request, &unit_error);
        assert_true(held->claim || strstr(unit_error.message, "it asks for"));
    } else if (!manager_ready(held->claim)) {
        assert_null(manager_acquire(held->claim));
        assert_true(manager_cancel(held->claim));
        held->claim = NULL;
    } else {
        assert_non_null(manager_acquire(held->claim));
        assert_false(manager_cancel(held->claim));
        manager_free(held->claim);
        held->claim = NULL;
    }
}

/* Adds the portion to a tally of its host's units, and returns its size. */
static int64_t tally(const struct portion *portion, int64_t *used, const struct units *idle)
{
    int64_t size = 0;
    for (int i = 0; i < idle->count; i++) {
        int64_t part = mask_has(&portion->whole, i) * AMOUNT_ONE + (i == portion->partial ? portion->fraction : 0);
        size += part;
        used[i] += part;
        assert_true(used[i] <= idle->each[i].free);
    }
    return size;
}

static int check_grants(const struct placement *placement, const struct held *claims)
{
    int64_t cpus[MOST_HOSTS][128] = {0}, gpus[MOST_HOSTS][MAX_GPUS] = {0};
    struct bundle used[MOST_HOSTS] = {0};
    int granted = 0;
    for (const struct held *held = claims; held < claims + MOST_CLAIMS; held++) {
        const struct site *sites = held->claim ? manager_acquire(held->claim) : NULL;
        granted += sites != NULL;
        for (int i = 0; sites && i < held->request.count; i++) {
            int host = sites[i].host;
            assert_int_equal(tally(&sites[i].cpus, cpus[host], &placement->idle[host].cpus), held->bundles[i].cpu);
            assert_int_equal(tally(&sites[i].gpus, gpus[host], &placement->idle[host].gpus), held->bundles[i].gpu);
            assert_true(bundle_add(&used[host], &held->bundles[i], 1));
            assert_true(bundle_holds(&placement->idle[host].amounts, &used[host]) > 0);
            assert_true(held->request.strategy != STRATEGY_STRICT_PACK || host == sites[0].host);
            for (int j = 0; j < i; j++)
                assert_true(held->request.strategy != STRATEGY_STRICT_SPREAD || host != sites[j].host);
        }
    }
    return granted;
}

static void assert_same_stock(const struct stock *a, const struct stock *b)
{
    struct bundle difference = a->amounts;
    assert_true(bundle_add(&difference, &b->amounts, -1) && bundle_is_empty(&difference));
    for (int i = 0; i < a->cpus.count; i++)
        assert_int_equal(a->cpus.each[i].free, b->cpus.each[i].free);
    for (int i = 0; i < a->gpus.count; i++)
        assert_int_equal(a->gpus.each[i].free, b->gpus.each[i].free);
}

TEST(grants_are_whole_disjoint_and_true_to_their_strategy_and_freeing_restores_everything)
{
    struct host *hosts = unit_new(MOST_HOSTS, sizeof *hosts);
    struct held *claims = unit_new(MOST_CLAIMS, sizeof *claims);
    int granted = 0;
    for (int round = 0; round < 60; round++) {
        int count = unit_between(1, MOST_HOSTS);
        for (int i = 0; i < count; i++)
            make_host(&hosts[i]);
        struct placement placement, untouched;
        assert_ok(placement_init(&placement, hosts, count, round % 2, &unit_error));
        assert_ok(placement_init(&untouched, hosts, count, round % 2, &unit_error));
        for (int step = 0; step < 80; step++) {
            stir(&placement.manager, &claims[unit_between(0, MOST_CLAIMS - 1)]);
            granted += check_grants(&placement, claims);
        }
        for (int i = 0; i < MOST_CLAIMS; i++) {
            manager_free(claims[i].claim);
            claims[i].claim = NULL;
        }
        for (int i = 0; i < count; i++) {
            assert_same_stock(&placement.now[i], &untouched.now[i]);
            assert_same_stock(&placement.idle[i], &untouched.now[i]);
        }
        placement_free(&placement);
        placement_free(&untouched);
    }
    assert_true(granted > 5000);
}

TEST(a_budget_is_never_overdrawn_and_leaves_nobody_waiting_who_would_fit)
{
    struct held *claims = unit_new(MOST_CLAIMS, sizeof *claims);
    struct bundle total = {20 * AMOUNT_ONE, 5 * AMOUNT_ONE, 64 * GIB};
    assert_ok(bundle_parse(&total, "{\"special\": 3.5, \"ranks\": 16}", &unit_error));
    struct budget budget;
    budget_init(&budget, &total);
    int waiting = 0;
    for (int step = 0; step < 2000; step++) {
        stir(&budget.manager, &claims[unit_between(0, MOST_CLAIMS - 1)]);
        struct bundle left = total, asked;
        for (int pass = 0; pass < 2; pass++) {
            for (const struct held *held = claims; held < claims + MOST_CLAIMS; held++) {
                if (!held->claim || manager_ready(held->claim) == pass)
                    continue;
                assert_true(request_total(&held->request, &asked));
                assert_true((bundle_holds(&left, &asked) > 0) == !pass);
                assert_true(bundle_add(&left, &asked, pass - 1));
                waiting += pass;
            }
        }
    }
    for (int i = 0; i < MOST_CLAIMS; i++)
        manager_free(claims[i].claim);
    assert_true(waiting > 1000 && bundle_is_empty(&budget.used));
}

TEST(an_empty_bundle_fits_on_a_host_with_nothing_left)
{
    struct host *host = unit_new(1, sizeof *host);
    struct placement placement;
    assert_ok(placement_init(&placement, host, 1, false, &unit_error));
    struct claim *claim =
        manager_request(&placement.manager, &(struct resource_request){&(struct bundle){0}, 1}, &unit_error);
    assert_true(claim && manager_ready(claim) && manager_cancel(claim));
    placement_free(&placement);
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
      CASE(an_empty_bundle_fits_on_a_host_with_nothing_left), CASE(host_lists_are_read_as_slurm_writes_them))
