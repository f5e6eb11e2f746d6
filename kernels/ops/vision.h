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

/* Stretches a square table of learned position embeddings over an image, by bilinear interpolation. The corners of the
 * table fall on the image's corner patches. So a patch's row in the table, which is computed in fp32 and need not be
 * whole, is row * (side - 1) / max(grid.rows - 1, 1). Its column follows in the same way. */
struct position_embeddings {
    const float *table; /* [side][side][out.width] */
    int side;
    struct patch_grid grid;
    struct tensor out; /* fp32, with a row for each of the grid's patches */
};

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
