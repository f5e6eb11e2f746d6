/* The SwiGLU network in its three uses: alone, as a shared expert behind a switch, and as routed experts.
 *
 * What scales an expert's output is applied before its last projection, which is linear: those rows are narrower, and
 * the outputs need not be kept. */
#include "model/layers/layer.h"

enum { GATE, UP, DOWN }; /* after the first of a network's projections */

struct network {
    const struct mlp_tensors *t;
    enum projection first;
    struct gate scaling; /* its gates are NULL if there is none */
};

static void carve_network(const struct layer *layer, struct mlp_tensors *t, int rows, enum projection first,
                          struct carver *kept, struct carver *scratch)
{
    int width = pass_outputs_of(layer->pass, first), backward = layer->pass->batch->deep_backward;
    bool scaled = first != PROJECTION_GATE;
    t->gate = carve_rows(kept, rows, width);
    t->up = carve_rows(kept, rows, width);
    t->openness = scaled ? carve_rows(kept, rows, 1) : NULL;

    t->hidden = carve_rows(scratch, rows, width);
    t->gated = scaled && backward ? carve_rows(scratch, rows, width) : t->hidden;
    t->dhidden = carve_rows(scratch, rows * backward, width);
    t->dopenness = carve_rows(scratch, rows * backward * scaled, 1);
}

static struct network network_of(const struct layer *layer, const struct mlp_tensors *t, int rows,
                                 enum projection first)
{
    return (struct network){
        t,
        first,
        {t->hidden, t->openness, (size_t)rows, pass_outputs_of(layer->pass, first), first == PROJECTION_SHARED_GATE}};
}

/* Returns the number of hidden values. */
static size_t activate(const struct layer *layer, const struct network *network)
{
    const struct mlp_tensors *t = network->t;
    size_t count = network->scaling.rows * (size_t)network->scaling.width;
    layer->device->swiglu(layer->device, t->gate, t->up, count, t->hidden);
    if (network->scaling.gates)
        layer->device->gate(layer->device, &network->scaling, t->gated);
    return count;
}

static void network_forward(const struct layer *layer, struct network network, const float *x, float *y)
{
    layer_project(layer, network.first + GATE, x, network.t->gate);
    layer_project(layer, network.first + UP, x, network.t->up);
    activate(layer, &network);
    layer_project(layer, network.first + DOWN, network.t->gated, y);
}

/* dx may be dy. */
static void network_backward(const struct layer *layer, struct network network, const float *x, const float *dy,
                             float *dx)
{
    const struct mlp_tensors *t = network.t;
    size_t count = activate(layer, &network);
    layer_project_backward(layer, network.first + DOWN, t->gated, dy, SET, t->dhidden);
    if (network.scaling.gates)
        layer->device->gate_backward(layer->device, &network.scaling, t->dhidden, t->dopenness);
    layer->device->swiglu_backward(layer->device, t->gate, t->up, t->dhidden, count);
    layer_project_backward(layer, network.first + GATE, x, t->gate, SET, dx);
    layer_project_backward(layer, network.first + UP, x, t->up, ADD, dx);
}

static void mlp_carve(struct layer *layer, struct carver *kept, struct carver *scratch)
{
    carve_network(layer, &layer->mlp, layer->rows, PROJECTION_GATE, kept, scratch);
}

static void mlp_forward(const struct layer *layer, const float *normed)
{
    network_forward(layer, network_of(layer, &layer->mlp, layer->rows, PROJECTION_GATE), normed, layer->pass->branch);
}

static void mlp_backward(const struct layer *layer, const float *normed, float *dnormed)
{
    network_backward(layer, network_of(layer, &layer->mlp, layer->rows, PROJECTION_GATE), normed, layer->pass->dstream,
                     dnormed);
}

const struct block_kind mlp_block = {mlp_carve, mlp_forward, mlp_backward};

static void shared_carve(struct layer *layer, struct carver *kept, struct carver *scratch)
{
    carve_network(layer, &layer->mlp, layer->rows, PROJECTION_SHARED_GATE, kept, scratch);
}

