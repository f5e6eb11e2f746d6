/* A dense feed-forward network: as a plain MLP, or as Qwen's shared expert, whose output a sigmoid gate scales. */
#pragma once

#include "model/block_kind.h"
#include "model/blocks/activation.h"

struct mlp_settings {
    int size; /* the intermediate size */
    bool has_bias;
    struct activation_function activation;
};

extern const struct block_kind mlp_block, shared_expert_block;

/* Reads the size from `size_key`, and a gated activation from hidden_act. */
bool mlp_read(const json_t *json, const char *size_key, struct mlp_settings *out, struct error *err);
