/* A vision transformer's patches, position embeddings and LayerNorm (kernels/ops/vision.h). In LayerNorm a block takes
 * a row. The other two have a thread for each vector. */
#include "kernels/cuda/rows.cuh"

/* A thread takes the same vector of all channels, whose bytes lie side by side in the image. */
static void cut_patches(struct device *device, const struct patches *given)
{
    const struct patches op = *given;
    const unsigned size = op.size, area = size * size, per_channel = area * op.frames;
    size_t bytes = tensor_bytes(op.out) + (size_t)op.out.rows * area * PIXEL_CHANNELS;
    for_each_vector(device, op.out.rows, per_channel, bytes, [=] __device__(size_t row, size_t column, int remaining) {
        const struct patch_place place = patch_grid_place(op.grid, op.first + (int)row);
        UNROLLED
        for (int channel = 0; channel < PIXEL_CHANNELS; channel++) {
            float values[VEC];
            UNROLLED
            for (int k = 0; k < VEC; k++) {
                const unsigned pixel = ((unsigned)column + k) % area;
                values[k] = patches_element(&op, place, channel, pixel / size, pixel % size);
            }
            store_vector(bf16_row(op.out, row) + channel * per_channel + column, remaining, values);
        }
    });
}

static void interpolate_positions(struct device *device, const struct position_embeddings *given)
{
    const struct position_embeddings op = *given;
    size_t embeddings = (size_t)MIN(2 * op.grid.rows, op.side) * MIN(2 * op.grid.columns, op.side);
    size_t bytes = tensor_bytes(op.out) + embeddings * op.out.width * sizeof(float);
    for_each_vector(device, op.out.rows, op.out.width, bytes, [=] __device__(size_t row, size_t column, int remaining) {
        const struct position_taps taps = position_embeddings_taps(&op, (int)row);
        float sums[VEC] = {}, values[VEC];
        UNROLLED
        for (int tap = 0; tap < POSITION_TAPS; tap++) {
            load_vector(values, taps.embeddings[tap] + column, remaining);
            UNROLLED
            for (int k = 0; k < VEC; k++)
                sums[k] = fmaf(values[k], taps.weights[tap], sums[k]);
        }
        store_vector(tensor_floats(op.out, row) + column, remaining, sums);
    });
}

/* The variance is summed from the differences to the mean, so that a large mean costs no precision. Each thread reads
 * again only the elements of x that it wrote. */
__global__ void LAUNCH_BOUNDS(ROW_THREADS) add_layer_norm_kernel(struct layer_norm op)
{
    const int width = op.y.width;
    float *x = tensor_floats(op.x, blockIdx.x), values[HALF_VEC], other[HALF_VEC], sum[1] = {}, square_sum[1] = {};
    for_own_columns(width, [&](int i, int remaining) {
        MAIN_LOOP
        load_half_vector(values, x + i, remaining);
        load_half_vector(other, bf16_row(op.branch, blockIdx.x) + i, remaining);
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++)
            sum[0] += values[k] += other[k];
        store_half_vector(x + i, remaining, values);
    });
    block_reduce_sums(sum);
    const float mean = sum[0] / (float)width;
    auto load_centered = [&](int i, int remaining) {
        load_half_vector(values, x + i, remaining);
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++)
            values[k] = k < remaining ? values[k] - mean : 0;
    };
    for_own_columns(width, [&](int i, int remaining) {
        load_centered(i, remaining);
        square_sum[0] = add_products(values, values, square_sum[0]);
    });
    block_reduce_sums<1>(square_sum);
    const float scale = inverse_rms(square_sum[0], width, op.epsilon);
    for_own_columns(width, [&](int i, int remaining) {
        float weights[HALF_VEC];
        load_centered(i, remaining);
        load_half_vector(weights, op.weight + i, remaining);
        load_half_vector(other, op.bias + i, remaining);
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++)
            values[k] = fmaf(values[k] * scale, weights[k], other[k]);
        store_half_vector(bf16_row(op.y, blockIdx.x) + i, remaining, values);
    });
}

static void add_layer_norm(struct device *device, const struct layer_norm *op)
{
    size_t bytes = 2 * (tensor_bytes(op->x) + tensor_bytes(op->y) + op->y.width * sizeof(float));
    launch(device, add_layer_norm_kernel, one_block_per_row(op->y.rows, op->y.width), bytes, *op);
}

void cuda_install_vision(struct device *device)
{
    device->vision.patches = cut_patches;
    device->vision.position_embeddings = interpolate_positions;
    device->vision.layer_norm = add_layer_norm;
}
