#include "kernels/cpu/ops/ops.h"

void cpu_install(struct device *device)
{
    linear_install(device);
    attention_install(device);
    indexer_install(device);
    latent_install(device);
    recurrence_install(device);
    rows_install(device);
    streams_install(device);
    ngrams_install(device);
    vision_install(device);
    logits_install(device);
    adamw_install(device);
    dimuon_install(device);
}
