/* The settings of DeepSeek-V3's mixture of experts, which Kimi K2, GLM and Nemotron-H have adopted: routed experts with
 * a sigmoid router, and beside them a shared expert that every token goes through. */
#pragma once

#include "model/blocks/experts.h"

/* Reads the routed experts and their router, but not their activation or latent size. On entry, `out` has the family's
 * defaults for `experts`, `experts_per_token`, `size`, `sigmoid_scale`, `groups` and `top_groups`. */
bool deepseek_moe_read(const json_t *json, struct experts_settings *out, struct error *err);

/* A family's defaults, in which those of DeepSeek-V3 and GLM differ. */
struct deepseek_moe_defaults {
    int mlp_size, groups, top_groups;
    bool obeys_mlp_layer_types; /* that list, if it is given, takes the place of first_k_dense_replace */
};

/* Adds the blocks of every layer's module "mlp": an MLP in the dense layers, and shared and routed experts in the
 * others. The caller has added the norm before them. */
bool deepseek_moe_add(const json_t *json, struct deepseek_moe_defaults defaults, struct model_config *config,
                      struct error *err);
