/* Multi-head latent attention, as in DeepSeek-V3: see kernels/ops/latent.h. */
#pragma once

#include "model/blocks/indexer.h"

struct latent_settings {
    struct latent_shape shape;
    int query_latent; /* q_lora_rank: the queries come from a latent of this size; 0 if straight from the input */
    bool interleaved; /* RoPE rotates adjacent elements */
    bool has_bias;    /* on the projections to the latents, and on the output projection */
    struct rope_settings rope;
    struct indexer_settings indexer; /* for sparse attention; only with a query latent */
};

extern const struct block_kind latent_block;

/* Reads the sizes, the bias and RoPE, but not `interleaved`. On entry, `out` has the family's default sizes. */
bool latent_read(const json_t *json, const struct model_config *config, struct latent_settings *out, struct error *err);
