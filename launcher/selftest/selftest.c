/* tinkerd selftest: runs the checks on the chosen device of every rank, and prints a line for each. */
#include "base/text.h"
#include "launcher/devices.h"
#include "launcher/selftest/transfers.h"
#include "launcher/subcommands.h"

#include <sched.h>
#include <stdio.h>

struct selftest {
    const struct options *options;
    struct communicator *world;
    struct device *device, *reference;
    int done, failed;
};

static void run_check(struct selftest *test, const struct check *check)
{
    struct harness actual = {
        .device = test->device,
        .stride = tensor_stride,
        .fatal = world_abort,
        .ranks = test->world,
        .rank_count = communicator_size(test->world),
        .collective_minimum = collective_minimum,
    };
    struct harness expected = actual, timed = actual;
    expected.device = test->reference;
    expected.is_reference = true;
    expected.ranks = NULL;
    timed.large = device_is_gpu(test->device) ? 4096 : 1024;
    check->run(&expected);
    check->run(&actual);
    if (check->scope == ALL_SHAPES && !test->options->quick)
        check->run(&timed);
    int used = -collective_minimum(test->world, -(int)ceil(fmin(100 * harness_error(&actual, &expected).share, 1e6)));
    bool invariant = collective_minimum(test->world, !actual.bits_differ && !timed.bits_differ);
    char rate[64] = "";
    if (timed.work > 0)
        text_format(rate, sizeof rate, "%10.1f G%s/s", timed.work / timed.seconds / 1e9, check->unit);
    if (communicator_rank(test->world) == 0)
        printf("%-22s %-7s %7d%% of the tolerance%s%s\n", check->name, used <= 100 && invariant ? "ok" : "FAILED", used,
               rate, invariant ? "" : "; the bits depend on the batch");
    fflush(stdout);
    test->done++;
    test->failed += used > 100 || !invariant;
    tensors_barrier(test->world);
    harness_end(&expected);
    harness_end(&actual);
    harness_end(&timed);
}

static bool run_checks(struct selftest *test, struct error *err)
{
    const struct check *const tables[] = {KERNEL_CHECKS, transfer_checks};
    const char *wanted = test->options->operands[0];
    char known[4096] = ""; /* too long for an error's message */
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        for (const struct check *check = tables[i]; check->name; check++) {
            if (check->scope == UNIT_TESTS_ONLY ||
                (text_equal(check->name, "collectives") && communicator_size(test->world) == 1))
                continue;
            text_append(known, sizeof known, "%s%s", known[0] ? ", " : "", check->name);
            if (!wanted || text_equal(wanted, check->name))
                run_check(test, check);
        }
    }
    if (test->done == 0 && communicator_rank(test->world) == 0)
        fprintf(stderr, "The checks are: %s\n", known);
    if (test->done == 0)
        return fail(err, ERROR_USER, "there is no check called %.50s; choose one of those above", wanted);
    return test->failed == 0 || fail(err, ERROR_SERVER, "%d of %d checks failed", test->failed, test->done);
}

/* Each rank of a host takes the next GPU. */
static bool choose_device(const struct selftest *test, struct chosen_device *out, struct error *err)
{
    struct communicator *neighbours = communicator_split_by_host(test->world);
    cpu_set_t allowed;
    int threads =
        sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) / communicator_size(neighbours) : 1;
    struct device_request request = {test->options->defaults.device,
                                     {MAX(threads, 1), .target = options_kernels(test->options)},
                                     NULL,
                                     communicator_rank(neighbours)};
    communicator_destroy(neighbours);
    if (!devices_choose(&request, test->world, out, err))
        return false;
    if (communicator_rank(test->world) == 0)
        printf("%d rank(s), %s kernels%s%s\n", communicator_size(test->world), out->device->name,
               text_equal(request.kind, "auto") ? ": " : "",
               text_equal(request.kind, "auto") ? out->reason.message : "");
    return tensors_attach(test->world, out->device, out->transport, err);
}

bool subcommand_selftest(const struct options *options, struct error *err)
{
    struct selftest test = {options, world_join(err)};
    struct chosen_device chosen = {0};
    if (!test.world)
        return false;
    test.reference = cpu_create(&(struct cpu_options){.threads = 1, .target = "portable"}, err);
    bool ok = collective_agree(test.world, test.reference != NULL, err) && choose_device(&test, &chosen, err);
    test.device = chosen.device;
    ok = ok && run_checks(&test, err);
    tensors_detach(test.world);
    if (test.device)
        test.device->destroy(test.device);
    if (test.reference)
        test.reference->destroy(test.reference);
    bool reports = communicator_rank(test.world) == 0;
    world_leave(test.world);
    return ok || !reports;
}
