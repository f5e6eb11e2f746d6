#include "model/files/listing.h"

#include "base/memory.h"
#include "base/random.h"
#include "base/text.h"

#include <math.h>

#define ALIGNMENT 256
#define LAYOUT_VERSION 2      /* it goes into the key, so that a file in an older layout is never found */
#define FINGERPRINT_WINDOW 64 /* items */

struct name {
    char text[160];
};

static struct name in_layer(const struct listing *listing, int layer, const char *module, const char *suffix)
{
    struct name name;
    text_format(name.text, sizeof name.text, "%slayers.%d.%s%s", listing->prefix, layer, module, suffix);
    return name;
}

/* How the items of a tensor are spread if the weights are random. */
struct distribution {
    float centre, amplitude;
};

#define VECTOR_AMPLITUDE 0.25F
#define BIASES ((struct distribution){0, VECTOR_AMPLITUDE})
#define DELTA_RATES ((struct distribution){-1.5F, 2.5F}) /* from a long memory to hardly any */

/* A sum of `terms` products of such weights with inputs of variance 1 has variance 1 too. */
static struct distribution for_sum_of(double terms)
{
    return (struct distribution){0, (float)sqrt(3 / terms)};
}

/* Sets the entry's source to a whole tensor. A vector has `outputs` 0. Random weights are seeded by its name. */
static bool find_tensor(const struct listing *listing, const char *name, int outputs, int inputs,
                        struct distribution distribution, struct entry *entry, struct error *err)
{
    entry->stride = (size_t)inputs;
    if (listing->files)
        return safetensors_find(listing->files, name, outputs, inputs, &entry->source, err);
    entry->source = (struct matrix){NULL, DTYPE_BF16, MAX(outputs, 1), inputs};
    entry->random = (struct random_matrix){.centre = distribution.centre, .amplitude = distribution.amplitude};
    for (const char *letter = name; *letter; letter++)
        entry->random.seed = random_matrix_hash(entry->random.seed + (uint8_t)*letter);
    return true;
}

static bool files_lack(const struct listing *listing, const char *name)
{
    return listing->files && !safetensors_has(listing->files, name);
}

float entry_read(const struct entry *entry, size_t row, size_t column)
{
    if (entry->source.data)
        return dtype_read(entry->source.dtype, entry->source.data, row * entry->stride + column);
    return float_from_bits((uint32_t)random_matrix_item(&entry->random, (uint32_t)row, (uint32_t)column) << 16);
}

static void add_to_fingerprint(struct listing *listing, const struct entry *entry)
{
    size_t inputs = (size_t)entry->source.inputs, count = (size_t)entry->source.outputs * inputs;
    size_t window = MIN(count, FINGERPRINT_WINDOW);
    listing->fingerprint = random_at(listing->fingerprint, count);
    for (size_t part = 0; part < 3; part++) {
        for (size_t i = 0; i < window; i++) {
            size_t item = (count - window) / 2 * part + i;
            float value = entry_read(entry, item / inputs, item % inputs);
            uint32_t bits;
            memcpy(&bits, &value, sizeof bits);
            listing->fingerprint = random_at(listing->fingerprint, bits);
        }
    }
}

static void cut(struct entry *entry, const struct matrix_shard *part)
{
    struct matrix *source = &entry->source;
    size_t first = (size_t)part->outputs.first * entry->stride + (size_t)part->inputs.first;
    source->data = source->data ? (const char *)source->data + first * dtype_size(source->dtype) : NULL;
    source->outputs = part->outputs.count;
    source->inputs = part->inputs.count;
    entry->random.first_row += (uint32_t)part->outputs.first;
    entry->random.first_column += (uint32_t)part->inputs.first;
}

static bool add_entry(struct listing *listing, struct entry entry, const struct matrix_shard *part, struct error *err)
{
    cut(&entry, part);
    size_t items = (size_t)part->outputs.count * (size_t)part->inputs.count;
    entry.size = entry.is_vector ? items * sizeof(float) : listing->device->packed_size(&entry.source);
    const uint64_t facts[] = {(uint64_t)part->outputs.first,
                              (uint64_t)part->inputs.first,
                              items,
                              entry.size,
                              entry.shift != 0,
                              entry.adjoins};
    for (size_t i = 0; i < COUNT_OF(facts); i++)
        listing->key = random_at(listing->key, facts[i]);
    return buffer_append(entry.is_vector ? &listing->vectors : &listing->entries, &entry, sizeof entry, err);
}

/* The vectors go after all the matrices, so that no bias parts a group. */
static bool assign_offsets(struct listing *listing, struct error *err)
{
    if (!buffer_append(&listing->entries, listing->vectors.data, listing->vectors.size, err))
        return false;
    for (struct entry *entry = (struct entry *)listing->entries.data; entry < listing_end(listing); entry++) {
        entry->offset = entry->adjoins ? listing->size : ROUND_UP(listing->size, ALIGNMENT);
        listing->size = entry->offset + entry->size;
    }
    listing->size = ROUND_UP(listing->size, ALIGNMENT);
    return true;
}

