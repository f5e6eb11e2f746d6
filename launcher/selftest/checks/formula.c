#include "launcher/selftest/checks/formula.h"

#define STEP 1e-5 /* of a finite difference */

static size_t elements(struct tensor tensor)
{
    return (size_t)tensor.rows * (size_t)tensor.width;
}

/* Returns NULL for a tensor that is left out. */
static double *download_doubles(struct harness *h, struct tensor tensor)
{
    if (!tensor.data)
        return NULL;
    const float *floats = harness_download(h, tensor);
    double *doubles = harness_host(h, elements(tensor), sizeof *doubles);
    for (size_t i = 0; i < elements(tensor); i++)
        doubles[i] = floats[i];
    return doubles;
}

static const double *evaluate(const struct formula *formula, struct evaluation e)
{
    e.out = harness_host(e.h, elements(formula->out), sizeof *e.out);
    formula->evaluate(&e);
    return e.out;
}

/* Returns the derivative of the sum of dout * out, as one input moves along `direction`. */
static double central_difference(const struct formula *formula, struct evaluation e, int input, const float *direction)
{
    size_t count = elements(formula->inputs[input].value);
    const float *start = harness_download(e.h, formula->inputs[input].value);
    const double *dout = download_doubles(e.h, formula->dout);
    double difference = 0;
    e.in[input] = harness_host(e.h, count, sizeof(double));
    for (int sign = -1; sign <= 1; sign += 2) {
        for (size_t i = 0; i < count; i++)
            e.in[input][i] = start[i] + sign * STEP * direction[i];
        difference += sign * formula_dot(dout, evaluate(formula, e), elements(formula->out));
    }
    return difference / (2 * STEP);
}

/* The tolerance is a share of the gradient's norm, which is about the size of a typical derivative. */
static void record_derivative(const char *where, const struct formula *formula, struct evaluation e, int input)
{
    struct harness *h = e.h;
    const struct formula_input *given = &formula->inputs[input];
    const double *gradient = download_doubles(h, given->gradient), *initial = download_doubles(h, given->initial);
    if (!gradient)
        return;
    const float *direction = harness_floats(h, elements(given->value));
    double derivative = 0, squares = 1e-6;
    for (size_t i = 0; i < elements(given->value); i++) {
        double element = gradient[i] - (initial ? initial[i] : 0);
        derivative += element * direction[i];
        squares += element * element;
    }
    float *value = harness_host(h, 1, sizeof *value);
    *value = (float)(h->is_reference ? central_difference(formula, e, input, direction) : derivative);
    harness_add_result(h, (struct harness_result){value, 1, FORMULA, where, sqrt(squares)});
}

void formula_check_at(const char *where, struct harness *h, const struct formula *formula)
{
    if (!h->unit_test)
        return;
    struct evaluation e = {h, formula->context};
    float *out = harness_download(h, formula->out);
    if (h->is_reference) {
        for (int i = 0; i < FORMULA_MAX_INPUTS; i++)
            e.in[i] = download_doubles(h, formula->inputs[i].value);
        const double *exact = evaluate(formula, e);
        for (size_t i = 0; i < elements(formula->out); i++)
            out[i] = (float)exact[i];
    }
    harness_add_result(h, (struct harness_result){out, elements(formula->out), FORMULA, where});
    for (int i = 0; i < FORMULA_MAX_INPUTS; i++)
        record_derivative(where, formula, e, i);
}

void formula_expect_at(const char *where, struct harness *h, struct tensor actual, struct tensor expected,
                       enum precision precision)
{
    if (h->unit_test)
        harness_record_at(where, h, h->is_reference ? expected : actual, precision);
}

struct tensor formula_save(struct harness *h, struct tensor input)
{
    return h->unit_test ? harness_copy(h, input, 0) : input;
}

double formula_sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

/* The formulas spend most of their time here, and it is the kernels that the sanitizers are meant to watch. */
__attribute__((no_sanitize("address", "undefined"))) double formula_dot(const double *a, const double *b, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

void formula_rms_norm(const double *x, size_t count, const float *weight, float epsilon, double *out)
{
    double rms = sqrt(formula_dot(x, x, count) / (double)count + epsilon);
    for (size_t i = 0; i < count; i++)
        out[i] = (weight ? weight[i] : 1) * x[i] / rms;
}
