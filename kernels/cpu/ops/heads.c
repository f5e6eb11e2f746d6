/* The steps before and after attention that treat each head of each row independently: the RMS norms of q and k, RoPE,
 * and the output gate. */
#include "kernels/cpu/ops/attention.h"

#define ANGLE_COST 16 /* a cosine or sine takes about as long as moving this many floats */

/* Each angle is rounded to fp32 before its cosine and sine are taken, as in the code that trained the models. */
static void angles_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct rope_angles *args = argument;
    for (size_t row = begin; row < end; row++) {
        float *out = tensor_floats(args->angles, row);
        for (int i = 0, half = args->angles.width / 2; i < half; i++) {
            float angle = rope_angle(args, row, (size_t)i);
            out[i] = args->scale * cosf(angle);
            out[half + i] = args->scale * sinf(angle);
        }
    }
}

static void rope_angles(struct device *device, const struct rope_angles *op)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->angles.rows,
                    rows_per_task(ANGLE_COST * (size_t)MAX(op->angles.width, 1)), angles_task, op);
}

/* Applies RoPE to one head of a row, in place. A `direction` of -1 rotates back, for the backward pass. */
static void rotate(const struct attention *op, size_t row, float direction, float *x)
{
    const float *angles = tensor_floats(op->angles, row);
    size_t half = (size_t)op->angles.width / 2;
    for (size_t i = 0, left = half; i < half; i += LANES, left -= LANES) {
        vec cosine = vec_load_partial(angles + i, left);
        vec sine = vec_mul(vec_load_partial(angles + half + i, left), vec_splat(direction));
        vec first = vec_load_partial(x + i, left), second = vec_load_partial(x + half + i, left);
        vec_store_partial(x + i, left, vec_sub(vec_mul(first, cosine), vec_mul(second, sine)));
        vec_store_partial(x + half + i, left, vec_add(vec_mul(second, cosine), vec_mul(first, sine)));
    }
}

static float inverse_rms(const struct attention *op, const float *x)
{
    return 1 / sqrtf(row_dot(x, x, (size_t)op->heads.size) / (float)op->heads.size + op->epsilon);
}

static void prepare_head(const struct attention *op, size_t row, const float *weight, const float *x, float *y)
{
    size_t size = (size_t)op->heads.size;
    if (weight) {
        vec scale = vec_splat(inverse_rms(op, x));
        for (size_t i = 0, left = size; i < size; i += LANES, left -= LANES) {
            vec normed = vec_mul(vec_load_partial(x + i, left), scale);
            vec_store_partial(y + i, left, vec_mul(normed, vec_load_partial(weight + i, left)));
        }
    } else if (y != x) {
        memcpy(y, x, size * sizeof *y);
    }
    rotate(op, row, 1, y);
}

/* Backpropagates dx through RoPE and the norm, in place. With g = weight * dy and s = 1 / rms(x), the norm's backward
 * pass is dx = s g - x s^3 mean(g x). */
static void prepare_head_backward(const struct attention *op, size_t row, const float *weight, const float *x,
                                  float *dx)
{
    size_t size = (size_t)op->heads.size;
    rotate(op, row, -1, dx);
    if (!weight)
        return;
    for (size_t i = 0, left = size; i < size; i += LANES, left -= LANES)
        vec_store_partial(dx + i, left, vec_mul(vec_load_partial(dx + i, left), vec_load_partial(weight + i, left)));
    float s = inverse_rms(op, x);
    vec x_factor = vec_splat(-s * s * s * row_dot(dx, x, size) / (float)size);
    for (size_t i = 0, left = size; i < size; i += LANES, left -= LANES) {
        vec scaled = vec_mul(vec_load_partial(dx + i, left), vec_splat(s));
        vec_store_partial(dx + i, left, vec_fma(vec_load_partial(x + i, left), x_factor, scaled));
    }
}

struct heads_args {
    const struct attention *op;
    void (*row)(const struct heads_args *args, size_t row);
    struct tensor gated; /* the gated output, or its gradient */
    struct tensor dqkv;
};

