/* The elementwise operations around latent attention: the latent's norm, RoPE, the stores into the KV cache, and copies
 * of heads. A warp normalizes one row, or rotates one head with a lane for each pair. */
#include "kernels/cuda/latent/latent.cuh"

static_assert(MAX_ROPE <= 2 * WARP);

/* Stores a row's normalized latent in the parts of its key. */
INLINE void normalize(const latent_params &p, int row, int lane, char *key)
{
    const int width = p.op.shape.latent;
    float x[MAX_LATENT / (WARP * VEC)][VEC], square_sum = 0;
    UNROLLED
    for (int i = 0; i < MAX_LATENT; i += WARP * VEC) {
        float(&vector)[VEC] = x[i / (WARP * VEC)];
        load_vector(vector, bf16_row(p.op.compressed, row) + i + lane * VEC, width - i - lane * VEC);
        UNROLLED
        for (int k = 0; k < VEC; k++)
            square_sum = fmaf(vector[k], vector[k], square_sum);
    }
    const float scale = rsqrtf(__fdividef(warp_reduce_sum(square_sum), (float)width) + p.op.epsilon);
    UNROLLED
    for (int i = 0; i < MAX_LATENT; i += WARP * VEC) {
        const int column = i + lane * VEC;
        float y[VEC];
        load_vector(y, p.op.latent_norm + column, width - column);
        UNROLLED
        for (int k = 0; k < VEC; k++)
            y[k] *= x[i / (WARP * VEC)][k] * scale;
        char *part = key + column / LATENT_PLANE_WIDTH * p.keys.part_stride;
        store_vector((bf16 *)part + column % LATENT_PLANE_WIDTH, width - column, y);
    }
}

/* Rotates the lane's pair of the sum of `count` heads that are `pitch` elements apart. `direction` is 1 in the forward
 * pass, and -1 for the inverse rotation of the backward pass. */
INLINE void rotate(const latent_attention &op, int row, int lane, float direction, bf16 *to, const bf16 *from,
                   int count = 1, int pitch = 0)
{
    const int half = op.shape.rope / 2, first = latent_pair_column(&op, lane, 0),
              second = latent_pair_column(&op, lane, 1);
    if (lane >= half)
        return;
    float x = 0, y = 0;
    for (int i = 0; i < count; i++, from += pitch)
        x += low_to_float(from[first]), y += low_to_float(from[second]);
    const float *angles = tensor_floats(op.angles, row);
    float cosine = angles[lane], sine = direction * angles[half + lane];
    unsigned pair = pack_bf16(fmaf(x, cosine, -y * sine), fmaf(y, cosine, x * sine));
    to[first] = (bf16)pair, to[second] = (bf16)(pair >> 16);
}

/* Has warps rotate each head of q in place, and one more for each row call key_body(row, lane). */
template <class KeyBody>
static void rotate_queries(struct device *device, const latent_params &p, struct tensor q, float direction,
                           size_t key_bytes, KeyBody key_body)
{
    const unsigned per_row = p.op.shape.heads + 1;
    size_t query_bytes = (size_t)q.rows * p.op.shape.heads * p.op.shape.rope * sizeof(bf16);
    size_t bytes = key_bytes + 2 * query_bytes + tensor_bytes(p.op.angles) + q.rows * sizeof(int32_t);
    for_each<WARP>(device, (size_t)q.rows * per_row, bytes, [=] __device__(size_t item, int lane) {
        const int row = (int)((unsigned)item / per_row), head = (int)((unsigned)item % per_row) - 1;
        if (p.batch.row_segments[row] < 0)
            return;
        if (head < 0) {
            key_body(p, row, lane);
            return;
        }
        bf16 *rope = query_rope(p.op.shape, q, row, head);
        rotate(p.op, row, lane, direction, rope, rope);
    });
}

static void prepare(struct device *device, const struct latent_attention *op)
{
    size_t key_bytes = 2 * tensor_bytes(op->compressed) + op->shape.latent * sizeof(float);
    rotate_queries(
        device, latent_params_of(op), op->q, 1, key_bytes, [=] __device__(const latent_params &p, int row, int lane) {
            char *key = latent_key_at(&p.keys, p.batch.segments, p.batch.row_segments[row], p.batch.positions[row]);
            normalize(p, row, lane, key);
            rotate(p.op, row, lane, 1, (bf16 *)(key + p.keys.rope_offset),
                   bf16_row(p.op.compressed, row) + p.op.shape.latent);
        });
}

static void rope_backward(struct device *device, const struct latent_attention *op, struct tensor dq,
                          struct head_view dropes, struct tensor dcompressed)
{
    const int terms = dropes.pitch > 0 ? op->shape.heads : 1;
    size_t key_bytes = tensor_bytes(dropes.first) * (terms + 1);
    rotate_queries(device, latent_params_of(op), dq, -1, key_bytes,
                   [=] __device__(const latent_params &p, int row, int lane) {
                       rotate(p.op, row, lane, -1, bf16_row(dcompressed, row) + p.op.shape.latent,
                              head_in(dropes, row, 0), terms, dropes.pitch);
                   });
}

/* A thread copies one vector. */
static void copy_heads(struct device *device, int heads, struct head_view to, struct head_view from)
{
    const unsigned per_head = CEIL_DIV(to.first.width, VEC), per_row = heads * per_head;
    size_t bytes = head_view_bytes(to, heads) + head_view_bytes(from, heads);
    for_each(device, (size_t)to.first.rows * per_row, bytes, [=] __device__(size_t item) {
        const int row = (int)(item / per_row), vector = (int)(item % per_row);
        const int head = vector / per_head, i = vector % per_head * VEC;
        store_packed(head_in(to, row, head) + i, to.first.width - i,
                     load_packed(head_in(from, row, head) + i, from.first.width - i));
    });
}

/* A thread adds up one vector. */
static void add_heads(struct device *device, int heads, struct tensor sum, struct head_view from)
{
    const unsigned per_row = CEIL_DIV(sum.width, VEC);
    size_t bytes = 2 * tensor_bytes(sum) + head_view_bytes(from, heads);
    for_each(device, (size_t)sum.rows * per_row, bytes, [=] __device__(size_t item) {
        const int row = (int)(item / per_row), i = (int)(item % per_row) * VEC;
        float total[VEC], term[VEC];
        load_vector(total, tensor_floats(sum, row) + i, sum.width - i);
        ROLLED
        for (int head = 0; head < heads; head++) {
            load_vector(term, head_in(from, row, head) + i, sum.width - i);
            UNROLLED
            for (int k = 0; k < VEC; k++)
                total[k] += term[k];
        }
        store_vector(tensor_floats(sum, row) + i, sum.width - i, total);
    });
}

void latent_heads_install(struct device *device)
{
    device->latent.prepare = prepare;
    device->latent.copy_heads = copy_heads;
    device->latent.add_heads = add_heads;
    device->latent.rope_backward = rope_backward;
}
