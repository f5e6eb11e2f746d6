/* Checking the CPU's operations against plain formulas in double precision. */
#pragma once

#include "kernels/device.h"
#include "tests/unit/unit.h"

/* Calls `check` with every instruction set that this processor has, on one thread and on three. */
void on_every_device(void (*check)(struct device *device));

float *random_floats(size_t count);
double *as_doubles(const float *values, size_t count);
double logistic(double x);
double dot(const double *a, const double *b, size_t count);

/* Of random floats, with no gaps between the rows, so that it is a formula's array too. */
struct tensor random_tensor(size_t rows, size_t width);

/* Packed, and `experts` times over. `plain` gets its values, row-major. */
struct matrix random_weight(struct device *device, struct matrix shape, int experts, double **plain);

/* The tolerance is a share of the largest expected value. */
#define assert_close(actual, expected, count) tensors_compare(actual, expected, count, __FILE__, __LINE__)
void tensors_compare(const float *actual, const double *expected, size_t count, const char *file, int line);

/* A function's value at its inputs, which the caller owns. */
struct formula {
    void (*evaluate)(const void *context, double *out);
    const void *context;
    size_t outputs;
};

double *formula_value(const struct formula *formula);
/* Checks `gradient`, of the sum of `dout` times the outputs, by nudging the input in random directions. */
#define assert_gradient(formula, dout, input, gradient, count) \
    tensors_compare_derivative(formula, dout, input, gradient, count, __FILE__, __LINE__)
void tensors_compare_derivative(const struct formula *formula, const float *dout, double *input, const float *gradient,
                                size_t count, const char *file, int line);
