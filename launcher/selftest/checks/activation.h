/* What the checks of networks need from the checks of activations. */
#pragma once

#include "launcher/selftest/checks/formula.h"

/* Holds op->hidden, and the gradients that the device computed from `dhidden`, to the activation's formula. */
void activation_check_formula(struct harness *h, const struct activation *op, struct tensor gate_up,
                              struct tensor dhidden, struct tensor dgate_up, struct tensor dscales);
