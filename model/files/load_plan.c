#include "model/files/load_plan.h"

#include "base/memory.h"
#include "base/random.h"
#include "base/text.h"
#include "model/block_kind.h"
#include "model/files/tensor_names.h"
#include "model/files/vision_weights.h"

#define ALIGNMENT 256
#define LAYOUT_VERSION 3 /* part of the key, so that a file in an older layout is never found */

/* Makes the tensor's source start at one of its elements. */
static void move_start(struct planned_tensor *tensor, int output, int input)
{
    tensor->source.region = region_at(tensor->source.region, (uint32_t)output, (uint32_t)input);
    tensor->random.region = region_at(tensor->random.region, (uint32_t)output, (uint32_t)input);
}

/* Says how the matrix lies in what is left of the source. */
static void orient(struct planned_tensor *tensor, bool interleaved, bool transposed)
{
    tensor->source.region.interleaved = tensor->random.region.interleaved = interleaved;
    tensor->source.region.transposed ^= transposed;
    tensor->random.region.transposed ^= transposed;
}

bool load_plan_find(const struct load_plan *plan, const char *name, struct stored_shape shape, int expert,
                    struct distribution distribution, struct planned_tensor *tensor, struct error *err)
{
    if (plan->files)
        return stored_matrix_find(plan->files, &plan->config->quantization, name, shape, expert, &tensor->source, err);
    tensor->source = (struct matrix_source){.dtype = DTYPE_BF16};
    tensor->random = (struct random_matrix){
        .region.row = (uint32_t)expert * (uint32_t)shape.rows, .centre = distribution.centre, distribution.amplitude};
    for (const char *letter = name; *letter; letter++)
        tensor->random.seed = random_matrix_hash(tensor->random.seed + (uint8_t)*letter);
    return true;
}

static bool files_lack(const struct load_plan *plan, const char *name)
{
    return plan->files && !stored_matrix_exists(plan->files, name);
}

float load_plan_read_element(const struct planned_tensor *tensor, size_t row, size_t column)
{
    if (tensor->source.data)
        return source_element(&tensor->source, row, column);
    return float_from_bits((uint32_t)random_matrix_element(&tensor->random, (uint32_t)row, (uint32_t)column) << 16);
}

void load_plan_pack(const struct load_plan *plan, const struct planned_tensor *tensor, void *to)
{
    if (!tensor->is_vector) {
        plan->device->pack(&tensor->shape, &tensor->source, to);
        return;
    }
    float *element = to;
    for (size_t row = 0; row < (size_t)tensor->shape.outputs; row++)
        for (size_t column = 0; column < (size_t)tensor->shape.inputs; column++)
            *element++ = load_plan_read_element(tensor, row, column) + tensor->addend;
}

static void add_to_key(struct load_plan *plan, const int *facts, size_t count)
{
    for (size_t i = 0; i < count; i++)
        plan->key = random_at(plan->key, (uint64_t)facts[i]);
}

bool load_plan_add(struct load_plan *plan, struct planned_tensor tensor, const struct matrix_shard *part,
                   struct error *err)
{
    struct matrix *shape = &tensor.shape;
    const struct quantization *quantization = &shape->quantization;
    bool widens = tensor.source.format != FORMAT_PLAIN && quantization->format == FORMAT_PLAIN;
    shape->dtype = widens && plan->device ? plan->device->activations : tensor.source.dtype;
    shape->outputs = part->outputs.count;
    shape->inputs = part->inputs.count;
    move_start(&tensor, part->outputs.first, part->inputs.first);
    const int facts[] = {part->outputs.first, part->outputs.count, part->inputs.first,
                         part->inputs.count,  (int)shape->dtype,   tensor.contiguous};
    add_to_key(plan, facts, COUNT_OF(facts));
    if (quantization->format != FORMAT_PLAIN)
        add_to_key(plan, (const int[]){(int)quantization->format, (int)quantization->scale_type, quantization->group},
                   3);
    return buffer_append(&plan->tensors, &tensor, sizeof tensor, err);
}

