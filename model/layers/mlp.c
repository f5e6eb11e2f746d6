/* The SwiGLU network in its three uses: as a plain MLP, as a shared expert scaled by a sigmoid gate, and as routed
 * experts.
 *
 * An expert's scale is applied before its down projection. That projection is linear, so the result is the same, while
 * the rows there are narrower and the expert's outputs need not be kept. */
#include "model/layers/layer.h"

enum { GATE, UP, DOWN }; /* offsets from a network's first projection */

struct network {
    const struct mlp_tensors *t;
    enum projection first;
    struct swiglu activation;
    bool accumulates; /* an earlier block has set the result, so this network adds to it */
};

/* Returns the rows of a tensor that only a backward pass needs. */
static int backward_rows(const struct layer *layer, int rows)
{
    return layer->pass->batch->backward_through_layers ? rows : 0;
}

static void allocate_network(const struct layer *layer, struct mlp_tensors *t, int rows, enum projection first,
                             struct bump_allocator *kept, struct bump_allocator *scratch)
{
    enum dtype dtype = layer->device->activations;
    int width = model_projection_width(layer->pass->model, first);
    t->gate_up = bump_alloc_tensor(kept, dtype, rows, 2 * width);
    t->hidden = bump_alloc_tensor(scratch, dtype, rows, width);
    t->dhidden = bump_alloc_tensor(scratch, dtype, backward_rows(layer, rows), width);
}

static void network_forward(const struct layer *layer, struct network network)
{
    struct device *device = layer->device;
    struct linear gate_up = layer_linear(layer, network.first + GATE, layer->pass->normed, network.t->gate_up);
    gate_up.activation = network.activation;
    gate_up.keeps_y = layer->pass->batch->backward_through_layers;
    device->linear.forward(device, &gate_up);

    /* When the layer is recomputed, the backward pass needs the down projection's LoRA intermediate but not its
     * output. */
    struct tensor out = layer->pass->recomputing ? (struct tensor){0} : layer->pass->branch;
    struct linear down = layer_linear(layer, network.first + DOWN, network.t->hidden, out);
    down.accumulates = network.accumulates;
    device->linear.forward(device, &down);
}

/* The down projection's input is not kept. swiglu_backward recomputes it, just before the LoRA gradients need it. */
static void network_backward(const struct layer *layer, struct network network, struct tensor dnormed)
{
    struct device *device = layer->device;
    const struct mlp_tensors *t = network.t;
    struct linear down = layer_linear(layer, network.first + DOWN, t->hidden, layer->pass->branch);
    struct linear_gradients d = layer_gradients(layer, &down, layer->pass->dbranch, SET, t->dhidden);
    device->linear.backward(device, &down, &d);
    device->linear.swiglu_backward(device, &network.activation, t->gate_up, t->dhidden, t->dscales);
    device->linear.lora_gradients(device, &down, &d);
    layer_project_backward(layer, network.first + GATE, layer->pass->normed, t->gate_up, network.accumulates, dnormed);
}

static void mlp_allocate(struct layer *layer, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    allocate_network(layer, &layer->mlp, layer->rows, PROJECTION_GATE, kept, scratch);
}

static struct network mlp_of(const struct layer *layer)
{
    return (struct network){&layer->mlp, PROJECTION_GATE, {layer->mlp.hidden}};
}

static void mlp_forward(const struct layer *layer)
{
    network_forward(layer, mlp_of(layer));
}

static void mlp_backward(const struct layer *layer, struct tensor dnormed)
{
    network_backward(layer, mlp_of(layer), dnormed);
}

const struct block_kind mlp_block = {mlp_allocate, mlp_forward, mlp_backward};

static void shared_allocate(struct layer *layer, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    allocate_network(layer, &layer->mlp, layer->rows, PROJECTION_SHARED_GATE, kept, scratch);
    layer->mlp.scales = bump_alloc_tensor(kept, DTYPE_F32, layer->rows, 1);
    layer->mlp.dscales = bump_alloc_tensor(scratch, layer->device->activations, backward_rows(layer, layer->rows), 1);
}

