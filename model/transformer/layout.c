#include "model/transformer/layout.h"

#include "base/log.h"
#include "base/text.h"
#include "model/pass/description.h"
#include "model/transformer/layer.h"
#include "model/transformer/unembed.h"

#include <math.h>
#include <stdlib.h>

#define MAX_KEPT_HOST_BUFFER (32 * MIB)

/* The memory that a pass takes, in bytes. */
struct layout_size {
    size_t device, host;
    size_t kept; /* how much of `device` holds the layers' activations */
};

/* Allocates a tensor of activations that is as wide as a block's input, or returns an empty one if it is not `needed`.
 */
static struct tensor allocate_hidden(const struct pass *pass, struct bump_allocator *allocator, bool needed)
{
    const struct model *model = pass->model;
    struct tensor tensor = bump_alloc_tensor(allocator, model->device->activations, needed ? pass->description.rows : 0,
                                             model->config.hidden_size);
    return needed ? tensor : (struct tensor){0};
}

/* Only one sublayer or one chunk of outputs is computed at a time, so they all share one range of scratch memory. */
static char *allocate_scratch(struct pass *pass, struct bump_allocator *allocator)
{
    const struct model_config *config = &pass->model->config;
    char *scratch = bump_alloc(allocator, 0, 1);
    struct bump_allocator outputs = {scratch};
    unembed_allocate(pass, &outputs);
    size_t size = outputs.used;
    uint32_t measured[MAX_LAYERS]; /* the different sets of blocks so far */
    for (int i = 0, count = 0; i < config->layers; i++) {
        int same = 0;
        for (measured[count] = config_blocks_of(config, i); measured[same] != measured[count];)
            same++;
        if (same < count)
            continue;
        count++;
        size_t needed = layer_allocate(NULL, pass, i, &(struct bump_allocator){0}, NULL);
        size = MAX(size, needed);
    }
    return bump_alloc(allocator, size, 1);
}

/* Allocates the layers' inputs for a backward pass. If layer i's input is not kept, it uses the buffer of layer
 * i % input_interval: with an interval of 3, layers 4 and 7 use layer 1's. */
static void allocate_inputs(struct pass *pass, struct bump_allocator *allocator)
{
    const struct recomputation *recomputation = &pass->recomputation;
    int count = pass->model->config.layers;
    for (int i = 0; i < count; i++) {
        bool reuses = i >= recomputation->input_interval && i % recomputation->input_interval > 0 &&
                      i < count - recomputation->kept_layers;
        struct tensor input = reuses ? (struct tensor){0} : pass_alloc_stream(pass, allocator);
        if (pass->layers)
            pass->layers[i].blocks->stream =
                reuses ? pass->layers[i % recomputation->input_interval].blocks->stream : input;
    }
}

/* Allocates the layers' activations, and returns their size in bytes. The layers that are recomputed share the memory
 * of the first layer that is kept. */
static size_t allocate_layers(struct pass *pass, struct bump_allocator *allocator, char *scratch)
{
    int count = pass->model->config.layers;
    size_t shared = allocator->used;
    for (int i = 0; i < count; i++) {
        struct bump_allocator kept = {allocator->base,
                                      i <= count - pass->recomputation.kept_layers ? shared : allocator->used};
        layer_allocate(pass->layers ? pass->layers[i].blocks : NULL, pass, i, &kept, scratch);
        allocator->used = MAX(allocator->used, kept.used);
    }
    return allocator->used - shared;
}

static void allocate_on_host(struct pass *pass, struct bump_allocator *host)
{
    const struct model_config *config = &pass->model->config;
    struct unembedding *out = &pass->unembedding;
    pass->layers = bump_alloc(host, (size_t)config->layers, sizeof *pass->layers);
    for (int i = 0; i < config->layers; i++) {
        int count = layer_block_count(config, i);
        struct block *blocks = bump_alloc(host, (size_t)count, sizeof *blocks);
        if (pass->layers)
            pass->layers[i] = (struct layer){blocks, count};
    }
    out->blocks = bump_alloc(host, (size_t)layer_block_count(config, config->layers), sizeof *out->blocks);
    out->chunks = bump_alloc(host, (size_t)pass->batch->chunk_count, sizeof *out->chunks);
    out->host_cells = bump_alloc(host, (size_t)out->cell_count, sizeof *out->host_cells);
}

/* Places every tensor of the pass and uploads the description, or only measures if the memory is NULL. The description
 * comes last: it is the only part whose size depends on the batch's contents, and the addresses that a graph records
 * must not depend on them. */
static struct layout_size lay_out(struct pass *pass, char *device_memory, char *host_memory)
{
    const struct model *model = pass->model;
    enum dtype activations = model->device->activations;
    bool backward = pass->batch->backward_through_layers;
    struct bump_allocator device = {device_memory}, host = {host_memory};
    allocate_on_host(pass, &host);
    size_t lists_size = description_write(pass, &(struct list_writer){0});

    for (int block = 0; block < model->config.block_count; block++)
        pass->angles[block] =
            bump_alloc_tensor(&device, DTYPE_F32, pass->description.rows, model->shard.blocks[block].rope.size);
    pass->normed = allocate_hidden(pass, &device, true);
    pass->branch = allocate_hidden(pass, &device, true);
    pass->final_residual = pass_alloc_stream(pass, &device);
    pass->dresidual = backward ? pass_alloc_stream(pass, &device) : (struct tensor){0};
    pass->dbranch =
        activations == DTYPE_F32 ? pass->dresidual : allocate_hidden(pass, &device, backward && !model->config.streams);
    pass->shared_selections =
        pass_alloc_selections(pass, pass_shared_selection_count(pass, model->config.layers), &device);
    size_t kept = allocate_layers(pass, &device, allocate_scratch(pass, &device));
    if (backward)
        allocate_inputs(pass, &device);
    pass->dintermediate = bump_alloc(&device, pass->dintermediate_size, 1);
    pass->workspace = bump_alloc(&device, pass->workspace_size, 1);

