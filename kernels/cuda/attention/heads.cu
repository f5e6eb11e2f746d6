/* The operations around attention that take each head on its own: the head norms, RoPE, the store in the KV cache and
 * the output gate. */
#include "kernels/cuda/attention/attention.cuh"

/* By Taylor's series, in double precision. The library's functions would use local memory for large angles. */
INLINE void cosine_and_sine(double angle, float &cosine, float &sine)
{
    double x = fma(rint(angle * (0.5 * M_1_PI)), -2 * M_PI, angle), even = 1, odd = 1;
    UNROLLED
    for (int n = 22; n > 0; n -= 2) {
        even = fma(x * x * (-1.0 / (n * (n - 1))), even, 1.0);
        odd = fma(x * x * (-1.0 / (n * (n + 1))), odd, 1.0);
    }
    cosine = (float)even, sine = (float)(x * odd);
}

/* The angle is rounded to fp32 before its cosine is taken, as in the code that the models were trained with. */
static void rope_angles(struct device *device, const int32_t *positions, const float *frequencies, struct tensor angles)
{
    size_t half = angles.width / 2;
    for_each(device, angles.rows * half, tensor_bytes(angles), [=] __device__(size_t item) {
        float *out = tensor_floats(angles, item / half) + item % half;
        cosine_and_sine((float)positions[item / half] * frequencies[item % half], out[0], out[half]);
    });
}

/* A team of lanes takes a head, and each lane two chunks of it. The first lanes have chunks that RoPE pairs with each
 * other, and the rest have what it leaves alone. So a lane writes only what it has read, and can work in place. */
struct lane_chunks {
    bool rotates;
    int first[2], left[2];
};

static inline ON_DEVICE int rotating_lanes(const attention_params &p)
{
    return CEIL_DIV(p.op.angles.width / 2, CHUNK);
}

static int lanes_per_head(const attention_params &p)
{
    return rotating_lanes(p) + CEIL_DIV(p.op.heads.size - p.op.angles.width, 2 * CHUNK);
}

/* A lane that is not `active` has nothing, but still takes part in its warp's sums. */
INLINE lane_chunks chunks_of(const attention_params &p, int lane, bool active)
{
    bool rotates = lane < rotating_lanes(p);
    int half = p.op.angles.width / 2, other_lanes = CEIL_DIV(p.op.heads.size - 2 * half, 2 * CHUNK);
    int first = rotates ? lane * CHUNK : 2 * half + (lane - rotating_lanes(p)) * CHUNK;
    int second = first + (rotates ? half : other_lanes * CHUNK);
    if (!active || lane >= rotating_lanes(p) + other_lanes)
        return {};
    if (rotates)
        return {true, {first, second}, {half - first, half - first}};
    return {false, {first, second}, {p.op.heads.size - first, p.op.heads.size - second}};
}

template <class Item> INLINE void load_chunks(float (&x)[2][CHUNK], const Item *head, const lane_chunks &own)
{
    load_chunk(x[0], head + own.first[0], own.left[0]);
    load_chunk(x[1], head + own.first[1], own.left[1]);
}

INLINE void store_chunks(bf16 *head, const lane_chunks &own, const float (&x)[2][CHUNK])
{
    store_chunk(head + own.first[0], own.left[0], x[0]);
    store_chunk(head + own.first[1], own.left[1], x[1]);
}

/* The mean over the head of a times b. */
template <int TEAM>
INLINE float head_mean(const attention_params &p, const float (&a)[2][CHUNK], const float (&b)[2][CHUNK])
{
    float sum = 0;
    UNROLLED
    for (int i = 0; i < 2 * CHUNK; i++)
        sum = fmaf(a[i / CHUNK][i % CHUNK], b[i / CHUNK][i % CHUNK], sum);
    return __fdividef(team_sum<TEAM>(sum), (float)p.op.heads.size);
}

template <int TEAM> INLINE float inverse_rms(const attention_params &p, const float (&x)[2][CHUNK])
{
    return rsqrtf(head_mean<TEAM>(p, x, x) + p.op.epsilon);
}

/* Multiplies by a factor and by a norm's weights. */
INLINE void apply_weights(float (&x)[2][CHUNK], float factor, const float *weights, const lane_chunks &own)
{
    float weight[2][CHUNK];
    load_chunks(weight, weights, own);
    UNROLLED
    for (int i = 0; i < 2 * CHUNK; i++)
        x[i / CHUNK][i % CHUNK] = x[i / CHUNK][i % CHUNK] * factor * weight[i / CHUNK][i % CHUNK];
}

