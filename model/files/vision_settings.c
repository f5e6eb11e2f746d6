#include "model/files/vision_settings.h"

#include "base/memory.h"
#include "base/text.h"
#include "model/json_file.h"
#include "model/rope.h"

#include <math.h>

/* With these bounds, an image has at most 2^22 patches, and the width of every tensor is far below 2^31. */
#define MAX_HIDDEN_SIZE 16384
#define MAX_WIDTH 65536          /* of an MLP, and of the patches that become one token */
#define MAX_VISION_HEAD_SIZE 256 /* what a GPU's attention takes */
#define MAX_POSITIONS 65536
#define MIN_PATCH_SIZE 4
#define MAX_PATCH_SIZE 64
#define MAX_FRAMES 8
#define MAX_MERGE 8

/* No image comes near this many pixels, however its sides are rounded. So a higher limit acts as this one does. */
#define UNREACHABLE_PIXELS (16 * IMAGE_MAX_PIXELS)

#define BICUBIC 3 /* Pillow's number for it */

static bool is_whole(const json_t *value, double minimum, double maximum)
{
    double number = json_number_value(value);
    return json_is_number(value) && number >= minimum && number <= maximum && number == floor(number);
}

/* Fails unless the setting is absent or has the value that it needs. */
static bool require(const json_t *json, const char *key, int fallback, int needed, const char *why, struct error *err)
{
    int value;
    return json_read_size(json, key, fallback, &value, err) &&
           (value == needed || fail(err, ERROR_USER, "%s is %d, but must be %d%s", key, value, needed, why));
}

/* transformers takes some settings under a second name, which then prevails. */
static const char *key_of(const json_t *json, const char *key, const char *alias)
{
    return json_member(json, alias) ? alias : key;
}

static bool read_layers(const json_t *json, struct vision_config *out, struct error *err)
{
    if (!json_read_bounded(json, key_of(json, "depth", "num_hidden_layers"), 27, MAX_VISION_LAYERS, &out->layers,
                           err) ||
        !json_read_bounded(json, "hidden_size", 1152, MAX_HIDDEN_SIZE, &out->hidden_size, err) ||
        !json_read_size(json, key_of(json, "num_heads", "num_attention_heads"), 16, &out->heads, err) ||
        !json_read_bounded(json, "intermediate_size", 4304, MAX_WIDTH, &out->mlp_size, err))
        return false;
    int head_size = out->hidden_size / out->heads;
    if (out->hidden_size % out->heads != 0 || head_size % 4 != 0 || head_size > MAX_VISION_HEAD_SIZE)
        return fail(err, ERROR_USER, "hidden_size / num_heads must be a multiple of 4, and %d at most",
                    MAX_VISION_HEAD_SIZE);
    const json_t *deepstack = json_member(json, "deepstack_visual_indexes");
    if (deepstack && (!json_is_array(deepstack) || json_array_size(deepstack) > 0))
        return fail(err, ERROR_USER, "deepstack_visual_indexes is not supported, and must be empty");
    return require(json, "head_dim", head_size, head_size, ", which is hidden_size / num_heads", err);
}

static bool read_activation(const json_t *json, struct vision_config *out, struct error *err)
{
    static const struct {
        const char *name;
        enum activation_kind kind;
    } activations[] = {
        {"gelu_pytorch_tanh", ACTIVATION_GELU_TANH},
        {"gelu_python_tanh", ACTIVATION_GELU_TANH},
        {"gelu_new", ACTIVATION_GELU_TANH},
        {"gelu", ACTIVATION_GELU},
        {"gelu_python", ACTIVATION_GELU},
    };
    const char *name = json_member(json, "hidden_act") ? json_text_member(json, "hidden_act", NULL) : activations->name;
    for (size_t i = 0; i < COUNT_OF(activations); i++) {
        out->activation = activations[i].kind;
        if (text_equal(name, activations[i].name))
            return true;
    }
    return fail(err, ERROR_USER, "hidden_act %.40s is not supported, only gelu_pytorch_tanh and gelu",
                name ? name : "of that type");
}

static bool read_patches(const json_t *json, struct vision_config *out, struct error *err)
{
    if (!require(json, "in_channels", IMAGE_CHANNELS, IMAGE_CHANNELS, "", err) ||
        !json_read_bounded(json, "patch_size", 16, MAX_PATCH_SIZE, &out->patch_size, err) ||
        !json_read_bounded(json, "temporal_patch_size", 2, MAX_FRAMES, &out->frames, err) ||
        !json_read_bounded(json, "spatial_merge_size", 2, MAX_MERGE, &out->merge, err))
        return false;
    if (out->patch_size < MIN_PATCH_SIZE)
        return fail(err, ERROR_USER, "patch_size must be %d at least", MIN_PATCH_SIZE);
    return out->hidden_size * out->merge * out->merge <= MAX_WIDTH ||
           fail(err, ERROR_USER, "hidden_size times the square of spatial_merge_size may be %d at most", MAX_WIDTH);
}

