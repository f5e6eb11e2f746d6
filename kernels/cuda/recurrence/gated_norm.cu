/* The gated RMSNorm after a scan (`struct gated_norm`), and its backward pass. If the gate comes after the norm, a
 * group is a head, which a subwarp holds in its registers. If it comes first, a group is many heads wide, and a warp
 * goes through it twice: the second time its data comes from the cache. */
#include "kernels/cuda/recurrence/recurrence.cuh"

template <bool BACKWARD>
INLINE void norm_then_gate(const struct gated_norm &op, struct tensor dy, size_t row, int column, int remaining,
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
        float normed = x[i] * scale * weight[i], gate_value = sigmoid(z[i]);
        float gate = op.gate == NORM_THEN_SILU ? z[i] * gate_value : gate_value;
        y[i] = gate * normed;
        if constexpr (BACKWARD) {
            z[i] = g[i] * normed * (op.gate == NORM_THEN_SILU ? silu_derivative(z[i]) : gate * (1 - gate));
            g[i] *= gate * weight[i];
        }
    }
    store_vector(bf16_row(op.y, row) + column, remaining, y);
    if constexpr (BACKWARD) {
        head_norm_backward(x, op.size, scale, g);
        store_vector(bf16_row(op.z, row) + column, remaining, z);
        store_vector(bf16_row(dy, row) + column, remaining, g);
    }
}

/* One vector of a group. `g` is the gradient of the normalized values, and `gated` is silu(z) * x. */
struct gated_vector {
    float x[VEC], z[VEC], weight[VEC], g[VEC], gated[VEC];
};

template <bool BACKWARD>
INLINE gated_vector load_gated(const struct gated_norm &op, struct tensor dy, size_t row, int column, int remaining)
{
    gated_vector v = {};
    load_vector(v.weight, op.weight + column, remaining);
    MAIN_LOOP
    load_vector(v.x, bf16_row(op.x, row) + column, remaining);
    load_vector(v.z, bf16_row(op.z, row) + column, remaining);
    if constexpr (BACKWARD)
        load_vector(v.g, bf16_row(dy, row) + column, remaining);
    UNROLLED
    for (int i = 0; i < VEC; i++) {
        v.gated[i] = v.z[i] * sigmoid(v.z[i]) * v.x[i];
        v.g[i] *= v.weight[i];
    }
    return v;
}

template <bool BACKWARD>
INLINE void gate_then_norm(const struct gated_norm &op, struct tensor dy, size_t row, int first, int lane)
{
    int end = first + op.size;
    float squares = 0, dot = 0;
    ROLLED
    for (int column = first + lane * VEC; column < end; column += WARP * VEC) {
        gated_vector v = load_gated<BACKWARD>(op, dy, row, column, end - column);
        UNROLLED
        for (int i = 0; i < VEC; i++) {
            squares = fmaf(v.gated[i], v.gated[i], squares);
            dot = fmaf(v.g[i], v.gated[i], dot);
        }
    }
    float scale = rsqrtf(__fdividef(warp_reduce_sum(squares), (float)op.size) + op.epsilon);
    float gated_factor = BACKWARD ? -scale * scale * scale * __fdividef(warp_reduce_sum(dot), (float)op.size) : 0;
    ROLLED
    for (int column = first + lane * VEC; column < end; column += WARP * VEC) {
        gated_vector v = load_gated<BACKWARD>(op, dy, row, column, end - column);
        float y[VEC], dx[VEC], dz[VEC];
        UNROLLED
        for (int i = 0; i < VEC; i++) {
            float dgated = fmaf(v.gated[i], gated_factor, scale * v.g[i]);
            y[i] = v.gated[i] * scale * v.weight[i];
            dx[i] = dgated * (v.z[i] * sigmoid(v.z[i]));
            dz[i] = dgated * v.x[i] * silu_derivative(v.z[i]);
        }
        store_vector(bf16_row(op.y, row) + column, end - column, y);
        if constexpr (BACKWARD) {
            store_vector(bf16_row(op.z, row) + column, end - column, dz);
            store_vector(bf16_row(dy, row) + column, end - column, dx);
        }
    }
}

template <bool BACKWARD>
static void launch_gated_norm(struct device *device, const struct gated_norm *host_op, struct tensor dy)
{
    const struct gated_norm op = *host_op;
    size_t groups = (size_t)(op.x.width / op.size), count = (size_t)op.x.rows * groups;
    size_t weights = (size_t)(op.gate == SILU_THEN_NORM ? op.x.width : op.size);
    size_t bytes = (BACKWARD ? 6 : 3) * tensor_bytes(op.x) + weights * sizeof(float);
    if (op.gate == SILU_THEN_NORM) {
        for_each<WARP>(device, count, bytes, [=] __device__(size_t item, int lane) {
            gate_then_norm<BACKWARD>(op, dy, item / groups, (int)(item % groups) * op.size, lane);
        });
        return;
    }
    /* If the count is odd, an idle subwarp completes the last warp, whose shuffles need all its lanes. */
    for_each<LANES_PER_HEAD>(
        device, ROUND_UP(count, WARP / LANES_PER_HEAD), bytes, [=] __device__(size_t item, int lane) {
            int remaining = item < count ? op.size - lane * VEC : 0;
            float weight[VEC];
            load_vector(weight, op.weight + lane * VEC, remaining);
            norm_then_gate<BACKWARD>(op, dy, item / groups, (int)(item % groups) * op.size + lane * VEC, remaining,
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
