#include "model/files/load_plan.h"

#include "base/memory.h"
#include "base/random.h"
#include "base/text.h"

#include <math.h>

#define ALIGNMENT 256
#define LAYOUT_VERSION 3 /* part of the key, so that a file in an older layout is never found */

struct name {
    char text[160];
};

static struct name in_layer(const struct load_plan *plan, int layer, const char *module, const char *suffix)
{
    struct name name;
    text_format(name.text, sizeof name.text, "%slayers.%d.%s%s", plan->prefix, layer, module, suffix);
    return name;
}

/* The distribution of a tensor's elements if the weights are random. */
struct distribution {
    float centre, amplitude;
};

#define VECTOR_AMPLITUDE 0.25F
#define BIASES ((struct distribution){0, VECTOR_AMPLITUDE})
#define DELTA_RATES ((struct distribution){-1.5F, 2.5F}) /* from a very slow decay to a very fast one */

/* Returns the distribution with which a sum of `terms` products of weights and inputs of variance 1 has variance 1. */
static struct distribution for_sum_of(double terms)
{
    return (struct distribution){0, (float)sqrt(3 / terms)};
}

/* Sets the source to the whole tensor of that name. For a vector, `outputs` is 0. Random weights are seeded by the
 * name. */
static bool find_tensor(const struct load_plan *plan, const char *name, int outputs, int inputs,
                        struct distribution distribution, struct planned_tensor *tensor, struct error *err)
{
    tensor->stride = (size_t)inputs;
    if (plan->files)
        return safetensors_find(plan->files, name, outputs, inputs, &tensor->source, err);
    tensor->source = (struct matrix){NULL, DTYPE_BF16, MAX(outputs, 1), inputs};
    tensor->random = (struct random_matrix){.centre = distribution.centre, .amplitude = distribution.amplitude};
    for (const char *letter = name; *letter; letter++)
        tensor->random.seed = random_matrix_hash(tensor->random.seed + (uint8_t)*letter);
    return true;
}

static bool files_lack(const struct load_plan *plan, const char *name)
{
    return plan->files && !safetensors_has(plan->files, name);
}

float load_plan_read_element(const struct planned_tensor *tensor, size_t row, size_t column)
{
    if (tensor->source.data)
        return dtype_read(tensor->source.dtype, tensor->source.data, row * tensor->stride + column);
    return float_from_bits((uint32_t)random_matrix_element(&tensor->random, (uint32_t)row, (uint32_t)column) << 16);
}

void load_plan_pack(const struct load_plan *plan, const struct planned_tensor *tensor, void *to)
{
    if (!tensor->is_vector) {
        plan->device->pack(&tensor->source, tensor->stride, to);
        return;
    }
    float *element = to;
    for (size_t row = 0; row < (size_t)tensor->source.outputs; row++)
        for (size_t column = 0; column < (size_t)tensor->source.inputs; column++)
            *element++ = load_plan_read_element(tensor, row, column) + tensor->addend;
}

static void select_region(struct planned_tensor *tensor, const struct matrix_shard *region)
{
    struct matrix *source = &tensor->source;
    size_t first = (size_t)region->outputs.first * tensor->stride + (size_t)region->inputs.first;
    source->data = source->data ? (const char *)source->data + first * dtype_size(source->dtype) : NULL;
    source->outputs = region->outputs.count;
    source->inputs = region->inputs.count;
    tensor->random.first_row += (uint32_t)region->outputs.first;
    tensor->random.first_column += (uint32_t)region->inputs.first;
}

static bool add_tensor(struct load_plan *plan, struct planned_tensor tensor, const struct matrix_shard *region,
                       struct error *err)
{
    select_region(&tensor, region);
    const int facts[] = {region->outputs.first, region->outputs.count,    region->inputs.first,
                         region->inputs.count,  (int)tensor.source.dtype, tensor.contiguous};
    for (size_t i = 0; i < COUNT_OF(facts); i++)
        plan->key = random_at(plan->key, (uint64_t)facts[i]);
    return buffer_append(&plan->tensors, &tensor, sizeof tensor, err);
}