/* A vector of which the rank has no part still counts for the fingerprint. */
static bool add_vector(struct listing *listing, const char *name, int size, struct range part,
                       struct distribution distribution, const float **field, struct error *err)
{
    struct entry entry = {.is_vector = true, .vector = field};
    if (!find_tensor(listing, name, 0, size, distribution, &entry, err))
        return false;
    add_to_fingerprint(listing, &entry);
    return part.count == 0 || add_entry(listing, entry, &(struct matrix_shard){{0, 1}, part}, err);
}

/* The weights of a `centred` norm are stored less 1. */
static bool add_norm(struct listing *listing, const char *name, int size, bool centred, const float **field,
                     struct error *err)
{
    struct entry entry = {.is_vector = true, .shift = centred, .vector = field};
    if (!find_tensor(listing, name, 0, size, (struct distribution){centred ? 0.0F : 1.0F, VECTOR_AMPLITUDE}, &entry,
                     err))
        return false;
    add_to_fingerprint(listing, &entry);
    return add_entry(listing, entry, &(struct matrix_shard){{0, 1}, {0, size}}, err);
}

static bool add_layer_norm(struct listing *listing, int layer, const char *module, int size, const float **field,
                           struct error *err)
{
    return add_norm(listing, in_layer(listing, layer, module, ".weight").text, size,
                    listing->source->config->centred_norms, field, err);
}

/* A projection's rows among those of the tensor that it shares with others, which are `all`. */
static struct range rows_in_tensor(const struct shard *whole, enum projection projection, int *all)
{
    struct range rows = {0};
    *all = 0;
    for (enum projection p = 0; p < PROJECTION_COUNT; p++) {
        if (p == projection)
            rows = (struct range){*all, whole->projections[p].outputs.count};
        if (p == projection || text_equal(projection_kinds[p].tensor, projection_kinds[projection].tensor))
            *all += whole->projections[p].outputs.count;
    }
    return rows;
}

/* Experts are stacked in one tensor, or have one each. */
static bool find_projection(const struct listing *listing, const struct shard *whole, int layer,
                            enum projection projection, int expert, struct entry *entry, struct error *err)
{
    static const char *const apart[PROJECTION_COUNT] = {[PROJECTION_EXPERT_GATE] = "gate_proj",
                                                        [PROJECTION_EXPERT_UP] = "up_proj",
                                                        [PROJECTION_EXPERT_DOWN] = "down_proj"};
    const struct projection_kind *kind = &projection_kinds[projection];
    const struct matrix_shard *shape = &whole->projections[projection];
    struct name name =
        in_layer(listing, layer, kind->tensor ? kind->tensor : kind->module, kind->tensor ? "" : ".weight");
    /* If each layer added a variance of 1 to the residual stream, attention would soon make all its rows alike. */
    struct distribution distribution =
        for_sum_of((double)shape->inputs.count * (kind->closes ? listing->source->config->layers : 1));
    if (kind->per_expert && files_lack(listing, name.text)) {
        name = in_layer(listing, layer, "mlp.experts", "");
        text_append(name.text, sizeof name.text, ".%d.%s.weight", expert, apart[projection]);
        return find_tensor(listing, name.text, shape->outputs.count, shape->inputs.count, distribution, entry, err);
    }
    int all;
    struct range rows = rows_in_tensor(whole, projection, &all);
    int64_t stacked = (int64_t)all * (kind->per_expert ? whole->experts.count : 1);
    if (!find_tensor(listing, name.text, (int)MIN(stacked, INT32_MAX), shape->inputs.count, distribution, entry, err))
        return false;
    cut(entry, &(struct matrix_shard){{expert * all + rows.first, rows.count}, shape->inputs});
    return true;
}

static bool add_projection(struct listing *listing, const struct shard *whole, int layer, enum projection projection,
                           struct layer_weights *weights, struct error *err)
{
    const struct projection_kind *kind = &projection_kinds[projection];
    const struct shard *shard = listing->source->shard;
    const struct matrix_shard *part = &shard->projections[projection];
    struct range experts = kind->per_expert ? shard->experts : (struct range){0, 1};
    struct entry first = {0};
    if (!find_projection(listing, whole, layer, projection, 0, &first, err))
        return false;
    add_to_fingerprint(listing, &first);
    listing->key = random_at(listing->key, (uint64_t)experts.first);
    for (int i = 0; i < experts.count; i++) {
        struct entry entry = {.matrix = i == 0 ? &weights->matrices[projection] : NULL,
                              .adjoins = i > 0 || kind->grouped};
        if (!find_projection(listing, whole, layer, projection, experts.first + i, &entry, err) ||
            !add_entry(listing, entry, part, err))
            return false;
        if (entry.source.dtype != first.source.dtype)
            return fail(err, ERROR_USER, "the experts of layer %d are stored in different precisions", layer);
    }
    /* The bias of a sum over the replica must be added only once. */
    struct range bias = kind->closes && shard->rank > 0 ? (struct range){0} : part->outputs;
    return !listing->source->config->has_bias[projection] ||
           add_vector(listing, in_layer(listing, layer, kind->module, ".bias").text,
                      whole->projections[projection].outputs.count, bias, BIASES, &weights->biases[projection], err);
}

