/* The floating-point types in which weights and activations are stored. Kernels always accumulate in fp32. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Marks a function that is compiled both for the host and for GPU kernels. */
#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__
#else
#define HOST_DEVICE
#endif

enum dtype { DTYPE_F32, DTYPE_BF16, DTYPE_F16 };

static inline HOST_DEVICE size_t dtype_size(enum dtype dtype)
{
    return dtype == DTYPE_F32 ? 4 : 2;
}

static inline HOST_DEVICE float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Rounds to the nearest bf16 value, with ties to even, and returns its bits. */
static inline uint16_t bf16_from_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return (uint16_t)(is_nan ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline HOST_DEVICE float float_from_f16(uint16_t half)
{
    uint32_t magnitude = (uint32_t)(half & 0x7fff) << 13;
    bool special = (half & 0x7c00) == 0x7c00; /* infinity or NaN */
    /* The multiplication corrects the exponent's bias, and also normalizes a subnormal. */
    float value = special ? float_from_bits(magnitude | 0x7f800000) : float_from_bits(magnitude) * 0x1p112F;
    return half & 0x8000 ? -value : value;
}

/* Returns element `index` of an array as a float. The array need not be aligned. */
static inline HOST_DEVICE float dtype_read(enum dtype dtype, const void *data, size_t index)
{
    uint32_t bits = 0;
    memcpy(&bits, (const char *)data + index * dtype_size(dtype), dtype_size(dtype));
    if (dtype == DTYPE_F16)
        return float_from_f16((uint16_t)bits);
    return float_from_bits(dtype == DTYPE_BF16 ? bits << 16 : bits);
}
