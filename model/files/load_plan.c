#include "model/files/load_plan.h"

#include "base/memory.h"
#include "base/random.h"
#include "base/text.h"
#include "model/block_kind.h"

#define ALIGNMENT 256
#define LAYOUT_VERSION 3 /* part of the key, so that a file in an older layout is never found */

struct name {
    char text[160];
};

static const struct family_prefixes usual_prefixes = {"model.", ""};

/* Returns the stored name of a tensor of a block. */
static struct name name_of(const struct load_plan *plan, int layer, int block, const char *within, const char *suffix)
{
    const struct model_config *config = plan->config;
    struct name name;
    text_copy(name.text, sizeof name.text,
              block == config->block_count - 1 ? plan->prefixes.output : plan->prefixes.model);
    if (layer < config->layers)
        text_append(name.text, sizeof name.text, "layers.%d.", layer);
    text_append(name.text, sizeof name.text, "%s%s%s%s", config->blocks[block].module, within[0] ? "." : "", within,
                suffix);
    return name;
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

/* Sets the source to one whole tensor of a block's list, or to one expert's matrix. Experts may be stacked in one
 * stored tensor, or have one each. */
static bool find_listed(const struct load_plan *plan, const struct tensor_cursor *at, int expert,
                        struct planned_tensor *tensor, struct error *err)
{
    const struct tensor_spec *spec = at->spec;
    const struct stack *stack = &spec->stack;
    /* If each layer added a variance of 1 to the residual stream, attention would soon make all its rows alike. */
    struct distribution distribution =
        spec->is_vector ? spec->random
                        : distribution_for_sum((double)spec->inputs * (spec->row_parallel ? plan->config->layers : 1));
    struct name name = stack->name ? name_of(plan, at->layer, at->block, stack->name, "")
                                   : name_of(plan, at->layer, at->block, spec->name, spec->is_vector ? "" : ".weight");
    bool one_each = spec->experts > 0 && (!stack->name || files_lack(plan, name.text));
    if (one_each) {
        name = name_of(plan, at->layer, at->block, "experts", "");
        text_append(name.text, sizeof name.text, ".%d.%s.weight", expert, spec->expert_name);
    }
    if (one_each || !stack->name)
        return find_tensor(plan, name.text, spec->outputs, spec->inputs, distribution, tensor, err);
    int64_t rows = (int64_t)stack->rows * MAX(spec->experts, 1);
    if (!find_tensor(plan, name.text, (int)MIN(rows, INT32_MAX), spec->inputs, distribution, tensor, err))
        return false;
    struct range own_rows = {expert * stack->rows + stack->first_row, spec->outputs};
    select_region(tensor, &(struct matrix_shard){own_rows, range_whole(spec->inputs)});
    return true;
}

static bool add_vector(struct load_plan *plan, const struct tensor_cursor *at, struct weight *weight, struct error *err)
{
    const struct tensor_spec *spec = at->spec;
    struct planned_tensor tensor = {
        .is_vector = true, .is_convolution = spec->outputs > 0, .addend = spec->addend, .vector = &weight->vector};
    return find_listed(plan, at, 0, &tensor, err) && add_tensor(plan, tensor, &spec->shard, err);
}

static bool add_bias(struct load_plan *plan, const struct tensor_cursor *at, struct weight *weight, struct error *err)
{
    const struct tensor_spec *spec = at->spec;
    struct name name = name_of(plan, at->layer, at->block, spec->name, ".bias");
    struct planned_tensor tensor = {.is_vector = true, .vector = &weight->vector};
    if (!find_tensor(plan, name.text, 0, spec->outputs, RANDOM_BIASES, &tensor, err))
        return false;
    /* A row-parallel projection's outputs are summed over the replica, so only the first rank adds the bias. */
    return (spec->row_parallel && plan->shard->rank > 0) ||
           add_tensor(plan, tensor, &(struct matrix_shard){{0, 1}, spec->shard.outputs}, err);
}

static bool add_projection(struct load_plan *plan, const struct tensor_cursor *at, struct weight *weight,
                           struct error *err)
{
    const struct tensor_spec *spec = at->spec;
    struct range experts = spec->experts > 0 ? spec->local_experts : (struct range){0, 1};
    struct planned_tensor first = {0};
    if (!find_listed(plan, at, 0, &first, err))
        return false;
    plan->key = random_at(plan->key, (uint64_t)experts.first);
    for (int i = 0; i < experts.count; i++) {
        struct planned_tensor tensor = {.matrix = i == 0 ? &weight->matrix : NULL, .contiguous = i > 0 || spec->fused};
        if (!find_listed(plan, at, experts.first + i, &tensor, err) || !add_tensor(plan, tensor, &spec->shard, err))
            return false;
        if (tensor.source.dtype != first.source.dtype)
            return fail(err, ERROR_USER, "the experts of layer %d are stored in different precisions", at->layer);
    }
    return !spec->has_bias || add_bias(plan, at, weight, err);
}

/* A layer's tensors are listed in this order, on which format_1_fingerprint depends. */
enum round { ROUND_PROJECTIONS, ROUND_JOINS, ROUND_OTHERS, ROUND_COUNT };

static enum round round_of(const struct model_config *config, const struct tensor_cursor *at)
{
    if (block_kind_of(config, at->block)->join)
        return ROUND_JOINS;
    return at->spec->is_vector || at->layer == config->layers ? ROUND_OTHERS : ROUND_PROJECTIONS;
}

static bool add_layer(struct load_plan *plan, int layer, struct weights *weights, struct error *err)
{
    const struct model_config *config = plan->config;
    for (enum round round = 0; round < ROUND_COUNT; round++) {
        for (struct tensor_cursor at = {layer}; shard_next_tensor(config, plan->shard, &at) && at.layer == layer;) {
            bool is_tied = config->tied_embeddings && at.block == config->block_count - 1;
            if (!is_tied && round_of(config, &at) == round &&
                !(at.spec->is_vector ? add_vector : add_projection)(plan, &at, &weights->tensors[at.slot], err))
                return false;
        }
    }
    return true;
}

static bool add_embedding(struct load_plan *plan, struct weights *weights, struct error *err)
{
    const struct model_config *config = plan->config;
    struct name name;
    text_format(name.text, sizeof name.text, "%sembed_tokens.weight", plan->prefixes.model);
    /* A tied model may have been saved under either name. */
    if (config->tied_embeddings && files_lack(plan, name.text))
        name = name_of(plan, config->layers, config->block_count - 1, "", ".weight");
    struct distribution distribution = distribution_for_sum(config->tied_embeddings ? config->hidden_size : 1);
    struct planned_tensor tensor = {.matrix = &weights->embedding};
    return find_tensor(plan, name.text, config->vocab_size, config->hidden_size, distribution, &tensor, err) &&
           add_tensor(plan, tensor, &(struct matrix_shard){plan->shard->vocabulary, {0, config->hidden_size}}, err);
}

/* Takes the family's prefixes under which the files have the first tensor of the output layer, or else the usual. */
static void choose_prefixes(struct load_plan *plan)
{
    const struct family *family = family_of(plan->config);
    struct tensor_cursor at = {plan->config->layers};
    bool looks = plan->files && shard_next_tensor(plan->config, plan->shard, &at);
    for (size_t i = 0; looks && i < COUNT_OF(family->prefixes) && family->prefixes[i].model; i++) {
        plan->prefixes = family->prefixes[i];
        if (!files_lack(plan,
                        name_of(plan, at.layer, at.block, at.spec->name, at.spec->is_vector ? "" : ".weight").text))
            return;
    }
    plan->prefixes = usual_prefixes;
}

static bool list_tensors(struct load_plan *plan, struct weights *weights, struct error *err)
{
    plan->key = LAYOUT_VERSION;
    choose_prefixes(plan);
    bool ok = add_embedding(plan, weights, err);
    for (int layer = 0; ok && layer <= plan->config->layers; layer++)
        ok = add_layer(plan, layer, weights, err);
    return ok;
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
    struct shard *whole = arena_new(&plan->arena, 1, sizeof *whole, err);
    if (!weights || !whole)
        return false;
    *whole = config_unsharded(plan->config);
    plan->shard = whole;
    weights->tensors = arena_new(&plan->arena, shard_slot_count(plan->config, whole), sizeof *weights->tensors, err);
    return weights->tensors && list_tensors(plan, weights, err);
}

void load_plan_free(struct load_plan *plan)
{
    buffer_free(&plan->tensors);
    arena_free(&plan->arena);
}
