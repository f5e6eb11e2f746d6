#include "kernels/cpu/ops/ops.h"

void cpu_install(struct device *device)
{
    linear_install(device);
    attention_install(device);
    convolution_install(device);
    delta_rule_install(device);
    routing_install(device);
    rowwise_install(device);
    softmax_install(device);
    adamw_install(device);
}
