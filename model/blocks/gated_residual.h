/* The join of a model with several residual streams (kernels/ops/streams.h), which transformers calls a gated residual
 * or a hyper-connection. Its projections are frozen, and every rank of a replica has all of them. */
#pragma once

#include "model/block_kind.h"

struct gated_residual_settings {
    int bottleneck; /* the width between the two projections that compute the gates for reading */
    bool read_only; /* it is the output layer's, and so has no gates for writing */
};

extern const struct block_kind gated_residual_block;

/* Reads the settings, and the config's number of streams. */
bool gated_residual_read(const json_t *json, struct model_config *config, struct gated_residual_settings *out,
                         struct error *err);
