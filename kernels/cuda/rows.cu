/* Operations on the residual stream and on flat arrays: embedding lookup, RMSNorm with the residual add, copies, sums
 * and AdamW.
 *
 * In RMSNorm a block takes a row. In the sum of squares each warp computes one partial sum. The other operations are
 * elementwise, with a thread for each vector, or in AdamW for each element. */
#include "kernels/cuda/kernel.cuh"

constexpr int NORM_THREADS = 512; /* the maximum; a narrow row gets only as many warps as it can use */

/* Calls body(row, column, elements remaining in the row) for every vector of a matrix. */
template <class Body>
static void for_each_vector(struct device *device, size_t rows, size_t width, size_t bytes, Body body)
{
    size_t vectors_per_row = CEIL_DIV(width, VEC);
    for_each(device, rows * vectors_per_row, bytes, [=] __device__(size_t item) {
        size_t column = item % vectors_per_row * VEC;
        body(item / vectors_per_row, column, (int)MIN(width - column, (size_t)VEC));
    });
}

/* Calls body(index, elements remaining) for every vector of an array. */
template <class Body> static void for_each_vector(struct device *device, size_t count, size_t bytes, Body body)
{
    for_each(device, CEIL_DIV(count, VEC), bytes,
             [=] __device__(size_t item) { body(item * VEC, (int)MIN(count - item * VEC, (size_t)VEC)); });
}

static void embed(struct device *device, const struct matrix *table, const int32_t *tokens, int first, float scale,
                  struct tensor out)
{
    const bf16 *data = (const bf16 *)table->data;
    size_t stride = packed_stride(table->inputs);
    int count = table->outputs;
    for_each_vector(device, out.rows, out.width, 2 * tensor_bytes(out),
                    [=] __device__(size_t row, size_t column, int remaining) {
                        int table_row = tokens[row] - first;
                        bool has_row = table_row >= 0 && table_row < count;
                        float x[VEC];
                        load_vector(x, data + (has_row ? table_row : 0) * stride + column, has_row ? remaining : 0);
                        UNROLLED
                        for (int k = 0; k < VEC; k++)
                            x[k] *= scale;
                        store_vector(bf16_row(out, row) + column, remaining, x);
                    });
}

struct warp_sums {
    float per_warp[NORM_THREADS / WARP][2];
};

/* Replaces each of two values with its sum over the block. No barrier follows the reads of shared memory, so a kernel
 * may call this function only once. */
INLINE void block_reduce_sums(float &first, float &second)
{
    warp_sums &sums = shared<warp_sums>();
    first = warp_reduce_sum(first);
    second = warp_reduce_sum(second);
    if (threadIdx.x % WARP == 0) {
        sums.per_warp[threadIdx.x / WARP][0] = first;
        sums.per_warp[threadIdx.x / WARP][1] = second;
    }
    __syncthreads();
    first = second = 0;
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) {
        first += sums.per_warp[warp][0];
        second += sums.per_warp[warp][1];
    }
}

INLINE float inverse_rms(float square_sum, int width, float epsilon)
{
    return 1 / sqrtf(square_sum / (float)width + epsilon);
}

/* Returns the row of x that this block normalizes. */
INLINE size_t source_row(const struct norm &op)
{
    return op.index ? op.index[blockIdx.x] : blockIdx.x;
}

/* Loads half a vector from a tensor of `Element`s, or zeros if it is omitted. */
template <class Element> INLINE void load_input(float *x, struct tensor from, size_t row, int column, int width)
{
    load_half_vector(x, from.data ? (const Element *)from.data + row * from.stride + column : NULL,
                     from.data ? width - column : 0);
}

/* Computes sum = x + branch and y = weight * sum / rms(sum). The second loop reads `sum` back from global memory, which
 * is safe because each thread reads only the elements that it wrote. */
