/* Operations on the residual stream and on flat arrays. */
#include "kernels/cuda/kernel.cuh"

constexpr int NORM_THREADS = 512; /* at most: a block takes a row, and has no more warps than that can use */

/* Calls body(row, column, items left in the row) for every chunk of a matrix. */
template <class Body> static void for_chunks(struct device *device, size_t rows, size_t width, size_t bytes, Body body)
{
    size_t across = CEIL_DIV(width, CHUNK);
    for_each(device, rows * across, bytes, [=] __device__(size_t item) {
        size_t column = item % across * CHUNK;
        body(item / across, column, (int)MIN(width - column, (size_t)CHUNK));
    });
}

/* Calls body(index, items left) for every chunk of an array. */
template <class Body> static void for_chunks(struct device *device, size_t count, size_t bytes, Body body)
{
    for_each(device, CEIL_DIV(count, CHUNK), bytes,
             [=] __device__(size_t item) { body(item * CHUNK, (int)MIN(count - item * CHUNK, (size_t)CHUNK)); });
}

static void embed(struct device *device, const struct matrix *table, const int32_t *tokens, int first,
                  struct tensor out)
{
    const bf16 *data = (const bf16 *)table->data;
    size_t stride = packed_stride(table->inputs);
    int count = table->outputs;
    for_chunks(device, out.rows, out.width, 2 * tensor_bytes(out), [=] __device__(size_t row, size_t column, int left) {
        int own = tokens[row] - first;
        uint4 bits = own >= 0 && own < count ? load_bits(data + own * stride + column, left) : uint4{0, 0, 0, 0};
        store_bits(bf16_row(out, row) + column, left, bits);
    });
}

struct warp_sums {
    float of[NORM_THREADS / WARP][2];
};

/* Gives every thread of the block both sums. A kernel may call it once. */
INLINE void sum_in_block(float &first, float &second)
{
    warp_sums &sums = shared<warp_sums>();
    first = team_sum(first);
    second = team_sum(second);
    if (threadIdx.x % WARP == 0) {
        sums.of[threadIdx.x / WARP][0] = first;
        sums.of[threadIdx.x / WARP][1] = second;
    }
    __syncthreads();
    first = second = 0;
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) {
        first += sums.of[warp][0];
        second += sums.of[warp][1];
    }
}

INLINE float inverse_rms(float squares, int width, float epsilon)
{
    return 1 / sqrtf(squares / (float)width + epsilon);
}

INLINE size_t source_row(const struct norm &op)
{
    return op.index ? op.index[blockIdx.x] : blockIdx.x;
}

/* Each thread reads again only the sums that it has written itself. */
__global__ void THREADS_IN_BLOCK(NORM_THREADS) add_and_normalize(struct norm op, int width)
{
    size_t row = source_row(op);
    float x[HALF_CHUNK], other[HALF_CHUNK], squares = 0, unused = 0;
    for (int i = threadIdx.x * HALF_CHUNK; i < width; i += blockDim.x * HALF_CHUNK) {
        MAIN_LOOP
        load_half_chunk(x, op.x.data ? tensor_floats(op.x, row) + i : NULL, op.x.data ? width - i : 0);
        if (op.branch.data) {
            load_half_chunk(other, bf16_row(op.branch, row) + i, width - i);
            UNROLLED
            for (int k = 0; k < HALF_CHUNK; k++)
                x[k] += other[k];
            store_half_chunk(tensor_floats(op.sum, row) + i, width - i, x);
        }
        UNROLLED
        for (int k = 0; k < HALF_CHUNK; k++)
            squares = fmaf(x[k], x[k], squares);
    }
    if (!op.y.data)
        return;
    sum_in_block(squares, unused);
    float scale = inverse_rms(squares, width, op.epsilon);
    const float *sum = op.branch.data ? tensor_floats(op.sum, row) : tensor_floats(op.x, row);
    for (int i = threadIdx.x * HALF_CHUNK; i < width; i += blockDim.x * HALF_CHUNK) {
        load_half_chunk(x, sum + i, width - i);
        load_half_chunk(other, op.weight + i, width - i);
        UNROLLED
        for (int k = 0; k < HALF_CHUNK; k++)
            x[k] = x[k] * scale * other[k];
        store_half_chunk(bf16_row(op.y, blockIdx.x) + i, width - i, x);
    }
}

static grid block_for_each_row(struct tensor tensor)
{
    return {(size_t)tensor.rows, MIN(ROUND_UP(CEIL_DIV(tensor.width, HALF_CHUNK), WARP), NORM_THREADS),
            sizeof(warp_sums)};
}

static size_t stream_bytes(struct tensor shape)
{
    return (size_t)shape.rows * shape.width * sizeof(float);
}

static void normalize(struct device *device, const struct norm *op)
{
    struct tensor shape = op->y.data ? op->y : op->sum;
    size_t bytes = (op->x.data ? stream_bytes(shape) : 0) + tensor_bytes(op->branch) + tensor_bytes(op->sum) +
                   (op->y.data ? tensor_bytes(op->y) + shape.width * sizeof(float) : 0);
    launch(device, add_and_normalize, block_for_each_row(shape), bytes, *op, shape.width);
}

