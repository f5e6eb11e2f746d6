/* Random numbers without state: the value at an index of a stream depends on nothing else.
 * Initial adapters and seeded samples are defined by these functions, so their output must never change. */
#pragma once

#include <stdint.h>

/* The finalizer of SplitMix64. */
static inline uint64_t random_mix(uint64_t bits)
{
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
}

/* The result can name a further stream. */
static inline uint64_t random_at(uint64_t stream, uint64_t index)
{
    return random_mix(random_mix(stream) + (index + 1) * 0x9e3779b97f4a7c15);
}

/* Uniform in [0, 1). */
static inline double random_unit(uint64_t stream, uint64_t index)
{
    return (double)(random_at(stream, index) >> 11) * 0x1p-53;
}