/* Appends either the vectors or the matrices to `placed`, and gives them the next ranges of the packed weights. */
static bool place_tensors(struct load_plan *plan, bool vectors, struct buffer *placed, struct error *err)
{
    for (const struct planned_tensor *listed = load_plan_begin(plan); listed < load_plan_end(plan); listed++) {
        if (listed->is_vector != vectors)
            continue;
        struct planned_tensor tensor = *listed;
        tensor.size = vectors ? (size_t)tensor.shape.outputs * (size_t)tensor.shape.inputs * sizeof(float)
                              : plan->device->packed_size(&tensor.shape);
        tensor.offset = tensor.contiguous ? plan->size : ROUND_UP(plan->size, ALIGNMENT);
        plan->size = tensor.offset + tensor.size;
        plan->key = random_at(plan->key, tensor.size);
        if (!buffer_append(placed, &tensor, sizeof tensor, err))
            return false;
    }
    return true;
}

/* Experts may be stacked in one stored tensor, or have one each. */
static bool has_one_for_each_expert(const struct load_plan *plan, const struct tensor_cursor *at)
{
    return at->spec->expert_name &&
           (!at->spec->stack.name || files_lack(plan, tensor_name_of(plan->config, plan->prefixes, at).text));
}

/* Sets the source to one whole tensor of a block's list, or to the matrix of one `copy`: an expert or a head. */
static bool find_listed(const struct load_plan *plan, const struct tensor_cursor *at, int copy,
                        struct planned_tensor *tensor, struct error *err)
{
    const struct tensor_spec *spec = at->spec;
    const struct stack *stack = &spec->stack;
    /* If each layer added a variance of 1 to the residual stream, attention would soon make all its rows alike. */
    int columns = spec->transposed ? spec->outputs : spec->inputs;
    struct distribution distribution =
        spec->is_vector ? spec->random
                        : distribution_for_sum((double)columns * (spec->row_parallel ? plan->config->layers : 1));
    bool one_each = has_one_for_each_expert(plan, at);
    struct tensor_name name = one_each ? tensor_name_of_expert(plan->config, plan->prefixes, at, copy, ".weight")
                                       : tensor_name_of(plan->config, plan->prefixes, at);
    if (one_each || !stack->name)
        return load_plan_find(plan, name.text, (struct stored_shape){spec->outputs, columns}, 0, distribution, tensor,
                              err);

    /* The heads' stacks form one matrix, so a block of scales may span several. */
    int64_t rows = (int64_t)stack->rows * MAX(spec->heads, 1);
    struct stored_shape shape = {(int)MIN(rows, INT32_MAX), columns, spec->experts, stack->inputs_first};
    if (!load_plan_find(plan, name.text, shape, spec->experts > 0 ? copy : 0, distribution, tensor, err))
        return false;
    move_start(tensor, (spec->heads > 0 ? copy * stack->rows : 0) + stack->first_row, 0);
    orient(tensor, stack->interleaved, spec->transposed);
    return true;
}

static bool add_vector(struct load_plan *plan, const struct tensor_cursor *at, struct weight *weight, struct error *err)
{
    const struct tensor_spec *spec = at->spec;
    struct planned_tensor tensor = {
        .is_vector = true, .is_convolution = spec->outputs > 0, .addend = spec->addend, .vector = &weight->vector};
    return find_listed(plan, at, 0, &tensor, err) && load_plan_add(plan, tensor, &spec->shard, err);
}

static bool add_bias(struct load_plan *plan, const struct tensor_cursor *at, struct weight *weight, struct error *err)
{
    const struct tensor_spec *spec = at->spec;
    struct tensor_name name = tensor_name_of_bias(plan->config, plan->prefixes, at);
    struct planned_tensor tensor = {.is_vector = true, .vector = &weight->vector};
    struct stored_shape shape = {0, spec->stack.name ? spec->stack.rows : spec->outputs};
    if (!load_plan_find(plan, name.text, shape, 0, RANDOM_BIASES, &tensor, err))
        return false;
    move_start(&tensor, 0, spec->stack.first_row);
    /* A row-parallel projection's outputs are summed over the stage, so only the first rank adds the bias. */
    return (spec->row_parallel && plan->shard->rank > 0) ||
           load_plan_add(plan, tensor, &(struct matrix_shard){{0, 1}, spec->shard.outputs}, err);
}

