#include "model/transformer/transformer.h"

#include "model/layers/layer.h"
#include "model/pass/description.h"
#include "model/transformer/layout.h"

bool transformer_begin(struct pass *pass, struct model *model, const struct batch *batch, struct error *err)
{
    *pass = (struct pass){.model = model, .batch = batch, .recomputation = {1, 1}};
    description_set_counts(pass);
    return layout_allocate(pass, err) || fail_within(err, "a pass over %d tokens", batch->rows);
}

/* Runs the layers [first, end). The pass's `normed` must hold the normalized input of layer `first`. */
static void run_layers(const struct pass *pass, int first, int end)
{
    for (int index = first; index < end; index++) {
        if (index > first)
            layer_set_input(&pass->layers[index], pass->layers[index - 1].middle);
        layer_forward(&pass->layers[index]);
    }
}

void transformer_forward(struct pass *pass)
{
    const struct model *model = pass->model;
    struct device *device = model->device;
    int count = model->config.layers, first_token = model->shard.projections[PROJECTION_UNEMBED].outputs.first;
    device->attention.rope_angles(device, pass->description.positions, pass->rope_frequencies, pass->angles);
    device->rows.embed(device, &model->weights.embedding, pass->description.tokens, first_token, pass->branch);
    pass_sum_over_replica(pass, pass->branch);
    layer_set_input(&pass->layers[0], (struct tensor){0});
    run_layers(pass, 0, count);
    /* A norm without a `y` only adds: final_residual = middle + branch. */
    device->rows.norm(device, &(struct norm){pass->layers[count - 1].middle, pass->branch, pass->final_residual});
}

/* Recomputes a layer's activations from its input. The layers of an interval store their inputs in buffers that all
 * intervals share, so the last layer of an interval first recomputes them from the interval's kept input. The last
 * interval need not, since its inputs are still in those buffers. */
static void recompute(struct pass *pass, int index)
{
    const struct recomputation *recomputation = &pass->recomputation;
    bool ends_interval = (index + 1) % recomputation->input_interval == 0 &&
                         index + 1 < pass->model->config.layers - recomputation->kept_layers;
    int first = ends_interval ? index + 1 - recomputation->input_interval : index;
    layer_normalize_input(&pass->layers[first]);
    if (first < index) {
        run_layers(pass, first, index);
        layer_set_input(&pass->layers[index], pass->layers[index - 1].middle);
    }
    pass->recomputing = true;
    layer_forward(&pass->layers[index]);
    pass->recomputing = false;
}

void transformer_backward(struct pass *pass)
{
    int count = pass->model->config.layers;
    for (int index = count - 1; index >= 0; index--) {
        if (index < count - pass->recomputation.kept_layers)
            recompute(pass, index);
        layer_backward(&pass->layers[index]);
    }
}
