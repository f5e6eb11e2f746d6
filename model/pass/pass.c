#include "model/pass/pass.h"

#include "base/log.h"
#include "base/text.h"
#include "model/pass/description.h"
#include "model/pass/layout.h"

#include <stdlib.h>

int pass_group_outputs(const struct pass *pass, enum projection group)
{
    int outputs = 0;
    for (int part = 0; part < projection_group_size(group); part++)
        outputs += pass_outputs_of(pass, group + part);
    return outputs;
}

static struct tensor shape_of(enum dtype dtype, int rows, int width)
{
    return bump_alloc_tensor(&(struct bump_allocator){0}, dtype, rows, width);
}

struct linear pass_linear(const struct pass *pass, int layer, enum projection group, int rows)
{
    const struct model *model = pass->model;
    const struct projection_kind *kind = &projection_kinds[group];
    enum dtype activations = model->device->activations;
    struct linear op = {
        .part_count = projection_group_size(group),
        .spans = kind->frozen ? (struct lora_spans){0} : pass->spans,
        .x = shape_of(activations, rows, model->shard.projections[group].inputs.count),
        .y = shape_of(kind->precise ? DTYPE_F32 : activations, rows, pass_group_outputs(pass, group)),
        .workspace = pass->workspace,
    };
    op.intermediate = shape_of(activations, rows, op.part_count * op.spans.rank);
    for (int part = 0; part < op.part_count; part++) {
        enum projection projection = group + part;
        op.parts[part] = (struct linear_part){{NULL, activations, pass_outputs_of(pass, projection), op.x.width},
                                              .lora = kind->frozen ? -1 : adapter_lora_index(layer, projection)};
        if (model->weights.layers) {
            op.parts[part].weight = model->weights.layers[layer].matrices[projection];
            op.parts[part].bias = model->weights.layers[layer].biases[projection];
        }
    }
    return op;
}

struct tensor pass_alloc_intermediate(struct pass *pass, struct linear op, bool backward,
                                      struct bump_allocator *allocator)
{
    struct device *device = pass->model->device;
    pass_need_workspace(pass, device->linear.workspace(device, &op, false));
    if (backward) {
        pass_need_workspace(pass, device->linear.workspace(device, &op, true));
        pass->dintermediate_size = MAX(pass->dintermediate_size, tensor_extent(op.intermediate));
    }
    return bump_alloc_tensor(allocator, op.intermediate.dtype, op.intermediate.rows, op.intermediate.width);
}

static bool reserve_on_host(struct model *model, size_t size, struct error *err)
{
    if (model->host_workspace_size < size) {
        free(model->host_workspace);
        model->host_workspace = memory_new(size, 1, err);
        model->host_workspace_size = model->host_workspace ? size : 0;
    }
    return collective_agree(model->replica, model->host_workspace != NULL, err);
}

/* A pass with nothing to choose between. */
static bool reserve_fixed(struct pass *pass, struct error *err)
{
    struct memory_pool *pool = &pass->model->pool;
    size_t size = memory_pool_agree_size(pool, layout_measure(pass).device);
    if (!memory_pool_reserve_workspace(pool, size, err))
        return false;
    if (pass->batch->paged)
        pool->step_reserve = MAX(pool->step_reserve, size);
    else
        pool->training_reserve = size;
    return true;
}

/* Recomputes as little as the room allows, and more if the device then proves to have less. */
static bool reserve_for_training(struct pass *pass, struct error *err)
{
    struct memory_pool *pool = &pass->model->pool;
    int most = layout_most_recomputation(&pass->model->config);
    for (size_t room = memory_pool_workspace_room(pool);;) {
        int level = -collective_minimum(pool->replica, -layout_least_recomputation(pass, room));
        pass->recomputation = layout_recomputation(&pass->model->config, most);
        size_t least = memory_pool_agree_size(pool, layout_measure(pass).device);
        pass->recomputation = layout_recomputation(&pass->model->config, level);
        size_t size = memory_pool_agree_size(pool, layout_measure(pass).device);
        if (memory_pool_reserve_workspace(pool, size, err)) {
            log_debug("a pass over %d tokens takes %s, keeping the activations of %d layer(s) and one input in %d",
                      pass->batch->rows, text_size((double)size).text, pass->recomputation.kept,
                      pass->recomputation.interval);
            pool->training_reserve = least;
            return true;
        }
        if (level == most)
            return false;
        room = MIN(room, size) / 4 * 3;
    }
}

bool pass_begin(struct pass *pass, struct model *model, const struct batch *batch, struct error *err)
{
    *pass = (struct pass){.model = model, .batch = batch, .recomputation = {1, 1}};
    description_count(pass);
    if (!reserve_on_host(model, layout_measure(pass).host, err) ||
        !(batch->deep_backward ? reserve_for_training : reserve_fixed)(pass, err))
        return fail_within(err, "a pass over %d tokens", batch->rows);
    layout_place(pass);
    return true;
}
