/* A vision transformer's patches, position embeddings and LayerNorm (kernels/ops/vision.h). Each row is handled by one
 * thread. */
#include "kernels/cpu/ops/ops.h"

static void patches_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct patches *op = argument;
    size_t area = (size_t)op->size * (size_t)op->size;
    for (size_t row = begin; row < end; row++) {
        struct patch_place place = patch_grid_place(op->grid, op->first + (int)row);
        for (int channel = 0; channel < PIXEL_CHANNELS; channel++) {
            float *frames = tensor_floats(op->out, row) + (size_t)channel * (size_t)op->frames * area, *out = frames;
            for (int y = 0; y < op->size; y++)
                for (int x = 0; x < op->size; x++)
                    *out++ = patches_element(op, place, channel, y, x);
            for (size_t frame = 1; frame < (size_t)op->frames; frame++)
                memcpy(frames + frame * area, frames, area * sizeof *frames);
        }
    }
}

static void patches(struct device *device, const struct patches *op)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->out.rows, rows_per_task((size_t)op->out.width),
                    patches_task, op);
}

static void position_embeddings_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct position_embeddings *op = argument;
    size_t width = (size_t)op->out.width;
    for (size_t row = begin; row < end; row++) {
        struct position_taps taps = position_embeddings_taps(op, (int)row);
        float *out = tensor_floats(op->out, row);
        for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES) {
            vec sum = vec_zero();
            for (int tap = 0; tap < POSITION_TAPS; tap++)
                sum = vec_fma(vec_load_partial(taps.embeddings[tap] + i, left), vec_splat(taps.weights[tap]), sum);
            vec_store_partial(out + i, left, sum);
        }
    }
}

static void position_embeddings(struct device *device, const struct position_embeddings *op)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->out.rows, rows_per_task((size_t)op->out.width),
                    position_embeddings_task, op);
}

/* The variance is summed from the differences to the mean, so that a large mean costs no precision. */
static void layer_norm_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct layer_norm *op = argument;
    size_t width = (size_t)op->y.width;
    for (size_t row = begin; row < end; row++) {
        float *x = tensor_floats(op->x, row), *y = tensor_floats(op->y, row);
        row_add(x, tensor_floats(op->branch, row), width, x);
        vec sums = vec_zero(), squares = vec_zero();
        for (size_t i = 0; i < width; i += LANES)
            sums = vec_add(sums, vec_load_partial(x + i, width - i));
        float mean = vec_sum(sums) / (float)width;
        for (size_t i = 0; i < width; i += LANES) {
            vec centered = vec_sub(vec_load_filled(x + i, width - i, mean), vec_splat(mean));
            squares = vec_fma(centered, centered, squares);
        }
        vec scale = vec_splat(1 / sqrtf(vec_sum(squares) / (float)width + op->epsilon));
        for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES) {
            vec normed = vec_mul(vec_sub(vec_load_partial(x + i, left), vec_splat(mean)), scale);
            vec_store_partial(
                y + i, left,
                vec_fma(normed, vec_load_partial(op->weight + i, left), vec_load_partial(op->bias + i, left)));
        }
    }
}

static void layer_norm(struct device *device, const struct layer_norm *op)
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->y.rows, rows_per_task((size_t)op->y.width),
                    layer_norm_task, op);
}

void vision_install(struct device *device)
{
    device->vision.patches = patches;
    device->vision.position_embeddings = position_embeddings;
    device->vision.layer_norm = layer_norm;
}
