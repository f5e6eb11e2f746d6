/* The vision transformer, which turns images into their encodings: a row for each token, in place of its embedding. One
 * rank computes an image alone, so an encoding has the same bits in every layout and in every batch. */
#pragma once

#include "model/model.h"

/* An image to encode, and where its rows go in host memory. */
struct encoder_task {
    const struct image *image;
    struct encoding *encoding;
};

/* Returns the bytes of device memory that encoder_run needs. Small images are computed together, as far as that fits in
 * `available` bytes. */
size_t encoder_size(const struct model *model, const struct encoder_task *tasks, int count, size_t available);

/* Returns the same for one image of so many tokens. The model needs only its config and its device. */
size_t encoder_workspace_size(const struct model *model, int tokens);

/* Decodes and encodes the images in `memory`, and waits for the result. It fails only for lack of host memory, and then
 * leaves some encodings not computed, and gives the image at which it failed. */
bool encoder_run(const struct model *model, const struct encoder_task *tasks, int count, size_t available, void *memory,
                 const struct image **failed, struct error *err);
