#include "model/model.h"

#include "base/memory.h"
#include "model/files/config_file.h"

#include <stdlib.h>

struct model *model_load(const struct model_options *options, struct error *err)
{
    struct model *model = memory_new(1, sizeof *model, err);
    if (!model)
        return NULL;
    model->device = options->device;
    model->replica = options->replica;
    model->activation_budget = options->activation_budget;
    if (config_file_read(options->directory, &model->config, err)) {
        model->slice =
            config_slice(&model->config, communicator_rank(model->replica), communicator_size(model->replica));
        struct weights_source source = {options->directory, options->cache_directory, &model->config, &model->slice};
        struct demand demand = {.head_size = model->config.head_size,
                                .state_size = MAX(model->config.delta_key_size, model->config.delta_value_size)};
        if (model->device->reserve(model->device, &demand, err) &&
            weights_load(&model->weights, &source, model->device, err))
            return model;
    }
    free(model);
    return NULL;
}

void model_destroy(struct model *model)
{
    if (!model)
        return;
    model->device->release(model->device, model->on_device.memory);
    free(model->on_host.memory);
    weights_free(&model->weights);
    free(model);
}
