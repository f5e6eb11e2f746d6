#include "engine/head/isolation.h"
#include "tests/unit/unit.h"

static void count_notice(void *context)
{
    ++*(int *)context;
}

TEST(a_suspect_waits_for_those_that_have_entered_and_is_not_overtaken)
{
    struct isolation isolation = {TAILQ_HEAD_INITIALIZER(isolation.waiting)};
    int suspects = 0, others = 0;
    struct isolation_ticket suspect = {count_notice, &suspects}, first = {count_notice, &others}, second = first;
    assert_true(isolation_enter(&isolation, &first, false));
    assert_true(isolation_try_enter(&isolation, false));
    assert_false(isolation_enter(&isolation, &suspect, true));
    assert_false(isolation_try_enter(&isolation, false));
    assert_false(isolation_enter(&isolation, &first, false));
    assert_false(isolation_enter(&isolation, &second, false));

    isolation_leave(&isolation);
    assert_false(isolation_enter(&isolation, &suspect, true));
    isolation_leave(&isolation);
    assert_int_equal(suspects, 1);
    assert_true(isolation_enter(&isolation, &suspect, true));
    assert_int_equal(others, 0);

    isolation_leave(&isolation);
    assert_int_equal(others, 2);
    assert_true(isolation_enter(&isolation, &second, false));
    assert_true(isolation_enter(&isolation, &first, false));
}

TEST(a_ticket_that_is_cancelled_or_changes_its_kind_holds_nobody_up)
{
    struct isolation isolation = {TAILQ_HEAD_INITIALIZER(isolation.waiting)};
    int notices = 0;
    struct isolation_ticket suspect = {count_notice, &notices}, other = suspect;
    assert_true(isolation_try_enter(&isolation, false));
    assert_false(isolation_enter(&isolation, &suspect, true));
    assert_false(isolation_enter(&isolation, &other, false));
    isolation_cancel(&isolation, &suspect);
    assert_int_equal(notices, 1);

    /* It was granted to run with others, which does not let it run alone. */
    assert_false(isolation_enter(&isolation, &other, true));
    isolation_leave(&isolation);
    assert_int_equal(notices, 2);
    isolation_cancel(&isolation, &other);
    assert_true(isolation_try_enter(&isolation, true));
}

SUITE(isolation, CASE(a_suspect_waits_for_those_that_have_entered_and_is_not_overtaken),
      CASE(a_ticket_that_is_cancelled_or_changes_its_kind_holds_nobody_up))
