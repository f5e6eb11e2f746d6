#include "model/transformer/layout.h"

#include "base/log.h"
#include "base/text.h"
#include "model/layers/layer.h"
#include "model/pass/description.h"
#include "model/pass/unembed.h"

#include <math.h>
#include <stdlib.h>

/* In bytes. */
struct layout_size {
    size_t device, host;
    size_t kept; /* the part of the device's that holds layers' activations */
};

static struct tensor carve_stream(const struct pass *pass, struct bump_allocator *device, enum dtype dtype, bool needed)
{
    struct tensor tensor =
        bump_alloc_tensor(device, dtype, needed ? pass->description.rows : 0, pass->model->config.hidden_size);
    return needed ? tensor : (struct tensor){0};
}

/* Only one block or one chunk of outputs is at work at a time, so all their scratch starts at the same place. */
static char *carve_scratch(struct pass *pass, struct bump_allocator *device)
{
    const struct model_config *config = &pass->model->config;
    char *scratch = carve(device, 0, 1);
    struct bump_allocator outputs = {scratch};
    struct layer unused;
    unembed_carve(pass, &outputs);
    size_t size = outputs.used;
    for (int i = 0; i < config->layers; i++)
        if (config_first_like(config, i) == i)
            size = MAX(size, layer_carve(&unused, pass, i, &(struct bump_allocator){0}, NULL));
    return carve(device, size, 1);
}

/* Without a backward pass there is one residual stream, which every layer updates in place. */
static void carve_inputs(struct pass *pass, struct bump_allocator *device)
{
    const struct recomputation *plan = &pass->recomputation;
    int count = pass->model->config.layers;
    pass->output = carve_stream(pass, device, DTYPE_F32, true);
    for (int i = 0; i < count; i++) {
        bool reuses = i >= plan->interval && i % plan->interval > 0 && i < count - plan->kept;
        struct tensor input = carve_stream(pass, device, DTYPE_F32, pass->batch->deep_backward && !reuses);
        if (!pass->layers)
            continue;
        if (pass->batch->deep_backward)
            pass->layers[i].input = reuses ? pass->layers[i % plan->interval].input : input;
        else
            pass->layers[i].input = pass->layers[i].middle = pass->output;
    }
}

/* Returns the bytes of their activations. */
static size_t carve_layers(struct pass *pass, struct bump_allocator *device, char *scratch)
{
    int count = pass->model->config.layers;
    size_t shared = device->used;
    struct layer unused;
    for (int i = 0; i < count; i++) {
        struct bump_allocator kept = {device->base, i <= count - pass->recomputation.kept ? shared : device->used};
        layer_carve(pass->layers ? &pass->layers[i] : &unused, pass, i, &kept, scratch);
        device->used = MAX(device->used, kept.used);
    }
    return device->used - shared;
}

/* With NULL for the memory, it only adds up. The description comes last, since its size alone follows the contents of a
 * batch, and no address that a graph holds may. */
static struct layout_size lay_out(struct pass *pass, char *device_memory, char *host_memory)
{
    const struct model *model = pass->model;
    enum dtype activations = model->device->activations;
    bool deep = pass->batch->deep_backward;
    struct bump_allocator device = {device_memory}, host = {host_memory};
    pass->layers = carve(&host, (size_t)model->config.layers, sizeof *pass->layers);
    pass->unembedding.chunks = carve(&host, (size_t)pass->batch->chunk_count, sizeof *pass->unembedding.chunks);
    pass->unembedding.fetched = carve(&host, (size_t)pass->unembedding.cell_count, sizeof *pass->unembedding.fetched);
    size_t lists_size = description_write(pass, &(struct list_writer){0});

    pass->angles = bump_alloc_tensor(&device, DTYPE_F32, pass->description.rows, model->config.rope_size);
    pass->normed = carve_stream(pass, &device, activations, true);
    pass->branch = carve_stream(pass, &device, activations, true);
    pass->dstream = carve_stream(pass, &device, DTYPE_F32, deep);
    pass->dbranch = activations == DTYPE_F32 ? pass->dstream : carve_stream(pass, &device, activations, deep);
    size_t kept = carve_layers(pass, &device, carve_scratch(pass, &device));
    carve_inputs(pass, &device);
    pass->dintermediate = carve(&device, pass->dintermediate_size, 1);
    pass->workspace = carve(&device, pass->workspace_size, 1);

