/* The backward pass of an MLP's activation, with a warp per row. The forward pass is fused into the projection: see
 * `store_panel`. */
#include "kernels/cuda/linear/warp_tile.cuh"

/* These two recompute a row of `hidden`, and replace its inputs with their gradients. They return this lane's part of
 * the gradient of the row's scale. */
INLINE float glu_backward(const struct glu &glu, bf16 *gates, const bf16 *dhidden, int width, float scale, bf16 *out)
{
    float dscale = 0;
    for (int first = threadIdx.x % WARP * VEC; first < width; first += WARP * VEC) {
        MAIN_LOOP
        const int remaining = width - first;
        const uint4 gate_bits = load_packed(gates + first, remaining),
                    up_bits = load_packed(gates + width + first, remaining);
        const uint4 dhidden_bits = load_packed(dhidden + first, remaining);
        float hidden[VEC], dgate[VEC], dup[VEC];
        UNROLLED
        for (int i = 0; i < VEC; i++) {
            const glu_factors f = glu_factors_of(glu, element_of(gate_bits, i), element_of(up_bits, i));
            const float unscaled = f.gate * f.up, dscaled = element_of(dhidden_bits, i), dunscaled = dscaled * scale;
            hidden[i] = unscaled * scale;
            dgate[i] = dunscaled * f.up * f.gate_derivative;
            dup[i] = dunscaled * f.gate * f.up_derivative;
            dscale = fmaf(dscaled, unscaled, dscale);
        }
        store_vector(out + first, remaining, hidden);
        store_vector(gates + first, remaining, dgate);
        store_vector(gates + width + first, remaining, dup);
    }
    return dscale;
}

INLINE float squared_relu_backward(bf16 *ups, const bf16 *dhidden, int width, float scale, bf16 *out)
{
    float dscale = 0;
    for (int first = threadIdx.x % WARP * VEC; first < width; first += WARP * VEC) {
        MAIN_LOOP
        const int remaining = width - first;
        const uint4 up_bits = load_packed(ups + first, remaining),
                    dhidden_bits = load_packed(dhidden + first, remaining);
        float hidden[VEC], dup[VEC];
        UNROLLED
        for (int i = 0; i < VEC; i++) {
            const float root = relu(element_of(up_bits, i)), dscaled = element_of(dhidden_bits, i);
            hidden[i] = root * root * scale;
            dup[i] = dscaled * scale * (2 * root);
            dscale = fmaf(dscaled, root * root, dscale);
        }
        store_vector(out + first, remaining, hidden);
        store_vector(ups + first, remaining, dup);
    }
    return dscale;
}

static void activation_backward(struct device *device, const struct activation *host_op, struct tensor gate_up,
                                struct tensor dhidden, struct tensor dscales)
{
    const struct activation op = *host_op;
    const struct glu glu = activation_glu(op.function);
    size_t bytes = 2 * tensor_bytes(gate_up) + tensor_bytes(dhidden) + tensor_bytes(op.hidden);
    for_each<WARP>(device, op.hidden.rows, bytes, [=] __device__(size_t row, int lane) {
        if (op.used_rows && row >= (size_t)*op.used_rows)
            return;
        const float scale = activation_scale(op, row);
        bf16 *inputs = bf16_row(gate_up, row), *hidden = bf16_row(op.hidden, row);
        float dscale = activation_is_gated(op.function)
                           ? glu_backward(glu, inputs, bf16_row(dhidden, row), op.hidden.width, scale, hidden)
                           : squared_relu_backward(inputs, bf16_row(dhidden, row), op.hidden.width, scale, hidden);
        if (!dscales.data)
            return;
        dscale = warp_reduce_sum(dscale) * (op.sigmoid ? scale * (1 - scale) : 1);
        if (lane == 0 && dscales.dtype == DTYPE_F32)
            *tensor_floats(dscales, row) = dscale;
        else if (lane == 0)
            *bf16_row(dscales, row) = (bf16)pack_bf16(dscale, 0);
    });
}

void activation_install(struct device *device)
{
    device->linear.activation_backward = activation_backward;
}
