/* The names under which a model's files store its tensors. */
#pragma once

#include "model/family.h"
#include "model/shard.h"

#define TENSOR_NAME_SIZE 160
#define USUAL_PREFIXES ((struct family_prefixes){"model.", ""})

struct tensor_name {
    char text[TENSOR_NAME_SIZE];
};

/* Returns the name of something `within` a block's module, followed by the suffix. */
struct tensor_name tensor_name_within(const struct model_config *config, struct family_prefixes prefixes, int layer,
                                      int block, const char *within, const char *suffix);

/* Returns the name of a tensor of a block's list, or of its stack if it has one. */
struct tensor_name tensor_name_of(const struct model_config *config, struct family_prefixes prefixes,
                                  const struct tensor_cursor *at);

/* Returns the name of one expert's own tensor, for files without stacks. The suffix is ".weight", for example. */
struct tensor_name tensor_name_of_expert(const struct model_config *config, struct family_prefixes prefixes,
                                         const struct tensor_cursor *at, int expert, const char *suffix);

/* Returns the name of the stored tensor that holds a dense projection's bias. It is stacked as the weight is. */
struct tensor_name tensor_name_of_bias(const struct model_config *config, struct family_prefixes prefixes,
                                       const struct tensor_cursor *at);
