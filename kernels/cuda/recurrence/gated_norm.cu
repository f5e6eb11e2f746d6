/* The gated norm after a delta rule. A team of lanes takes each head of each row. */
#include "kernels/cuda/recurrence/recurrence.cuh"

template <bool BACKWARD>
INLINE void gate_head(const struct gated_norm &op, struct tensor dy, size_t row, int column, int left,
                      const float (&weight)[CHUNK])
{
    MAIN_LOOP
    uint4 x_bits = load_bits(bf16_row(op.x, row) + column, left),
          z_bits = load_bits(bf16_row(op.z, row) + column, left);
    float x[CHUNK], z[CHUNK], y[CHUNK], g[CHUNK];
    if constexpr (BACKWARD)
        load_chunk(g, bf16_row(dy, row) + column, left);
    widen_bits(x, x_bits);
    widen_bits(z, z_bits);
    float scale = rsqrtf(head_mean(x, x, op.size) + op.epsilon);
    UNROLLED
    for (int i = 0; i < CHUNK; i++) {
        float normed = x[i] * scale * weight[i], silu = z[i] * sigmoid(z[i]);
        y[i] = silu * normed;
        if constexpr (BACKWARD) {
            z[i] = g[i] * normed * silu_derivative(z[i]);
            g[i] *= silu * weight[i];
        }
    }
    store_chunk(bf16_row(op.y, row) + column, left, y);
    if constexpr (BACKWARD) {
        head_norm_backward(x, op.size, scale, g);
        store_chunk(bf16_row(op.z, row) + column, left, z);
        store_chunk(bf16_row(dy, row) + column, left, g);
    }
}

/* If the heads are odd in number, a team with nothing left keeps the last warp whole. */
template <bool BACKWARD> static void gate_heads(struct device *device, const struct gated_norm *given, struct tensor dy)
{
    const struct gated_norm op = *given;
    size_t heads = (size_t)(op.x.width / op.size), count = (size_t)op.x.rows * heads;
    size_t bytes = (BACKWARD ? 6 : 3) * tensor_bytes(op.x) + (size_t)op.size * sizeof(float);
    for_each<HEAD_TEAM>(device, ROUND_UP(count, WARP / HEAD_TEAM), bytes, [=] __device__(size_t item, int lane) {
        int left = item < count ? op.size - lane * CHUNK : 0;
        float weight[CHUNK];
        load_chunk(weight, op.weight + lane * CHUNK, left);
        gate_head<BACKWARD>(op, dy, item / heads, (int)(item % heads) * op.size + lane * CHUNK, left, weight);
    });
}

static void gated_norm_forward(struct device *device, const struct gated_norm *op)
{
    gate_heads<false>(device, op, {});
}

void gated_norm_install(struct recurrence_ops *ops)
{
    ops->gated_norm = gated_norm_forward;
    ops->gated_norm_backward = gate_heads<true>;
}
