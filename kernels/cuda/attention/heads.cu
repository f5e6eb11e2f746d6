/* The per-head operations around attention: QK-norm, RoPE, the write to the KV cache, and the output gate.
 *
 * For the norms, RoPE and the cache, which are one kernel, a subwarp takes one head of one row. For the gate, a thread
 * takes one vector. */
#include "kernels/cuda/attention/attention.cuh"

/* The angle is rounded to fp32 before its cosine is taken, as in the code that the models were trained with. */
static void compute_angles(struct device *device, const struct rope_angles *given)
{
    const struct rope_angles op = *given;
    size_t half = op.angles.width / 2;
    for_each(device, op.angles.rows * half, tensor_bytes(op.angles), [=] __device__(size_t item) {
        float *out = tensor_floats(op.angles, item / half) + item % half, cosine, sine;
        cosine_and_sine(rope_angle(&op, item / half, item % half), cosine, sine);
        out[0] = op.scale * cosine, out[half] = op.scale * sine;
    });
}

/* The two vectors of a head that one lane holds. In the first lanes of the subwarp they are the two vectors that RoPE
 * pairs with each other, and the other lanes hold the columns past the rotary dimension. A lane thus writes only what
 * it has read, and can work in place. */
struct head_vectors {
    bool rotates;
    int first[2], remaining[2];
};

static inline HOST_DEVICE int rotating_lanes(const attention_params &p)
{
    return CEIL_DIV(p.op.angles.width / 2, VEC);
}

static int lanes_per_head(const attention_params &p)
{
    return rotating_lanes(p) + CEIL_DIV(p.op.heads.size - p.op.angles.width, 2 * VEC);
}

/* A lane that is not `active` gets empty vectors, but still takes part in its warp's reductions. */
INLINE head_vectors head_vectors_of(const attention_params &p, int lane, bool active)
{
    bool rotates = lane < rotating_lanes(p);
    int half = p.op.angles.width / 2, other_lanes = CEIL_DIV(p.op.heads.size - 2 * half, 2 * VEC);
    int first = rotates ? lane * VEC : 2 * half + (lane - rotating_lanes(p)) * VEC;
    int second = first + (rotates ? half : other_lanes * VEC);
    if (!active || lane >= rotating_lanes(p) + other_lanes)
        return {};
    if (rotates)
        return {true, {first, second}, {half - first, half - first}};
    return {false, {first, second}, {p.op.heads.size - first, p.op.heads.size - second}};
}

template <class Element> INLINE void load_vectors(float (&x)[2][VEC], const Element *head, const head_vectors &vectors)
{
    load_vector(x[0], head + vectors.first[0], vectors.remaining[0]);
    load_vector(x[1], head + vectors.first[1], vectors.remaining[1]);
}

INLINE void store_vectors(bf16 *head, const head_vectors &vectors, const float (&x)[2][VEC])
{
    store_vector(head + vectors.first[0], vectors.remaining[0], x[0]);
    store_vector(head + vectors.first[1], vectors.remaining[1], x[1]);
}

/* Returns the mean of a * b over the head. */
template <int SUBWARP>
INLINE float head_mean(const attention_params &p, const float (&a)[2][VEC], const float (&b)[2][VEC])
{
    float sum = 0;
    UNROLLED
    for (int i = 0; i < 2 * VEC; i++)
        sum = fmaf(a[i / VEC][i % VEC], b[i / VEC][i % VEC], sum);
    return __fdividef(warp_reduce_sum<SUBWARP>(sum), (float)p.op.heads.size);
}

template <int SUBWARP> INLINE float inverse_rms(const attention_params &p, const float (&x)[2][VEC])
{
    return rsqrtf(head_mean<SUBWARP>(p, x, x) + p.op.epsilon);
}