static void shared_forward(const struct layer *layer, const float *normed)
{
    layer_project(layer, PROJECTION_SHARED_SWITCH, normed, layer->mlp.openness);
    network_forward(layer, network_of(layer, &layer->mlp, layer->rows, PROJECTION_SHARED_GATE), normed,
                    layer->pass->branch);
}

static void shared_backward(const struct layer *layer, const float *normed, float *dnormed)
{
    network_backward(layer, network_of(layer, &layer->mlp, layer->rows, PROJECTION_SHARED_GATE), normed,
                     layer->pass->dstream, dnormed);
    layer_project_backward(layer, PROJECTION_SHARED_SWITCH, normed, layer->mlp.dopenness, ADD, dnormed);
}

const struct block_kind shared_expert_block = {shared_carve, shared_forward, shared_backward};

static void experts_carve(struct layer *layer, struct carver *kept, struct carver *scratch)
{
    const struct model_config *config = layer->config;
    struct expert_tensors *t = &layer->experts;
    struct range held = layer->pass->model->slice.experts;
    size_t rows = (size_t)layer->rows, pairs = rows * (size_t)config->chosen_experts;
    t->routing = (struct routing){layer->rows, config->experts, config->chosen_experts,
                                  held.first,  held.count,      config->normalized_routing};
    int places = routing_places(&t->routing);
    carve_network(layer, &t->mlp, places, PROJECTION_EXPERT_GATE, kept, scratch);
    t->routing.scores = carve_rows(kept, layer->rows, config->experts);
    t->routing.picks = carve(kept, pairs, sizeof(int));
    t->routing.places = carve(kept, pairs, sizeof(int));
    t->routing.starts = carve(kept, (size_t)held.count * (rows + 1), sizeof(int));
    t->routing.weights = t->mlp.openness;

    t->grouped = carve_rows(scratch, places, config->hidden_size);
    t->dgrouped = carve_rows(scratch, places * layer->pass->batch->deep_backward, config->hidden_size);
}

static struct network experts_of(const struct layer *layer)
{
    return network_of(layer, &layer->experts.mlp, routing_places(&layer->experts.routing), PROJECTION_EXPERT_GATE);
}

static void combine(const struct layer *layer, const float *grouped, float *x)
{
    int width = layer->config->hidden_size;
    if (!config_has(layer->config, layer->index, BLOCK_SHARED_EXPERT))
        layer->device->zero(layer->device, x, (size_t)layer->rows * (size_t)width * sizeof *x);
    layer->device->combine(layer->device, &layer->experts.routing, grouped, width, x);
}

static void experts_forward(const struct layer *layer, const float *normed)
{
    const struct expert_tensors *t = &layer->experts;
    layer_project(layer, PROJECTION_ROUTER, normed, t->routing.scores);
    layer->device->route(layer->device, &t->routing);
    layer->device->dispatch(layer->device, &t->routing, normed, layer->config->hidden_size, t->grouped);
    network_forward(layer, experts_of(layer), t->grouped, t->grouped);
    combine(layer, t->grouped, layer->pass->branch);
}

static void experts_backward(const struct layer *layer, const float *normed, float *dnormed)
{
    struct device *device = layer->device;
    const struct expert_tensors *t = &layer->experts;
    device->dispatch(device, &t->routing, normed, layer->config->hidden_size, t->grouped);
    device->dispatch(device, &t->routing, layer->pass->dstream, layer->config->hidden_size, t->dgrouped);
    network_backward(layer, experts_of(layer), t->grouped, t->dgrouped, t->dgrouped);
    combine(layer, t->dgrouped, dnormed);
    device->route_backward(device, &t->routing, t->mlp.dopenness);
    layer_project_backward(layer, PROJECTION_ROUTER, normed, t->routing.scores, ADD, dnormed);
}

const struct block_kind experts_block = {experts_carve, experts_forward, experts_backward};
