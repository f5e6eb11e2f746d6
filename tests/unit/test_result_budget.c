#include "engine/head/result_budget.h"
#include "tests/unit/unit.h"

#define LIMIT 1600

static struct holding *add(struct result_budget *budget, enum holding_state state, size_t size, double now)
{
    struct holding *holding = unit_new(1, sizeof *holding);
    holding->polled_at = now;
    result_budget_move(budget, holding, state, size, now);
    return holding;
}

/* Starts and finishes all samples that may start. Returns the most bytes that were held. */
static size_t run_samples(struct result_budget *budget)
{
    size_t most = 0;
    for (struct holding *holding = NULL;;) {
        if ((holding = result_budget_next_to_drop(budget, 0))) {
            assert_int_equal(holding->state, HOLDING_KEPT);
            result_budget_move(budget, holding, HOLDING_NONE, 0, 0);
            continue;
        }
        most = MAX(most, budget->in[HOLDING_UNREAD].bytes + budget->in[HOLDING_KEPT].bytes);
        if (!(holding = result_budget_next_to_start(budget, 0)))
            return most;
        result_budget_move(budget, holding, holding->state == HOLDING_POLLED ? HOLDING_KEPT : HOLDING_UNREAD,
                           holding->size, 0);
    }
}

TEST(ten_thousand_samples_can_be_read_in_any_order_within_the_limit)
{
    enum { COUNT = 10000 };
    struct result_budget budget;
    result_budget_init(&budget, LIMIT);
    struct holding **samples = unit_new(COUNT, sizeof(struct holding *));
    for (int i = 0; i < COUNT; i++)
        samples[i] = add(&budget, HOLDING_QUEUED, (size_t)unit_between(1, i % 100 == 99 ? 2 * LIMIT : LIMIT / 10), 0);
    for (int left = COUNT; left > 0; left--) {
        int index = unit_between(0, left - 1);
        struct holding *sample = samples[index];
        samples[index] = samples[left - 1];
        assert_true(sample->state == HOLDING_QUEUED || sample->state == HOLDING_UNREAD);
        result_budget_move(&budget, sample, sample->state == HOLDING_QUEUED ? HOLDING_POLLED : HOLDING_KEPT,
                           sample->size, 0);
        assert_in_range(run_samples(&budget), 0, LIMIT);
        assert_int_not_equal(sample->state, HOLDING_POLLED);
    }
}

TEST(results_of_a_client_that_polled_and_went_away_give_way_to_a_later_poll)
{
    struct result_budget budget;
    result_budget_init(&budget, LIMIT);
    struct holding *oldest = add(&budget, HOLDING_UNREAD, LIMIT / 2, 0);
    add(&budget, HOLDING_UNREAD, LIMIT / 2, 1);
    assert_null(result_budget_next_to_drop(&budget, 1000));
    struct holding *polled = add(&budget, HOLDING_POLLED, LIMIT, 10);
    assert_null(result_budget_next_to_start(&budget, 10));
    assert_null(result_budget_next_to_drop(&budget, 10));
    assert_ptr_equal(result_budget_next_to_drop(&budget, 40), oldest);
    result_budget_move(&budget, oldest, HOLDING_NONE, 0, 40);
    assert_null(result_budget_next_to_drop(&budget, 40));
    assert_ptr_equal(result_budget_next_to_start(&budget, 40), polled);
    assert_null(result_budget_next_to_start(&budget, 100)); /* nobody polls for it any more */
}

SUITE(result_budget, CASE(ten_thousand_samples_can_be_read_in_any_order_within_the_limit),
      CASE(results_of_a_client_that_polled_and_went_away_give_way_to_a_later_poll))
