#include "model/blocks/network.h"

void network_fuse_gate(struct activation_function function, struct tensor_spec *tensors)
{
    tensors[UP].fused = activation_is_gated(function);
    if (!activation_is_gated(function))
        tensors[GATE] = (struct tensor_spec){0};
}

/* Returns the first of the projections before the activation. */
static int first_projection(const struct network *network)
{
    return activation_is_gated(network->activation.function) ? GATE : UP;
}

void network_allocate(struct block *block, struct network *network, struct activation_function function,
                      const struct routing *routing, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    enum dtype dtype = block->device->activations;
    int rows = routing ? routing_max_permuted_rows(routing) : block->rows, width = block_width(block, UP);
    *network = (struct network){routing, .activation.function = function};
    network->gate_up = bump_alloc_tensor(kept, dtype, rows, block_fused_width(block, first_projection(network)));
    network->activation.hidden = bump_alloc_tensor(scratch, dtype, rows, width);
    network->dhidden = bump_alloc_tensor(scratch, dtype, block->trains ? rows : 0, width);
    if (routing) {
        block_allocate_linear(block, first_projection(network), routing, kept);
        block_allocate_linear(block, DOWN, routing, kept);
    }
}

void network_forward(const struct block *block, const struct network *network, struct tensor x, bool accumulates,
                     struct tensor y)
{
    struct device *device = block->device;
    struct linear gate_up = block_linear(block, first_projection(network), network->routing, x, network->gate_up);
    gate_up.activation = network->activation;
    gate_up.keeps_y = block->trains;
    device->linear.forward(device, &gate_up);

    struct linear down = block_linear(block, DOWN, network->routing, network->activation.hidden, y);
    down.accumulates = accumulates;
    device->linear.forward(device, &down);
}

/* The down projection's input is not kept. activation_backward recomputes it, just before the LoRA gradients need it.
 */
void network_backward(const struct block *block, const struct network *network, struct tensor x, struct tensor dy,
                      bool accumulates, struct tensor dx)
{
    struct device *device = block->device;
    struct linear down = block_linear(block, DOWN, network->routing, network->activation.hidden, dy);
    struct linear_gradients ddown = block_gradients(block, &down, dy, SET, network->dhidden);
    device->linear.backward(device, &down, &ddown);
    device->linear.activation_backward(device, &network->activation, network->gate_up, network->dhidden,
                                       network->dscales);
    if (network->routing && down.parts[0].bias)
        device->linear.expert_bias_backward(device, &down, dy, network->dscales.data);
    device->linear.lora_gradients(device, &down, &ddown);

    struct linear up = block_linear(block, first_projection(network), network->routing, x, network->gate_up);
    struct linear_gradients dup = block_gradients(block, &up, network->gate_up, accumulates, dx);
    device->linear.backward(device, &up, &dup);
    device->linear.lora_gradients(device, &up, &dup);
}
