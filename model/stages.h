/* Cuts a model into pipeline stages of whole layers. The first stage also has the embedding, and the last the output
 * layer. The cuts depend on the config alone, and give the stages about the same arithmetic for each token. */
#pragma once

#include "model/shard.h"

/* Returns the most stages that the model can have. Each needs a layer, and layers that share the selection of a sparse
 * attention stay together. */
int stages_max(const struct model_config *config);

/* Returns the layers of one of `stages`, which must not exceed stages_max. The output layer is not among them. */
struct range stages_layers(const struct model_config *config, int stage, int stages);