/* The backward pass has a `direction` of -1. */
INLINE void rotate(const attention_params &p, float (&x)[2][CHUNK], int row, const lane_chunks &own, float direction)
{
    if (!own.rotates)
        return;
    float angles[2][CHUNK];
    load_chunks(angles, tensor_floats(p.op.angles, row), own);
    UNROLLED
    for (int i = 0; i < CHUNK; i++) {
        float first = x[0][i], second = x[1][i], cosine = angles[0][i], sine = direction * angles[1][i];
        x[0][i] = fmaf(first, cosine, -second * sine);
        x[1][i] = fmaf(second, cosine, first * sine);
    }
}

/* Calls body(row, head, chunks) by a team for so many heads of each row, counting the queries, the keys and the values.
 */
template <int TEAM, class Body>
static void for_each_head(struct device *device, const attention_params &p, unsigned heads, size_t bytes, Body body)
{
    size_t count = (size_t)p.batch.rows * heads;
    for_each<TEAM>(device, ROUND_UP(count, WARP / TEAM), bytes, [=] __device__(size_t item, int lane) {
        int row = (int)((unsigned)MIN(item, count - 1) / heads);
        bool active = item < count && (!p.batch.paged || p.batch.row_segments[row] >= 0);
        body(p, row, (int)((unsigned)item % heads), chunks_of(p, lane, active));
    });
}

/* One head of a row of qkv or of its gradient, numbered in the same way. */
INLINE bf16 *projected_head(const attention_params &p, struct tensor qkv, int row, int head)
{
    int queries = MIN(head, p.op.heads.queries);
    return query_at(p, qkv, row, queries) + (head - queries) * p.op.heads.size;
}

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

/* Of the angles and the norms' weights. */
static size_t table_bytes(const struct attention &op)
{
    return tensor_bytes(op.angles) + (op.query_norm ? 2 * op.heads.size * sizeof(float) : 0);
}

template <int TEAM> static void launch_prepare(struct device *device, const attention_params &params)
{
    const struct attention &op = params.op;
    int values = params.batch.paged ? op.heads.keys : 0;
    size_t moved = tensor_bytes(op.q) + tensor_bytes(op.k) + (values ? tensor_bytes(params.v) : 0);
    for_each_head<TEAM>(device, params, op.heads.queries + op.heads.keys + values, 2 * moved + table_bytes(op),
                        [] __device__(const attention_params &p, int row, int head, lane_chunks own) {
                            bool is_value = head >= p.op.heads.queries + p.op.heads.keys;
                            float x[2][CHUNK];
                            load_chunks(x, projected_head(p, p.op.qkv, row, head), own);
                            bf16 *to = own.left[0] > 0 ? prepared_head(p, row, head) : NULL;
                            if (p.op.query_norm) {
                                float scale = inverse_rms<TEAM>(p, x);
                                if (!is_value)
                                    apply_weights(x, scale, head < p.op.heads.queries ? p.op.query_norm : p.op.key_norm,
                                                  own);
                            }
                            if (!is_value)
                                rotate(p, x, row, own, 1);
                            if (to)
                                store_chunks(to, own, x);
                        });
}

/* With g = weight * dy and s = 1 / rms(x), the norm has dx = s g - x s^3 mean(g x). */
template <int TEAM>
static void launch_prepare_backward(struct device *device, const attention_params &params, struct tensor dqkv)
{
    const struct attention &op = params.op;
    size_t bytes = (op.query_norm ? 3 : 2) * (tensor_bytes(op.q) + tensor_bytes(op.k)) + table_bytes(op);
    for_each_head<TEAM>(device, params, op.heads.queries + op.heads.keys, bytes,
                        [=] __device__(const attention_params &p, int row, int head, lane_chunks own) {
                            bf16 *gradient = projected_head(p, dqkv, row, head);
                            float x[2][CHUNK], dx[2][CHUNK];
                            load_chunks(dx, gradient, own);
                            if (p.op.query_norm)
                                load_chunks(x, projected_head(p, p.op.qkv, row, head), own);
                            rotate(p, dx, row, own, -1);
                            if (p.op.query_norm) {
                                float s = inverse_rms<TEAM>(p, x);
                                apply_weights(dx, s, head < p.op.heads.queries ? p.op.query_norm : p.op.key_norm, own);
                                float along_x = -s * s * head_mean<TEAM>(p, dx, x);
                                UNROLLED
                                for (int i = 0; i < 2 * CHUNK; i++)
                                    dx[i / CHUNK][i % CHUNK] =
                                        fmaf(x[i / CHUNK][i % CHUNK], along_x, dx[i / CHUNK][i % CHUNK]);
                            }
                            store_chunks(gradient, own, dx);
                        });
}

