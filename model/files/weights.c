#include "model/files/weights.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/text.h"
#include "model/files/safetensors.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define ALIGNMENT 64
#define FINGERPRINT_WINDOW 64 /* items */
#define TENSORS_PER_LAYER (2 * LAYER_PROJECTIONS + 4)

/* One tensor's way from the model's files to the packed file, and to the field that will point at it. */
struct entry {
    struct matrix source; /* already cut to the slice */
    size_t stride, offset, size;
    struct matrix *matrix;
    const float **vector;
};

struct listing {
    const struct safetensors *files;
    struct device *device;
    struct entry *entries;
    size_t count, size;
    uint64_t fingerprint, key;
};

static void add_to_fingerprint(struct listing *listing, const struct matrix *tensor)
{
    size_t count = (size_t)tensor->outputs * (size_t)tensor->inputs, window = MIN(count, FINGERPRINT_WINDOW);
    listing->fingerprint = random_at(listing->fingerprint, count);
    for (size_t part = 0; part < 3; part++) {
        for (size_t i = 0; i < window; i++) {
            float value = dtype_read(tensor->dtype, tensor->data, (count - window) / 2 * part + i);
            uint32_t bits;
            memcpy(&bits, &value, sizeof bits);
            listing->fingerprint = random_at(listing->fingerprint, bits);
        }
    }
}

static void add_entry(struct listing *listing, struct entry entry, const struct matrix_slice *part)
{
    entry.stride = (size_t)entry.source.inputs;
    size_t first = (size_t)part->outputs.first * entry.stride + (size_t)part->inputs.first;
    entry.source.data = (const char *)entry.source.data + first * dtype_size(entry.source.dtype);
    entry.source.outputs = part->outputs.count;
    entry.source.inputs = part->inputs.count;
    entry.offset = listing->size;
    entry.size = ROUND_UP(entry.matrix ? listing->device->packed_size(&entry.source)
                                       : (size_t)part->inputs.count * sizeof(float),
                          ALIGNMENT);
    listing->size += entry.size;
    listing->key = random_at(random_at(listing->key, first), entry.size);
    listing->entries[listing->count++] = entry;
}

static bool add_matrix(struct listing *listing, const char *name, const struct matrix_slice *whole,
                       const struct matrix_slice *part, struct matrix *field, struct error *err)
{
    struct entry entry = {.matrix = field};
    if (!safetensors_find(listing->files, name, whole->outputs.count, whole->inputs.count, &entry.source, err))
        return false;
    add_to_fingerprint(listing, &entry.source);
    add_entry(listing, entry, part);
    return true;
}

/* A vector of which the rank has no part still counts for the fingerprint. */
static bool add_vector(struct listing *listing, const char *name, int size, struct range part, const float **field,
                       struct error *err)
{
    struct entry entry = {.vector = field};
    if (!safetensors_find(listing->files, name, 0, size, &entry.source, err))
        return false;
    add_to_fingerprint(listing, &entry.source);
    if (part.count > 0)
        add_entry(listing, entry, &(struct matrix_slice){{0, 1}, part});
    return true;
}

static bool add_norm(struct listing *listing, int layer, const char *module, int size, const float **field,
                     struct error *err)
{
    char name[96];
    text_format(name, sizeof name, "model.layers.%d.%s.weight", layer, module);
    return add_vector(listing, name, size, (struct range){0, size}, field, err);
}

static bool list_layer(struct listing *listing, const struct weights_source *source, int index,
                       struct layer_weights *layer, struct error *err)
{
    const struct model_config *config = source->config;
    struct slice whole = config_whole(config);
    for (enum projection p = 0; p < LAYER_PROJECTIONS; p++) {
        const struct matrix_slice *part = &source->slice->projections[p];
        char name[96];
        text_format(name, sizeof name, "model.layers.%d.%s.weight", index, projection_modules[p]);
        if (!add_matrix(listing, name, &whole.projections[p], part, &layer->matrices[p], err))
            return false;
        /* The bias of a sum over the replica must be added only once. */
        struct range bias = projection_is_summed(p) && source->slice->rank > 0 ? (struct range){0} : part->outputs;
        text_format(name, sizeof name, "model.layers.%d.%s.bias", index, projection_modules[p]);
        if (config->has_bias[p] &&
            !add_vector(listing, name, whole.projections[p].outputs.count, bias, &layer->biases[p], err))
            return false;
    }
    return add_norm(listing, index, "input_layernorm", config->hidden_size, &layer->attention_norm, err) &&
           add_norm(listing, index, "post_attention_layernorm", config->hidden_size, &layer->mlp_norm, err) &&
           (!config->head_norms ||
            (add_norm(listing, index, "self_attn.q_norm", config->head_size, &layer->query_norm, err) &&
             add_norm(listing, index, "self_attn.k_norm", config->head_size, &layer->key_norm, err)));
}

static bool list_tensors(struct listing *listing, const struct weights_source *source, struct weights *weights,
                         struct error *err)
{
    const struct model_config *config = source->config;
    const struct matrix_slice whole = config_whole(config).projections[PROJECTION_UNEMBED];
    const struct matrix_slice *part = &source->slice->projections[PROJECTION_UNEMBED];
    /* A tied model may have been saved under either name. */
    const char *embedding = "model.embed_tokens.weight", *unembedding = "lm_head.weight";
    if (config->tied_embeddings && !safetensors_has(listing->files, embedding))
        embedding = unembedding;
    bool ok = add_matrix(listing, embedding, &whole, part, &weights->embedding, err);
    for (int layer = 0; ok && layer < config->layers; layer++)
        ok = list_layer(listing, source, layer, &weights->layers[layer], err);
    return ok &&
           add_vector(listing, "model.norm.weight", config->hidden_size, whole.inputs, &weights->final_norm, err) &&
           (config->tied_embeddings || add_matrix(listing, unembedding, &whole, part, &weights->unembedding, err));
}

