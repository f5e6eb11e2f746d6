#include "model/transformer/layout.h"

#include "model/pass/description.h"
#include "model/transformer/layer.h"
#include "model/transformer/unembed.h"

/* Initializes a layer's blocks for the current row chunk, and raises `needs` to what they take. Without `blocks` and
 * `memory`, it only measures. */
static void allocate_layer(struct pass *pass, int index, struct block *blocks, struct layer_memory memory)
{
    struct pass_needs *needs = &pass->needs;
    struct bump_allocator kept = {memory.kept};
    pass->carried = (struct bump_allocator){memory.carried};
    pass->carried_gradients = (struct bump_allocator){memory.carried_gradients};
    size_t scratch = layer_allocate(blocks, pass, index, &kept, memory.scratch);
    needs->scratch = MAX(needs->scratch, scratch);
    needs->carried_gradients = MAX(needs->carried_gradients, pass->carried_gradients.used);
    needs->layers[index].kept = MAX(needs->layers[index].kept, kept.used);
    needs->layers[index].carried = MAX(needs->layers[index].carried, pass->carried.used);
}

static size_t shared_selections_size(const struct pass *pass)
{
    struct bump_allocator allocator = {0};
    (void)pass_alloc_selections(pass, pass_shared_selection_count(pass, pass->model->config.layers), &allocator);
    return allocator.used;
}

void layout_measure(struct pass *pass, int first_chunk)
{
    const struct shard *shard = &pass->model->shard;
    struct pass_needs *needs = &pass->needs;
    struct list_writer lists = {0};
    description_write_batch(pass, &lists);
    for (int chunk = first_chunk; chunk < pass->chunk_count; chunk++) {
        size_t lists_before = lists.host.used;
        description_write_chunk(pass, chunk, &lists);
        if (chunk == first_chunk)
            (void)list_add(&lists, (size_t)first_chunk, lists.host.used - lists_before);
        needs->shared_selections = MAX(needs->shared_selections, shared_selections_size(pass));
        for (int layer = shard->layers.first; layer < range_end(shard->layers); layer++)
            allocate_layer(pass, layer, NULL, (struct layer_memory){0});
    }
    needs->lists = lists.host.used;
    struct bump_allocator outputs = {0};
    if (shard_is_last_stage(shard))
        unembed_allocate(pass, &outputs);
    needs->scratch = MAX(needs->scratch, outputs.used);
}

static void place_on_host(struct pass *pass, struct bump_allocator *host)
{
    const struct model_config *config = &pass->model->config;
    struct range layers = pass->model->shard.layers;
    struct unembedding *out = &pass->unembedding;
    pass->chunks = bump_alloc(host, (size_t)pass->chunk_count, sizeof *pass->chunks);
    pass->layers = bump_alloc(host, (size_t)config->layers, sizeof *pass->layers);
    for (int i = layers.first; i < range_end(layers); i++) {
        int count = layer_block_count(config, i);
        struct block *blocks = bump_alloc(host, (size_t)count, sizeof *blocks);
        if (pass->layers)
            pass->layers[i] = (struct layer){blocks, count};
    }
    out->blocks = bump_alloc(host, (size_t)layer_block_count(config, config->layers), sizeof *out->blocks);
    out->chunks = bump_alloc(host, (size_t)pass->batch->output_chunk_count, sizeof *out->chunks);
    out->host_cells = bump_alloc(host, (size_t)out->cell_count, sizeof *out->host_cells);
}

/* Allocates a tensor for one row chunk, or returns an empty one if it is not `needed`. */
static struct tensor allocate_chunk(const struct pass *pass, struct bump_allocator *allocator, enum dtype dtype,
                                    int width, bool needed)
{
    return needed ? bump_alloc_tensor(allocator, dtype, pass->chunk_rows, width) : (struct tensor){0};
}

/* Only one sublayer or one chunk of outputs is computed at a time, so they all share one range of scratch memory. This
 * returns the parts of a layer's memory that are the same for all layers. */
static struct layer_memory place_scratch(struct pass *pass, struct bump_allocator *scratch)
{
    const struct model *model = pass->model;
    enum dtype activations = model->device->activations;
    int hidden = model->config.hidden_size;
    bool backward = pass->batch->backward_through_layers;
    pass->normed = allocate_chunk(pass, scratch, activations, hidden, true);
    pass->branch = allocate_chunk(pass, scratch, activations, hidden, true);
    pass->dbranch = allocate_chunk(pass, scratch, activations, hidden,
                                   backward && activations != DTYPE_F32 && !model->config.streams);
    pass->spare_stream = allocate_chunk(pass, scratch, DTYPE_F32, config_stream_width(&model->config),
                                        backward && (model->shard.ranks > 1 || pass_is_chunked(pass)));
    pass->dintermediate = bump_alloc(scratch, pass->dintermediate_size, 1);
    pass->workspace = bump_alloc(scratch, pass->workspace_size, 1);
    struct layer_memory shared = {.scratch = bump_alloc(scratch, pass->needs.scratch, 1)};
    shared.carried_gradients = bump_alloc(scratch, pass->needs.carried_gradients, 1);
    return shared;
}

/* Places the layers' activations, and returns their size in bytes. Each row chunk has its own if any layer keeps them.
 * The layers that are recomputed share the memory of the first layer that is not. */
