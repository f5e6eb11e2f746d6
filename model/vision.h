/* What follows from the settings of a vision model: its tensor list, and the size to which it resizes an image.
 *
 * The vision transformer is small and frozen, so it is not split. Each rank of a replica's first stage holds all of it,
 * and they divide the images among themselves. */
#pragma once

#include "model/shard.h"

#define VISION_NORM_EPSILON 1e-6F

enum vision_tensor {
    /* Each layer has these. A norm's bias follows its weight. */
    VISION_ATTENTION_NORM,
    VISION_ATTENTION_NORM_BIAS,
    VISION_QKV,
    VISION_ATTENTION_OUTPUT,
    VISION_MLP_NORM,
    VISION_MLP_NORM_BIAS,
    VISION_UP,
    VISION_DOWN,

    /* There is one of each of these, which counts as layer 0's. */
    VISION_PATCH_EMBEDDING,
    VISION_POSITION_EMBEDDINGS,
    VISION_MERGER_NORM,
    VISION_MERGER_NORM_BIAS,
    VISION_MERGER_UP,
    VISION_MERGER_DOWN,
    VISION_TENSORS,
};

static inline bool vision_tensor_is_in_layers(enum vision_tensor tensor)
{
    return tensor < VISION_PATCH_EMBEDDING;
}

/* Returns how many layers have the tensor. */
static inline int vision_tensor_layers(const struct vision_config *vision, enum vision_tensor tensor)
{
    return vision_tensor_is_in_layers(tensor) ? vision->layers : 1;
}

/* Returns a tensor's index in the array of the vision model's weights. */
static inline int vision_slot(int layer, enum vision_tensor tensor)
{
    return layer * VISION_TENSORS + (int)tensor;
}

/* Its name is the one within the vision model, or within a layer. Every projection has a bias. */
struct tensor_spec vision_tensor_spec(const struct model_config *config, enum vision_tensor tensor);

static inline bool shard_has_vision(const struct model_config *config, const struct shard *shard)
{
    return vision_is_served(&config->vision) && shard->stage == 0;
}

/* Returns about how many tokens an image takes that is resized to so many pixels. */
static inline int vision_tokens_for_pixels(const struct vision_config *vision, int pixels)
{
    int side = vision->patch_size * vision->merge;
    int tokens = (int)((pixels < IMAGE_MAX_PIXELS ? pixels : IMAGE_MAX_PIXELS) / side / side);
    return tokens > 0 ? tokens : 1;
}

/* Gives the tokens of an image once it is resized, by the rule of transformers' smart_resize. Fails if it would then
 * have more than IMAGE_MAX_PIXELS. */
bool vision_find_grid(const struct vision_config *vision, struct image_size size, struct token_grid *out,
                      struct error *err);

/* Returns the multiply-adds that encoding an image costs for each of its `tokens`. */
int64_t vision_work_per_token(const struct model_config *config, int tokens);
