#include "model/vision.h"

#include "base/memory.h"

#include <math.h>

static struct tensor_spec projection(const char *name, int outputs, int inputs)
{
    struct tensor_spec spec = replicated(name, outputs, inputs);
    spec.has_bias = true;
    return spec;
}

static struct tensor_spec bias(const char *name, int size)
{
    return vector_spec(name, size, range_whole(size), RANDOM_BIASES);
}

static struct tensor_spec table(const char *name, int rows, int width)
{
    struct tensor_spec spec = bias(name, width);
    spec.outputs = rows;
    spec.shard.outputs = range_whole(rows);
    return spec;
}

struct tensor_spec vision_tensor_spec(const struct model_config *config, enum vision_tensor tensor)
{
    const struct vision_config *vision = &config->vision;
    int hidden = vision->hidden_size, merged = hidden * vision->merge * vision->merge;
    int patch = IMAGE_CHANNELS * vision->frames * vision->patch_size * vision->patch_size;
    switch (tensor) {
    case VISION_ATTENTION_NORM:
        return norm_spec("norm1.weight", hidden, false);
    case VISION_ATTENTION_NORM_BIAS:
        return bias("norm1.bias", hidden);
    case VISION_QKV:
        return projection("attn.qkv", 3 * hidden, hidden);
    case VISION_ATTENTION_OUTPUT:
        return projection("attn.proj", hidden, hidden);
    case VISION_MLP_NORM:
        return norm_spec("norm2.weight", hidden, false);
    case VISION_MLP_NORM_BIAS:
        return bias("norm2.bias", hidden);
    case VISION_UP:
        return projection("mlp.linear_fc1", vision->mlp_size, hidden);
    case VISION_DOWN:
        return projection("mlp.linear_fc2", hidden, vision->mlp_size);
    case VISION_PATCH_EMBEDDING:
        return projection("patch_embed.proj", hidden, patch);
    case VISION_POSITION_EMBEDDINGS:
        return table("pos_embed.weight", vision->position_side * vision->position_side, hidden);
    case VISION_MERGER_NORM:
        return norm_spec("merger.norm.weight", hidden, false);
    case VISION_MERGER_NORM_BIAS:
        return bias("merger.norm.bias", hidden);
    case VISION_MERGER_UP:
        return projection("merger.linear_fc1", merged, merged);
    case VISION_MERGER_DOWN:
        return projection("merger.linear_fc2", config->hidden_size, merged);
    case VISION_TENSORS:
        break;
    }
    return (struct tensor_spec){0};
}

/* The operations are those of the Python code, in its order, since a size that is nearly whole must round the same way.
 * That code refuses an image whose sides differ by a factor over 200, but its rule serves for those too. */
bool vision_find_grid(const struct vision_config *vision, struct image_size size, struct token_grid *out,
                      struct error *err)
{
    double height = size.height, width = size.width, side = vision->patch_size * vision->merge;
    double rows = nearbyint(height / side), columns = nearbyint(width / side); /* ties go to even, as in Python */
    if (rows * columns * side * side > vision->max_pixels) {
        double scale = sqrt(height * width / vision->max_pixels);
        rows = fmax(floor(height / scale / side), 1);
        columns = fmax(floor(width / scale / side), 1);
    } else if (rows * columns * side * side < vision->min_pixels) {
        double scale = sqrt(vision->min_pixels / (height * width));
        rows = ceil(height * scale / side);
        columns = ceil(width * scale / side);
    }
    if (rows * columns * side * side > (double)IMAGE_MAX_PIXELS)
        return fail(err, ERROR_USER, "the image would be resized to %.0f x %.0f pixels, and may have %lld at most",
                    columns * side, rows * side, (long long)IMAGE_MAX_PIXELS);
    *out = (struct token_grid){(int)rows, (int)columns};
    return true;
}

int64_t vision_work_per_token(const struct model_config *config, int tokens)
{
    const struct vision_config *vision = &config->vision;
    int64_t hidden = vision->hidden_size, patches = (int64_t)vision->merge * vision->merge;
    int64_t projections = hidden * (4 * hidden + 2 * (int64_t)vision->mlp_size),
            attention = 2 * hidden * patches * tokens;
    return patches * vision->layers * (projections + attention);
}
