#include "engine/head/monitoring/meters.h"
#include "tests/unit/unit.h"

TEST(a_rate_counts_the_part_of_long_work_that_fell_in_the_last_minute)
{
    struct meter meter = {0};
    meter_add(&meter, 600, 1000, 1000);
    assert_float_equal(meter_rate(&meter, 1030), 10, 1e-6);
    assert_float_equal(meter_rate(&meter, 1061), 0, 1e-6);
    meter_add(&meter, 3000, 1100, 1399.999);
    assert_float_equal(meter_rate(&meter, 1399.999), 10, 1e-3);
    assert_int_equal(meter.total, 3600);
}

TEST(a_curve_stays_in_order_spans_the_run_and_ends_at_its_latest_step)
{
    struct curve curve = {0};
    for (int64_t i = 0, step = 1; i < 20000; i++, step++) {
        step = unit_between(0, 5000) ? step : unit_between(1, (int)step);
        curve_add(&curve, (struct curve_point){step});
        assert_int_equal(curve.points[curve.count - 1].step, step);
        for (int k = 0; k < curve.count; k++)
            assert_in_range(curve.points[k].step - (k ? curve.points[k - 1].step : 0), 1, 1 << curve.thinnings);
        assert_true(1 << curve.thinnings <= 1 + i / (CURVE_POINTS / 4));
    }
}

SUITE(meters, CASE(a_rate_counts_the_part_of_long_work_that_fell_in_the_last_minute),
      CASE(a_curve_stays_in_order_spans_the_run_and_ends_at_its_latest_step))
