/* Runs the checks of launcher/selftest/checks/ on every instruction set of this processor, with their formulas. */
#include "kernels/cpu/cpu.h"
#include "launcher/selftest/checks/harness.h"
#include "tests/unit/unit.h"

#define MAX_CHECKS 128

PRINTF_LIKE(1, 2) static void fail_test(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vprint_error(format, arguments);
    va_end(arguments);
    print_error("\n");
    _fail(__FILE__, __LINE__);
}

/* With no gaps, a kernel that steps past the end of a row overwrites the next row or leaves the allocation. */
static size_t dense_rows(int width)
{
    return (size_t)width;
}

/* A view of some columns has rows that start anywhere. */
static size_t unaligned_rows(int width)
{
    return (size_t)width + 3;
}

static struct harness begin(const char *target, int threads, size_t (*stride)(int width))
{
    struct device *device = cpu_create(&(struct cpu_options){.threads = threads, .target = target}, &unit_error);
    assert_ok(device);
    return (struct harness){.device = device, .unit_test = true, .stride = stride, .fatal = fail_test};
}

static void end(struct harness *h)
{
    harness_end(h);
    h->device->destroy(h->device);
}

struct variant {
    int threads;
    size_t (*stride)(int width);
};

/* Compares each variant, on every instruction set, with one run of the reference. Returns the largest share of a
 * tolerance that was used. */
static double compare_with_reference(const struct check *check, uint64_t seed, const struct variant *variants,
                                     size_t count)
{
    struct harness reference = begin("portable", 1, dense_rows);
    reference.is_reference = true;
    reference.seed = seed;
    check->run(&reference);
    double worst = 0;
    for (const char *const *target = cpu_targets(); *target; target++) {
        for (size_t i = 0; i < count; i++) {
            int threads = variants[i].threads;
            struct harness h = begin(*target, threads, variants[i].stride);
            h.seed = seed;
            check->run(&h);
            struct harness_error error = harness_error(&h, &reference);
            if (h.bits_differ)
                fail_test("%s on %d thread(s): the bits differ at %s", *target, threads, h.bits_differ);
            if (error.share > 1)
                fail_test("%s on %d thread(s): result %d, from %s, uses %.0f%% of the tolerance", *target, threads,
                          error.index, error.where, 100 * error.share);
            worst = fmax(worst, error.share);
            end(&h);
        }
    }
    end(&reference);
    return worst;
}

/* A gradient is checked along a random direction, which may happen to miss a small error, so each variant has its own
 * seed. To save time, the checks that the self-test also runs take only two variants and one seed. */
static void check_passes_on_every_cpu(void **state)
{
    static const struct variant variants[] = {
        {1, dense_rows}, {3, unaligned_rows}, {1, unaligned_rows}, {3, dense_rows}};
    const struct check *check = *state;
    double worst = 0;
    if (check->scope == UNIT_TESTS_ONLY)
        for (size_t i = 0; i < COUNT_OF(variants); i++)
            worst = fmax(worst, compare_with_reference(check, i, &variants[i], 1));
    else
        worst = compare_with_reference(check, 0, variants, 2);
    print_message("%.0f%% of the tolerance\n", 100 * worst);
}

TEST(segments_are_cut_where_children_branch_off_and_into_chunks_from_there)
{
    static const struct segment segments[] = {{0, 200, 0, -1}, {200, 3, 200, 0}, {203, 70, 10, 0}, {273, 1, 12, 2}};
    static const struct scan_range expected[] = {{0, 10, -1, 3, -1, 0, -1, 0},   {10, 190, 0, 2, -1, 1, 0, 1},
                                                 {200, 3, 1, -1, -1, -1, 1, 4},  {203, 2, 0, 5, 1, 2, 2, 5},
                                                 {205, 68, 3, -1, -1, -1, 3, 6}, {273, 1, 3, -1, 4, -1, 4, 8},
                                                 {274, 0, -1, -1, -1, -1, -1, 9}};
    struct harness h = begin("portable", 1, dense_rows);
    struct recurrence recurrence = harness_scan_ranges(&h, (struct forest){segments, COUNT_OF(segments), 1});
    assert_int_equal(recurrence.range_count, COUNT_OF(expected));
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_memory_equal(&recurrence.ranges[i], &expected[i], offsetof(struct scan_range, states));
    assert_int_equal(recurrence.tree_count, 2);
    assert_memory_equal(recurrence.tree_starts, ((int[]){0, 6, 7}), 3 * sizeof(int));
    assert_int_equal(recurrence.chunk_count, 10);
    assert_memory_equal(&recurrence.chunks[3], (&(struct scan_chunk){138, 62, 1}), sizeof(struct scan_chunk));
    assert_int_equal(recurrence.chunks[9].rows, 0);
    end(&h);
}

/* The second chunk holds the end of the root, and two branches that leave it in the first chunk, at the same row. */
TEST(ranges_of_a_row_chunk_continue_from_the_cuts_of_earlier_ones)
{
    static const struct segment segments[] = {{0, 12, 0, -1}, {12, 2, 4, 0}, {14, 9, 4, 0}, {23, 2, 0, -1}};
    static const struct {
        int first_row, rows, incoming_cut, outgoing_cut;
    } expected[3][3] = {
        {{0, 4, -1, 0}, {4, 6, -1, 1}}, {{0, 2, 1, -1}, {2, 2, 0, -1}, {4, 6, 0, 2}}, {{0, 3, 2, -1}, {3, 2, -1, -1}}};
    struct harness h = begin("portable", 1, dense_rows);
    for (int chunk = 0; chunk < 3; chunk++) {
        struct recurrence recurrence =
            harness_chunk_scan_ranges(&h, (struct forest){segments, COUNT_OF(segments), .chunk_rows = 10}, 10 * chunk);
        assert_int_equal(recurrence.cut_count, 3);
        assert_int_equal(recurrence.tree_count, chunk == 2 ? 2 : 1);
        assert_int_equal(recurrence.range_count, chunk == 1 ? 3 : 2);
        for (int i = 0; i < recurrence.range_count; i++) {
            assert_int_equal(recurrence.ranges[i].first_row, expected[chunk][i].first_row);
            assert_int_equal(recurrence.ranges[i].rows, expected[chunk][i].rows);
            assert_int_equal(recurrence.ranges[i].incoming_cut, expected[chunk][i].incoming_cut);
            assert_int_equal(recurrence.ranges[i].outgoing_cut, expected[chunk][i].outgoing_cut);
        }
    }
    end(&h);
}

/* Each check is a test with the check's name. The aligned checks are left to the self-test: their shapes are for
 * counting a GPU's work, and are slow under the sanitizers. */
int kernels_suite(void)
{
    static const struct check *const tables[] = {KERNEL_CHECKS};
    struct CMUnitTest tests[MAX_CHECKS] = {CASE(segments_are_cut_where_children_branch_off_and_into_chunks_from_there),
                                           CASE(ranges_of_a_row_chunk_continue_from_the_cuts_of_earlier_ones)};
    size_t count = 2;
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        for (const struct check *check = tables[i]; check->name; check++) {
            if (strstr(check->name, "-aligned"))
                continue;
            assert_true(count < MAX_CHECKS);
            tests[count++] =
                (struct CMUnitTest){check->name, check_passes_on_every_cpu, .initial_state = (void *)check};
        }
    }
    return _cmocka_run_group_tests("kernels", tests, count, NULL, NULL);
}
