/* A chunked pass goes forward chunk by chunk, through all the layers, like a long prompt in a sampler. It goes backward
 * layer by layer, from the last row chunk to the first, so that only one layer's keys and values have a gradient. */
#include "model/transformer/transformer.h"

#include "model/pass/description.h"
#include "model/transformer/layer.h"
#include "model/transformer/layout.h"
#include "model/vision/encodings.h"

void transformer_init(struct pass *pass, struct model *model, const struct batch *batch)
{
    *pass = (struct pass){.model = model, .batch = batch};
    description_set_counts(pass);
}

static void compute_angles(const struct pass *pass)
{
    const struct model *model = pass->model;
    for (int block = 0; block < model->config.block_count; block++) {
        struct rope_angles op = {pass->chunk.rotary_positions, pass->rope_frequencies[block],
                                 rope_amplitude(&model->shard.blocks[block].rope), pass->angles[block],
                                 pass->rope_axes};
        if (op.angles.width > 0)
            model->device->attention.rope_angles(model->device, &op);
    }
}

/* Makes some layers ready to compute a row chunk. A pass of one chunk stays ready from its forward pass on. */
static void select_chunk(struct pass *pass, int chunk, struct range layers)
{
    if (!pass_is_chunked(pass))
        return;
    layout_select(pass, chunk, layers);
    compute_angles(pass);
}

/* Returns this rank's part of a layer's input for the current row chunk, and sets where that part is saved. */
static struct byte_range input_part(const struct pass *pass, int index, char **saved)
{
    const struct layer *layer = &pass->layers[index];
    const struct shard *shard = &pass->model->shard;
    *saved = layer->input + (size_t)pass->chunk.index * pass_input_stride(pass, index);
    return tensors_part(layer->blocks->stream.data, tensor_extent(layer->blocks->stream), shard->rank, shard->ranks);
}

/* Starts a layer with `input` (see layer_start), and saves that if the layer does not compute on the saved copy. */
static void start_and_save(const struct pass *pass, int index, struct residual input)
{
    layer_start(&pass->layers[index], input);
    if (!pass_splits_input(pass, index))
        return;
    char *saved;
    struct byte_range part = input_part(pass, index, &saved);
    if (part.size > 0)
        pass->model->device->copy(pass->model->device, saved, part.start, part.size);
}

static void start_from_previous(const struct pass *pass, int index)
{
    start_and_save(pass, index, layer_output(&pass->layers[index - 1], pass->layers[index].blocks->stream));
}

static void start_from_saved(const struct pass *pass, int index)
{
    const struct layer *layer = &pass->layers[index];
    if (pass_splits_input(pass, index)) {
        char *saved;
        struct byte_range part = input_part(pass, index, &saved);
        if (part.size > 0)
            pass->model->device->copy(pass->model->device, part.start, saved, part.size);
        tensors_all_gather(pass->model->stage, layer->blocks->stream.data, tensor_extent(layer->blocks->stream));
    }
    layer_start(layer, (struct residual){0});
}

/* Starts the stage's first layer, with the embeddings or with what the previous stage has sent. */
static void start_stage(const struct pass *pass)
{
    const struct model *model = pass->model;
    struct device *device = model->device;
    int first = model->shard.layers.first;
    struct tensor received = pass_chunk_of(pass, pass->stream), input = pass->layers[first].blocks->stream;
    if (first == 0) {
        device->rows.embed(device, &model->weights.embedding, pass->chunk.description.tokens,
                           model->shard.vocabulary.first,
                           model->config.embedding_scale != 0 ? model->config.embedding_scale : 1, pass->branch);
        encodings_embed(pass, pass->branch);
        pass_sum_over_stage(pass, pass->branch);
    } else if (input.data != received.data) {
        device->copy(device, input.data, received.data, tensor_extent(received));
    }
    start_and_save(pass, first, (struct residual){.branch = first == 0 ? pass->branch : (struct tensor){0}});
}

/* Runs some layers, of which the first has been started. */
static void run_layers(const struct pass *pass, struct range layers)
{
    for (int index = layers.first; index < range_end(layers); index++) {
        if (index > layers.first)
            start_from_previous(pass, index);
        layer_forward(&pass->layers[index], true);
    }
}

void transformer_forward(struct pass *pass)
{
    struct range layers = pass->model->shard.layers;
    for (int chunk = 0; chunk < pass->chunk_count; chunk++) {
        if (chunk > 0)
            layout_select(pass, chunk, layers);
        compute_angles(pass);
        start_stage(pass);
        run_layers(pass, layers);
        struct tensor output = pass_chunk_of(pass, pass->stream);
        pass_store_residual(pass, layer_output(&pass->layers[range_end(layers) - 1], output), output);
    }
}

/* The layers of an interval save their inputs in memory that all intervals share. So before the last layer of an
 * interval runs backward, they are recomputed from the interval's kept input. The last interval's are still there. */
static void recompute_inputs(struct pass *pass, int index)
{
    int interval = pass->recomputation.input_interval, first = index + 1 - interval;
    if (interval == 1 || (first - pass->model->shard.layers.first) % interval != 0 ||
        index + 1 >= pass_first_kept_layer(pass))
        return;
    for (int chunk = 0; chunk < pass->chunk_count; chunk++) {
        select_chunk(pass, chunk, (struct range){first, interval});
        start_from_saved(pass, first);
        run_layers(pass, (struct range){first, interval - 1});
        start_from_previous(pass, index);
    }
}

/* Makes the current row chunk of `stream_gradient` the gradient that the layers work on. */
static void load_gradient(struct pass *pass)
{
    struct device *device = pass->model->device;
    pass_set_dresidual(pass, pass_chunk_of(pass, pass->stream_gradient));
    if (pass->dbranch.data && pass->dbranch.data != pass->dresidual.data)
        device->rows.round(device, pass->dbranch.data, pass->dresidual.data,
                           (size_t)pass->dresidual.rows * pass->dresidual.stride);
}

static void run_layer_backward(struct pass *pass, int index)
{
    const struct layer *layer = &pass->layers[index];
    if (pass->needs.carried_gradients > 0)
        pass->model->device->zero(pass->model->device, layer->memory.carried_gradients, pass->needs.carried_gradients);
    for (int chunk = pass->chunk_count - 1; chunk >= 0; chunk--) {
        select_chunk(pass, chunk, (struct range){index, 1});
        if (index < pass_first_kept_layer(pass)) {
            start_from_saved(pass, index);
            layer_forward(layer, false);
        }
        if (pass_is_chunked(pass))
            load_gradient(pass);
        layer_backward(layer);
    }
}

void transformer_backward(struct pass *pass)
{
    const struct shard *shard = &pass->model->shard;
    pass->is_recomputing = true;
    if (!pass_is_chunked(pass) && !shard_is_last_stage(shard)) /* the unembedding leaves the gradient loaded */
        load_gradient(pass);
    for (int index = range_end(shard->layers) - 1; index >= shard->layers.first; index--) {
        recompute_inputs(pass, index);
        run_layer_backward(pass, index);
    }
}