/* Appends either the vectors or the matrices to `placed`, and gives them the next ranges of the packed weights. */
static bool place_tensors(struct load_plan *plan, bool vectors, struct buffer *placed, struct error *err)
{
    for (const struct planned_tensor *listed = load_plan_begin(plan); listed < load_plan_end(plan); listed++) {
        if (listed->is_vector != vectors)
            continue;
        struct planned_tensor tensor = *listed;
        tensor.size = vectors ? (size_t)tensor.source.outputs * (size_t)tensor.source.inputs * sizeof(float)
                              : plan->device->packed_size(&tensor.source);
        tensor.offset = tensor.contiguous ? plan->size : ROUND_UP(plan->size, ALIGNMENT);
        plan->size = tensor.offset + tensor.size;
        plan->key = random_at(plan->key, tensor.size);
        if (!buffer_append(placed, &tensor, sizeof tensor, err))
            return false;
    }
    return true;
}

static bool add_vector(struct load_plan *plan, const char *name, int size, struct range region,
                       struct distribution distribution, const float **field, struct error *err)
{
    struct planned_tensor tensor = {.is_vector = true, .vector = field};
    if (!find_tensor(plan, name, 0, size, distribution, &tensor, err))
        return false;
    return region.count == 0 || add_tensor(plan, tensor, &(struct matrix_shard){{0, 1}, region}, err);
}

/* A zero-centered norm's weights are stored minus 1, which loading adds back. */
static bool add_norm(struct load_plan *plan, const char *name, int size, bool zero_centered, const float **field,
                     struct error *err)
{
    struct planned_tensor tensor = {.is_vector = true, .addend = zero_centered, .vector = field};
    if (!find_tensor(plan, name, 0, size, (struct distribution){zero_centered ? 0.0F : 1.0F, VECTOR_AMPLITUDE}, &tensor,
                     err))
        return false;
    return add_tensor(plan, tensor, &(struct matrix_shard){{0, 1}, {0, size}}, err);
}

static bool add_layer_norm(struct load_plan *plan, int layer, const char *module, int size, const float **field,
                           struct error *err)
{
    return add_norm(plan, in_layer(plan, layer, module, ".weight").text, size, plan->config->zero_centered_norms, field,
                    err);
}

/* Returns a projection's rows in the stored tensor, which it may share with other projections. Sets `total_rows` to the
 * rows of all of them. */
static struct range rows_in_tensor(const struct shard *unsharded, enum projection projection, int *total_rows)
{
    struct range rows = {0};
    *total_rows = 0;
    for (enum projection p = 0; p < PROJECTION_COUNT; p++) {
        if (p == projection)
            rows = (struct range){*total_rows, unsharded->projections[p].outputs.count};
        if (p == projection || text_equal(projection_kinds[p].tensor, projection_kinds[projection].tensor))
            *total_rows += unsharded->projections[p].outputs.count;
    }
    return rows;
}

/* Sets the source to one projection's whole matrix. Experts may be stacked in one stored tensor, or have one each. */
static bool find_projection(const struct load_plan *plan, const struct shard *unsharded, int layer,
                            enum projection projection, int expert, struct planned_tensor *tensor, struct error *err)
{
    static const char *const expert_modules[PROJECTION_COUNT] = {[PROJECTION_EXPERT_GATE] = "gate_proj",
                                                                 [PROJECTION_EXPERT_UP] = "up_proj",
                                                                 [PROJECTION_EXPERT_DOWN] = "down_proj"};
    const struct projection_kind *kind = &projection_kinds[projection];
    const struct matrix_shard *shape = &unsharded->projections[projection];
    struct name name = in_layer(plan, layer, kind->tensor ? kind->tensor : kind->module, kind->tensor ? "" : ".weight");
    /* If each layer added a variance of 1 to the residual stream, attention would soon make all its rows alike. */
    struct distribution distribution =
        for_sum_of((double)shape->inputs.count * (kind->row_parallel ? plan->config->layers : 1));
    if (kind->per_expert && files_lack(plan, name.text)) {
        name = in_layer(plan, layer, "mlp.experts", "");
        text_append(name.text, sizeof name.text, ".%d.%s.weight", expert, expert_modules[projection]);
        return find_tensor(plan, name.text, shape->outputs.count, shape->inputs.count, distribution, tensor, err);
    }
    int total_rows;
    struct range rows = rows_in_tensor(unsharded, projection, &total_rows);
    int64_t stacked = (int64_t)total_rows * (kind->per_expert ? unsharded->experts.count : 1);
    if (!find_tensor(plan, name.text, (int)MIN(stacked, INT32_MAX), shape->inputs.count, distribution, tensor, err))
        return false;
    select_region(tensor, &(struct matrix_shard){{expert * total_rows + rows.first, rows.count}, shape->inputs});
    return true;
}