/* An expert's bias is part of one row of the stored biases, and is listed as a matrix with one input. */
static bool add_expert_biases(struct load_plan *plan, const struct tensor_cursor *at, struct weight *weight,
                              struct error *err)
{
    const struct tensor_spec *spec = at->spec;
    struct tensor_name name =
        tensor_name_within(plan->config, plan->prefixes, at->layer, at->block, spec->stack.name, "_bias");
    for (int i = 0; i < spec->local_experts.count; i++) {
        struct planned_tensor tensor = {
            .is_vector = true, .vector = i == 0 ? &weight->vector : NULL, .contiguous = i > 0};
        struct stored_shape shape = {spec->experts, spec->stack.rows};
        if (!load_plan_find(plan, name.text, shape, 0, RANDOM_BIASES, &tensor, err))
            return false;
        move_start(&tensor, spec->local_experts.first + i, spec->stack.first_row);
        orient(&tensor, spec->stack.interleaved, true);
        if (!load_plan_add(plan, tensor, &(struct matrix_shard){spec->shard.outputs, {0, 1}}, err))
            return false;
    }
    return true;
}

/* Returns how the rank's slice of a projection is quantized in memory, given the whole matrix's source. */
static struct quantization quantization_of(const struct load_plan *plan, const struct tensor_cursor *at,
                                           struct matrix_source source)
{
    int first_input = at->spec->shard.inputs.first;
    if (!plan->files)
        return config_quantization(plan->config, at->layer, at->block, at->index, first_input);
    source.region = region_at(source.region, 0, (uint32_t)first_input);
    return tensor_spec_keeps_format(at->spec) ? source_quantization(&source) : (struct quantization){FORMAT_PLAIN};
}

static bool add_projection(struct load_plan *plan, const struct tensor_cursor *at, struct weight *weight,
                           struct error *err)
{
    const struct tensor_spec *spec = at->spec;
    struct range copies = tensor_spec_local_copies(spec);
    struct planned_tensor first = {0};
    if (!find_listed(plan, at, 0, &first, err))
        return false;
    plan->key = random_at(plan->key, (uint64_t)copies.first);
    for (int i = 0; i < copies.count; i++) {
        struct planned_tensor tensor = {.shape.quantization = quantization_of(plan, at, first.source),
                                        .matrix = i == 0 ? &weight->matrix : NULL,
                                        .contiguous = i > 0 || spec->fused};
        if (!find_listed(plan, at, copies.first + i, &tensor, err) || !load_plan_add(plan, tensor, &spec->shard, err))
            return false;
        if (tensor.source.dtype != first.source.dtype || tensor.source.format != first.source.format ||
            tensor.source.scale_type != first.source.scale_type)
            return fail(err, ERROR_USER, "the experts of layer %d are stored in different precisions", at->layer);
    }
    return !spec->has_bias || (spec->experts > 0 ? add_expert_biases : add_bias)(plan, at, weight, err);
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
    struct tensor_name name;
    const char *module = family_of(config)->embedding;
    text_format(name.text, sizeof name.text, "%s%s.weight", plan->prefixes.model, module ? module : "embed_tokens");
    /* A tied model may have been saved under either name. */
    if (config->tied_embeddings && files_lack(plan, name.text))
        name = tensor_name_within(config, plan->prefixes, config->layers, config->block_count - 1, "", ".weight");
    struct distribution distribution = distribution_for_sum(config->tied_embeddings ? config->hidden_size : 1);
    struct planned_tensor tensor = {.matrix = &weights->embedding};
    struct stored_shape shape = {config->vocab_size, config->hidden_size};
    return load_plan_find(plan, name.text, shape, 0, distribution, &tensor, err) &&
           load_plan_add(plan, tensor, &(struct matrix_shard){plan->shard->vocabulary, {0, config->hidden_size}}, err);
}

/* Returns whether the files have the first tensor of a layer under the plan's prefixes. */
static bool files_have_layer(const struct load_plan *plan, int layer)
{
    struct shard whole = config_unsharded(plan->config);
    struct tensor_cursor at = {layer};
    return shard_next_tensor(plan->config, &whole, &at) &&
           !files_lack(plan, tensor_name_of(plan->config, plan->prefixes, &at).text);
}

/* Takes the first of the family's prefixes that the files use, or else the usual. */
static void choose_prefixes(struct load_plan *plan)
{
    const struct family *family = family_of(plan->config);
    for (size_t i = 0; plan->files && i < COUNT_OF(family->prefixes) && family->prefixes[i].model; i++) {
        plan->prefixes = family->prefixes[i];
        if (files_have_layer(plan, plan->prefixes.layers ? 0 : plan->config->layers))
            return;
    }
    plan->prefixes = USUAL_PREFIXES;
}