static bool read_positions(const json_t *json, struct vision_config *out, struct error *err)
{
    const json_t *rope = rope_parameters(json);
    const char *type = json_text_member(rope, "rope_type", "type");
    int positions;
    double base;
    if (rope && !json_is_object(rope))
        return fail(err, ERROR_USER, "rope_parameters must be an object");
    if (type && !text_equal(type, "axial") && !text_equal(type, "default"))
        return fail(err, ERROR_USER, "the RoPE type %.40s is not supported, only axial", type);
    if (!json_read_positive(json, "rope_theta", 10000, &base, err) ||
        !json_read_positive(rope, "rope_theta", base, &base, err) ||
        !json_read_bounded(json, "num_position_embeddings", 2304, MAX_POSITIONS, &positions, err))
        return false;
    if (base < 1)
        return fail(err, ERROR_USER, "rope_theta must be 1 at least");
    out->rope_base = (float)base;
    out->position_side = (int)sqrt(positions);
    return out->position_side * out->position_side == positions ||
           fail(err, ERROR_USER, "num_position_embeddings must be a square number");
}

/* `rope` has the text model's parameters. */
static bool read_rope_sections(const json_t *rope, struct vision_config *out, struct error *err)
{
    static const int usual[ROPE_AXES] = {11, 11, 10};
    const json_t *sections = json_member(rope, "mrope_section"), *interleaved = json_member(rope, "mrope_interleaved");
    if (interleaved && !json_is_true(interleaved))
        return fail(err, ERROR_USER, "mrope_interleaved must be true");
    for (size_t axis = 0; axis < ROPE_AXES; axis++) {
        const json_t *section = json_array_get(sections, axis);
        if (sections && (json_array_size(sections) != ROPE_AXES || !is_whole(section, 0, MAX_HEAD_SIZE)))
            return fail(err, ERROR_USER, "mrope_section must be %d whole numbers from 0 to %d", ROPE_AXES,
                        MAX_HEAD_SIZE);
        out->rope_sections[axis] = sections ? (int)json_number_value(section) : usual[axis];
    }
    return true;
}

static bool read_model(const json_t *whole, const struct model_config *config, struct vision_config *out,
                       struct error *err)
{
    const json_t *json = json_member(whole, "vision_config"), *token = json_member(whole, "image_token_id");
    if (!json_is_object(json) || !json_is_object(json_member(whole, "text_config")))
        return fail(err, ERROR_USER, "it must have a vision_config and a text_config");
    if (!read_layers(json, out, err) || !read_activation(json, out, err) || !read_patches(json, out, err) ||
        !read_positions(json, out, err) ||
        !require(json, "out_hidden_size", 3584, config->hidden_size, ", the text model's hidden_size", err))
        return fail_within(err, "vision_config");
    out->image_token = !token ? 248056 : is_whole(token, 0, JSON_MAX_SIZE) ? (int32_t)json_number_value(token) : -1;
    if (out->image_token < 0 || out->image_token >= config->vocab_size)
        return fail(err, ERROR_USER, "image_token_id must be a token id below %d", config->vocab_size);
    return read_rope_sections(rope_parameters(json_member(whole, "text_config")), out, err);
}

/* Reads one of the processor's switches, all of which are on by default. */
static bool read_switch(const json_t *json, const char *key, bool *out, struct error *err)
{
    *out = true;
    return !json_member(json, key) || json_read_flag(json, key, out, err);
}

/* The backend that the name of the class ends with is not what transformers goes by. */
static bool check_processor_kind(const json_t *json, struct error *err)
{
    static const char *const required[] = {"do_resize", "do_convert_rgb"};
    const char *type = json_text_member(json, "image_processor_type", NULL);
    if (type && !text_equal(type, "Qwen2VLImageProcessor") && !text_equal(type, "Qwen2VLImageProcessorFast") &&
        !text_equal(type, "Qwen2VLImageProcessorPil"))
        return fail(err, ERROR_USER, "image_processor_type %.60s is not supported, only Qwen2VLImageProcessor", type);
    for (size_t i = 0; i < COUNT_OF(required); i++) {
        bool on;
        if (!read_switch(json, required[i], &on, err))
            return false;
        if (!on)
            return fail(err, ERROR_USER, "%s: false is not supported", required[i]);
    }
    const json_t *resample = json_member(json, "resample");
    return !resample || is_whole(resample, BICUBIC, BICUBIC) ||
           fail(err, ERROR_USER, "resample must be %d, which is bicubic", BICUBIC);
}

/* The `older_key` prevails over the `key` within `size`. The fallback holds only if there is no `size` at all. */
static bool read_pixels(const json_t *json, const char *key, const char *older_key, int fallback, int *out,
                        struct error *err)
{
    const json_t *size = json_member(json, "size"), *older = json_member(json, older_key);
    const json_t *value = older ? older : json_member(size, key);
    if ((value || size) && !is_whole(value, 1, INFINITY))
        return fail(err, ERROR_USER, "%s%s must be a whole number of pixels, and 1 at least", older ? "" : "size.",
                    older ? older_key : key);
    *out = value ? (int)fmin(json_number_value(value), (double)UNREACHABLE_PIXELS) : fallback;
    return true;
}