static bool add_projection(struct load_plan *plan, const struct shard *unsharded, int layer, enum projection projection,
                           struct layer_weights *weights, struct error *err)
{
    const struct projection_kind *kind = &projection_kinds[projection];
    const struct shard *shard = &plan->shard;
    const struct matrix_shard *region = &shard->projections[projection];
    struct range experts = kind->per_expert ? shard->experts : (struct range){0, 1};
    struct planned_tensor first = {0};
    if (!find_projection(plan, unsharded, layer, projection, 0, &first, err))
        return false;
    plan->key = random_at(plan->key, (uint64_t)experts.first);
    for (int i = 0; i < experts.count; i++) {
        struct planned_tensor tensor = {.matrix = i == 0 ? &weights->matrices[projection] : NULL,
                                        .contiguous = i > 0 || kind->fused};
        if (!find_projection(plan, unsharded, layer, projection, experts.first + i, &tensor, err) ||
            !add_tensor(plan, tensor, region, err))
            return false;
        if (tensor.source.dtype != first.source.dtype)
            return fail(err, ERROR_USER, "the experts of layer %d are stored in different precisions", layer);
    }
    /* A row-parallel projection's outputs are summed over the replica, so only the first rank adds the bias. */
    struct range bias = kind->row_parallel && shard->rank > 0 ? (struct range){0} : region->outputs;
    return !plan->config->has_bias[projection] || add_vector(plan, in_layer(plan, layer, kind->module, ".bias").text,
                                                             unsharded->projections[projection].outputs.count, bias,
                                                             BIASES, &weights->biases[projection], err);
}

static bool add_delta(struct load_plan *plan, const struct shard *unsharded, int layer, struct layer_weights *weights,
                      struct error *err)
{
    const struct model_config *config = plan->config;
    const struct matrix_shard *regions = plan->shard.projections;
    for (enum projection p = PROJECTION_DELTA_Q; p <= PROJECTION_DELTA_V; p++) {
        struct planned_tensor tensor = {
            .is_vector = true, .is_convolution = true, .vector = &weights->convolutions[p - PROJECTION_DELTA_Q]};
        int total_rows, first = rows_in_tensor(unsharded, p, &total_rows).first + regions[p].outputs.first;
        if (!find_tensor(plan, in_layer(plan, layer, "linear_attn.conv1d", ".weight").text, total_rows,
                         CONVOLUTION_TAPS, for_sum_of(CONVOLUTION_TAPS), &tensor, err) ||
            !add_tensor(plan, tensor, &(struct matrix_shard){{first, regions[p].outputs.count}, {0, CONVOLUTION_TAPS}},
                        err))
            return false;
    }
    struct range heads = regions[PROJECTION_DELTA_A].outputs;
    return add_vector(plan, in_layer(plan, layer, "linear_attn.A_log", "").text, config->delta_heads, heads,
                      DELTA_RATES, &weights->delta_rates, err) &&
           add_vector(plan, in_layer(plan, layer, "linear_attn.dt_bias", "").text, config->delta_heads, heads, BIASES,
                      &weights->delta_biases, err) &&
           add_norm(plan, in_layer(plan, layer, "linear_attn.norm", ".weight").text, config->delta_value_size, false,
                    &weights->delta_norm, err);
}

