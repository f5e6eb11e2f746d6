/* The operations around latent attention: the latent's norm, RoPE, the stores into the KV cache, and the heads'
 * products. */
#include "kernels/cpu/ops/matmul.h"
#include "kernels/latent_tiles.h"

#include <limits.h>

#define PRODUCT_TASK_ROWS 48

/* The parts of a latent or of a rotary key: see struct latent_keys. */
struct parts {
    char *first;
    size_t stride;
};

static struct parts contiguous(float *data)
{
    return (struct parts){(char *)data, LATENT_PLANE_WIDTH * sizeof *data};
}

static float *element_at(struct parts parts, size_t index)
{
    return (float *)(parts.first + index / LATENT_PLANE_WIDTH * parts.stride) + index % LATENT_PLANE_WIDTH;
}

/* `direction` is 1 in the forward pass, and -1 for the inverse rotation of the backward pass. */
static void rotate(const struct latent_attention *op, size_t row, float direction, const float *from, struct parts to)
{
    const float *angles = tensor_floats(op->angles, row);
    for (int i = 0, half = op->shape.rope / 2; i < half; i++) {
        size_t first = (size_t)latent_pair_column(op, i, 0), second = (size_t)latent_pair_column(op, i, 1);
        float x = from[first], y = from[second], cosine = angles[i], sine = direction * angles[half + i];
        *element_at(to, first) = x * cosine - y * sine;
        *element_at(to, second) = y * cosine + x * sine;
    }
}

static void rotate_queries(const struct latent_attention *op, size_t row, float direction, struct tensor q)
{
    float *rope = tensor_floats(q, row) + op->shape.key;
    for (size_t head = 0, pitch = (size_t)op->shape.key + (size_t)op->shape.rope; head < (size_t)op->shape.heads;
         head++)
        rotate(op, row, direction, rope + head * pitch, contiguous(rope + head * pitch));
}

static void normalize(const struct latent_attention *op, const float *x, struct parts to)
{
    size_t width = (size_t)op->shape.latent;
    vec scale = vec_splat(1 / sqrtf(row_dot(x, x, width) / (float)width + op->epsilon));
    for (size_t i = 0; i < width; i += LANES) {
        vec weight = vec_mul(vec_load_partial(op->latent_norm + i, width - i), scale);
        vec_store_partial(element_at(to, i), width - i, vec_mul(vec_load_partial(x + i, width - i), weight));
    }
}

static void prepare_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct latent_attention *op = argument;
    const struct batch_description *batch = op->batch;
    struct latent_keys keys = latent_keys_of(op);
    for (size_t row = begin; row < end; row++) {
        if (batch->row_segments[row] < 0)
            continue;
        const float *x = tensor_floats(op->compressed, row);
        char *key = latent_key_at(&keys, batch->segments, batch->row_segments[row], batch->positions[row]);
        normalize(op, x, (struct parts){key, keys.part_stride});
        rotate(op, row, 1, x + op->shape.latent, (struct parts){key + keys.rope_offset, keys.part_stride});
        rotate_queries(op, row, 1, op->q);
    }
}

static void prepare(struct device *device, const struct latent_attention *op)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->batch->rows, rows_per_task((size_t)op->q.width),
                    prepare_task, op);
}

static float *head_in(struct head_view view, size_t row, size_t head)
{
    return tensor_floats(view.first, row) + head * (size_t)view.pitch;
}

struct rope_backward_args {
    const struct latent_attention *op;
    struct tensor dq, dcompressed;
    struct head_view dropes;
};

static void rope_backward_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct rope_backward_args *args = argument;
    const struct latent_shape *shape = &args->op->shape;
    for (size_t row = begin; row < end; row++) {
        float *sum = tensor_floats(args->dcompressed, row) + shape->latent;
        memset(sum, 0, (size_t)shape->rope * sizeof *sum);
        for (size_t head = 0; head < (args->dropes.pitch > 0 ? (size_t)shape->heads : 1); head++)
            row_add(sum, head_in(args->dropes, row, head), (size_t)shape->rope, sum);
        rotate(args->op, row, -1, sum, contiguous(sum));
        rotate_queries(args->op, row, -1, args->dq);
    }
}

