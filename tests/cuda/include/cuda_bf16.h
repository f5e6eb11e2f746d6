#pragma once

#include "kernels/dtype.h"

struct __nv_bfloat16 {
    uint16_t bits;

    __nv_bfloat16() = default;
    explicit __nv_bfloat16(float value) : bits(bf16_from_float(value))
    {
    }
    explicit operator float() const
    {
        return float_from_bits((uint32_t)bits << 16);
    }
};
