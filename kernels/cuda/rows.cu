/* Operations on the residual stream and on flat arrays: embedding lookup, RMSNorm with the residual add, copies, sums
 * and AdamW.
 *
 * In RMSNorm a block takes a row. In the sum of squares each warp computes one partial sum. The other operations are
 * elementwise, with a thread for each vector, or in AdamW for each element. */
#include "kernels/cuda/rows.cuh"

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

/* Returns the row of x that this block normalizes. */
INLINE size_t source_row(const struct norm &op)
{
    return op.index ? op.index[blockIdx.x] : blockIdx.x;
}

/* Computes sum = x + branch and y = weight * sum / rms(sum). `Element` is the type of x. */
template <class Element> __global__ void LAUNCH_BOUNDS(ROW_THREADS) add_rms_norm_kernel(struct norm op, int width)
{
    size_t row = source_row(op);
    float square_sum = add_branch(optional_row<Element>(op.x, row), optional_row<bf16>(op.branch, row), 1, width,
                                  optional_row<float>(op.sum, row));
    if (op.y.data)
        store_normed(optional_row<Element>(op.branch.data ? op.sum : op.x, row), square_sum, op.weight, op.epsilon,
                     width, bf16_row(op.y, blockIdx.x));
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
           one_block_per_row(shape.rows, shape.width), bytes, *op, shape.width);
}

/* Adds RMSNorm's input gradient to dx, if there is one, and stores the total in dbranch. */
template <class Element>
__global__ void LAUNCH_BOUNDS(ROW_THREADS)
    rms_norm_backward_kernel(struct norm op, struct tensor dy, struct tensor dx, struct tensor dbranch)
{
    size_t row = source_row(op);
    norm_row_backward(optional_row<Element>(op.x, row), op.weight, op.epsilon, dy.width, optional_row<float>(dx, row),
                      bf16_row(dbranch, row), [&](float *out, int i, int remaining) {
                          load_half_vector(out, bf16_row(dy, blockIdx.x) + i, remaining);
                      });
}

static void rms_norm_backward(struct device *device, const struct norm *op, struct tensor dy, struct tensor dx,
                              struct tensor dbranch)
{
    size_t bytes =
        rows_bytes(op->x, dy.rows) + 2 * rows_bytes(dx, dy.rows) + 2 * tensor_bytes(dy) + dy.width * sizeof(float);
    launch(device, reads_activations(op) ? rms_norm_backward_kernel<bf16> : rms_norm_backward_kernel<float>,
           one_block_per_row(dy.rows, dy.width), bytes, *op, dy, dx, dbranch);
}

static void round_rows(struct device *device, struct tensor to, struct tensor from)
{
    for_each_vector(device, to.rows, to.width, tensor_bytes(to) + tensor_bytes(from),
                    [=] __device__(size_t row, size_t column, int remaining) {
                        float x[VEC];
                        load_vector(x, tensor_floats(from, row) + column, remaining);
                        store_vector(bf16_row(to, row) + column, remaining, x);
                    });
}

/* Copies bf16 and fp32 alike, as 16-bit words. */
static void copy_rows(struct device *device, struct tensor to, struct tensor from)
{
    if (to.dtype != from.dtype) {
        round_rows(device, to, from);
        return;
    }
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
