#include "model/files/vision_weights.h"

#include "base/text.h"
#include "model/files/tensor_names.h"
#include "model/vision.h"

/* The first is that of the published files. The others come from programs that have saved the model again. */
static const char *const prefixes[] = {"model.visual.", "visual.", "model.language_model.visual."};

struct place {
    const char *prefix;
    int layer;
    enum vision_tensor tensor;
    struct tensor_spec spec;
};

static struct tensor_name name_of(const struct place *at, const char *suffix)
{
    struct tensor_name name;
    text_copy(name.text, sizeof name.text, at->prefix);
    if (vision_tensor_is_in_layers(at->tensor))
        text_append(name.text, sizeof name.text, "blocks.%d.", at->layer);
    text_append(name.text, sizeof name.text, "%s%s", at->spec.name, suffix);
    return name;
}

static const char *choose_prefix(const struct load_plan *plan)
{
    struct place at = {.tensor = VISION_MERGER_NORM, vision_tensor_spec(plan->config, VISION_MERGER_NORM)};
    for (size_t i = 0; plan->files && i < COUNT_OF(prefixes); i++) {
        at.prefix = prefixes[i];
        if (safetensors_has(plan->files, name_of(&at, "").text))
            return at.prefix;
    }
    return prefixes[0];
}

/* The files have the patch embedding as a convolution, whose last four dimensions are a projection's inputs. */
static bool find_convolution(const struct load_plan *plan, const char *name, const struct tensor_spec *spec,
                             struct matrix_source *out, struct error *err)
{
    const struct vision_config *vision = &plan->config->vision;
    struct stored_tensor tensor = {(size_t)spec->outputs * (size_t)(spec->inputs / vision->patch_size),
                                   (size_t)vision->patch_size};
    if (!safetensors_read(plan->files, name, STORED_FLOATS, &tensor, err))
        return safetensors_has(plan->files, name) &&
               fail(err, ERROR_USER, "%s: %s is not %d x %d x %d x %d x %d floats, as config.json says it should be",
                    tensor.path, name, spec->outputs, IMAGE_CHANNELS, vision->frames, vision->patch_size,
                    vision->patch_size);
    *out = (struct matrix_source){.data = tensor.data, .dtype = (enum dtype)tensor.type};
    out->row_bytes = (size_t)spec->inputs * dtype_size(out->dtype);
    return true;
}

static bool add_vector(struct load_plan *plan, const char *name, const struct tensor_spec *spec, struct weight *weight,
                       struct error *err)
{
    struct planned_tensor tensor = {.is_vector = true, .vector = &weight->vector};
    return load_plan_find(plan, name, (struct stored_shape){spec->outputs, spec->inputs}, 0, spec->random, &tensor,
                          err) &&
           load_plan_add(plan, tensor, &spec->shard, err);
}

static bool add_projection(struct load_plan *plan, const struct place *at, struct weight *weight, struct error *err)
{
    const struct tensor_spec *spec = &at->spec;
    struct tensor_name name = name_of(at, ".weight");
    struct planned_tensor tensor = {.matrix = &weight->matrix};
    /* If each layer added a variance of 1 to the residual stream, attention would soon make all its rows alike. */
    bool ends_block = at->tensor == VISION_ATTENTION_OUTPUT || at->tensor == VISION_DOWN;
    struct distribution random =
        distribution_for_sum((double)spec->inputs * (ends_block ? plan->config->vision.layers : 1));
    if (plan->files && at->tensor == VISION_PATCH_EMBEDDING
            ? !find_convolution(plan, name.text, spec, &tensor.source, err)
            : !load_plan_find(plan, name.text, (struct stored_shape){spec->outputs, spec->inputs}, 0, random, &tensor,
                              err))
        return false;
    tensor.shape.quantization = source_quantization(&tensor.source);
    struct tensor_spec bias = vector_spec(spec->name, spec->outputs, range_whole(spec->outputs), RANDOM_BIASES);
    return load_plan_add(plan, tensor, &spec->shard, err) &&
           add_vector(plan, name_of(at, ".bias").text, &bias, weight, err);
}

bool vision_weights_list(struct load_plan *plan, struct weight *weights, struct error *err)
{
    for (struct place at = {choose_prefix(plan)}; at.tensor < VISION_TENSORS; at.tensor++) {
        at.spec = vision_tensor_spec(plan->config, at.tensor);
        for (at.layer = 0; at.layer < vision_tensor_layers(&plan->config->vision, at.tensor); at.layer++) {
            struct weight *weight = &weights[vision_slot(at.layer, at.tensor)];
            if (at.spec.is_vector ? !add_vector(plan, name_of(&at, "").text, &at.spec, weight, err)
                                  : !add_projection(plan, &at, weight, err))
                return false;
        }
    }
    return true;
}

bool vision_weights_list_alone(struct load_plan *plan, struct error *err)
{
    struct weight *weights = arena_new(&plan->arena, vision_weights_count(plan->config), sizeof *weights, err);
    return weights && vision_weights_list(plan, weights, err);
}

size_t vision_weights_count(const struct model_config *config)
{
    return (size_t)vision_slot(config->vision.layers, 0);
}

size_t vision_weights_estimate(const struct model_config *config)
{
    size_t size = 0;
    for (enum vision_tensor tensor = 0; tensor < VISION_TENSORS; tensor++) {
        struct tensor_spec spec = vision_tensor_spec(config, tensor);
        size_t outputs = (size_t)MAX(spec.outputs, 1), elements = outputs * (size_t)spec.inputs;
        size += (size_t)vision_tensor_layers(&config->vision, tensor) *
                (spec.is_vector ? elements * sizeof(float)
                                : elements * dtype_size(config->dtype) + outputs * sizeof(float));
    }
    return size;
}