/* With g = weight * dy and s = 1 / rms(x), the gradient is s g - x s^3 mean(g x). */
__global__ void THREADS_IN_BLOCK(NORM_THREADS)
    differentiate_norm(struct norm op, struct tensor dy, struct tensor dx, struct tensor dbranch)
{
    size_t row = source_row(op);
    int width = dy.width;
    float x[HALF_CHUNK], g[HALF_CHUNK], other[HALF_CHUNK], squares = 0, products = 0;
    auto load = [&](int i) {
        load_half_chunk(x, tensor_floats(op.x, row) + i, width - i);
        load_half_chunk(g, bf16_row(dy, blockIdx.x) + i, width - i);
        load_half_chunk(other, op.weight + i, width - i);
        UNROLLED
        for (int k = 0; k < HALF_CHUNK; k++)
            g[k] *= other[k];
    };
    for (int i = threadIdx.x * HALF_CHUNK; i < width; i += blockDim.x * HALF_CHUNK) {
        MAIN_LOOP
        load(i);
        UNROLLED
        for (int k = 0; k < HALF_CHUNK; k++) {
            squares = fmaf(x[k], x[k], squares);
            products = fmaf(g[k], x[k], products);
        }
    }
    sum_in_block(squares, products);
    float s = inverse_rms(squares, width, op.epsilon), pull = -s * s * s * products / (float)width;
    for (int i = threadIdx.x * HALF_CHUNK; i < width; i += blockDim.x * HALF_CHUNK) {
        load(i);
        load_half_chunk(other, tensor_floats(dx, row) + i, width - i);
        UNROLLED
        for (int k = 0; k < HALF_CHUNK; k++)
            other[k] += fmaf(x[k], pull, s * g[k]);
        store_half_chunk(tensor_floats(dx, row) + i, width - i, other);
        store_half_chunk(bf16_row(dbranch, row) + i, width - i, other);
    }
}

static void normalize_backward(struct device *device, const struct norm *op, struct tensor dy, struct tensor dx,
                               struct tensor dbranch)
{
    size_t bytes = 3 * stream_bytes(dy) + 2 * tensor_bytes(dy) + dy.width * sizeof(float);
    launch(device, differentiate_norm, block_for_each_row(dy), bytes, *op, dy, dx, dbranch);
}

/* Either type is moved as so many halves of a word. */
static void copy_rows(struct device *device, struct tensor to, struct tensor from)
{
    size_t halves = dtype_size(to.dtype) / sizeof(bf16);
    for_chunks(device, to.rows, to.width * halves, 2 * tensor_bytes(to),
               [=] __device__(size_t row, size_t column, int left) {
                   store_bits((bf16 *)to.data + row * to.stride * halves + column, left,
                              load_bits((const bf16 *)from.data + row * from.stride * halves + column, left));
               });
}

static void round_floats(struct device *device, void *to, const float *from, size_t count)
{
    for_chunks(device, count, count * (sizeof(float) + sizeof(bf16)), [=] __device__(size_t i, int left) {
        float x[CHUNK];
        load_chunk(x, from + i, left);
        store_chunk((bf16 *)to + i, left, x);
    });
}

template <class Item> static void add_terms_of(struct device *device, const struct terms op)
{
    for_chunks(device, op.length, (op.count + 1) * op.length * sizeof(Item), [=] __device__(size_t i, int left) {
        float sum[CHUNK], term[CHUNK];
        for (int index = 0; index < op.count; index++) {
            const Item *from = index == op.own ? (const Item *)op.sum : (const Item *)op.first + index * op.stride;
            load_chunk(term, from + i, left);
            UNROLLED
            for (int k = 0; k < CHUNK; k++)
                sum[k] = index > 0 ? sum[k] + term[k] : term[k];
        }
        store_chunk((Item *)op.sum + i, left, sum);
    });
}

static void add_terms(struct device *device, const struct terms *terms)
{
    (terms->dtype == DTYPE_F32 ? add_terms_of<float> : add_terms_of<bf16>)(device, *terms);
}

/* In double precision: the square of a large but finite gradient overflows fp32. */
static double sum_of_squares(struct device *device, const float *x, size_t count)
{
    double parts[SUM_PARTS], total = 0, *sums = cuda_of(device)->partial_sums;
    size_t used = MIN(CEIL_DIV(count, KIB), (size_t)SUM_PARTS);
    for_each<WARP>(device, used, count * sizeof *x, [=] __device__(size_t part, int lane) {
        double sum = 0;
        for (size_t i = (part * WARP + lane) * CHUNK; i < count; i += used * WARP * CHUNK) {
            float values[CHUNK];
            load_chunk(values, x + i, (int)MIN(count - i, (size_t)CHUNK));
            UNROLLED
            for (int k = 0; k < CHUNK; k++)
                sum += (double)values[k] * values[k];
        }
        sum = team_sum(sum);
        if (lane == 0)
            sums[part] = sum;
    });
    device->download(device, parts, sums, used * sizeof *parts);
    for (size_t i = 0; i < used; i++)
        total += parts[i];
    return total;
}

static void step_adamw(struct device *device, const struct adamw *given)
{
    const struct adamw op = *given;
    for_each(device, op.count, 8 * op.count * sizeof(float), [=] __device__(size_t i) {
        float gradient = op.gradient[i] * op.gradient_scale, weight = op.weights[i];
        float first = fmaf(gradient, op.one_minus_beta1, op.first_moment[i] * op.beta1);
        float second = fmaf(gradient * op.one_minus_beta2, gradient, op.second_moment[i] * op.beta2);
        op.weights[i] =
            fmaf(first / (sqrtf(second) / op.root_correction + op.epsilon), -op.step_size, weight * op.decay);
        op.first_moment[i] = first;
        op.second_moment[i] = second;
        op.gradient[i] = 0;
    });
}

void cuda_install_rows(struct device *device)
{
    device->rows = {embed,        normalize, normalize_backward, copy_rows,
                    round_floats, add_terms, sum_of_squares,     step_adamw};
}