static struct network shared_of(const struct layer *layer)
{
    const struct mlp_tensors *t = &layer->mlp;
    return (struct network){t, PROJECTION_SHARED_GATE, {t->hidden, t->scales, .sigmoid = true}};
}

static void shared_forward(const struct layer *layer)
{
    layer_project(layer, PROJECTION_SHARED_SCALE, layer->pass->normed, layer->mlp.scales);
    network_forward(layer, shared_of(layer));
}

static void shared_backward(const struct layer *layer, struct tensor dnormed)
{
    network_backward(layer, shared_of(layer), dnormed);
    layer_project_backward(layer, PROJECTION_SHARED_SCALE, layer->pass->normed, layer->mlp.dscales, ADD, dnormed);
}

const struct block_kind shared_expert_block = {shared_allocate, shared_forward, shared_backward};

/* Allocates `rows` consecutive floats, as a tensor of one column. */
static struct tensor allocate_column(struct bump_allocator *allocator, int rows)
{
    return (struct tensor){bump_alloc(allocator, (size_t)rows, sizeof(float)), DTYPE_F32, rows, 1, 1};
}

static void experts_allocate(struct layer *layer, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    const struct model_config *config = layer->config;
    struct expert_tensors *t = &layer->experts;
    struct routing *routing = &t->routing;
    struct range local_experts = layer->pass->model->shard.experts;
    *routing = (struct routing){
        .batch = &layer->pass->description,
        .experts = config->experts,
        .top_k = config->experts_per_token,
        .first = local_experts.first,
        .count = local_experts.count,
        .normalizes = config->normalized_routing,
    };
    int permuted_rows = routing_max_permuted_rows(routing);
    allocate_network(layer, &t->mlp, permuted_rows, PROJECTION_EXPERT_GATE, kept, scratch);
    t->mlp.scales = allocate_column(kept, permuted_rows);
    t->mlp.dscales = allocate_column(scratch, backward_rows(layer, permuted_rows));
    t->dlogits =
        bump_alloc_tensor(scratch, layer->device->activations, backward_rows(layer, layer->rows), config->experts);

    size_t pairs = (size_t)layer->rows * (size_t)config->experts_per_token;
    routing->scores = bump_alloc_tensor(kept, DTYPE_F32, layer->rows, config->experts);
    routing->top_experts = bump_alloc(kept, pairs, sizeof(int));
    routing->permuted_rows = bump_alloc(kept, pairs, sizeof(int));
    routing->starts = bump_alloc(kept, (size_t)local_experts.count + 1, sizeof(int));
    routing->sources = bump_alloc(kept, (size_t)permuted_rows, sizeof(int));
    routing->weights = t->mlp.scales.data;
    routing->tiles = bump_alloc(kept, (size_t)routing_max_tiles(routing, MIN_EXPERT_TILE_ROWS), sizeof *routing->tiles);
}

static struct network experts_of(const struct layer *layer)
{
    const struct expert_tensors *t = &layer->experts;
    struct swiglu activation = {t->mlp.hidden, t->mlp.scales, .used_rows = &t->routing.starts[t->routing.count]};
    return (struct network){&t->mlp, PROJECTION_EXPERT_GATE, activation,
                            config_has(layer->config, layer->index, BLOCK_SHARED_EXPERT)};
}

static void experts_forward(const struct layer *layer)
{
    layer_project(layer, PROJECTION_ROUTER, layer->pass->normed, layer->experts.routing.scores);
    layer->device->linear.route(layer->device, &layer->experts.routing);
    network_forward(layer, experts_of(layer));
}

static void experts_backward(const struct layer *layer, struct tensor dnormed)
{
    const struct expert_tensors *t = &layer->experts;
    network_backward(layer, experts_of(layer), dnormed);
    layer->device->linear.route_backward(layer->device, &t->routing, t->mlp.dscales.data, t->dlogits);
    layer_project_backward(layer, PROJECTION_ROUTER, layer->pass->normed, t->dlogits, ADD, dnormed);
}

const struct block_kind experts_block = {experts_allocate, experts_forward, experts_backward};