/* Multiplies x by `scale` and by a norm's weights. */
INLINE void apply_norm_weights(float (&x)[2][VEC], float scale, const float *weights, const head_vectors &vectors)
{
    float weight[2][VEC];
    load_vectors(weight, weights, vectors);
    UNROLLED
    for (int i = 0; i < 2 * VEC; i++)
        x[i / VEC][i % VEC] = x[i / VEC][i % VEC] * scale * weight[i / VEC][i % VEC];
}

/* `direction` is 1 in the forward pass, and -1 for the inverse rotation of the backward pass. */
INLINE void apply_rope(const attention_params &p, float (&x)[2][VEC], int row, const head_vectors &vectors,
                       float direction)
{
    if (!vectors.rotates)
        return;
    float angles[2][VEC];
    load_vectors(angles, tensor_floats(p.op.angles, row), vectors);
    UNROLLED
    for (int i = 0; i < VEC; i++) {
        float first = x[0][i], second = x[1][i], cosine = angles[0][i], sine = direction * angles[1][i];
        x[0][i] = fmaf(first, cosine, -second * sine);
        x[1][i] = fmaf(second, cosine, first * sine);
    }
}

/* Has a subwarp call body(p, row, head, vectors) for the first `heads` heads of each row. Heads are numbered through
 * the queries, then the keys, then the values. */
template <int SUBWARP, class Body>
static void for_each_head(struct device *device, const attention_params &p, unsigned heads, size_t bytes, Body body)
{
    size_t count = (size_t)p.batch.rows * heads;
    for_each<SUBWARP>(device, ROUND_UP(count, WARP / SUBWARP), bytes, [=] __device__(size_t item, int lane) {
        int row = (int)((unsigned)MIN(item, count - 1) / heads);
        bool active = item < count && (!p.batch.paged || p.batch.row_segments[row] >= 0);
        body(p, row, (int)((unsigned)item % heads), head_vectors_of(p, lane, active));
    });
}

/* Returns a head, numbered as in `for_each_head`, in a row of qkv or of its gradient. */
INLINE bf16 *projected_head(const attention_params &p, struct tensor qkv, int row, int head)
{
    int queries = MIN(head, p.op.heads.queries);
    return query_at(p, qkv, row, queries) + (head - queries) * p.op.heads.size;
}

/* Returns where a head is stored after the norm and RoPE: in q, in k, or in its page of the KV cache. */
INLINE bf16 *prepared_head(const attention_params &p, int row, int head)
{
    int key_head = head - p.op.heads.queries, keys = p.op.heads.keys;
    if (key_head < 0)
        return head_at(p, p.op.q, row, head);
    if (!p.batch.paged)
        return head_at(p, p.op.k, row, key_head);
    int position = p.batch.positions[row];
    void *page = p.batch.segments[p.batch.row_segments[row]].pages[position / KV_PAGE];
    return plane_at(p, page, key_head >= keys, key_head % keys) + position % KV_PAGE * plane_row_size(p);
}

/* Returns the size of the RoPE angles and the norms' weights. */
static size_t table_bytes(const struct attention &op)
{
    return tensor_bytes(op.angles) + (op.query_norm ? 2 * op.heads.size * sizeof(float) : 0);
}

template <int SUBWARP> static void launch_prepare(struct device *device, const attention_params &params)
{
    const struct attention &op = params.op;
    int values = params.batch.paged ? op.heads.keys : 0;
    size_t head_bytes = tensor_bytes(op.q) + tensor_bytes(op.k) + (values ? tensor_bytes(params.keys.v) : 0);
    for_each_head<SUBWARP>(
        device, params, op.heads.queries + op.heads.keys + values, 2 * head_bytes + table_bytes(op),
        [] __device__(const attention_params &p, int row, int head, head_vectors vectors) {
            bool is_value = head >= p.op.heads.queries + p.op.heads.keys;
            float x[2][VEC];
            load_vectors(x, projected_head(p, p.op.qkv, row, head), vectors);
            bf16 *to = vectors.remaining[0] > 0 ? prepared_head(p, row, head) : NULL;
            if (p.op.query_norm) {
                float scale = inverse_rms<SUBWARP>(p, x);
                if (!is_value)
                    apply_norm_weights(x, scale, head < p.op.heads.queries ? p.op.query_norm : p.op.key_norm, vectors);
            }
            if (!is_value)
                apply_rope(p, x, row, vectors, 1);
            if (to)
                store_vectors(to, vectors, x);
        });
}

