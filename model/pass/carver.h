/* Hands out consecutive parts of a block of memory. Without a block, it only adds up their sizes. */
#pragma once

#include "base/memory.h"

struct carver {
    char *base;
    size_t used;
};

static inline void *carve(struct carver *carver, size_t count, size_t size)
{
    size_t start = carver->used;
    carver->used += ROUND_UP(count * size, 256);
    return carver->base ? carver->base + start : NULL;
}

static inline float *carve_rows(struct carver *carver, int rows, int width)
{
    return carve(carver, (size_t)rows * (size_t)width, sizeof(float));
}
