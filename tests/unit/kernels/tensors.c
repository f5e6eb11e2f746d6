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

double dot(const double *a, const double *b, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

struct tensor random_tensor(size_t rows, size_t width)
{
    return (struct tensor){random_floats(rows * width), DTYPE_F32, (int)rows, (int)width, width};
}

static const void *random_items(enum dtype dtype, size_t count)
{
    if (dtype == DTYPE_F32)
        return random_floats(count);
    uint16_t *halves = unit_new(count, sizeof *halves);
    for (size_t i = 0; i < count; i++)
        halves[i] = (uint16_t)((dtype == DTYPE_BF16 ? unit_between(0x3e00, 0x3f80) : unit_between(0x3000, 0x3c00)) |
                               unit_between(0, 1) << 15);
    return halves;
}

struct matrix random_weight(struct device *device, struct matrix shape, int experts, double **plain)
{
    size_t count = (size_t)shape.inputs * (size_t)shape.outputs, size = device->packed_size(&shape);
    char *packed = unit_new(experts, size);
    *plain = unit_new(experts * count, sizeof(double));
    for (int expert = 0; expert < experts; expert++) {
        shape.data = random_items(shape.dtype, count);
        for (size_t i = 0; i < count; i++)
            (*plain)[expert * count + i] = dtype_read(shape.dtype, shape.data, i);
        device->pack(&shape, shape.inputs, packed + expert * size);
    }
    return (struct matrix){packed, shape.dtype, shape.outputs, shape.inputs, size};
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

void tensors_compare_derivative(const struct formula *formula, const float *dout, double *input, const float *gradient,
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