/* Reads a number for each channel, or one for all. */
static bool read_channels(const json_t *json, const char *key, const float fallback[IMAGE_CHANNELS],
                          float out[IMAGE_CHANNELS], struct error *err)
{
    const json_t *value = json_member(json, key);
    size_t count = json_array_size(value);
    for (size_t channel = 0; channel < IMAGE_CHANNELS; channel++) {
        const json_t *number = count == IMAGE_CHANNELS || count == 1 ? json_array_get(value, channel % count) : value;
        if (value && (!json_is_number(number) || fabs(json_number_value(number)) > 1e6))
            return fail(err, ERROR_USER, "%s must be one number or %d, of a million at most", key, IMAGE_CHANNELS);
        out[channel] = value ? (float)json_number_value(number) : fallback[channel];
    }
    return true;
}

/* The torchvision backend divides the means and deviations by the rescale_factor too, and rounds in this way. */
static bool read_normalization(const json_t *json, struct vision_config *out, struct error *err)
{
    static const float clip_means[] = {0.48145466F, 0.4578275F, 0.40821073F},
                       clip_deviations[] = {0.26862954F, 0.26130258F, 0.27577711F};
    float means[IMAGE_CHANNELS] = {0, 0, 0}, deviations[IMAGE_CHANNELS] = {1, 1, 1};
    bool rescales, normalizes;
    double factor = 1;
    if (!read_switch(json, "do_rescale", &rescales, err) || !read_switch(json, "do_normalize", &normalizes, err) ||
        (rescales && !json_read_positive(json, "rescale_factor", 1.0 / 255, &factor, err)) ||
        (normalizes && (!read_channels(json, "image_mean", clip_means, means, err) ||
                        !read_channels(json, "image_std", clip_deviations, deviations, err))))
        return false;
    if (factor < 1e-6 || factor > 1e6)
        return fail(err, ERROR_USER, "rescale_factor must be between a millionth and a million");
    for (int channel = 0; channel < IMAGE_CHANNELS; channel++) {
        if (fabsf(deviations[channel]) < 1e-6F)
            return fail(err, ERROR_USER, "image_std must not be 0, or nearly 0");
        out->means[channel] = means[channel] * (float)(1 / factor);
        out->deviations[channel] = deviations[channel] * (float)(1 / factor);
    }
    return true;
}

static bool read_processor(const json_t *json, struct vision_config *out, struct error *err)
{
    static const char why[] = ", as in config.json";
    if (!json_is_object(json))
        return fail(err, ERROR_USER, "image_processor must be an object");
    if (!check_processor_kind(json, err) || !require(json, "patch_size", 14, out->patch_size, why, err) ||
        !require(json, "temporal_patch_size", 2, out->frames, why, err) ||
        !require(json, "merge_size", 2, out->merge, why, err) ||
        !read_pixels(json, "shortest_edge", "min_pixels", 56 * 56, &out->min_pixels, err) ||
        !read_pixels(json, "longest_edge", "max_pixels", 28 * 28 * 1280, &out->max_pixels, err))
        return false;
    if (out->min_pixels > MIN(out->max_pixels, IMAGE_MAX_PIXELS))
        return fail(err, ERROR_USER, "size.shortest_edge (min_pixels) must not exceed size.longest_edge, or %lld",
                    (long long)IMAGE_MAX_PIXELS);
    return read_normalization(json, out, err);
}

/* Fails with ERROR_NOT_FOUND if the file, or its `member`, is absent. A NULL `member` stands for the whole file. */
static bool read_processor_file(const char *directory, const char *name, const char *member, struct vision_config *out,
                                struct error *err)
{
    json_t *file = json_file_read(directory, name, err);
    if (!file)
        return false;
    const json_t *json = member ? json_member(file, member) : file;
    bool ok = json ? read_processor(json, out, err) : fail(err, ERROR_NOT_FOUND, "it has no %s", member);
    json_decref(file);
    return ok || fail_within(err, "%s", name);
}

static void assume_published_processor(struct vision_config *out)
{
    out->min_pixels = 256 * 256;
    out->max_pixels = 4096 * 4096;
    for (int channel = 0; channel < IMAGE_CHANNELS; channel++)
        out->means[channel] = out->deviations[channel] = 127.5F;
}

bool vision_settings_read(const char *directory, const struct model_config *config, bool assumes_processor,
                          struct vision_config *out, struct error *err)
{
    json_t *json = json_file_read(directory, "config.json", err);
    bool ok = json && (read_model(json, config, out, err) || fail_within(err, "config.json"));
    json_decref(json);
    if (!ok)
        return false;
    ok = read_processor_file(directory, PROCESSOR_CONFIG, "image_processor", out, err) ||
         (err->kind == ERROR_NOT_FOUND && read_processor_file(directory, IMAGE_PROCESSOR_CONFIG, NULL, out, err));
    if (ok || err->kind != ERROR_NOT_FOUND)
        return ok;
    assume_published_processor(out);
    return assumes_processor || fail(err, ERROR_USER,
                                     "its files have no " IMAGE_PROCESSOR_CONFIG
                                     ", which says how to resize an image, and can be copied from the original model");
}
