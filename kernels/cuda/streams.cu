/* Gated residual streams (kernels/ops/streams.h).
 *
 * In the norm a block takes one stream of one row, and in the backward pass of the sum a whole row. The other
 * operations are elementwise, with a thread for each vector. */
#include "kernels/cuda/rows.cuh"

/* Returns half of the factor with which a stream gets the branch. */
INLINE float half_gate(const struct residual &sum, size_t row, int stream)
{
    return sum.gates.data ? sigmoid(tensor_floats(sum.gates, row)[stream] / (float)sum.gates.width) : 0.5F;
}

/* The part of the tensors that a block of the norm takes. */
struct stream_part {
    size_t row, source_row; /* the second is in x */
    int stream, first, size;
};

INLINE stream_part part_of(const struct stream_read &op)
{
    size_t row = blockIdx.x / op.count;
    int stream = (int)(blockIdx.x % op.count), size = op.x.width / op.count;
    return {row, op.index ? op.index[row] : row, stream, stream * size, size};
}

static launch_config one_block_per_stream(const struct stream_read *op, int rows)
{
    return one_block_per_row((size_t)rows * op->count, op->x.width / op->count);
}

__global__ void LAUNCH_BOUNDS(ROW_THREADS) stream_norm_kernel(struct residual input, struct stream_read op)
{
    const stream_part part = part_of(op);
    float *sum = tensor_floats(op.x, part.source_row) + part.first;
    const float *before = input.stream.data ? tensor_floats(input.stream, part.row) + part.first : NULL;
    float square_sum = input.branch.data ? add_branch(before, bf16_row(input.branch, part.row),
                                                      2 * half_gate(input, part.row, part.stream), part.size, sum)
                                         : add_branch(sum, NULL, 0, part.size, NULL);
    if (op.normed.data)
        store_normed(sum, square_sum, op.weight + part.first, op.epsilon, part.size,
                     bf16_row(op.normed, part.row) + part.first);
}

static void stream_norm(struct device *device, const struct residual *input, const struct stream_read *op)
{
    struct tensor x = tensor_rows(op->x, 0, op->normed.data ? op->normed.rows : op->x.rows);
    size_t added = tensor_bytes(input->stream) + tensor_bytes(input->branch) + tensor_bytes(input->gates);
    size_t bytes = tensor_bytes(x) + (input->branch.data ? added : 0) +
                   (op->normed.data ? tensor_bytes(op->normed) + x.width * sizeof(float) : 0);
    launch(device, stream_norm_kernel, one_block_per_stream(op, x.rows), bytes, *input, *op);
}

__global__ void LAUNCH_BOUNDS(ROW_THREADS)
    stream_norm_backward_kernel(struct stream_read op, struct tensor dy, struct tensor dx)
{
    const stream_part part = part_of(op);
    float share = 1 / (float)op.count;
    norm_row_backward(tensor_floats(op.x, part.source_row) + part.first, op.weight + part.first, op.epsilon, part.size,
                      tensor_floats(dx, part.source_row) + part.first, NULL, [&](float *dnormed, int i, int remaining) {
                          float up[HALF_VEC], dmean[HALF_VEC];
                          load_half_vector(dnormed, bf16_row(op.normed, part.row) + part.first + i, remaining);
                          load_half_vector(up, bf16_row(op.up, part.row) + part.first + i, remaining);
                          load_half_vector(dmean, bf16_row(dy, part.row) + i, remaining);
                          UNROLLED
                          for (int k = 0; k < HALF_VEC; k++)
                              dnormed[k] = fmaf(dmean[k], sigmoid(up[k]) * share, dnormed[k]);
                      });
}

static void stream_norm_backward(struct device *device, const struct stream_read *op, struct tensor dy,
                                 struct tensor dx)
{
    size_t bytes = 3 * tensor_bytes(tensor_rows(dx, 0, dy.rows)) + 2 * tensor_bytes(op->up) + tensor_bytes(dy) +
                   dx.width * sizeof(float);
    launch(device, stream_norm_backward_kernel, one_block_per_stream(op, dy.rows), bytes, *op, dy, dx);
}

template <bool BACKWARD>
static void launch_activation(struct device *device, const struct stream_read *op, struct tensor out)
{
    const struct tensor down = op->down, bottleneck = op->bottleneck;
    const float share = 1 / (float)op->count;
    for_each_vector(device, down.rows, down.width, tensor_bytes(down) + (1 + BACKWARD) * tensor_bytes(out),
                    [=] __device__(size_t row, size_t column, int remaining) {
                        float x[VEC], result[VEC];
                        load_vector(x, tensor_floats(down, row) + column, remaining);
                        load_vector(result, bf16_row(bottleneck, row) + column, BACKWARD ? remaining : 0);
                        UNROLLED
                        for (int k = 0; k < VEC; k++)
                            result[k] = BACKWARD ? result[k] * silu_derivative(x[k] * share) * share
                                                 : x[k] * share * sigmoid(x[k] * share);
                        store_vector(bf16_row(out, row) + column, remaining, result);
                    });
}