    struct list_writer lists = {{bump_alloc(&host, lists_size, 1)}, bump_alloc(&device, lists_size, 1)};
    if (device_memory)
        model->device->upload(model->device, lists.device, lists.host.base, description_write(pass, &lists));
    return (struct layout_size){device.used, host.used, kept};
}

static struct layout_size measure(struct pass *pass)
{
    return lay_out(pass, NULL, NULL);
}

/* Recomputation has levels, each of which takes less memory than the one before. Level 0 keeps everything. The next
 * levels keep one layer fewer each, down to one layer, and the rest lengthen the interval between kept inputs. That
 * stops at the square root of the number of inputs, where they take the least memory. */
static int max_recomputation_level(const struct model_config *config)
{
    return config->layers - 1 + MAX((int)sqrt(config->layers - 1), 1) - 1;
}

static struct recomputation recomputation_at_level(const struct model_config *config, int level)
{
    return (struct recomputation){MAX(config->layers - level, 1), MAX(level - config->layers + 2, 1)};
}

/* Returns the lowest level at which the pass fits in `available` bytes and within the model's limit on activations, or
 * the highest level if there is none. It overwrites the pass's `recomputation`. */
static int min_recomputation_level(struct pass *pass, size_t available)
{
    const struct model *model = pass->model;
    int low = 0;
    for (int high = max_recomputation_level(&model->config); low < high;) {
        int middle = (low + high) / 2;
        pass->recomputation = recomputation_at_level(&model->config, middle);
        struct layout_size size = measure(pass);
        if (size.device <= available &&
            (size.kept <= model->limits.activations || pass->recomputation.kept_layers == 1))
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* The buffer is outside the memory pool, so one that a pass with very many targets has left is not kept. */
static bool reserve_on_host(struct model *model, size_t size, struct error *err)
{
    if (model->host_pass_buffer_size < size || model->host_pass_buffer_size > MAX(2 * size, MAX_KEPT_HOST_BUFFER)) {
        free(model->host_pass_buffer);
        model->host_pass_buffer = memory_new(size, 1, err);
        model->host_pass_buffer_size = model->host_pass_buffer ? size : 0;
    }
    return collective_agree(model->replica, model->host_pass_buffer != NULL, err);
}

/* Reserves the pass buffer for a pass that does not run the layers backward, and so has only one layout. */
static bool reserve_without_recomputation(struct pass *pass, struct error *err)
{
    struct memory_pool *pool = &pass->model->pool;
    size_t size = memory_pool_agree_size(pool, measure(pass).device);
    if (!memory_pool_reserve_pass_buffer(pool, size, err))
        return false;
    if (pass->batch->paged)
        pool->decode_headroom = MAX(pool->decode_headroom, size);
    else
        pool->training_headroom = size;
    return true;
}

/* Reserves the pass buffer with as little recomputation as the pool allows, and retries with more if the device proves
 * to have less memory free. All ranks use the highest level that any of them needs. */
static bool reserve_with_recomputation(struct pass *pass, struct error *err)
{
    struct memory_pool *pool = &pass->model->pool;
    int max_level = max_recomputation_level(&pass->model->config);
    for (size_t available = memory_pool_pass_buffer_limit(pool);;) {
        int level = collective_maximum(pool->replica, min_recomputation_level(pass, available));
        pass->recomputation = recomputation_at_level(&pass->model->config, max_level);
        size_t min_size = memory_pool_agree_size(pool, measure(pass).device);
        pass->recomputation = recomputation_at_level(&pass->model->config, level);
        size_t size = memory_pool_agree_size(pool, measure(pass).device);
        if (memory_pool_reserve_pass_buffer(pool, size, err)) {
            log_debug("a pass over %d tokens takes %s, keeping the activations of %d layer(s) and one input in %d",
                      pass->batch->rows, text_size((double)size).text, pass->recomputation.kept_layers,
                      pass->recomputation.input_interval);
            pool->training_headroom = min_size;
            return true;
        }
        if (level == max_level)
            return false;
        available = MIN(available, size) / 4 * 3;
    }
}

bool layout_allocate(struct pass *pass, struct error *err)
{
    struct model *model = pass->model;
    if (!reserve_on_host(model, measure(pass).host, err) ||
        !(pass->batch->backward_through_layers ? reserve_with_recomputation : reserve_without_recomputation)(pass, err))
        return false;
    lay_out(pass, model->pool.pass_buffer, model->host_pass_buffer);
    return true;
}

size_t layout_min_pass_buffer_size(struct model *model, int rows, int lora_rank)
{
    struct batch batch = {
        .rows = rows,
        .segment_count = 1,
        .segments = &(struct segment){0, rows, 0, -1},
        .output_count = rows,
        .loss_gradients = &(struct loss_gradient){0},
        .backward_through_layers = true,
    };
    struct pass pass = {
        .model = model,
        .batch = &batch,
        .description = {rows, 1, .max_segment_rows = rows, .max_context = rows},
        .spans = {.count = 1, .rank = ROUND_UP(lora_rank, ROW_ALIGNMENT)},
        .recomputation = recomputation_at_level(&model->config, max_recomputation_level(&model->config)),
        .unembedding = {.output_count = rows, .cell_count = rows},
    };
    return measure(&pass).device;
}
