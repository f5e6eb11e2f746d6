/* The gated RMSNorm after the delta rule, y = silu(z) * weight * x / rms(x), and its backward pass. A subwarp takes one
 * head of one row. */
#include "kernels/cuda/recurrence/recurrence.cuh"

template <bool BACKWARD>
INLINE void gated_norm_head(const struct gated_norm &op, struct tensor dy, size_t row, int column, int remaining,
                            const float (&weight)[VEC])
{
    MAIN_LOOP
    uint4 x_bits = load_packed(bf16_row(op.x, row) + column, remaining),
          z_bits = load_packed(bf16_row(op.z, row) + column, remaining);
    float x[VEC], z[VEC], y[VEC], g[VEC];
    if constexpr (BACKWARD)
        load_vector(g, bf16_row(dy, row) + column, remaining);
    unpack_vector(x, x_bits);
    unpack_vector(z, z_bits);
    float scale = rsqrtf(head_mean(x, x, op.size) + op.epsilon);
    UNROLLED
    for (int i = 0; i < VEC; i++) {
        float normed = x[i] * scale * weight[i], silu = z[i] * sigmoid(z[i]);
        y[i] = silu * normed;
        if constexpr (BACKWARD) {
            z[i] = g[i] * normed * silu_derivative(z[i]);
            g[i] *= silu * weight[i];
        }
    }
    store_vector(bf16_row(op.y, row) + column, remaining, y);
    if constexpr (BACKWARD) {
        head_norm_backward(x, op.size, scale, g);
        store_vector(bf16_row(op.z, row) + column, remaining, z);
        store_vector(bf16_row(dy, row) + column, remaining, g);
    }
}

/* If the total number of heads is odd, an idle subwarp completes the last warp, whose shuffles need all its lanes. */
template <bool BACKWARD>
static void launch_gated_norm(struct device *device, const struct gated_norm *host_op, struct tensor dy)
{
    const struct gated_norm op = *host_op;
    size_t heads = (size_t)(op.x.width / op.size), count = (size_t)op.x.rows * heads;
    size_t bytes = (BACKWARD ? 6 : 3) * tensor_bytes(op.x) + (size_t)op.size * sizeof(float);
    for_each<LANES_PER_HEAD>(
        device, ROUND_UP(count, WARP / LANES_PER_HEAD), bytes, [=] __device__(size_t item, int lane) {
            int remaining = item < count ? op.size - lane * VEC : 0;
            float weight[VEC];
            load_vector(weight, op.weight + lane * VEC, remaining);
            gated_norm_head<BACKWARD>(op, dy, item / heads, (int)(item % heads) * op.size + lane * VEC, remaining,
                                      weight);
        });
}

static void gated_norm_forward(struct device *device, const struct gated_norm *op)
{
    launch_gated_norm<false>(device, op, {});
}

void gated_norm_install(struct recurrence_ops *ops)
{
    ops->gated_norm = gated_norm_forward;
    ops->gated_norm_backward = launch_gated_norm<true>;
}