static void rope_backward(struct device *device, const struct latent_attention *op, struct tensor dq,
                          struct head_view dropes, struct tensor dcompressed)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)dq.rows, rows_per_task((size_t)dq.width), rope_backward_task,
                    &(struct rope_backward_args){op, dq, dcompressed, dropes});
}

struct copy_args {
    size_t heads;
    struct head_view to, from;
};

static void copy_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct copy_args *args = argument;
    size_t copied = (size_t)args->from.first.width, width = (size_t)args->to.first.width;
    for (size_t i = begin; i < end; i++) {
        float *to = head_in(args->to, i / args->heads, i % args->heads);
        memcpy(to, head_in(args->from, i / args->heads, i % args->heads), copied * sizeof *to);
        memset(to + copied, 0, (width - copied) * sizeof *to);
    }
}

static void copy_heads(struct device *device, int heads, struct head_view to, struct head_view from)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)to.first.rows * (size_t)heads,
                    rows_per_task((size_t)to.first.width), copy_task, &(struct copy_args){(size_t)heads, to, from});
}

static void add_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct copy_args *args = argument;
    for (size_t row = begin; row < end; row++) {
        float *sum = head_in(args->to, row, 0);
        for (size_t head = 0; head < args->heads; head++)
            row_add(sum, head_in(args->from, row, head), (size_t)args->to.first.width, sum);
    }
}

static void add_heads(struct device *device, int heads, struct tensor sum, struct head_view from)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)sum.rows, rows_per_task((size_t)heads * (size_t)sum.width),
                    add_task, &(struct copy_args){(size_t)heads, {sum}, from});
}

/* Returns the product of one head for up to `max_rows` rows. */
static struct matmul product_of(const struct head_product *op, size_t head, size_t first_row, size_t max_rows)
{
    const struct matrix *weights = &op->weights;
    struct matmul_b b = matmul_b_panels((const char *)weights->data + head * weights->expert_stride, weights->dtype,
                                        (size_t)weights->inputs);
    return (struct matmul){
        .rows = MIN((size_t)op->y.first.rows - first_row, max_rows),
        .columns = (size_t)op->y.first.width,
        .depth = (size_t)op->x.first.width,
        .a = matmul_a_rows(head_in(op->x, first_row, head), op->x.first.stride),
        .b = op->transposed ? matmul_b_transposed(b) : b,
        .c = head_in(op->y, first_row, head),
        .c_stride = op->y.first.stride,
        .mode = op->accumulates || (op->y.pitch == 0 && head > 0) ? MATMUL_ADD : MATMUL_SET,
    };
}

static void product_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct head_product *op = argument;
    for (size_t task = begin, parts = CEIL_DIV((size_t)op->y.first.rows, PRODUCT_TASK_ROWS); task < end; task++) {
        struct matmul product = product_of(op, task / parts, task % parts * PRODUCT_TASK_ROWS, PRODUCT_TASK_ROWS);
        matmul_serial(&product);
    }
}

/* A head's matrix fits in a thread's cache, so the threads take different heads where they can. */
static void multiply_heads(struct device *device, const struct head_product *op)
{
    size_t rows = (size_t)op->y.first.rows, heads = (size_t)op->heads;
    if (!op->transposed && op->y.pitch > 0) {
        thread_pool_run(cpu_of(device)->thread_pool, heads * CEIL_DIV(rows, PRODUCT_TASK_ROWS), 1, product_task, op);
        return;
    }
    for (size_t head = 0; head < heads; head++) {
        struct matmul product = product_of(op, head, 0, rows);
        matmul_parallel(cpu_of(device), &product);
    }
}

void latent_heads_install(struct device *device)
{
    device->latent = (struct latent_ops){
        .max_latent = INT_MAX,
        .max_rope = INT_MAX,
        .prepare = prepare,
        .multiply_heads = multiply_heads,
        .copy_heads = copy_heads,
        .add_heads = add_heads,
        .rope_backward = rope_backward,
    };
}