static void pack_entry(const struct listing *listing, const struct entry *entry, void *to)
{
    if (entry->matrix)
        listing->device->pack(&entry->source, entry->stride, to);
    for (size_t i = 0; entry->vector && i < (size_t)entry->source.inputs; i++)
        ((float *)to)[i] = dtype_read(entry->source.dtype, entry->source.data, i);
}

static bool pack_file(const struct listing *listing, const char *path, struct error *err)
{
    struct draft draft;
    if (!draft_open(&draft, path, 0600, err))
        return false;
    bool ok = true;
    for (const struct entry *entry = listing->entries; ok && entry < listing->entries + listing->count; entry++) {
        void *packed = memory_new(entry->size, 1, err);
        if (packed)
            pack_entry(listing, entry, packed);
        ok = packed && draft_write(&draft, packed, entry->size, err);
        free(packed);
    }
    if (!ok)
        draft_discard(&draft);
    return ok && draft_commit(&draft, err);
}

static bool map_whole(const char *path, size_t size, struct mapping *out, struct error *err)
{
    if (!file_map(path, out, err))
        return false;
    if (out->size == size)
        return true;
    file_unmap(out);
    return fail(err, ERROR_SERVER, "%s has the wrong size", path);
}

static bool map_cached(const struct listing *listing, const char *cache_directory, struct mapping *out,
                       struct error *err)
{
    uint64_t key = random_at(random_at(listing->key, listing->fingerprint), safetensors_version(listing->files));
    char path[PATH_MAX], lock_path[PATH_MAX];
    if (!file_path(path, err, "%s/%016" PRIx64 ".%s", cache_directory, key, listing->device->packing) ||
        !file_path(lock_path, err, "%s.lock", path))
        return false;
    if (map_whole(path, listing->size, out, err))
        return true;
    int lock = file_make_directory(cache_directory, 0700, err) ? file_lock(lock_path, INFINITY, err) : -1;
    if (lock < 0)
        return false;
    bool ok = map_whole(path, listing->size, out, err) ||
              (pack_file(listing, path, err) && map_whole(path, listing->size, out, err));
    close(lock);
    return ok;
}

static bool pack_privately(const struct listing *listing, struct mapping *out, struct error *err)
{
    uint8_t *memory = mmap(NULL, listing->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return fail_errno(err, "cannot allocate %s for the weights", text_size((double)listing->size).text);
    for (size_t i = 0; i < listing->count; i++)
        pack_entry(listing, &listing->entries[i], memory + listing->entries[i].offset);
    *out = (struct mapping){memory, listing->size};
    return true;
}

static bool place(struct weights *weights, const struct listing *listing, const struct weights_source *source,
                  struct error *err)
{
    if (!map_cached(listing, source->cache_directory, &weights->packed, err)) {
        log_warning("%s; this rank keeps its own copy of the weights (see --cache-dir)", err->message);
        if (!pack_privately(listing, &weights->packed, err))
            return false;
    }
    const char *base = listing->device->share(listing->device, weights->packed.data, weights->packed.size, err);
    if (!base)
        return false;
    for (const struct entry *entry = listing->entries; entry < listing->entries + listing->count; entry++) {
        if (entry->matrix)
            *entry->matrix =
                (struct matrix){base + entry->offset, entry->source.dtype, entry->source.outputs, entry->source.inputs};
        else
            *entry->vector = (const float *)(base + entry->offset);
    }
    if (source->config->tied_embeddings)
        weights->unembedding = weights->embedding;
    weights->fingerprint = listing->fingerprint;
    return true;
}

bool weights_load(struct weights *weights, const struct weights_source *source, struct device *device,
                  struct error *err)
{
    size_t layers = (size_t)source->config->layers;
    struct safetensors *files = safetensors_open(source->directory, err);
    if (!files)
        return false;
    struct listing listing = {.files = files, .device = device};
    listing.entries = memory_new(layers * TENSORS_PER_LAYER + 3, sizeof *listing.entries, err);
    *weights = (struct weights){.layers = memory_new(layers, sizeof *weights->layers, err)};
    bool ok = listing.entries && weights->layers && list_tensors(&listing, source, weights, err) &&
              place(weights, &listing, source, err);
    free(listing.entries);
    safetensors_close(files);
    if (!ok)
        weights_free(weights);
    return ok;
}

void weights_free(struct weights *weights)
{
    file_unmap(&weights->packed);
    free(weights->layers);
    *weights = (struct weights){0};
}

size_t weights_estimate(const struct model_config *config, const struct slice *slice)
{
    size_t items = 0;
    for (enum projection p = 0; p < PROJECTION_COUNT; p++) {
        size_t copies = p != PROJECTION_UNEMBED ? (size_t)config->layers : config->tied_embeddings ? 1 : 2;
        items += copies * (size_t)slice->projections[p].outputs.count * (size_t)slice->projections[p].inputs.count;
    }
    return items * dtype_size(config->dtype);
}