static void activate(struct device *device, const struct stream_read *op)
{
    launch_activation<false>(device, op, op->bottleneck);
}

/* `mean` is y, or going backward its gradient. */
template <bool BACKWARD>
INLINE void mix_vector(const struct stream_read &op, struct tensor mean, size_t row, size_t column, int remaining)
{
    float share = 1 / (float)op.count, sum[VEC];
    load_vector(sum, bf16_row(mean, row) + column, BACKWARD ? remaining : 0);
    for (size_t at = column; at < (size_t)op.up.width; at += mean.width) {
        MAIN_LOOP
        float up[VEC], normed[VEC];
        load_vector(up, bf16_row(op.up, row) + at, remaining);
        load_vector(normed, bf16_row(op.normed, row) + at, remaining);
        UNROLLED
        for (int k = 0; k < VEC; k++) {
            float gate = sigmoid(up[k]);
            if constexpr (BACKWARD)
                normed[k] *= sum[k] * share * gate * (1 - gate);
            else
                sum[k] = fmaf(gate * share, normed[k], sum[k]);
        }
        if constexpr (BACKWARD)
            store_vector(bf16_row(op.normed, row) + at, remaining, normed);
    }
    if constexpr (!BACKWARD)
        store_vector(bf16_row(mean, row) + column, remaining, sum);
}

template <bool BACKWARD>
static void launch_mix(struct device *device, const struct stream_read *host_op, struct tensor mean)
{
    const struct stream_read op = *host_op;
    for_each_vector(device, mean.rows, mean.width, (2 + BACKWARD) * tensor_bytes(op.up) + tensor_bytes(mean),
                    [=] __device__(size_t row, size_t column, int remaining) {
                        mix_vector<BACKWARD>(op, mean, row, column, remaining);
                    });
}

static void mix(struct device *device, const struct stream_read *op)
{
    launch_mix<false>(device, op, op->y);
}

__global__ void LAUNCH_BOUNDS(ROW_THREADS)
    sum_backward_kernel(struct residual sum, struct tensor dsum, struct tensor dbranch, struct tensor dgates)
{
    size_t row = blockIdx.x;
    int count = sum.gates.width, size = sum.branch.width;
    float halves[MAX_STREAMS], dots[MAX_STREAMS] = {};
    UNROLLED
    for (int stream = 0; stream < MAX_STREAMS; stream++)
        halves[stream] = stream < count ? half_gate(sum, row, stream) : 0;
    for_own_columns(size, [&](int i, int remaining) {
        MAIN_LOOP
        float branch[HALF_VEC], given[HALF_VEC], total[HALF_VEC] = {};
        load_half_vector(branch, bf16_row(sum.branch, row) + i, remaining);
        UNROLLED
        for (int stream = 0; stream < MAX_STREAMS; stream++) {
            load_half_vector(given, tensor_floats(dsum, row) + stream * size + i, stream < count ? remaining : 0);
            dots[stream] = add_products(given, branch, dots[stream]);
            UNROLLED
            for (int k = 0; k < HALF_VEC; k++)
                total[k] = fmaf(given[k], 2 * halves[stream], total[k]);
        }
        store_half_vector(bf16_row(dbranch, row) + i, remaining, total);
    });
    block_reduce_sums(dots);
    UNROLLED
    for (int stream = 0; stream < MAX_STREAMS; stream++)
        dots[stream] *= 2 * halves[stream] * (1 - halves[stream]) / (float)count;
    if (threadIdx.x == 0)
        store_vector(bf16_row(dgates, row), count, dots);
}

static void sum_backward(struct device *device, const struct residual *sum, struct tensor dsum, struct tensor dbranch,
                         struct tensor dgates)
{
    size_t bytes = tensor_bytes(dsum) + 2 * tensor_bytes(dbranch) + tensor_bytes(sum->gates) + tensor_bytes(dgates);
    launch(device, sum_backward_kernel, one_block_per_row(dbranch.rows, dbranch.width), bytes, *sum, dsum, dbranch,
           dgates);
}

void cuda_install_streams(struct device *device)
{
    device->streams = {stream_norm,          activate,    mix, launch_mix<true>, launch_activation<true>,
                       stream_norm_backward, sum_backward};
}
