/* The functions of routing.c and activation.c that linear.c uses. */
#pragma once

#include "kernels/cpu/ops/ops.h"

void routing_install(struct device *device) PER_TARGET(routing_install);
void activation_install(struct device *device) PER_TARGET(activation_install);

/* Returns the first of a local expert's permuted rows whose batch row is at least `row`, or the end of the expert's
 * permuted rows if there is none. */
int routing_lower_bound(const struct routing *routing, int expert, int row) PER_TARGET(routing_lower_bound);

/* Copies each row of x to its permuted rows. */
void routing_dispatch(struct cpu *cpu, const struct routing *routing, struct tensor x, struct tensor permuted)
    PER_TARGET(routing_dispatch);

/* Sums each batch row's permuted rows into y, best expert first. With `accumulates`, the sum starts from y. */
void routing_combine(struct cpu *cpu, const struct routing *routing, struct tensor permuted, bool accumulates,
                     struct tensor y) PER_TARGET(routing_combine);

/* Sets op->hidden from `gate_up`. */
void activation_forward(struct cpu *cpu, const struct activation *op, struct tensor gate_up)
    PER_TARGET(activation_forward);
