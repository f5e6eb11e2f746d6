#include "model/pass/transformer.h"

#include "model/layers/layer.h"

void transformer_forward(struct pass *pass)
{
    const struct model *model = pass->model;
    const struct batch *batch = pass->batch;
    struct device *device = model->device;
    int first_token = model->slice.projections[PROJECTION_UNEMBED].outputs.first;
    device->embed(device, &model->weights.embedding, batch->tokens, batch->rows, first_token, pass->stream[0]);
    tensors_sum(model->replica, pass->stream[0], (size_t)batch->rows * (size_t)model->config.hidden_size);
    device->rope_angles(device, batch->positions, batch->rows, model->config.rope_frequencies, model->config.rope_size,
                        pass->angles);
    for (int index = 0; index < model->config.layers; index++)
        layer_forward(&pass->layers[index]);
}

void transformer_backward(struct pass *pass)
{
    int count = pass->model->config.layers;
    for (int index = count - 1; index >= 0; index--) {
        if (index < count - pass->kept)
            layer_forward(&pass->layers[index]);
        layer_backward(&pass->layers[index]);
    }
}
