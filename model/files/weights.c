#include "model/files/weights.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/text.h"
#include "model/files/listing.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static void pack_entry(const struct listing *listing, const struct entry *entry, void *to)
{
    if (!entry->is_vector) {
        listing->device->pack(&entry->source, entry->stride, to);
        return;
    }
    float *item = to;
    for (size_t row = 0; row < (size_t)entry->source.outputs; row++)
        for (size_t column = 0; column < (size_t)entry->source.inputs; column++)
            *item++ = entry_read(entry, row, column) + entry->shift;
}

static bool pack_file(const struct listing *listing, const char *path, struct error *err)
{
    struct atomic_file draft;
    if (!atomic_file_open(&draft, path, 0600, err))
        return false;
    bool ok = true;
    for (const struct entry *entry = listing_begin(listing); ok && entry < listing_end(listing); entry++) {
        size_t padded = (entry + 1 < listing_end(listing) ? entry[1].offset : listing->size) - entry->offset;
        void *packed = memory_new(padded, 1, err);
        if (packed)
            pack_entry(listing, entry, packed);
        ok = packed && atomic_file_write(&draft, packed, padded, err);
        free(packed);
    }
    if (!ok)
        atomic_file_discard(&draft);
    return ok && atomic_file_commit(&draft, err);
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
    if (!file_path(path, err, "%s/%016" PRIx64 ".%s", cache_directory, key, listing->device->weight_layout) ||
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
    for (const struct entry *entry = listing_begin(listing); entry < listing_end(listing); entry++)
        pack_entry(listing, entry, memory + entry->offset);
    *out = (struct mapping){memory, listing->size};
    return true;
}

/* The entry's matrix, if the packed weights begin at `base`. */
static struct matrix packed_matrix(const struct entry *entry, const char *base)
{
    return (struct matrix){base + entry->offset, entry->source.dtype, entry->source.outputs, entry->source.inputs,
                           entry->size};
}

static bool share_packed(struct weights *weights, const struct listing *listing, struct error *err)
{
    if (!map_cached(listing, listing->source->cache_directory, &weights->packed, err)) {
        log_warning("%s; this rank keeps its own copy of the weights (see --cache-dir)", err->message);
        if (!pack_privately(listing, &weights->packed, err))
            return false;
    }
    weights->view = listing->device->map_weights(listing->device, weights->packed.data, weights->packed.size, err);
    return weights->view || fail_within(err, "the weights");
}

/* The device makes the matrices. The vectors are small, and are made here. */
static bool make_random(struct weights *weights, const struct listing *listing, struct error *err)
{
    struct device *device = listing->device;
    char *base = weights->random = device->allocate(device, listing->size, err);
    if (!base)
        return fail_within(err, "the weights");
    for (const struct entry *entry = listing_begin(listing); entry < listing_end(listing); entry++) {
        if (!entry->is_vector) {
            struct matrix packed = packed_matrix(entry, base);
            device->randomize(device, &packed, &entry->random);
            continue;
        }
        void *vector = memory_new(entry->size, 1, err);
        if (!vector)
            return false;
        pack_entry(listing, entry, vector);
        device->upload(device, base + entry->offset, vector, entry->size);
        free(vector);
    }
    return true;
}

static void point_at_tensors(struct weights *weights, const struct listing *listing)
{
    const struct model_config *config = listing->source->config;
    const char *base = weights->random ? weights->random : weights->view;
    for (const struct entry *entry = listing_begin(listing); entry < listing_end(listing); entry++) {
        if (entry->matrix)
            *entry->matrix = packed_matrix(entry, base);
        if (entry->vector)
            *entry->vector = (const float *)(base + entry->offset);
    }
    if (config->tied_embeddings)
        weights->layers[config->layers].matrices[PROJECTION_UNEMBED] = weights->embedding;
    weights->size = listing->size;
    weights->fingerprint = listing->fingerprint;
}

bool weights_load(struct weights *weights, const struct weights_source *source, struct device *device,
                  struct error *err)
{
    size_t layers = (size_t)source->config->layers;
    struct safetensors *files = source->random_weights ? NULL : safetensors_open(source->directory, err);
    if (!files && !source->random_weights)
        return false;
    struct listing listing = {files, source, device};
    *weights = (struct weights){.layers = memory_new(layers + 1, sizeof *weights->layers, err), .device = device};
    bool ok = weights->layers && listing_make(&listing, weights, err) &&
              (files ? share_packed(weights, &listing, err) : make_random(weights, &listing, err));
    if (ok)
        point_at_tensors(weights, &listing);
    listing_free(&listing);
    safetensors_close(files);
    if (!ok)
        weights_free(weights);
    return ok;
}

void weights_free(struct weights *weights)
{
    if (weights->view)
        weights->device->unmap_weights(weights->device, weights->view);
    if (weights->random)
        weights->device->release(weights->device, weights->random);
    file_unmap(&weights->packed);
    free(weights->layers);
    *weights = (struct weights){0};
}

size_t weights_estimate(const struct model_config *config, const struct shard *shard)
{
    size_t items = 0;
    for (enum projection p = 0; p < PROJECTION_COUNT; p++) {
        size_t copies = (size_t)config_count(config, projection_kinds[p].block, config->layers + 1);
        copies *= projection_kinds[p].per_expert ? (size_t)shard->experts.count : 1;
        copies += p == PROJECTION_UNEMBED && !config->tied_embeddings;
        items += copies * (size_t)shard->projections[p].outputs.count * (size_t)shard->projections[p].inputs.count;
    }
    return items * dtype_size(config->dtype);
}