/* Undoes the rotation, and then applies the norm's gradient: with g = weight * dy and s = 1 / rms(x), dx = s g - x s^3
 * mean(g x). */
template <int SUBWARP>
static void launch_prepare_backward(struct device *device, const attention_params &params, struct tensor dqkv)
{
    const struct attention &op = params.op;
    size_t bytes = (op.query_norm ? 3 : 2) * (tensor_bytes(op.q) + tensor_bytes(op.k)) + table_bytes(op);
    for_each_head<SUBWARP>(device, params, op.heads.queries + op.heads.keys, bytes,
                           [=] __device__(const attention_params &p, int row, int head, head_vectors vectors) {
                               bf16 *gradient = projected_head(p, dqkv, row, head);
                               float x[2][VEC], dx[2][VEC];
                               load_vectors(dx, gradient, vectors);
                               if (p.op.query_norm)
                                   load_vectors(x, projected_head(p, p.op.qkv, row, head), vectors);
                               apply_rope(p, dx, row, vectors, -1);
                               if (p.op.query_norm) {
                                   float s = inverse_rms<SUBWARP>(p, x);
                                   apply_norm_weights(
                                       dx, s, head < p.op.heads.queries ? p.op.query_norm : p.op.key_norm, vectors);
                                   float x_factor = -s * s * head_mean<SUBWARP>(p, dx, x);
                                   UNROLLED
                                   for (int i = 0; i < 2 * VEC; i++)
                                       dx[i / VEC][i % VEC] = fmaf(x[i / VEC][i % VEC], x_factor, dx[i / VEC][i % VEC]);
                               }
                               store_vectors(gradient, vectors, dx);
                           });
}

/* Selects the instantiation of a function template for the smallest subwarp that has at least `lanes` lanes. */
#define DISPATCH_SUBWARP(lanes, function) \
    ((lanes) <= 4 ? function<4> : (lanes) <= 8 ? function<8> : (lanes) <= 16 ? function<16> : function<WARP>)

/* RoPE alone on whole heads, with the arithmetic of `apply_rope`. A thread takes two half vectors. That suits a head of
 * 72, whose second half is not aligned for whole ones. */
static void rotate_half_vectors(struct device *device, const attention_params &p)
{
    const int half = p.op.heads.size / 2;
    const unsigned per_head = half / HALF_VEC, per_row = (p.op.heads.queries + p.op.heads.keys) * per_head;
    size_t bytes = 2 * (tensor_bytes(p.op.q) + tensor_bytes(p.op.k)) + table_bytes(p.op);
    for_each(device, (size_t)p.batch.rows * per_row, bytes, [=] __device__(size_t item) {
        const unsigned row = (unsigned)(item / per_row), in_row = (unsigned)(item % per_row);
        const int head = in_row / per_head, column = in_row % per_head * HALF_VEC;
        float x[2][HALF_VEC], angles[2][HALF_VEC], rotated[2][HALF_VEC];
        UNROLLED
        for (int side = 0; side < 2; side++) {
            load_half_vector(x[side], projected_head(p, p.op.qkv, row, head) + side * half + column, HALF_VEC);
            load_half_vector(angles[side], tensor_floats(p.op.angles, row) + side * half + column, HALF_VEC);
        }
        UNROLLED
        for (int i = 0; i < HALF_VEC; i++) {
            rotated[0][i] = fmaf(x[0][i], angles[0][i], -x[1][i] * angles[1][i]);
            rotated[1][i] = fmaf(x[1][i], angles[0][i], x[0][i] * angles[1][i]);
        }
        UNROLLED
        for (int side = 0; side < 2; side++)
            store_half_vector(prepared_head(p, row, head) + side * half + column, HALF_VEC, rotated[side]);
    });
}

