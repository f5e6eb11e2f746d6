/* Holds an operation to a plain formula in double precision, and its gradients to the formula's finite differences.
 *
 * These functions do nothing outside the unit tests. Only the reference evaluates a formula, so one evaluation serves
 * every device. The reference is a CPU, so a formula may read any list that the operation refers to. */
#pragma once

#include "launcher/selftest/checks/harness.h"

#define FORMULA_MAX_INPUTS 23

/* The arguments of a formula. Its arrays are row-major, with no gaps between the rows. */
struct evaluation {
    struct harness *h;              /* for scratch memory */
    const void *context;            /* the formula's */
    double *in[FORMULA_MAX_INPUTS]; /* NULL for an input that is left out */
    double *out;                    /* starts as zeros */
};

struct formula_input {
    struct tensor value;
    struct tensor gradient; /* as the device computed it; left out if the input is a constant */
    struct tensor initial;  /* what the device added the gradient to, if anything */
};

struct formula {
    void (*evaluate)(const struct evaluation *e);
    const void *context; /* usually the operation */
    struct tensor out;   /* as the device computed it */
    struct tensor dout;  /* the gradient of `out` that the backward pass was given, if there was one */
    struct formula_input inputs[FORMULA_MAX_INPUTS];
};

/* Records the output, and each input's gradient along a random direction. The gradients are recorded one by one, so
 * that a large one cannot hide the error of a small one. */
#define formula_check(...) formula_check_at(HARNESS_WHERE, __VA_ARGS__)
void formula_check_at(const char *where, struct harness *h, const struct formula *formula);

/* Requires `actual` to match `expected`, for a result that is known without a formula. */
#define formula_expect(...) formula_expect_at(HARNESS_WHERE, __VA_ARGS__)
void formula_expect_at(const char *where, struct harness *h, struct tensor actual, struct tensor expected,
                       enum precision precision);

/* Returns a copy of an input that an operation is about to overwrite. The self-test gets the input itself. */
struct tensor formula_save(struct harness *h, struct tensor input);

/* Terms that several formulas have. */

double formula_sigmoid(double x);
double formula_dot(const double *a, const double *b, size_t count);

/* out = weight * x / sqrt(mean(x^2) + epsilon). `weight` may be NULL for ones, and `out` may be x. */
void formula_rms_norm(const double *x, size_t count, const float *weight, float epsilon, double *out);
