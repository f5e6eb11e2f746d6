/* The backward pass of SwiGLU. Its forward pass is part of the projection: see store_panel. */
#include "kernels/cuda/linear/panel.cuh"

/* Returns this lane's terms of the gradient of the factor by which the row is scaled. */
INLINE float row_backward(const struct swiglu &op, bf16 *gates, const bf16 *dhidden, size_t row, int lane)
{
    const int width = op.hidden.width;
    const float scale = swiglu_scale(op, row);
    float dscale = 0;
    for (int first = lane * CHUNK; first < width; first += WARP * CHUNK) {
        MAIN_LOOP
        const int left = width - first;
        const uint4 gate_bits = load_bits(gates + first, left), up_bits = load_bits(gates + width + first, left);
        const uint4 dhidden_bits = load_bits(dhidden + first, left);
        float hidden[CHUNK], dgate[CHUNK], dup[CHUNK];
        UNROLLED
        for (int i = 0; i < CHUNK; i++) {
            float gate = item_of(gate_bits, i), up = item_of(up_bits, i), dscaled = item_of(dhidden_bits, i);
            float unscaled = swiglu_of(gate, up), dunscaled = dscaled * scale;
            hidden[i] = unscaled * scale;
            dgate[i] = dunscaled * up * silu_derivative(gate);
            dup[i] = dunscaled * (gate * sigmoid(gate));
            dscale = fmaf(dscaled, unscaled, dscale);
        }
        store_chunk(bf16_row(op.hidden, row) + first, left, hidden);
        store_chunk(gates + first, left, dgate);
        store_chunk(gates + width + first, left, dup);
    }
    return dscale;
}

static void swiglu_backward(struct device *device, const struct swiglu *given, struct tensor gate_up,
                            struct tensor dhidden, struct tensor dscales)
{
    const struct swiglu op = *given;
    size_t bytes = 2 * tensor_bytes(gate_up) + tensor_bytes(dhidden) + tensor_bytes(op.hidden);
    for_each<WARP>(device, op.hidden.rows, bytes, [=] __device__(size_t row, int lane) {
        if (op.used_rows && row >= (size_t)*op.used_rows)
            return;
        float dscale = row_backward(op, bf16_row(gate_up, row), bf16_row(dhidden, row), row, lane);
        if (!dscales.data)
            return;
        const float scale = swiglu_scale(op, row);
        dscale = team_sum(dscale) * (op.sigmoid ? scale * (1 - scale) : 1);
        if (lane == 0 && dscales.dtype == DTYPE_F32)
            *tensor_floats(dscales, row) = dscale;
        else if (lane == 0)
            *bf16_row(dscales, row) = (bf16)pack_bf16(dscale, 0);
    });
}

void install_swiglu(struct device *device)
{
    device->linear.swiglu_backward = swiglu_backward;
}