static bool list_tensors(struct load_plan *plan, struct weights *weights, struct error *err)
{
    plan->key = LAYOUT_VERSION;
    choose_prefixes(plan);
    if (plan->shard->stages > 1) /* two stages may have tensors of the same shapes */
        add_to_key(plan, (const int[]){plan->shard->layers.first, plan->shard->layers.count}, 2);
    bool ok = !shard_has_embedding(plan->config, plan->shard) || add_embedding(plan, weights, err);
    for (int layer = 0; ok && layer <= plan->config->layers; layer++)
        ok = add_layer(plan, layer, weights, err);
    return ok;
}

bool load_plan_make(struct load_plan *plan, struct weights *weights, struct error *err)
{
    /* The vectors go after all the matrices, so that no bias comes between fused projections. */
    struct buffer placed = {0};
    bool ok = list_tensors(plan, weights, err) &&
              (!weights->vision || vision_weights_list(plan, weights->vision, err)) &&
              place_tensors(plan, false, &placed, err) && place_tensors(plan, true, &placed, err);
    buffer_free(&plan->tensors);
    plan->tensors = placed;
    plan->size = ROUND_UP(plan->size, ALIGNMENT);
    return ok;
}

/* Lists a layer's table of n-grams in the parts into which transformers cuts it. The files may also have it whole. */
static bool add_ngram_table(struct load_plan *plan, int layer, int block, struct ngram_hash hash, struct error *err)
{
    struct tensor_name name, scale,
        module = tensor_name_within(plan->config, plan->prefixes, layer, block, "ple_embedding.ngram_embedding", "");
    text_format(scale.text, sizeof scale.text, "%s.weight_scale", module.text);
    text_format(name.text, sizeof name.text, "%s.weight", module.text);
    bool is_cut = plan->files && !safetensors_has(plan->files, name.text);
    bool has_one_scale = plan->files && safetensors_has(plan->files, scale.text), ok = true;
    int width = hash.settings.width / ngram_heads(&hash.settings);
    for (int first = 0, rows; ok && first < hash.rows; first += rows) {
        rows = MIN(hash.part_rows, hash.rows - first);
        if (is_cut)
            text_format(name.text, sizeof name.text, "%s.shard_%d.weight", module.text, first / hash.part_rows);
        struct stored_shape shape = {is_cut ? rows : hash.rows, width};
        struct planned_tensor part = {0};
        ok =
            (has_one_scale ? stored_matrix_find_with_scale(plan->files, name.text, scale.text, shape, &part.source, err)
                           : load_plan_find(plan, name.text, shape, 0, distribution_for_sum(1), &part, err)) &&
            load_plan_add(plan, part, &(struct matrix_shard){{is_cut ? 0 : first, rows}, range_whole(width)}, err);
    }
    return ok;
}

bool load_plan_list_ngram_tables(struct load_plan *plan, struct error *err)
{
    const struct model_config *config = plan->config;
    int block = shard_ngram_block(config, plan->shard);
    bool ok = true;
    choose_prefixes(plan);
    for (int layer = 0, table = 0; ok && block >= 0 && layer < config->layers; layer++)
        if (config_has(config, layer, block))
            ok = add_ngram_table(plan, layer, block,
                                 ngram_hash_make(&plan->shard->blocks[block].ngrams, config->vocab_size, table++), err);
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
    return weights->tensors && list_tensors(plan, weights, err) && load_plan_list_ngram_tables(plan, err);
}

/* Closes the files, and returns whether they had all that the model needs. */
static bool check_and_close(struct safetensors *files, const struct model_config *config, struct error *err)
{
    struct load_plan plan = {files, config};
    bool ok = load_plan_list_model(&plan, err);
    load_plan_free(&plan);
    safetensors_close(files);
    return ok;
}

bool load_plan_check_index(const char *directory, const struct model_config *config, struct error *err)
{
    struct safetensors *index = safetensors_open_index(directory, err);
    if (!index)
        return err->kind == ERROR_NOT_FOUND;
    if (check_and_close(index, config, err))
        return true;
    /* Loading goes by the files' own headers, so they overrule a stale index. */
    struct error ignored;
    struct safetensors *files = safetensors_open(directory, &ignored);
    return files && check_and_close(files, config, err);
}

void load_plan_free(struct load_plan *plan)
{
    buffer_free(&plan->tensors);
    arena_free(&plan->arena);
}