    struct list_writer lists = {{carve(&host, lists_size, 1)}, carve(&device, lists_size, 1)};
    if (device_memory)
        model->device->upload(model->device, lists.device, lists.host.base, description_write(pass, &lists));
    return (struct layout_size){device.used, host.used, kept};
}

static struct layout_size layout_measure(struct pass *pass)
{
    return lay_out(pass, NULL, NULL);
}

/* Inputs take the least memory when the root of their number are kept. */
static int layout_most_recomputation(const struct model_config *config)
{
    return config->layers - 1 + MAX((int)sqrt(config->layers - 1), 1) - 1;
}

static struct recomputation layout_recomputation(const struct model_config *config, int level)
{
    return (struct recomputation){MAX(config->layers - level, 1), MAX(level - config->layers + 2, 1)};
}

static int layout_least_recomputation(struct pass *pass, size_t room)
{
    const struct model *model = pass->model;
    int low = 0;
    for (int high = layout_most_recomputation(&model->config); low < high;) {
        int middle = (low + high) / 2;
        pass->recomputation = layout_recomputation(&model->config, middle);
        struct layout_size size = layout_measure(pass);
        if (size.device <= room && (size.kept <= model->limits.activations || pass->recomputation.kept == 1))
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static bool reserve_on_host(struct model *model, size_t size, struct error *err)
{
    if (model->host_workspace_size < size) {
        free(model->host_workspace);
        model->host_workspace = memory_new(size, 1, err);
        model->host_workspace_size = model->host_workspace ? size : 0;
    }
    return collective_agree(model->replica, model->host_workspace != NULL, err);
}

/* A pass with nothing to choose between. */
static bool reserve_fixed(struct pass *pass, struct error *err)
{
    struct memory_pool *pool = &pass->model->pool;
    size_t size = memory_pool_agree_size(pool, layout_measure(pass).device);
    if (!memory_pool_reserve_workspace(pool, size, err))
        return false;
    if (pass->batch->paged)
        pool->step_reserve = MAX(pool->step_reserve, size);
    else
        pool->training_reserve = size;
    return true;
}

/* Recomputes as little as the room allows, and more if the device then proves to have less. */
static bool reserve_for_training(struct pass *pass, struct error *err)
{
    struct memory_pool *pool = &pass->model->pool;
    int most = layout_most_recomputation(&pass->model->config);
    for (size_t room = memory_pool_workspace_room(pool);;) {
        int level = -collective_minimum(pool->replica, -layout_least_recomputation(pass, room));
        pass->recomputation = layout_recomputation(&pass->model->config, most);
        size_t least = memory_pool_agree_size(pool, layout_measure(pass).device);
        pass->recomputation = layout_recomputation(&pass->model->config, level);
        size_t size = memory_pool_agree_size(pool, layout_measure(pass).device);
        if (memory_pool_reserve_workspace(pool, size, err)) {
            log_debug("a pass over %d tokens takes %s, keeping the activations of %d layer(s) and one input in %d",
                      pass->batch->rows, text_size((double)size).text, pass->recomputation.kept,
                      pass->recomputation.interval);
            pool->training_reserve = least;
            return true;
        }
        if (level == most)
            return false;
        room = MIN(room, size) / 4 * 3;
    }
}

bool layout_allocate(struct pass *pass, struct error *err)
{
    struct model *model = pass->model;
    if (!reserve_on_host(model, layout_measure(pass).host, err) ||
        !(pass->batch->deep_backward ? reserve_for_training : reserve_fixed)(pass, err))
        return false;
    lay_out(pass, model->pool.workspace, model->host_workspace);
    return true;
}

size_t layout_least_workspace(struct model *model, int rows, int lora_rank)
{
    struct batch batch = {
        .rows = rows,
        .segment_count = 1,
        .segments = &(struct segment){0, rows, 0, -1},
        .output_count = rows,
        .loss_gradients = &(struct loss_gradient){0},
        .deep_backward = true,
    };
    struct pass pass = {
        .model = model,
        .batch = &batch,
        .description = {rows, 1, .max_segment_rows = rows, .max_context = rows},
        .spans = {.count = 1, .rank = ROUND_UP(lora_rank, ROW_ALIGNMENT)},
        .recomputation = layout_recomputation(&model->config, layout_most_recomputation(&model->config)),
        .unembedding = {.output_count = rows, .cell_count = rows},
    };
    return layout_measure(&pass).device;
}
