/* Counter-based random numbers. There is no generator state: a value is a pure function of a stream, which acts as the
 * seed, and an index. These functions define initial adapters and seeded samples, so their output must never change. */
#pragma once

#include <stdint.h>

/* Scrambles 64 bits with the finalizer of SplitMix64. */
static inline uint64_t random_mix(uint64_t bits)
{
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
}

/* Returns 64 random bits. The result can serve as another stream, which gives a stream for each index. */
static inline uint64_t random_at(uint64_t stream, uint64_t index)
{
    return random_mix(random_mix(stream) + (index + 1) * 0x9e3779b97f4a7c15);
}

/* Returns a number that is uniformly distributed in [0, 1). */
static inline double random_unit(uint64_t stream, uint64_t index)
{
    return (double)(random_at(stream, index) >> 11) * 0x1p-53;
}
