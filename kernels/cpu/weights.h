/* The CPU's layout of packed weights. A matrix is cut into "panels" of LANES outputs, and the last panel is padded. A
 * matmul reads each panel sequentially, and gets one vector for each input.
 *
 * A plain panel is [inputs][LANES].
 *
 * A quantized panel has, for each group, its LANES scales and then its codes in "steps" of STEP_INPUTS inputs:
 *
 *     8-bit codes   [2][LANES] words of 32 bits; byte b of a word has input b in the first row, and b + 4 in the second
 *     4-bit codes   [LANES] words of 32 bits; byte b of a word has input b in its low half and b + 4 in its high half
 *
 * Steps are aligned to groups, so the first and the last may have places that are no inputs of the matrix. An input's
 * "place" is its index plus the quantization's offset. */
#pragma once

#include "base/memory.h"
#include "kernels/cpu/state.h"

#define STEP_INPUTS 8

/* Returns the bytes of one step's codes. */
static inline size_t panel_step_bytes(enum format format)
{
    return (size_t)format_traits(format).bits * STEP_INPUTS * LANES / 8;
}

/* Returns where in a quantized panel the step with this place starts. */
static inline size_t panel_step_offset(const struct quantization *quantization, size_t place)
{
    size_t steps = place / STEP_INPUTS - (size_t)quantization->offset / STEP_INPUTS;
    size_t groups = place / (size_t)quantization->group + 1;
    return steps * panel_step_bytes(quantization->format) + groups * LANES * scale_size(quantization->scale_type);
}

/* Returns where in a quantized panel a group's scales start. */
static inline size_t panel_scales_offset(const struct quantization *quantization, size_t group)
{
    size_t first_step = panel_step_offset(quantization, group * (size_t)quantization->group);
    return group == 0 ? 0 : first_step - LANES * scale_size(quantization->scale_type);
}

static inline size_t panel_bytes(const struct matrix *matrix)
{
    const struct quantization *quantization = &matrix->quantization;
    if (quantization->format == FORMAT_PLAIN || matrix->inputs == 0)
        return (size_t)matrix->inputs * LANES * dtype_size(matrix->dtype);
    return panel_step_offset(quantization, (size_t)(quantization->offset + matrix->inputs - 1)) +
           panel_step_bytes(quantization->format);
}

/* These implement the device's functions of the same names. */
size_t cpu_packed_size(const struct matrix *shape);
void cpu_pack(const struct matrix *shape, const struct matrix_source *source, void *host);
void cpu_randomize(struct device *device, const struct matrix *packed, const struct random_matrix *random);
