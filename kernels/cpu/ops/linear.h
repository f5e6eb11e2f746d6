/* What the projections use from routing.c and swiglu.c. */
#pragma once

#include "kernels/cpu/ops/ops.h"

void routing_install(struct device *device) PER_TARGET(routing_install);
void swiglu_install(struct device *device) PER_TARGET(swiglu_install);

/* Returns the expert's first place for this row or a later one. */
int routing_lower_bound(const struct routing *routing, int expert, int row) PER_TARGET(routing_lower_bound);

/* Copies each row of x to its places. */
void routing_dispatch(struct cpu *cpu, const struct routing *routing, struct tensor x, struct tensor permuted)
    PER_TARGET(routing_dispatch);

/* Adds up each row's places, best expert first. */
void routing_combine(struct cpu *cpu, const struct routing *routing, struct tensor permuted, bool accumulates,
                     struct tensor y) PER_TARGET(routing_combine);

void swiglu_forward(struct cpu *cpu, const struct swiglu *op, struct tensor gate_up) PER_TARGET(swiglu_forward);