static void prepare(struct device *device, const struct attention *op)
{
    const attention_params p = params_of(op);
    if (op->bidirectional && !op->query_norm && op->angles.width == op->heads.size && op->heads.size % (2 * VEC) == VEC)
        rotate_half_vectors(device, p);
    else
        DISPATCH_SUBWARP(lanes_per_head(p), launch_prepare)(device, p);
}

static void prepare_backward(struct device *device, const struct attention *op, struct tensor dqkv)
{
    const attention_params p = params_of(op);
    DISPATCH_SUBWARP(lanes_per_head(p), launch_prepare_backward)(device, p, dqkv);
}

/* The location of one vector of a query head. */
struct gate_vector {
    int row, head, column, remaining;
};

static inline HOST_DEVICE unsigned gate_vectors_per_row(const attention_params &p)
{
    return p.op.heads.queries * CEIL_DIV(p.op.heads.size, VEC);
}

/* Loads a work item's vector of the output and the sigmoids of its gates, and returns the vector's location. */
INLINE gate_vector load_gated(const attention_params &p, size_t item, float (&out)[VEC], float (&gates)[VEC])
{
    int row = (int)(item / gate_vectors_per_row(p)), in_row = (int)(item % gate_vectors_per_row(p));
    int per_head = CEIL_DIV(p.op.heads.size, VEC), column = in_row % per_head * VEC;
    gate_vector at = {row, in_row / per_head, column, p.op.heads.size - column};
    load_vector(out, head_at(p, p.op.out, row, at.head) + column, at.remaining);
    load_vector(gates, query_at(p, p.op.qkv, row, at.head) + p.op.heads.size + column, at.remaining);
    UNROLLED
    for (int i = 0; i < VEC; i++)
        gates[i] = sigmoid(gates[i]);
    return at;
}

static void gate(struct device *device, const struct attention *op, struct tensor gated)
{
    const attention_params p = params_of(op);
    size_t count = (size_t)p.batch.rows * gate_vectors_per_row(p);
    for_each(device, count, 3 * tensor_bytes(gated), [=] __device__(size_t item) {
        float out[VEC], gates[VEC];
        gate_vector at = load_gated(p, item, out, gates);
        UNROLLED
        for (int i = 0; i < VEC; i++)
            out[i] *= gates[i];
        store_vector(head_at(p, gated, at.row, at.head) + at.column, at.remaining, out);
    });
}

static void gate_backward(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv)
{
    const attention_params p = params_of(op);
    size_t count = (size_t)p.batch.rows * gate_vectors_per_row(p);
    for_each(device, count, 5 * tensor_bytes(dout), [=] __device__(size_t item) {
        float out[VEC], gates[VEC], dy[VEC], dgates[VEC];
        gate_vector at = load_gated(p, item, out, gates);
        bf16 *gradient = head_at(p, dout, at.row, at.head) + at.column;
        load_vector(dy, gradient, at.remaining);
        UNROLLED
        for (int i = 0; i < VEC; i++) {
            dy[i] *= gates[i];
            dgates[i] = dy[i] * out[i] * (1 - gates[i]);
        }
        store_vector(gradient, at.remaining, dy);
        store_vector(query_at(p, dqkv, at.row, at.head) + p.op.heads.size + at.column, at.remaining, dgates);
    });
}

void heads_install(struct device *device)
{
    device->attention.rope_angles = compute_angles;
    device->attention.prepare = prepare;
    device->attention.prepare_backward = prepare_backward;
    device->attention.gate = gate;
    device->attention.gate_backward = gate_backward;
}
