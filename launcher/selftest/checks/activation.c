/* Checks of the activations' backward pass by itself, on inputs that every device has exactly. The checks of networks
 * require that the forward pass, which is fused into a projection, gives the same `hidden`. */
#include "launcher/selftest/checks/activation.h"

static double function_formula(struct activation_function f, double gate, double up)
{
    switch (f.kind) {
    case ACTIVATION_SWIGLU:
        return gate * formula_sigmoid(gate) * up;
    case ACTIVATION_GEGLU:
        return gate / 2 * (1 + tanh(sqrt(2 / M_PI) * (gate + 0.044715 * gate * gate * gate))) * up;
    case ACTIVATION_CLAMPED_SWIGLU:
        gate = fmin(gate, f.limit);
        return gate * formula_sigmoid(f.alpha * gate) * (fmax(-f.limit, fmin(up, f.limit)) + 1);
    default:
        return up > 0 ? up * up : 0;
    }
}

/* The inputs are gate and up side by side, and the scales. */
static void activation_formula(const struct evaluation *e)
{
    const struct activation *op = e->context;
    size_t width = op->hidden.width, gate_width = activation_is_gated(op->function) ? width : 0;
    for (size_t row = 0; row < (size_t)op->hidden.rows; row++) {
        const double *gate = e->in[0] + row * (gate_width + width), *up = gate + gate_width;
        double scale = !e->in[1] ? 1 : op->sigmoid ? formula_sigmoid(e->in[1][row]) : e->in[1][row];
        for (size_t i = 0; i < width; i++)
            e->out[row * width + i] = function_formula(op->function, gate[i], up[i]) * scale;
    }
}

void activation_check_formula(struct harness *h, const struct activation *op, struct tensor gate_up,
                              struct tensor dhidden, struct tensor dgate_up, struct tensor dscales)
{
    formula_check(h, &(struct formula){
                         activation_formula, op, op->hidden, dhidden, {{gate_up, dgate_up}, {op->scales, dscales}}});
}

static void run_activation(struct harness *h, struct activation_function function, int rows, int width)
{
    struct activation op = {function, harness_blank(h, h->device->activations, rows, width),
                            harness_tensor(h, DTYPE_F32, rows, 1)};
    struct tensor gate_up = harness_activations(h, rows, (1 + activation_is_gated(function)) * width);
    struct tensor dgate_up = harness_copy(h, gate_up, 0), dhidden = harness_activations(h, rows, width);
    struct tensor dscales = harness_blank(h, DTYPE_F32, rows, 1);
    h->device->linear.activation_backward(h->device, &op, dgate_up, dhidden, dscales);
    harness_record(h, op.hidden, ACTIVATIONS);
    harness_record(h, dgate_up, ACTIVATIONS);
    harness_record(h, dscales, FP32);
    activation_check_formula(h, &op, gate_up, dhidden, dgate_up, dscales);
}

/* Where the inputs are exact in bf16, some of them are exactly at the clamp's limit. */
static void check_activations(struct harness *h)
{
    for (enum activation_kind kind = 0; kind <= ACTIVATION_SQUARED_RELU; kind++)
        run_activation(h, (struct activation_function){kind, 1.702F, 0.5F}, 5, 275);
}

const struct check activation_checks[] = {
    {"activations", check_activations},
    {0},
};