static void rows_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct heads_args *args = argument;
    for (size_t row = begin; row < end; row++)
        if (args->op->batch->row_segments[row] >= 0)
            args->row(args, row);
}

/* Calls args.row for every row that is not padding. */
static void for_rows(struct device *device, struct heads_args args)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)args.op->batch->rows, rows_per_task((size_t)args.op->q.width),
                    rows_task, &args);
}

static void prepare_row(const struct heads_args *args, size_t row)
{
    const struct attention *op = args->op;
    struct tensor keys = attention_keys(op, op->qkv);
    for (size_t head = 0; head < (size_t)op->heads.queries; head++)
        prepare_head(op, row, op->query_norm, query_at(op, op->qkv, row, head), head_at(op, op->q, row, head));
    for (size_t head = 0; head < (size_t)op->heads.keys; head++)
        prepare_head(op, row, op->key_norm, head_at(op, keys, row, head), head_at(op, op->k, row, head));
}

static void prepare(struct device *device, const struct attention *op)
{
    for_rows(device, (struct heads_args){op, prepare_row});
    if (op->batch->paged)
        attention_store(device, op);
}

static void prepare_row_backward(const struct heads_args *args, size_t row)
{
    const struct attention *op = args->op;
    struct tensor keys = attention_keys(op, op->qkv), dkeys = attention_keys(op, args->dqkv);
    for (size_t head = 0; head < (size_t)op->heads.queries; head++)
        prepare_head_backward(op, row, op->query_norm, query_at(op, op->qkv, row, head),
                              query_at(op, args->dqkv, row, head));
    for (size_t head = 0; head < (size_t)op->heads.keys; head++)
        prepare_head_backward(op, row, op->key_norm, head_at(op, keys, row, head), head_at(op, dkeys, row, head));
}

static void prepare_backward(struct device *device, const struct attention *op, struct tensor dqkv)
{
    for_rows(device, (struct heads_args){op, prepare_row_backward, .dqkv = dqkv});
}

static void gate_row(const struct heads_args *args, size_t row)
{
    const struct attention *op = args->op;
    size_t size = (size_t)op->heads.size;
    for (size_t head = 0; head < (size_t)op->heads.queries; head++) {
        const float *out = head_at(op, op->out, row, head), *gates = query_at(op, op->qkv, row, head) + size;
        float *gated = head_at(op, args->gated, row, head);
        for (size_t i = 0, left = size; i < size; i += LANES, left -= LANES) {
            vec gate = vec_sigmoid(vec_load_partial(gates + i, left));
            vec_store_partial(gated + i, left, vec_mul(vec_load_partial(out + i, left), gate));
        }
    }
}

static void gate(struct device *device, const struct attention *op, struct tensor gated)
{
    for_rows(device, (struct heads_args){op, gate_row, gated});
}

static void gate_row_backward(const struct heads_args *args, size_t row)
{
    const struct attention *op = args->op;
    size_t size = (size_t)op->heads.size;
    for (size_t head = 0; head < (size_t)op->heads.queries; head++) {
        const float *out = head_at(op, op->out, row, head), *gates = query_at(op, op->qkv, row, head) + size;
        float *dout = head_at(op, args->gated, row, head), *dgates = query_at(op, args->dqkv, row, head) + size;
        for (size_t i = 0, left = size; i < size; i += LANES, left -= LANES) {
            vec gate = vec_sigmoid(vec_load_partial(gates + i, left)), dy = vec_load_partial(dout + i, left);
            vec derivative = vec_mul(gate, vec_sub(vec_splat(1), gate));
            vec_store_partial(dgates + i, left, vec_mul(vec_mul(dy, vec_load_partial(out + i, left)), derivative));
            vec_store_partial(dout + i, left, vec_mul(dy, gate));
        }
    }
}

static void gate_backward(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv)
{
    for_rows(device, (struct heads_args){op, gate_row_backward, dout, dqkv});
}

void heads_install(struct device *device)
{
    device->attention.rope_angles = rope_angles;
    device->attention.prepare = prepare;
    device->attention.prepare_backward = prepare_backward;
    device->attention.gate = gate;
    device->attention.gate_backward = gate_backward;
}
