#include "model/transformer/transformer.h"

#include "model/pass/description.h"
#include "model/transformer/layer.h"
#include "model/transformer/layout.h"

bool transformer_begin(struct pass *pass, struct model *model, const struct batch *batch, struct error *err)
{
    *pass = (struct pass){.model = model, .batch = batch, .recomputation = {1, 1}};
    description_set_counts(pass);
    return layout_allocate(pass, err) || fail_within(err, "a pass over %d tokens", batch->rows);
}

/* Starts a layer with the output of the one before it. */
static void start_from_previous(const struct layer *layer)
{
    layer_start(layer, layer_output(layer - 1, layer->blocks->stream));
}

/* Runs the layers [first, end), of which the first has been started. */
static void run_layers(const struct pass *pass, int first, int end)
{
    for (int index = first; index < end; index++) {
        if (index > first)
            start_from_previous(&pass->layers[index]);
        layer_forward(&pass->layers[index], true);
    }
}

void transformer_forward(struct pass *pass)
{
    const struct model *model = pass->model;
    struct device *device = model->device;
    int count = model->config.layers;
    for (int block = 0; block < model->config.block_count; block++)
        if (pass->angles[block].width > 0)
            device->attention.rope_angles(device, pass->description.positions, pass->rope_frequencies[block],
                                          rope_amplitude(&model->shard.blocks[block].rope), pass->angles[block]);
    device->rows.embed(device, &model->weights.embedding, pass->description.tokens, model->shard.vocabulary.first,
                       model->config.embedding_scale != 0 ? model->config.embedding_scale : 1, pass->branch);
    pass_sum_over_replica(pass, pass->branch);
    layer_start(&pass->layers[0], (struct residual){.branch = pass->branch});
    run_layers(pass, 0, count);
    pass_store_residual(pass, layer_output(&pass->layers[count - 1], pass->final_residual), pass->final_residual);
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
    layer_start(&pass->layers[first], (struct residual){0});
    if (first < index) {
        run_layers(pass, first, index);
        start_from_previous(&pass->layers[index]);
    }
    layer_forward(&pass->layers[index], false);
}

void transformer_backward(struct pass *pass)
{
    int count = pass->model->config.layers;
    pass->is_recomputing = true;
    for (int index = count - 1; index >= 0; index--) {
        if (index < count - pass->recomputation.kept_layers)
            recompute(pass, index);
        layer_backward(&pass->layers[index]);
    }
}
