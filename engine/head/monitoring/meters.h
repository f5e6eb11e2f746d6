/* A meter measures a tenant's tokens per second, and a curve holds a run's loss over its steps. Both are plain data. */
#pragma once

#include <stdint.h>

#define METER_SECONDS 60 /* the window over which a rate is taken */

struct meter {
    uint64_t total;
    int64_t latest; /* the last second for which `seconds` is up to date */
    double seconds[METER_SECONDS];
};

/* Adds work that has just ended, spread evenly over the time that it took. */
void meter_add(struct meter *meter, uint64_t amount, double began, double now);
/* Returns the amount per second, averaged over the window. */
double meter_rate(const struct meter *meter, double now);

struct curve_point {
    int64_t step;
    float loss, gradient_norm, tokens_per_second;
};

#define CURVE_POINTS 256

/* A curve has a point for every step until it is full, then for every second step, and so on. The last point is
 * always the latest step. */
struct curve {
    struct curve_point points[CURVE_POINTS];
    int count, thinnings;
};

/* Appends a point. If its step is not the latest, as after loading a checkpoint, it replaces the points from that
 * step on. */
void curve_add(struct curve *curve, struct curve_point point);
