#include "model/files/weights.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/text.h"
#include "model/files/load_plan.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static void pack_tensor(const struct load_plan *plan, const struct planned_tensor *tensor, void *to)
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

static bool pack_file(const struct load_plan *plan, const char *path, struct error *err)
{
    struct atomic_file file;
    if (!atomic_file_open(&file, path, 0600, err))
        return false;
    bool ok = true;
    for (const struct planned_tensor *tensor = load_plan_begin(plan); ok && tensor < load_plan_end(plan); tensor++) {
        size_t padded = (tensor + 1 < load_plan_end(plan) ? tensor[1].offset : plan->size) - tensor->offset;
        void *packed = memory_new(padded, 1, err);
        if (packed)
            pack_tensor(plan, tensor, packed);
        ok = packed && atomic_file_write(&file, packed, padded, err);
        free(packed);
    }
    if (!ok)
        atomic_file_discard(&file);
    return ok && atomic_file_commit(&file, err);
}

static bool map_checking_size(const char *path, size_t size, struct mapping *out, struct error *err)
{
    if (!file_map(path, out, err))
        return false;
    if (out->size == size)
        return true;
    file_unmap(out);
    return fail(err, ERROR_SERVER, "%s has the wrong size", path);
}

/* Maps the shard's packed file, and writes it first if it is missing. A lock lets only one rank write it. */
static bool map_cached(const struct load_plan *plan, const char *cache_directory, struct mapping *out,
                       struct error *err)
{
    uint64_t key = random_at(random_at(plan->key, plan->fingerprint), safetensors_version(plan->files));
    char path[PATH_MAX], lock_path[PATH_MAX];
    if (!file_path(path, err, "%s/%016" PRIx64 ".%s", cache_directory, key, plan->device->weight_layout) ||
        !file_path(lock_path, err, "%s.lock", path))
        return false;
    if (map_checking_size(path, plan->size, out, err))
        return true;
    int lock = file_make_directory(cache_directory, 0700, err) ? file_lock(lock_path, INFINITY, err) : -1;
    if (lock < 0)
        return false;
    bool ok = map_checking_size(path, plan->size, out, err) ||
              (pack_file(plan, path, err) && map_checking_size(path, plan->size, out, err));
    close(lock);
    return ok;
}

static bool pack_privately(const struct load_plan *plan, struct mapping *out, struct error *err)
{
    uint8_t *memory = mmap(NULL, plan->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return fail_errno(err, "cannot allocate %s for the weights", text_size((double)plan->size).text);
    for (const struct planned_tensor *tensor = load_plan_begin(plan); tensor < load_plan_end(plan); tensor++)
        pack_tensor(plan, tensor, memory + tensor->offset);
    *out = (struct mapping){memory, plan->size};
    return true;
}

/* Returns a tensor's matrix within packed weights that begin at `base`. */
static struct matrix packed_matrix(const struct planned_tensor *tensor, const char *base)
{
    return (struct matrix){base + tensor->offset, tensor->source.dtype, tensor->source.outputs, tensor->source.inputs,
                           tensor->size};
}

static bool load_packed(struct weights *weights, const struct load_plan *plan, struct error *err)
{
    if (!map_cached(plan, plan->source->cache_directory, &weights->packed, err)) {
        log_warning("%s; this rank keeps its own copy of the weights (see --cache-dir)", err->message);
        if (!pack_privately(plan, &weights->packed, err))
            return false;
    }
    weights->view = plan->device->map_weights(plan->device, weights->packed.data, weights->packed.size, err);
    return weights->view || fail_within(err, "the weights");
}

/* Generates random weights: the matrices on the device, and the vectors, which are small, on the host. */
static bool make_random(struct weights *weights, const struct load_plan *plan, struct error *err)
{
    struct device *device = plan->device;
    char *base = weights->random = device->allocate(device, plan->size, err);
    if (!base)
        return fail_within(err, "the weights");
    for (const struct planned_tensor *tensor = load_plan_begin(plan); tensor < load_plan_end(plan); tensor++) {
        if (!tensor->is_vector) {
            struct matrix packed = packed_matrix(tensor, base);
            device->randomize(device, &packed, &tensor->random);
            continue;
        }
        void *vector = memory_new(tensor->size, 1, err);
        if (!vector)
            return false;
        pack_tensor(plan, tensor, vector);
        device->upload(device, base + tensor->offset, vector, tensor->size);
        free(vector);
    }
    return true;
}

static void point_at_tensors(struct weights *weights, const struct load_plan *plan)
{
    const struct model_config *config = plan->source->config;
    const char *base = weights->random ? weights->random : weights->view;
    for (const struct planned_tensor *tensor = load_plan_begin(plan); tensor < load_plan_end(plan); tensor++) {
        if (tensor->matrix)
            *tensor->matrix = packed_matrix(tensor, base);
        if (tensor->vector)
            *tensor->vector = (const float *)(base + tensor->offset);
    }
    if (config->tied_embeddings)
        weights->layers[config->layers].matrices[PROJECTION_UNEMBED] = weights->embedding;
    weights->size = plan->size;
    weights->fingerprint = plan->fingerprint;
}

bool weights_load(struct weights *weights, const struct weights_source *source, struct device *device,
                  struct error *err)
{
    size_t layers = (size_t)source->config->layers;
    struct safetensors *files = source->random_weights ? NULL : safetensors_open(source->directory, err);
    if (!files && !source->random_weights)
        return false;
    struct load_plan plan = {files, source, device};
    *weights = (struct weights){.layers = memory_new(layers + 1, sizeof *weights->layers, err), .device = device};
    bool ok = weights->layers && load_plan_make(&plan, weights, err) &&
              (files ? load_packed(weights, &plan, err) : make_random(weights, &plan, err));
    if (ok)
        point_at_tensors(weights, &plan);
    load_plan_free(&plan);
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
    size_t elements = 0;
    for (enum projection p = 0; p < PROJECTION_COUNT; p++) {
        size_t copies = (size_t)config_count(config, projection_kinds[p].block, config->layers + 1);
        copies *= projection_kinds[p].per_expert ? (size_t)shard->experts.count : 1;
        copies += p == PROJECTION_UNEMBED && !config->tied_embeddings;
        elements += copies * (size_t)shard->projections[p].outputs.count * (size_t)shard->projections[p].inputs.count;
    }
    return elements * dtype_size(config->dtype);
}