static size_t place_activations(struct pass *pass, struct bump_allocator *saved, struct layer_memory shared)
{
    struct range layers = pass->model->shard.layers;
    char *start = bump_alloc(saved, 0, 1);
    size_t size = 0;
    for (int i = layers.first; i < range_end(layers); i++) {
        size_t offset = i <= pass_first_kept_layer(pass) ? 0 : size;
        size = MAX(size, offset + pass->needs.layers[i].kept);
        shared.kept = start ? start + offset : NULL;
        if (pass->layers)
            pass->layers[i].memory = shared;
    }
    bool for_each_chunk = pass->recomputation.kept_layers > 0;
    pass->activations_stride = for_each_chunk ? size : 0;
    size *= for_each_chunk ? (size_t)pass->chunk_count : 1;
    (void)bump_alloc(saved, size, 1);
    return size;
}

/* Places the layers' inputs for a backward pass. If the input of the stage's layer i is not kept, it uses the memory of
 * layer i % input_interval: with an interval of 3, layers 4 and 7 use layer 1's. */
static void place_inputs(struct pass *pass, struct bump_allocator *saved)
{
    struct range layers = pass->model->shard.layers;
    int interval = pass->recomputation.input_interval;
    for (int i = 0, layer = layers.first; i < layers.count; i++, layer++) {
        bool reuses = i >= interval && i % interval > 0 && layer < pass_first_kept_layer(pass);
        char *input = bump_alloc(saved, reuses ? 0 : (size_t)pass->chunk_count, pass_input_stride(pass, layer));
        if (pass->layers)
            pass->layers[layer].input = reuses ? pass->layers[layers.first + i % interval].input : input;
    }
}

/* Places every tensor of the pass, or only measures if the memory is NULL. The lists come last: they are the only part
 * whose size depends on the batch's contents, and the addresses that a graph records must not depend on them. */
static struct layout_size place(struct pass *pass, struct layout_memory memory, struct list_writer *lists)
{
    const struct model *model = pass->model;
    const struct pass_needs *needs = &pass->needs;
    bool backward = pass->batch->backward_through_layers;
    struct bump_allocator scratch = {memory.scratch}, saved = {memory.saved}, host = {memory.host};
    place_on_host(pass, &host);
    size_t activations = place_activations(pass, &saved, place_scratch(pass, &scratch));
    for (int i = model->shard.layers.first; i < range_end(model->shard.layers); i++) {
        char *carried = bump_alloc(&saved, needs->layers[i].carried, 1);
        if (pass->layers)
            pass->layers[i].memory.carried = carried;
    }
    size_t before_inputs = saved.used;
    if (backward)
        place_inputs(pass, &saved);
    size_t inputs = saved.used - before_inputs;
    for (int block = 0; block < model->config.block_count; block++)
        pass->angles[block] = allocate_chunk(pass, &saved, DTYPE_F32, model->shard.blocks[block].rope.size, true);
    pass->all_shared_selections =
        bump_alloc(&saved, backward ? (size_t)pass->chunk_count : 1, needs->shared_selections);
    *lists = (struct list_writer){{bump_alloc(&host, needs->lists, 1)}, bump_alloc(&saved, needs->lists, 1)};
    return (struct layout_size){scratch.used, saved.used, activations, before_inputs - activations, inputs, host.used};
}

struct layout_size layout_size(struct pass *pass)
{
    return place(pass, (struct layout_memory){0}, &(struct list_writer){0});
}

void layout_place(struct pass *pass, struct layout_memory memory)
{
    const struct shard *shard = &pass->model->shard;
    struct device *device = pass->model->device;
    struct list_writer lists;
    (void)place(pass, memory, &lists);
    description_write_batch(pass, &lists);
    for (int chunk = 0; chunk < pass->chunk_count; chunk++) {
        description_write_chunk(pass, chunk, &lists);
        pass->chunks[chunk] = pass->chunk;
    }
    device->upload(device, lists.device, lists.host.base, lists.host.used);
    if (shard_is_last_stage(shard))
        unembed_allocate(pass, &(struct bump_allocator){pass->layers[shard->layers.first].memory.scratch});
    layout_select(pass, 0, shard->layers);
}

/* Returns where a layer finds its input for the current row chunk. */
static struct tensor input_of(const struct pass *pass, int layer)
{
    struct tensor input = pass_chunk_of(pass, pass->stream);
    if (pass_splits_input(pass, layer))
        input.data = pass->spare_stream.data;
    else if (pass->batch->backward_through_layers)
        input.data = pass->layers[layer].input + (size_t)pass->chunk.index * pass_input_stride(pass, layer);
    return input;
}

void layout_select(struct pass *pass, int chunk, struct range layers)
{
    pass->chunk = pass->chunks[chunk];
    int rows = pass->normed.rows = pass->branch.rows = pass->chunk.description.rows;
    for (int block = 0; block < pass->model->config.block_count; block++)
        pass->angles[block].rows = rows;
    struct bump_allocator selections = {pass->all_shared_selections, pass->batch->backward_through_layers
                                                                         ? (size_t)chunk * pass->needs.shared_selections
                                                                         : 0};
    pass->shared_selections = pass_alloc_selections(pass, 0, &selections);
    for (int i = layers.first; i < range_end(layers); i++) {
        struct layer *layer = &pass->layers[i];
        struct layer_memory memory = layer->memory;
        memory.kept += (size_t)chunk * pass->activations_stride;
        allocate_layer(pass, i, layer->blocks, memory);
        layer->blocks->stream = input_of(pass, i);
    }
}