static bool list_delta(struct listing *listing, const struct shard *whole, int layer, struct layer_weights *weights,
                       struct error *err)
{
    const struct model_config *config = listing->source->config;
    const struct matrix_shard *parts = listing->source->shard->projections;
    for (enum projection p = PROJECTION_DELTA_Q; p <= PROJECTION_DELTA_V; p++) {
        struct entry entry = {.is_vector = true, .vector = &weights->convolutions[p - PROJECTION_DELTA_Q]};
        int all, first = rows_in_tensor(whole, p, &all).first + parts[p].outputs.first;
        if (!find_tensor(listing, in_layer(listing, layer, "linear_attn.conv1d", ".weight").text, all, CONVOLUTION_TAPS,
                         for_sum_of(CONVOLUTION_TAPS), &entry, err) ||
            !add_entry(listing, entry, &(struct matrix_shard){{first, parts[p].outputs.count}, {0, CONVOLUTION_TAPS}},
                       err))
            return false;
    }
    struct range heads = parts[PROJECTION_DELTA_A].outputs;
    return add_vector(listing, in_layer(listing, layer, "linear_attn.A_log", "").text, config->delta_heads, heads,
                      DELTA_RATES, &weights->delta_rates, err) &&
           add_vector(listing, in_layer(listing, layer, "linear_attn.dt_bias", "").text, config->delta_heads, heads,
                      BIASES, &weights->delta_biases, err) &&
           add_norm(listing, in_layer(listing, layer, "linear_attn.norm", ".weight").text, config->delta_value_size,
                    false, &weights->delta_norm, err);
}

static bool list_layer(struct listing *listing, int layer, struct layer_weights *weights, struct error *err)
{
    const struct model_config *config = listing->source->config;
    struct shard whole = config_whole(config);
    for (enum projection p = 0; p < PROJECTION_COUNT; p++)
        if (config_has(config, layer, projection_kinds[p].block) &&
            !add_projection(listing, &whole, layer, p, weights, err))
            return false;
    if (!add_layer_norm(listing, layer, "input_layernorm", config->hidden_size, &weights->norms[0], err) ||
        !add_layer_norm(listing, layer, "post_attention_layernorm", config->hidden_size, &weights->norms[1], err))
        return false;
    if (config_has(config, layer, BLOCK_DELTA))
        return list_delta(listing, &whole, layer, weights, err);
    return !config->head_norms ||
           (add_layer_norm(listing, layer, "self_attn.q_norm", config->head_size, &weights->query_norm, err) &&
            add_layer_norm(listing, layer, "self_attn.k_norm", config->head_size, &weights->key_norm, err));
}

static bool add_vocabulary(struct listing *listing, const char *name, struct distribution distribution,
                           struct matrix *field, struct error *err)
{
    const struct weights_source *source = listing->source;
    struct entry entry = {.matrix = field};
    if (!find_tensor(listing, name, source->config->vocab_size, source->config->hidden_size, distribution, &entry, err))
        return false;
    add_to_fingerprint(listing, &entry);
    return add_entry(listing, entry, &source->shard->projections[PROJECTION_UNEMBED], err);
}

bool listing_make(struct listing *listing, struct weights *weights, struct error *err)
{
    const struct model_config *config = listing->source->config;
    struct layer_weights *output = &weights->layers[config->layers];
    const char *unembedding = "lm_head.weight";
    struct name embedding, norm;
    listing->key = LAYOUT_VERSION;
    bool multimodal = listing->files && safetensors_has(listing->files, "model.language_model.norm.weight");
    listing->prefix = multimodal ? "model.language_model." : "model.";
    text_format(embedding.text, sizeof embedding.text, "%sembed_tokens.weight", listing->prefix);
    text_format(norm.text, sizeof norm.text, "%snorm.weight", listing->prefix);
    /* A tied model may have been saved under either name. */
    bool renamed = config->tied_embeddings && files_lack(listing, embedding.text);
    struct distribution for_logits = for_sum_of(config->hidden_size);
    bool ok = add_vocabulary(listing, renamed ? unembedding : embedding.text,
                             config->tied_embeddings ? for_logits : for_sum_of(1), &weights->embedding, err);
    for (int layer = 0; ok && layer < config->layers; layer++)
        ok = list_layer(listing, layer, &weights->layers[layer], err);
    return ok && add_norm(listing, norm.text, config->hidden_size, config->centred_norms, &output->norms[0], err) &&
           (config->tied_embeddings ||
            add_vocabulary(listing, unembedding, for_logits, &output->matrices[PROJECTION_UNEMBED], err)) &&
           assign_offsets(listing, err);
}

void listing_free(struct listing *listing)
{
    buffer_free(&listing->entries);
    buffer_free(&listing->vectors);
}
