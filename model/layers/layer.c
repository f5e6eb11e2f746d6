/* Under tensor parallelism, each rank of a replica holds the whole residual stream. A rank computes its own heads, MLP
 * columns and experts, and the ranks sum their results once in each sublayer. Each backward function mirrors the
 * forward function above it. */
#include "model/layers/layer.h"

#include "base/progress.h"
static const struct {
    const struct block_kind *kind;
    int sublayer;
} blocks[BLOCK_OUTPUT] = {
    [BLOCK_ATTENTION] = {&attention_block, 0},
    [BLOCK_DELTA] = {&delta_block, 0},
    [BLOCK_MLP] = {&mlp_block, 1},
    [BLOCK_SHARED_EXPERT] = {&shared_expert_block, 1},
    [BLOCK_EXPERTS] = {&experts_block, 1},
};

/* Returns pass_linear's operation for this layer, with the routing added if the projections are the experts'. */
static struct linear linear_of(const struct layer *layer, enum projection first)
{
    struct linear op = pass_linear(layer->pass, layer->index, first, layer->rows);
    if (!projection_kinds[first].per_expert)
        return op;
    op.routing = &layer->experts.routing;
    op.combines = projection_kinds[first].row_parallel;
    op.intermediate.rows = (op.combines ? &op.x : &op.y)->rows = routing_max_permuted_rows(op.routing);
    return op;
}

size_t layer_allocate(struct layer *layer, struct pass *pass, int index, struct bump_allocator *kept, char *scratch)
{
    const struct model *model = pass->model;
    const struct layer_weights *weights = model->weights.layers ? &model->weights.layers[index] : NULL;
    bool backward = pass->batch->backward_through_layers;
    *layer = (struct layer){pass, model->device, &model->config, weights, index, pass->description.rows};
    layer->middle = bump_alloc_tensor(kept, DTYPE_F32, backward ? layer->rows : 0, model->config.hidden_size);
    size_t scratch_size = 0;
    for (enum block block = 0; block < BLOCK_OUTPUT; block++) {
        struct bump_allocator block_scratch = {scratch};
        if (config_has(layer->config, index, block))
            blocks[block].kind->allocate(layer, kept, &block_scratch);
        scratch_size = MAX(scratch_size, block_scratch.used);
    }
    for (enum projection first = 0; first < PROJECTION_COUNT; first += projection_fused_count(first))
        if (config_has(layer->config, index, projection_kinds[first].block))
            layer->intermediate[first] = pass_alloc_intermediate(pass, linear_of(layer, first), backward, kept);
    return scratch_size;
}

struct linear layer_linear(const struct layer *layer, enum projection first, struct tensor x, struct tensor y)
{
    struct linear op = linear_of(layer, first);
    op.x = x;
    op.y = y;
    op.intermediate = layer->intermediate[first];
    return op;
}

struct linear_gradients layer_gradients(const struct layer *layer, const struct linear *op, struct tensor dy,
                                        bool accumulates, struct tensor dx)
{
    struct linear_gradients d = {.y = dy, .intermediate = op->intermediate, .x = dx, .accumulates = accumulates};
    d.intermediate.data = layer->pass->dintermediate;
    return d;
}

void layer_project(const struct layer *layer, enum projection first, struct tensor x, struct tensor y)
{
    struct linear op = layer_linear(layer, first, x, y);
    layer->device->linear.forward(layer->device, &op);
}

void layer_project_backward(const struct layer *layer, enum projection first, struct tensor x, struct tensor dy,
                            bool accumulates, struct tensor dx)
{
    struct linear op = layer_linear(layer, first, x, dy);
    struct linear_gradients d = layer_gradients(layer, &op, dy, accumulates, dx);
    layer->device->linear.backward(layer->device, &op, &d);
    layer->device->linear.lora_gradients(layer->device, &op, &d);
}

/* Returns the operation that normalizes a sublayer's input into the pass's `normed`. */
static struct norm norm_of(const struct layer *layer, int sublayer)
{
    return (struct norm){sublayer ? layer->middle : layer->input, .y = layer->pass->normed,
                         .weight = layer->weights->norms[sublayer], .epsilon = layer->config->norm_epsilon};
}

/* Sets a sublayer's input to `residual` plus the pass's `branch`, and normalizes it in the same operation. */
static void add_and_normalize(const struct layer *layer, int sublayer, struct tensor residual)
{
    struct norm norm = norm_of(layer, sublayer);
    norm.sum = norm.x;
    norm.x = residual;
    norm.branch = layer->pass->branch;
    layer->device->rows.norm(layer->device, &norm);
}

void layer_set_input(const struct layer *layer, struct tensor residual)
{
    add_and_normalize(layer, 0, residual);
}

void layer_normalize_input(const struct layer *layer)
{
    struct norm norm = norm_of(layer, 0);
    layer->device->rows.norm(layer->device, &norm);
}

static void sublayer_forward(const struct layer *layer, int sublayer)
{
    for (enum block block = 0; block < BLOCK_OUTPUT; block++)
        if (blocks[block].sublayer == sublayer && config_has(layer->config, layer->index, block))
            blocks[block].kind->forward(layer);
    if (sublayer == 0 || !layer->pass->recomputing)
        pass_sum_over_replica(layer->pass, layer->pass->branch);
}

/* The normalized stream is recomputed here, which is cheaper than keeping it. */
static void sublayer_backward(const struct layer *layer, int sublayer)
{
    const struct pass *pass = layer->pass;
    bool is_first = layer->index == 0 && sublayer == 0; /* nothing earlier is trained, so no input gradient is needed */
    struct norm norm = norm_of(layer, sublayer);
    layer->device->rows.norm(layer->device, &norm);
    for (enum block block = 0; block < BLOCK_OUTPUT; block++)
        if (blocks[block].sublayer == sublayer && config_has(layer->config, layer->index, block))
            blocks[block].kind->backward(layer, is_first ? (struct tensor){0} : pass->branch);
    if (is_first)
        return;
    pass_sum_over_replica(pass, pass->branch);
    layer->device->rows.norm_backward(layer->device, &norm, pass->branch, pass->dresidual, pass->dbranch);
}

void layer_forward(const struct layer *layer)
{
    sublayer_forward(layer, 0);
    add_and_normalize(layer, 1, layer->input);
    sublayer_forward(layer, 1);
    progress_advance(); /* a GPU's queue is short, so the host gets this far only if the GPU gets on too */
}

void layer_backward(const struct layer *layer)
{
    sublayer_backward(layer, 1);
    sublayer_backward(layer, 0);
    progress_advance();
}
