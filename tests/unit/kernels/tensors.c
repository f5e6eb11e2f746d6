#include "tests/unit/kernels/tensors.h"

#include "kernels/cpu/cpu.h"

#include <math.h>

#define TOLERANCE 1e-5
#define NUDGE 1e-5

void on_every_device(void (*check)(struct device *device))
{
    for (const char *const *target = cpu_targets(); *target; target++) {
        for (int threads = 1; threads <= 3; threads += 2) {
            struct device *device =
                cpu_create(&(struct cpu_options){.threads = threads, .target = *target}, &unit_error);
            assert_ok(device);
            check(device);
            device->destroy(device);
        }
    }
}

float *random_floats(size_t count)
{
    float *values = unit_new(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)unit_uniform();
    return values;
}

double *as_doubles(const float *values, size_t count)
{
    double *doubles = unit_new(count, sizeof *doubles);
    for (size_t i = 0; i < count; i++)
        doubles[i] = values[i];
    return doubles;
}

double logistic(double x)
{
    return 1 / (1 + exp(-x));
}

static void compare(double actual, double expected, double scale, const char *file, int line)
{
    if (fabs(actual - expected) <= TOLERANCE * scale)
        return;
    print_error("%g is not %g: %.0f%% of the tolerance\n", actual, expected,
                100 * fabs(actual - expected) / (TOLERANCE * scale));
    _fail(file, line);
}

void tensors_compare(const float *actual, const double *expected, size_t count, const char *file, int line)
{
    double largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = fmax(largest, fabs(expected[i]));
    for (size_t i = 0; i < count; i++)
        compare(actual[i], expected[i], largest, file, line);
}

double *formula_value(const struct formula *formula)
{
    double *out = unit_new(formula->outputs, sizeof *out);
    formula->evaluate(formula->context, out);
    return out;
}

static const double *value_after(const struct formula *formula, double *input, const float *direction, size_t count,
                                 double distance)
{
    for (size_t i = 0; i < count; i++)
        input[i] += distance * direction[i];
    const double *value = formula_value(formula);
    for (size_t i = 0; i < count; i++)
        input[i] -= distance * direction[i];
    return value;
}

void tensors_compare_slope(const struct formula *formula, const float *dout, double *input, const float *gradient,
                           size_t count, const char *file, int line)
{
    const float *direction = random_floats(count);
    const double *ahead = value_after(formula, input, direction, count, NUDGE),
                 *behind = value_after(formula, input, direction, count, -NUDGE);
    double expected = 0, actual = 0, squares = 1e-6;
    for (size_t i = 0; i < formula->outputs; i++)
        expected += dout[i] * (ahead[i] - behind[i]) / (2 * NUDGE);
    for (size_t i = 0; i < count; i++) {
        actual += (double)gradient[i] * direction[i];
        squares += (double)gradient[i] * gradient[i];
    }
    compare(actual, expected, sqrt(squares), file, line);
}
