#include "model/pass/pass.h"

struct linear pass_linear(const struct pass *pass, int layer, enum projection first, int rows)
{
    struct linear op = model_linear(pass->model, layer, first, rows);
    op.workspace = pass->workspace;
    if (!projection_kinds[first].frozen) {
        op.spans = pass->spans;
        for (int i = 0; i < op.part_count; i++)
            op.parts[i].lora = adapter_lora_index(layer, first + i);
    }
    op.intermediate = bump_tensor_shape(op.x.dtype, rows, op.part_count * op.spans.rank);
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