template <class Element> __global__ void LAUNCH_BOUNDS(NORM_THREADS) add_rms_norm_kernel(struct norm op, int width)
{
    size_t row = source_row(op);
    float x[HALF_VEC], other[HALF_VEC], square_sum = 0, unused = 0;
    for (int i = threadIdx.x * HALF_VEC; i < width; i += blockDim.x * HALF_VEC) {
        MAIN_LOOP
        load_input<Element>(x, op.x, row, i, width);
        if (op.branch.data) {
            load_half_vector(other, bf16_row(op.branch, row) + i, width - i);
            UNROLLED
            for (int k = 0; k < HALF_VEC; k++)
                x[k] += other[k];
            store_half_vector(tensor_floats(op.sum, row) + i, width - i, x);
        }
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++)
            square_sum = fmaf(x[k], x[k], square_sum);
    }
    if (!op.y.data)
        return;
    block_reduce_sums(square_sum, unused);
    float scale = inverse_rms(square_sum, width, op.epsilon);
    const struct tensor sum = op.branch.data ? op.sum : op.x;
    for (int i = threadIdx.x * HALF_VEC; i < width; i += blockDim.x * HALF_VEC) {
        load_input<Element>(x, sum, row, i, width);
        load_half_vector(other, op.weight + i, width - i);
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++)
            x[k] = x[k] * scale * other[k];
        store_half_vector(bf16_row(op.y, blockIdx.x) + i, width - i, x);
    }
}

static launch_config one_block_per_row(struct tensor tensor)
{
    return {(size_t)tensor.rows, MIN(ROUND_UP(CEIL_DIV(tensor.width, HALF_VEC), WARP), NORM_THREADS),
            sizeof(warp_sums)};
}

/* Returns the size of `rows` rows of a tensor. */
static size_t rows_bytes(struct tensor tensor, int rows)
{
    return tensor_bytes(tensor_rows(tensor, 0, rows));
}

static bool reads_activations(const struct norm *op)
{
    return op->x.data && op->x.dtype != DTYPE_F32;
}

static void rms_norm(struct device *device, const struct norm *op)
{
    struct tensor shape = op->y.data ? op->y : op->sum;
    size_t bytes = rows_bytes(op->x, shape.rows) + tensor_bytes(op->branch) + tensor_bytes(op->sum) +
                   (op->y.data ? tensor_bytes(op->y) + shape.width * sizeof(float) : 0);
    launch(device, reads_activations(op) ? add_rms_norm_kernel<bf16> : add_rms_norm_kernel<float>,
           one_block_per_row(shape), bytes, *op, shape.width);
}

/* Adds RMSNorm's input gradient to dx, if there is one, and stores the total in dbranch. With g = weight * dy and
 * s = 1 / rms(x), that gradient is s g - x s^3 mean(g x). */
template <class Element>
__global__ void LAUNCH_BOUNDS(NORM_THREADS)
    rms_norm_backward_kernel(struct norm op, struct tensor dy, struct tensor dx, struct tensor dbranch)
{
    size_t row = source_row(op);
    int width = dy.width;
    float x[HALF_VEC], g[HALF_VEC], other[HALF_VEC], square_sum = 0, dot = 0;
    auto load = [&](int i) {
        load_input<Element>(x, op.x, row, i, width);
        load_half_vector(g, bf16_row(dy, blockIdx.x) + i, width - i);
        load_half_vector(other, op.weight + i, width - i);
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++)
            g[k] *= other[k];
    };
    for (int i = threadIdx.x * HALF_VEC; i < width; i += blockDim.x * HALF_VEC) {
        MAIN_LOOP
        load(i);
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++) {
            square_sum = fmaf(x[k], x[k], square_sum);
            dot = fmaf(g[k], x[k], dot);
        }
    }
    block_reduce_sums(square_sum, dot);
    float s = inverse_rms(square_sum, width, op.epsilon), x_factor = -s * s * s * dot / (float)width;
    for (int i = threadIdx.x * HALF_VEC; i < width; i += blockDim.x * HALF_VEC) {
        load(i);
        load_input<float>(other, dx, row, i, width);
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++)
            other[k] += fmaf(x[k], x_factor, s * g[k]);
        if (dx.data)
            store_half_vector(tensor_floats(dx, row) + i, width - i, other);
        store_half_vector(bf16_row(dbranch, row) + i, width - i, other);
    }
}

static void rms_norm_backward(struct device *device, const struct norm *op, struct tensor dy, struct tensor dx,
                              struct tensor dbranch)
{
    size_t bytes =
        rows_bytes(op->x, dy.rows) + 2 * rows_bytes(dx, dy.rows) + 2 * tensor_bytes(dy) + dy.width * sizeof(float);
    launch(device, reads_activations(op) ? rms_norm_backward_kernel<bf16> : rms_norm_backward_kernel<float>,
           one_block_per_row(dy), bytes, *op, dy, dx, dbranch);
}

