/* Estimates the work of decoding in multiply-adds, so that a step takes about as long whatever its rows are. Counting
 * rows would not do: a row deep in a long prompt, or one with a thousand alternatives to draw, costs many ordinary
 * ones. The estimates are for the whole model, and so the same on every rank. */
#pragma once

#include "model/model.h"
#include "model/sample/sampling.h"

struct position_work {
    int64_t attend;     /* for each position that a row attends to */
    int64_t read_cache; /* for each position whose keys and values a segment reads */
};

struct work_model {
    int64_t layers, logits;              /* the projections of one row */
    struct position_work full, windowed; /* of the layers without and with a sliding window */
    int window;
    int64_t draw;       /* one token */
    int64_t upload;     /* one byte that the host sends to the device */
    int64_t step_limit; /* about the work of a training pass with the default token budget */
};

struct work_model work_model_make(const struct model *model);

/* Returns the work of the row at `position`, with its cells. */
int64_t work_of_row(const struct work_model *work, int position, struct wanted_cells cells, bool begins_segment);

/* Returns what an image adds to the work of the row at a position. Whether it is cached differs between ranks, so its
 * encoding always counts, spread over its rows. */
int64_t work_of_image(const struct model_config *config, struct input_images images, int position);

/* Returns what penalties add to a row's work, if `bytes` of their lists are uploaded for it. */
int64_t work_of_penalties(const struct work_model *work, size_t bytes);