/* The instance of a function template with the smallest team that has so many lanes. */
#define FOR_TEAM(lanes, function) \
    ((lanes) <= 4 ? function<4> : (lanes) <= 8 ? function<8> : (lanes) <= 16 ? function<16> : function<WARP>)

static void prepare(struct device *device, const struct attention *op)
{
    const attention_params p = params_of(op);
    FOR_TEAM(lanes_per_head(p), launch_prepare)(device, p);
}

static void prepare_backward(struct device *device, const struct attention *op, struct tensor dqkv)
{
    const attention_params p = params_of(op);
    FOR_TEAM(lanes_per_head(p), launch_prepare_backward)(device, p, dqkv);
}

/* A chunk of a query head. */
struct gate_chunk {
    int row, head, column, left;
};

static inline ON_DEVICE unsigned gate_chunks_per_row(const attention_params &p)
{
    return p.op.heads.queries * CEIL_DIV(p.op.heads.size, CHUNK);
}

/* Finds an item's chunk, and reads its output and the sigmoids of its gates. */
INLINE gate_chunk load_gated(const attention_params &p, size_t item, float (&out)[CHUNK], float (&gates)[CHUNK])
{
    int row = (int)(item / gate_chunks_per_row(p)), in_row = (int)(item % gate_chunks_per_row(p));
    int per_head = CEIL_DIV(p.op.heads.size, CHUNK), column = in_row % per_head * CHUNK;
    gate_chunk at = {row, in_row / per_head, column, p.op.heads.size - column};
    load_chunk(out, head_at(p, p.op.out, row, at.head) + column, at.left);
    load_chunk(gates, query_at(p, p.op.qkv, row, at.head) + p.op.heads.size + column, at.left);
    UNROLLED
    for (int i = 0; i < CHUNK; i++)
        gates[i] = sigmoid(gates[i]);
    return at;
}

static void gate(struct device *device, const struct attention *op, struct tensor gated)
{
    const attention_params p = params_of(op);
    size_t chunks = (size_t)p.batch.rows * gate_chunks_per_row(p);
    for_each(device, chunks, 3 * tensor_bytes(gated), [=] __device__(size_t item) {
        float out[CHUNK], gates[CHUNK];
        gate_chunk at = load_gated(p, item, out, gates);
        UNROLLED
        for (int i = 0; i < CHUNK; i++)
            out[i] *= gates[i];
        store_chunk(head_at(p, gated, at.row, at.head) + at.column, at.left, out);
    });
}

static void gate_backward(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv)
{
    const attention_params p = params_of(op);
    size_t chunks = (size_t)p.batch.rows * gate_chunks_per_row(p);
    for_each(device, chunks, 5 * tensor_bytes(dout), [=] __device__(size_t item) {
        float out[CHUNK], gates[CHUNK], dy[CHUNK], dgates[CHUNK];
        gate_chunk at = load_gated(p, item, out, gates);
        bf16 *gradient = head_at(p, dout, at.row, at.head) + at.column;
        load_chunk(dy, gradient, at.left);
        UNROLLED
        for (int i = 0; i < CHUNK; i++) {
            dy[i] *= gates[i];
            dgates[i] = dy[i] * out[i] * (1 - gates[i]);
        }
        store_chunk(gradient, at.left, dy);
        store_chunk(query_at(p, dqkv, at.row, at.head) + p.op.heads.size + at.column, at.left, dgates);
    });
}

void heads_install(struct device *device)
{
    device->attention.rope_angles = rope_angles;
    device->attention.prepare = prepare;
    device->attention.prepare_backward = prepare_backward;
    device->attention.gate = gate;
    device->attention.gate_backward = gate_backward;
}
