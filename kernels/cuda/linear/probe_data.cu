/* The operands on which cuBLAS's algorithms are compared, and the comparison.
 *
 * Along the depth, the second half of each operand mirrors the first, and in `in` it has the opposite sign. Every exact
 * sum is thus all but zero, and even a result that is rounded to bf16 shows each rounding on the way to it. */
#include "kernels/cuda/kernel.cuh"
#include "kernels/cuda/linear/blas.h"

/* A number of either sign between 2^-8 and 2^8, or a far smaller one in the middle, which has no partner. */
INLINE bf16 mirrored_item(unsigned line, int index, int depth, bool negates)
{
    const int partner = depth - 1 - index;
    unsigned bits = (2 * line + negates + 1) * 0x9e3779b1 + (unsigned)MIN(index, partner) * 0x85ebca6b;
    bits = (bits ^ bits >> 16) * 0x7feb352d;
    bits = (bits ^ bits >> 15) * 0x846ca68b >> 16;
    const unsigned least_exponent = index == partner ? 127 - 24 : 127 - 8;
    return (bf16)(((bits & 0x87ff) + (least_exponent << 7)) ^ (negates && index > partner ? 0x8000 : 0));
}

static void fill(struct device *device, struct tensor tensor, bool is_in, bool depth_runs_down)
{
    for_each<WARP>(device, tensor.rows, tensor_bytes(tensor), [=] __device__(size_t row, int lane) {
        for (int column = lane; column < tensor.width; column += WARP)
            bf16_row(tensor, row)[column] =
                depth_runs_down
                    ? mirrored_item(column, (int)row, tensor.rows, false)
                    : mirrored_item((unsigned)(is_in ? row % PROBE_PATTERNS : row), column, tensor.width, is_in);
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

/* Both types are compared as 16-bit words. */
void probe_compare(struct device *device, struct tensor out, struct tensor expected, int *differs)
{
    const size_t words = dtype_size(out.dtype) / sizeof(bf16), stride = out.stride * words;
    const int width = out.width * (int)words;
    const size_t chunks = CEIL_DIV(width, CHUNK);
    size_t bytes = 2 * tensor_bytes(out) + tensor_bytes(tensor_rows(expected, 0, PROBE_PATTERNS));
    for_each(device, out.rows * chunks, bytes, [=] __device__(size_t item) {
        const size_t row = item / chunks, first = item % chunks * CHUNK;
        const int left = width - (int)first;
        bf16 *own = (bf16 *)out.data + row * stride + first;
        const uint4 a = load_bits(own, left);
        const uint4 b = load_bits((const bf16 *)expected.data + row % PROBE_PATTERNS * stride + first, left);
        if (a.x != b.x || a.y != b.y || a.z != b.z || a.w != b.w)
            *differs = 1;
        store_bits(own, left, {~0U, ~0U, ~0U, ~0U});
    });
}
