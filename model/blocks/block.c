#include "model/blocks/block.h"

/* Returns the operation with the types and shapes of its tensors, but without their data. */
static struct linear linear_shape(const struct block *block, int first, const struct routing *routing)
{
    const struct pass *pass = block->pass;
    const struct tensor_spec *spec = &block->spec->tensors[first];
    struct linear op = model_linear(pass->model, block->layer, block->index, first, block->rows);
    op.workspace = pass->workspace;
    for (int i = 0; i < op.part_count; i++) {
        if (spec[i].lora == LORA_FROZEN)
            continue;
        op.spans = pass->chunk.spans;
        op.parts[i].lora = shard_slot(&pass->model->shard, block->layer, block->index, first + i);
    }
    op.intermediate = bump_tensor_shape(op.x.dtype, block->rows, op.part_count * op.spans.rank);
    if (routing) {
        op.routing = routing;
        op.combines = spec->row_parallel;
        op.intermediate.rows = (op.combines ? &op.x : &op.y)->rows = routing_max_permuted_rows(routing);
    }
    return op;
}

void block_allocate_linear(struct block *block, int first, const struct routing *routing, struct bump_allocator *kept)
{
    struct pass *pass = block->pass;
    struct linear op = linear_shape(block, first, routing);
    pass_need_workspace(pass, block->device->linear.workspace(block->device, &op, false));
    if (block->trains) {
        pass_need_workspace(pass, block->device->linear.workspace(block->device, &op, true));
        pass->dintermediate_size = MAX(pass->dintermediate_size, tensor_extent(op.intermediate));
    }
    block->intermediates[first] = bump_alloc(kept, tensor_extent(op.intermediate), 1);
}

void block_allocate(struct block *block, struct pass *pass, int layer, int index, int rows, struct bump_allocator *kept,
                    struct bump_allocator *scratch)
{
    const struct model *model = pass->model;
    memset(block, 0, offsetof(struct block, state));
    block->pass = pass;
    block->device = model->device;
    block->config = &model->config;
    block->kind = block_kind_of(&model->config, index);
    block->settings = model->config.blocks[index].settings;
    block->spec = &model->shard.blocks[index];
    block->weights = model_weights(model, layer, index);
    block->layer = layer;
    block->index = index;
    block->rows = rows;
    block->trains =
        layer < model->config.layers ? pass->batch->backward_through_layers : pass->batch->loss_gradients != NULL;
    block->branch = pass->branch;
    if (block->kind->allocate)
        block->kind->allocate(block, kept, scratch);
    for (int first = 0; first < block->spec->tensor_count; first++)
        if (tensor_spec_begins_dense_set(&block->spec->tensors[first]))
            block_allocate_linear(block, first, NULL, kept);
}

struct cache_spec block_cache_start(const struct block *block)
{
    return shard_cache_before(block->config, &block->pass->model->shard, block->layer, block->index);
}

struct recurrent_states block_allocate_states(const struct block *block, size_t floats, size_t gradient_floats)
{
    struct pass *pass = block->pass;
    int cuts = pass->chunk.recurrence.cut_count;
    struct recurrent_states states = {block_cache_start(block).state_floats,
                                      bump_alloc_tensor(&pass->carried, DTYPE_F32, cuts, (int)floats)};
    if (block->trains)
        states.carried_gradients = bump_alloc_tensor(&pass->carried_gradients, DTYPE_F32, cuts, (int)gradient_floats);
    return states;
}

int block_fused_width(const struct block *block, int first)
{
    int width = 0;
    for (int i = 0; i < tensor_spec_fused_count(block->spec, first); i++)
        width += block_width(block, first + i);
    return width;
}

struct tensor block_columns(const struct block *block, struct tensor tensor, int projection)
{
    int first = 0;
    for (int p = projection; block->spec->tensors[p].fused; p--)
        first += block_width(block, p - 1);
    return tensor_columns(tensor, first, block_width(block, projection));
}

struct linear block_linear(const struct block *block, int first, const struct routing *routing, struct tensor x,
                           struct tensor y)
{
    struct linear op = linear_shape(block, first, routing);
    op.x = x;
    op.y = y;
    op.intermediate.data = block->intermediates[first];
    return op;
}

struct linear_gradients block_gradients(const struct block *block, const struct linear *op, struct tensor dy,
                                        bool accumulates, struct tensor dx)
{
    struct linear_gradients d = {.y = dy, .intermediate = op->intermediate, .x = dx, .accumulates = accumulates};
    d.intermediate.data = block->pass->dintermediate;
    return d;
}

void block_project(const struct block *block, int first, struct tensor x, struct tensor y)
{
    struct linear op = block_linear(block, first, NULL, x, y);
    block->device->linear.forward(block->device, &op);
}

void block_project_backward(const struct block *block, int first, struct tensor x, struct tensor dy, bool accumulates,
                            struct tensor dx)
{
    struct linear op = block_linear(block, first, NULL, x, dy);
    struct linear_gradients d = block_gradients(block, &op, dy, accumulates, dx);
    block->device->linear.backward(block->device, &op, &d);
    block->device->linear.lora_gradients(block->device, &op, &d);
}
