/* The operations that a vision transformer needs besides projections and attention. It is frozen, so none of them has a
 * backward pass. A row is one patch of an image. */
#pragma once

#include "kernels/tensor.h"

struct device;

#define PIXEL_CHANNELS 3

/* An image's patches. They are numbered in squares of merge x merge, each of which later becomes one token. The
 * squares, and the patches within a square, go row by row. With 2 rows, 4 columns and a `merge` of 2:
 *
 *     0 1 4 5
 *     2 3 6 7 */
struct patch_grid {
    int rows, columns; /* multiples of `merge` */
    int merge;
};

struct patch_place {
    int row, column;
};

static inline HOST_DEVICE struct patch_place patch_grid_place(struct patch_grid grid, int patch)
{
    int square = patch / (grid.merge * grid.merge), within = patch % (grid.merge * grid.merge);
    int across = grid.columns / grid.merge;
    struct patch_place place = {square / across * grid.merge + within / grid.merge,
                                square % across * grid.merge + within % grid.merge};
    return place;
}

/* Cuts some patches out of an image. A row of `out` is [PIXEL_CHANNELS][frames][size][size], where all frames are the
 * same: the model takes an image as a short video that stands still. An element is (byte - mean) / deviation. */
struct patches {
    const uint8_t *pixels; /* [grid.rows * size][grid.columns * size][PIXEL_CHANNELS] */
    struct patch_grid grid;
    int first; /* the patch that goes into row 0 */
    int size, frames;
    float means[PIXEL_CHANNELS], deviations[PIXEL_CHANNELS];
    struct tensor out; /* activations */
};

/* Returns the element for one channel of the pixel in row y and column x of a patch. */
static inline HOST_DEVICE float patches_element(const struct patches *op, struct patch_place place, int channel, int y,
                                                int x)
{
    size_t size = (size_t)op->size, row = (size_t)place.row * size + (size_t)y;
    size_t pixel = (row * (size_t)op->grid.columns + (size_t)place.column) * size + (size_t)x;
    return ((float)op->pixels[pixel * PIXEL_CHANNELS + (size_t)channel] - op->means[channel]) / op->deviations[channel];
}

/* Stretches a square table of learned position embeddings over an image, by bilinear interpolation. The corners of the
 * table fall on the image's corner patches. So a patch's row in the table, which is computed in fp32 and need not be
 * whole, is row * (side - 1) / max(grid.rows - 1, 1). Its column follows in the same way. */
struct position_embeddings {
    const float *table; /* [side][side][out.width] */
    int side;
    struct patch_grid grid;
    struct tensor out; /* fp32, with a row for each of the grid's patches */
};

#define POSITION_TAPS 4

/* The embeddings around a patch's place in the table. Their weighted sum is the patch's own. */
struct position_taps {
    const float *embeddings[POSITION_TAPS];
    float weights[POSITION_TAPS];
};

/* Returns the table's row, or column, for number `index` of the image's `count`. */
static inline HOST_DEVICE float position_in_table(int side, int index, int count)
{
    return (float)index * (float)(side - 1) / (float)(count > 1 ? count - 1 : 1);
}

static inline HOST_DEVICE struct position_taps position_embeddings_taps(const struct position_embeddings *op, int patch)
{
    struct patch_place place = patch_grid_place(op->grid, patch);
    float y = position_in_table(op->side, place.row, op->grid.rows);
    float x = position_in_table(op->side, place.column, op->grid.columns);
    float down = y - (float)(int)y, across = x - (float)(int)x;
    struct position_taps taps;
    for (int tap = 0, last = op->side - 1; tap < POSITION_TAPS; tap++) {
        int row = (int)y + tap / 2, column = (int)x + tap % 2;
        size_t index = (size_t)(row < last ? row : last) * (size_t)op->side + (size_t)(column < last ? column : last);
        taps.embeddings[tap] = op->table + index * (size_t)op->out.width;
        taps.weights[tap] = (tap / 2 ? down : 1 - down) * (tap % 2 ? across : 1 - across);
    }
    return taps;
}

/* A residual addition fused with a LayerNorm. For each row, x += branch and y = weight * (x - mean) / deviation + bias,
 * where deviation = sqrt(variance + epsilon). */
struct layer_norm {
    struct tensor x;         /* fp32 */
    struct tensor branch, y; /* activations; they may be the same tensor */
    const float *weight, *bias;
    float epsilon;
};

struct vision_ops {
    void (*patches)(struct device *device, const struct patches *op);
    void (*position_embeddings)(struct device *device, const struct position_embeddings *op);
    void (*layer_norm)(struct device *device, const struct layer_norm *op);
};
