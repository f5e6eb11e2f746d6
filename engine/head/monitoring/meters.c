#include "engine/head/monitoring/meters.h"

#include <math.h>

static int slot_of(int64_t second)
{
    return (int)((second % METER_SECONDS + METER_SECONDS) % METER_SECONDS);
}

void meter_add(struct meter *meter, uint64_t amount, double began, double now)
{
    int64_t latest = (int64_t)floor(now);
    began = fmin(began, now - 1e-3);
    for (int64_t second = latest; second > latest - METER_SECONDS; second--) {
        double overlap = fmax(fmin((double)second + 1, now) - fmax((double)second, began), 0);
        double *slot = &meter->seconds[slot_of(second)];
        *slot = (second > meter->latest ? 0 : *slot) + (double)amount * overlap / (now - began);
    }
    meter->latest = latest;
    meter->total += amount;
}

double meter_rate(const struct meter *meter, double now)
{
    double sum = 0;
    for (int64_t second = meter->latest; second > (int64_t)floor(now) - METER_SECONDS; second--)
        sum += meter->seconds[slot_of(second)];
    return sum / METER_SECONDS;
}

static void thin(struct curve *curve)
{
    int kept = 0;
    curve->thinnings++;
    for (int i = 0; i < curve->count; i++)
        if (curve->points[i].step % ((int64_t)1 << curve->thinnings) == 0)
            curve->points[kept++] = curve->points[i];
    curve->count = kept;
}

void curve_add(struct curve *curve, struct curve_point point)
{
    for (; curve->count > 0; curve->count--) {
        int64_t last = curve->points[curve->count - 1].step;
        if (last < point.step && last % ((int64_t)1 << curve->thinnings) == 0)
            break;
    }
    if (curve->count == 0)
        curve->thinnings = 0;
    while (curve->count == CURVE_POINTS)
        thin(curve);
    curve->points[curve->count++] = point;
}
