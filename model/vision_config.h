/* How a model takes images: the settings of Qwen3.5's vision transformer, and of its image processor. */
#pragma once

#include "image/image.h"
#include "kernels/ops/activation.h"
#include "kernels/ops/attention.h"

#define MAX_VISION_LAYERS 128

/* Part of struct model_config. A model that takes no images has only zeros here, and perhaps a `refusal`. */
struct vision_config {
    int layers, hidden_size, heads, mlp_size; /* the size of a head is a multiple of 4 */
    enum activation_kind activation;          /* of its MLPs: one of the two GELUs */
    float rope_base;
    int position_side; /* the table of position embeddings has this many on each side */

    int patch_size; /* pixels on each side */
    int frames;     /* temporal_patch_size: how many copies of a patch the first projection reads */
    int merge;      /* a square of merge x merge patches becomes one token */

    /* An image is resized to about this many pixels at least and at most, and its bytes are then normalized. */
    int min_pixels, max_pixels;
    float means[IMAGE_CHANNELS], deviations[IMAGE_CHANNELS]; /* on the scale of a byte, from 0 to 255 */

    int32_t image_token; /* stands in the text model's input wherever an image's encoding goes */

    /* mrope_section: how many of the text model's RoPE frequencies follow time, an image's rows, and its columns. */
    int rope_sections[ROPE_AXES];

    /* If the model's files have a vision model that is not served: why, and what would mend it. */
    char refusal[384];
};

static inline bool vision_is_served(const struct vision_config *vision)
{
    return vision->layers > 0;
}

/* An image's tokens, which go row by row. */
struct token_grid {
    int rows, columns;
};

static inline int token_grid_count(struct token_grid grid)
{
    return grid.rows * grid.columns;
}
