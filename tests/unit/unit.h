/* What every unit test needs. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#undef fail /* base/error.h has the better claim */

#include "base/memory.h"

/* Each file is a suite, and main.c lists them. */
#define SUITE(name, ...)                                              \
    int name##_suite(void)                                            \
    {                                                                 \
        const struct CMUnitTest tests[] = {__VA_ARGS__};              \
        return cmocka_run_group_tests_name(#name, tests, NULL, NULL); \
    }
#define TEST(name) static void name(void **state __attribute__((unused)))
#define CASE(name) cmocka_unit_test_setup_teardown(name, unit_begin, unit_end)

int linear_suite(void), attention_suite(void), recurrence_suite(void), routing_suite(void), rows_suite(void),
    logits_suite(void);
int codec_suite(void), table_suite(void), plan_suite(void), sizing_suite(void), database_suite(void);
int placement_suite(void), scaling_suite(void), meters_suite(void), http_suite(void), lifecycle_suite(void);

/* Every test starts from the same seed, and its arena is freed after it. */
int unit_begin(void **state);
int unit_end(void **state);
extern struct arena unit_arena;
extern struct error unit_error;

/* Zeroed, and exactly that large, so that AddressSanitizer sees a step past the end. It lasts until the test ends. */
void *unit_new(size_t count, size_t size);
int unit_between(int least, int most);
double unit_uniform(void); /* in [-1, 1) */

void unit_require(bool ok, const char *file, int line);
/* For a call that was given &unit_error. */
#define assert_ok(call) unit_require(call, __FILE__, __LINE__)
