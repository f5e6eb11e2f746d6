/* Fills the operands on which the probe tests cuBLAS's algorithms, with a warp per row, and compares the results, with
 * a thread per vector.
 *
 * Along the K dimension, the second half of each operand mirrors the first, and in `in` it has the opposite sign. Every
 * exact sum is thus almost zero, so even a result in bf16 reveals the roundings of the partial sums. */
#include "kernels/cuda/kernel.cuh"
#include "kernels/cuda/linear/blas.h"

/* Returns a pseudorandom number of either sign, with a magnitude between 2^-8 and 2^8. The middle element of an odd K
 * has no mirror image to cancel it, and is far smaller. */
INLINE bf16 mirrored_element(unsigned line, int index, int k_size, bool negates)
{
    const int partner = k_size - 1 - index;
    unsigned bits = (2 * line + negates + 1) * 0x9e3779b1 + (unsigned)MIN(index, partner) * 0x85ebca6b;
    bits = (bits ^ bits >> 16) * 0x7feb352d;
    bits = (bits ^ bits >> 15) * 0x846ca68b >> 16;
    const unsigned min_exponent = index == partner ? 127 - 24 : 127 - 8;
    return (bf16)(((bits & 0x87ff) + (min_exponent << 7)) ^ (negates && index > partner ? 0x8000 : 0));
}

static void fill(struct device *device, struct tensor tensor, bool is_in, bool k_is_rows)
{
    for_each<WARP>(device, tensor.rows, tensor_bytes(tensor), [=] __device__(size_t row, int lane) {
        for (int column = lane; column < tensor.width; column += WARP)
            bf16_row(tensor, row)[column] = k_is_rows ? mirrored_element(column, (int)row, tensor.rows, false)
                                                      : mirrored_element((unsigned)(is_in ? row % PROBE_PATTERNS : row),
                                                                         column, tensor.width, is_in);
    });
}

void probe_fill_in(struct device *device, struct tensor in)
{
    fill(device, in, true, false);
}

void probe_fill_weight(struct device *device, struct tensor weight, bool backward)
{
    fill(device, weight, false, backward);
}

/* Compares bf16 and fp32 alike, as 16-bit words. */
void probe_compare(struct device *device, struct tensor out, struct tensor expected, int *differs)
{
    const size_t words = dtype_size(out.dtype) / sizeof(bf16), stride = out.stride * words;
    const int width = out.width * (int)words;
    const size_t vectors_per_row = CEIL_DIV(width, VEC);
    size_t bytes = 2 * tensor_bytes(out) + tensor_bytes(tensor_rows(expected, 0, PROBE_PATTERNS));
    for_each(device, out.rows * vectors_per_row, bytes, [=] __device__(size_t item) {
        const size_t row = item / vectors_per_row, first = item % vectors_per_row * VEC;
        const int remaining = width - (int)first;
        bf16 *actual = (bf16 *)out.data + row * stride + first;
        const uint4 a = load_packed(actual, remaining);
        const uint4 b = load_packed((const bf16 *)expected.data + row % PROBE_PATTERNS * stride + first, remaining);
        if (a.x != b.x || a.y != b.y || a.z != b.z || a.w != b.w)
            *differs = 1;
        store_packed(actual, remaining, {~0U, ~0U, ~0U, ~0U});
    });
}