/* Copies bf16 and fp32 alike, as 16-bit words. */
static void copy_rows(struct device *device, struct tensor to, struct tensor from)
{
    size_t words = dtype_size(to.dtype) / sizeof(bf16);
    for_each_vector(device, to.rows, to.width * words, 2 * tensor_bytes(to),
                    [=] __device__(size_t row, size_t column, int remaining) {
                        store_packed(
                            (bf16 *)to.data + row * to.stride * words + column, remaining,
                            load_packed((const bf16 *)from.data + row * from.stride * words + column, remaining));
                    });
}

static void round_floats(struct device *device, void *to, const float *from, size_t count)
{
    for_each_vector(device, count, count * (sizeof(float) + sizeof(bf16)), [=] __device__(size_t i, int remaining) {
        float x[VEC];
        load_vector(x, from + i, remaining);
        store_vector((bf16 *)to + i, remaining, x);
    });
}

template <class Element> static void add_terms_of(struct device *device, const struct terms op)
{
    for_each_vector(device, op.length, (op.count + 1) * op.length * sizeof(Element),
                    [=] __device__(size_t i, int remaining) {
                        float sum[VEC], term[VEC];
                        for (int index = 0; index < op.count; index++) {
                            const Element *from = index == op.own ? (const Element *)op.sum
                                                                  : (const Element *)op.first + index * op.stride;
                            load_vector(term, from + i, remaining);
                            UNROLLED
                            for (int k = 0; k < VEC; k++)
                                sum[k] = index > 0 ? sum[k] + term[k] : term[k];
                        }
                        store_vector((Element *)op.sum + i, remaining, sum);
                    });
}

static void add_terms(struct device *device, const struct terms *terms)
{
    (terms->dtype == DTYPE_F32 ? add_terms_of<float> : add_terms_of<bf16>)(device, *terms);
}

/* The sum is in double precision, because the square of a large but finite gradient overflows fp32. The host adds the
 * warps' partial sums in order. */
static double sum_of_squares(struct device *device, const float *x, size_t count)
{
    double host_sums[MAX_PARTIAL_SUMS], total = 0, *sums = cuda_of(device)->partial_sums;
    size_t warps = MIN(CEIL_DIV(count, KIB), (size_t)MAX_PARTIAL_SUMS);
    for_each<WARP>(device, warps, count * sizeof *x, [=] __device__(size_t warp, int lane) {
        double sum = 0;
        for (size_t i = (warp * WARP + lane) * VEC; i < count; i += warps * WARP * VEC) {
            float values[VEC];
            load_vector(values, x + i, (int)MIN(count - i, (size_t)VEC));
            UNROLLED
            for (int k = 0; k < VEC; k++)
                sum += (double)values[k] * values[k];
        }
        sum = warp_reduce_sum(sum);
        if (lane == 0)
            sums[warp] = sum;
    });
    device->download(device, host_sums, sums, warps * sizeof *host_sums);
    for (size_t i = 0; i < warps; i++)
        total += host_sums[i];
    return total;
}

static void adamw_step(struct device *device, const struct adamw *host_op)
{
    const struct adamw op = *host_op;
    for_each(device, op.count, 8 * op.count * sizeof(float), [=] __device__(size_t i) {
        float gradient = op.gradient[i] * op.gradient_scale, weight = op.weights[i];
        float first = fmaf(gradient, op.one_minus_beta1, op.first_moment[i] * op.beta1);
        float second = fmaf(gradient * op.one_minus_beta2, gradient, op.second_moment[i] * op.beta2);
        op.weights[i] =
            fmaf(first / (sqrtf(second) / op.sqrt_bias_correction + op.epsilon), -op.step_size, weight * op.decay);
        op.first_moment[i] = first;
        op.second_moment[i] = second;
        op.gradient[i] = 0;
    });
}

void cuda_install_rows(struct device *device)
{
    device->rows = {embed, rms_norm, rms_norm_backward, copy_rows, round_floats, add_terms, sum_of_squares, adamw_step};
}
