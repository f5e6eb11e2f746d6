/* How much work a tenant has had done, and how a run is getting on: plain data, and the arithmetic on it. */
#pragma once

#include <stdint.h>

#define METER_SECONDS 60 /* over which a rate is taken */

struct meter {
    uint64_t total;
    int64_t latest; /* second */
    double seconds[METER_SECONDS];
};

/* For work that has just ended. It counts as spread over the time that it took. */
void meter_add(struct meter *meter, uint64_t amount, double began, double now);
/* Per second. */
double meter_rate(const struct meter *meter, double now);

struct point {
    int64_t step;
    float loss, gradient_norm, tokens_per_second;
};

#define CURVE_POINTS 256

/* Every step at first, then every second one, and so on. The last point is always the latest step. */
struct curve {
    struct point points[CURVE_POINTS];
    int count, thinnings;
};

/* A step that is not later than the last, as after loading a checkpoint, takes the place of those from there on. */
void curve_add(struct curve *curve, struct point point);
