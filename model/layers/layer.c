/* Each rank of a replica holds the whole residual stream. It computes its own heads, columns and experts, and the ranks
 * add up what each half of a layer contributes. Each backward function is the mirror of the forward one above it. */
#include "model/layers/layer.h"

static const struct {
    const struct block_kind *kind;
    int half;
} blocks[BLOCK_OUTPUT] = {
    [BLOCK_ATTENTION] = {&attention_block, 0},
    [BLOCK_DELTA] = {&delta_block, 0},
    [BLOCK_MLP] = {&mlp_block, 1},
    [BLOCK_SHARED_EXPERT] = {&shared_expert_block, 1},
    [BLOCK_EXPERTS] = {&experts_block, 1},
};

/* Its tensors have their shapes, and no data. */
static struct linear linear_of(const struct layer *layer, enum projection group)
{
    struct linear op = pass_linear(layer->pass, layer->index, group, layer->rows);
    if (!projection_kinds[group].per_expert)
        return op;
    op.routing = &layer->experts.routing;
    op.combines = projection_kinds[group].closes;
    op.intermediate.rows = (op.combines ? &op.x : &op.y)->rows = routing_permuted_rows(op.routing);
    return op;
}

size_t layer_carve(struct layer *layer, struct pass *pass, int index, struct bump_allocator *kept, char *scratch)
{
    const struct model *model = pass->model;
    const struct layer_weights *weights = model->weights.layers ? &model->weights.layers[index] : NULL;
    bool backward = pass->batch->deep_backward;
    *layer = (struct layer){pass, model->device, &model->config, weights, index, pass->description.rows};
    layer->middle = bump_alloc_tensor(kept, DTYPE_F32, backward ? layer->rows : 0, model->config.hidden_size);
    size_t scratch_size = 0;
    for (enum block block = 0; block < BLOCK_OUTPUT; block++) {
        struct bump_allocator own = {scratch};
        if (config_has(layer->config, index, block))
            blocks[block].kind->carve(layer, kept, &own);
        scratch_size = MAX(scratch_size, own.used);
    }
    for (enum projection group = 0; group < PROJECTION_COUNT; group += projection_group_size(group))
        if (config_has(layer->config, index, projection_kinds[group].block))
            layer->intermediate[group] = pass_alloc_intermediate(pass, linear_of(layer, group), backward, kept);
    return scratch_size;
}

struct linear layer_linear(const struct layer *layer, enum projection group, struct tensor x, struct tensor y)
{
    struct linear op = linear_of(layer, group);
    op.x = x;
    op.y = y;
    op.intermediate = layer->intermediate[group];
    return op;
}

struct linear_gradients layer_gradients(const struct layer *layer, const struct linear *op, struct tensor dy,
                                        bool accumulates, struct tensor dx)
{
    struct linear_gradients d = {.y = dy, .intermediate = op->intermediate, .x = dx, .accumulates = accumulates};
    d.intermediate.data = layer->pass->dintermediate;
    return d;
}

void layer_project(const struct layer *layer, enum projection group, struct tensor x, struct tensor y)
{
    struct linear op = layer_linear(layer, group, x, y);
    layer->device->linear.forward(layer->device, &op);
}

void layer_project_backward(const struct layer *layer, enum projection group, struct tensor x, struct tensor dy,
                            bool accumulates, struct tensor dx)
{
    struct linear op = layer_linear(layer, group, x, dy);
    struct linear_gradients d = layer_gradients(layer, &op, dy, accumulates, dx);
    layer->device->linear.backward(layer->device, &op, &d);
    layer->device->linear.lora_gradients(layer->device, &op, &d);
}

/* Of the stream before one half, as it is. */
static struct norm norm_of(const struct layer *layer, int half)
{
    return (struct norm){half ? layer->middle : layer->input, .y = layer->pass->normed,
                         .weight = layer->weights->norms[half], .epsilon = layer->config->norm_epsilon};
}

static void add_and_normalize(const struct layer *layer, int half, struct tensor before)
{
    struct norm norm = norm_of(layer, half);
    norm.sum = norm.x;
    norm.x = before;
    norm.branch = layer->pass->branch;
    layer->device->rows.norm(layer->device, &norm);
}

void layer_enter(const struct layer *layer, struct tensor before)
{
    add_and_normalize(layer, 0, before);
}

void layer_reenter(const struct layer *layer)
{
    struct norm norm = norm_of(layer, 0);
    layer->device->rows.norm(layer->device, &norm);
}

static void half_forward(const struct layer *layer, int half)
{
    for (enum block block = 0; block < BLOCK_OUTPUT; block++)
        if (blocks[block].half == half && config_has(layer->config, layer->index, block))
            blocks[block].kind->forward(layer);
    if (half == 0 || !layer->pass->recomputing)
        pass_sum(layer->pass, layer->pass->branch);
}

/* The normalized stream is cheaper to compute again than to keep. */
static void half_backward(const struct layer *layer, int half)
{
    const struct pass *pass = layer->pass;
    bool is_first = layer->index == 0 && half == 0; /* nothing before it is trained */
    struct norm norm = norm_of(layer, half);
    layer->device->rows.norm(layer->device, &norm);
    for (enum block block = 0; block < BLOCK_OUTPUT; block++)
        if (blocks[block].half == half && config_has(layer->config, layer->index, block))
            blocks[block].kind->backward(layer, is_first ? (struct tensor){0} : pass->branch);
    if (is_first)
        return;
    pass_sum(pass, pass->branch);
    layer->device->rows.norm_backward(layer->device, &norm, pass->branch, pass->dstream, pass->dbranch);
}

void layer_forward(const struct layer *layer)
{
    half_forward(layer, 0);
    add_and_normalize(layer, 1, layer->input);
    half_forward(layer, 1);
}

void layer_backward(const struct layer *layer)
{
    half_backward(layer, 1);
    half_backward(layer, 0);
}