static bool add_layer(struct load_plan *plan, int layer, struct layer_weights *weights, struct error *err)
{
    const struct model_config *config = plan->config;
    struct shard unsharded = config_unsharded(config);
    for (enum projection p = 0; p < PROJECTION_COUNT; p++)
        if (config_has(config, layer, projection_kinds[p].block) &&
            !add_projection(plan, &unsharded, layer, p, weights, err))
            return false;
    if (!add_layer_norm(plan, layer, "input_layernorm", config->hidden_size, &weights->norms[0], err) ||
        !add_layer_norm(plan, layer, "post_attention_layernorm", config->hidden_size, &weights->norms[1], err))
        return false;
    if (config_has(config, layer, BLOCK_DELTA))
        return add_delta(plan, &unsharded, layer, weights, err);
    return !config->head_norms ||
           (add_layer_norm(plan, layer, "self_attn.q_norm", config->head_size, &weights->query_norm, err) &&
            add_layer_norm(plan, layer, "self_attn.k_norm", config->head_size, &weights->key_norm, err));
}

static bool add_vocabulary(struct load_plan *plan, const char *name, struct distribution distribution,
                           struct matrix *field, struct error *err)
{
    struct planned_tensor tensor = {.matrix = field};
    if (!find_tensor(plan, name, plan->config->vocab_size, plan->config->hidden_size, distribution, &tensor, err))
        return false;
    return add_tensor(plan, tensor, &plan->shard.projections[PROJECTION_UNEMBED], err);
}

/* format_1_fingerprint depends on the order of this list. */
static bool list_tensors(struct load_plan *plan, struct weights *weights, struct error *err)
{
    const struct model_config *config = plan->config;
    struct layer_weights *output = &weights->layers[config->layers];
    const char *unembedding = "lm_head.weight";
    struct name embedding, norm;
    plan->key = LAYOUT_VERSION;
    bool multimodal = plan->files && safetensors_has(plan->files, "model.language_model.norm.weight");
    plan->prefix = multimodal ? "model.language_model." : "model.";
    text_format(embedding.text, sizeof embedding.text, "%sembed_tokens.weight", plan->prefix);
    text_format(norm.text, sizeof norm.text, "%snorm.weight", plan->prefix);
    /* A tied model may have been saved under either name. */
    bool renamed = config->tied_embeddings && files_lack(plan, embedding.text);
    struct distribution for_logits = for_sum_of(config->hidden_size);
    bool ok = add_vocabulary(plan, renamed ? unembedding : embedding.text,
                             config->tied_embeddings ? for_logits : for_sum_of(1), &weights->embedding, err);
    for (int layer = 0; ok && layer < config->layers; layer++)
        ok = add_layer(plan, layer, &weights->layers[layer], err);
    return ok && add_norm(plan, norm.text, config->hidden_size, config->zero_centered_norms, &output->norms[0], err) &&
           (config->tied_embeddings ||
            add_vocabulary(plan, unembedding, for_logits, &output->matrices[PROJECTION_UNEMBED], err));
}

bool load_plan_make(struct load_plan *plan, struct weights *weights, struct error *err)
{
    /* The vectors go after all the matrices, so that no bias comes between fused projections. */
    struct buffer placed = {0};
    bool ok = list_tensors(plan, weights, err) && place_tensors(plan, false, &placed, err) &&
              place_tensors(plan, true, &placed, err);
    buffer_free(&plan->tensors);
    plan->tensors = placed;
    plan->size = ROUND_UP(plan->size, ALIGNMENT);
    return ok;
}

bool load_plan_list_model(struct load_plan *plan, struct error *err)
{
    struct weights *weights = arena_new(&plan->arena, 1, sizeof *weights, err);
    if (weights)
        weights->layers = arena_new(&plan->arena, (size_t)plan->config->layers + 1, sizeof *weights->layers, err);
    plan->shard = config_unsharded(plan->config);
    return weights && weights->layers && list_tensors(plan, weights, err);
}

void load_plan_free(struct load_plan *plan)
{
    buffer_free(&plan->tensors);
    arena_free(&plan->arena);
}
