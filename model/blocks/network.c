#include "model/blocks/network.h"

#include "base/text.h"
#include "model/json_file.h"

bool network_check_activation(const json_t *json, struct error *err)
{
    const char *name = json_text_member(json, "hidden_act", NULL);
    return !name || text_equal(name, "silu") || text_equal(name, "swish") ||
           fail(err, ERROR_USER, "hidden_act %s is not supported", name);
}

void network_allocate(struct block *block, struct network *network, const struct routing *routing,
                      struct bump_allocator *kept, struct bump_allocator *scratch)
{
    enum dtype dtype = block->device->activations;
    int rows = routing ? routing_max_permuted_rows(routing) : block->rows, width = block_width(block, GATE);
    *network = (struct network){routing};
    network->gate_up = bump_alloc_tensor(kept, dtype, rows, 2 * width);
    network->activation.hidden = bump_alloc_tensor(scratch, dtype, rows, width);
    network->dhidden = bump_alloc_tensor(scratch, dtype, block->trains ? rows : 0, width);
    if (routing) {
        block_allocate_routed(block, GATE, routing, kept);
        block_allocate_routed(block, DOWN, routing, kept);
    }
}

void network_forward(const struct block *block, const struct network *network, struct tensor y)
{
    struct device *device = block->device;
    struct linear gate_up = block_linear(block, GATE, network->routing, block->pass->normed, network->gate_up);
    gate_up.activation = network->activation;
    gate_up.keeps_y = block->trains;
    device->linear.forward(device, &gate_up);

    struct linear down = block_linear(block, DOWN, network->routing, network->activation.hidden, y);
    down.accumulates = block->accumulates;
    device->linear.forward(device, &down);
}

/* The down projection's input is not kept. swiglu_backward recomputes it, just before the LoRA gradients need it. */
void network_backward(const struct block *block, const struct network *network, struct tensor dy, struct tensor dx)
{
    struct device *device = block->device;
    struct linear down = block_linear(block, DOWN, network->routing, network->activation.hidden, dy);
    struct linear_gradients ddown = block_gradients(block, &down, dy, SET, network->dhidden);
    device->linear.backward(device, &down, &ddown);
    device->linear.swiglu_backward(device, &network->activation, network->gate_up, network->dhidden, network->dscales);
    device->linear.lora_gradients(device, &down, &ddown);

    struct linear up = block_linear(block, GATE, network->routing, block->pass->normed, network->gate_up);
    struct linear_gradients dup = block_gradients(block, &up, network->gate_up, block->accumulates, dx);
    device->linear.backward(device, &up, &dup);
    device->linear.lora_gradients(device, &up, &dup);
}
