/* The backward pass of SwiGLU, with a warp per row. The forward pass is fused into the projection: see
 * `store_panel`. */
#include "kernels/cuda/linear/warp_tile.cuh"

/* Recomputes a row of `hidden`, and replaces its gate and up with their gradients. Returns this lane's part of the
 * gradient of the row's scale. */
INLINE float row_backward(const struct swiglu &op, bf16 *gates, const bf16 *dhidden, size_t row, int lane)
{
    const int width = op.hidden.width;
    const float scale = swiglu_scale(op, row);
    float dscale = 0;
    for (int first = lane * VEC; first < width; first += WARP * VEC) {
        MAIN_LOOP
        const int remaining = width - first;
        const uint4 gate_bits = load_packed(gates + first, remaining),
                    up_bits = load_packed(gates + width + first, remaining);
        const uint4 dhidden_bits = load_packed(dhidden + first, remaining);
        float hidden[VEC], dgate[VEC], dup[VEC];
        UNROLLED
        for (int i = 0; i < VEC; i++) {
            float gate = element_of(gate_bits, i), up = element_of(up_bits, i), dscaled = element_of(dhidden_bits, i);
            float unscaled = swiglu_of(gate, up), dunscaled = dscaled * scale;
            hidden[i] = unscaled * scale;
            dgate[i] = dunscaled * up * silu_derivative(gate);
            dup[i] = dunscaled * (gate * sigmoid(gate));
            dscale = fmaf(dscaled, unscaled, dscale);
        }
        store_vector(bf16_row(op.hidden, row) + first, remaining, hidden);
        store_vector(gates + first, remaining, dgate);
        store_vector(gates + width + first, remaining, dup);
    }
    return dscale;
}

static void swiglu_backward(struct device *device, const struct swiglu *host_op, struct tensor gate_up,
                            struct tensor dhidden, struct tensor dscales)
{
    const struct swiglu op = *host_op;
    size_t bytes = 2 * tensor_bytes(gate_up) + tensor_bytes(dhidden) + tensor_bytes(op.hidden);
    for_each<WARP>(device, op.hidden.rows, bytes, [=] __device__(size_t row, int lane) {
        if (op.used_rows && row >= (size_t)*op.used_rows)
            return;
        float dscale = row_backward(op, bf16_row(gate_up, row), bf16_row(dhidden, row), row, lane);
        if (!dscales.data)
            return;
        const float scale = swiglu_scale(op, row);
        dscale = warp_reduce_sum(dscale) * (op.sigmoid ? scale * (1 - scale) : 1);
        if (lane == 0 && dscales.dtype == DTYPE_F32)
            *tensor_floats(dscales, row) = dscale;
        else if (lane == 0)
            *bf16_row(dscales, row) = (bf16)pack_bf16(dscale, 0);
    });
}

void swiglu_install(struct device *device)
{
    device->linear.swiglu_backward = swiglu_backward;
}
