/* The language of device code, for a host compiler. */
#pragma once

#include "tests/cuda/stand_in.h"

#include <cmath>
#include <cstring>

#undef __shared__
#undef __device__
#undef __global__
#undef __forceinline__
#undef __launch_bounds__
#define __shared__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __syncthreads() stand_in::block_barrier(__FILE__, __LINE__)
#define __syncwarp() stand_in::warp_barrier(__FILE__, __LINE__)

struct stand_in_index {
    unsigned x;
};
extern stand_in_index threadIdx, blockIdx, gridDim;

template <class Value> Value __shfl_xor_sync(unsigned mask, Value value, int distance)
{
    unsigned long long bits = 0;
    memcpy(&bits, &value, sizeof value);
    const unsigned long long *all = stand_in::warp_exchange(mask, bits);
    memcpy(&value, &all[threadIdx.x % 32 ^ distance], sizeof value);
    return value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote)
{
    const unsigned long long *all = stand_in::warp_exchange(mask, vote);
    unsigned votes = 0;
    for (int lane = 0; lane < 32; lane++)
        votes |= (unsigned)all[lane] << lane;
    return votes;
}

#define __popc __builtin_popcount
#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)

/* The arguments are copied now, and what they point to is read later. */
template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...), Arguments... arguments)
{
    static_assert((sizeof(Parameters) + ...) <= 4096);
    return stand_in::launch(config, (const void *)kernel, [=] { kernel(arguments...); });
}
