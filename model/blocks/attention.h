/* Grouped-query attention with rotary positions in most families, and in some with head norms, a sliding window, sinks
 * or a gate on its output. */
#pragma once

#include "model/blocks/indexer.h"

#define MAX_HEADS 4096

struct attention_settings {
    int query_heads, key_heads, head_size;
    bool head_norms; /* queries and keys are normalized, head by head, before RoPE */
    bool gated;      /* each query is followed by a gate for its head's output */
    bool qkv_bias, output_bias;
    bool sinks;  /* each head has a learned score that takes a share of its softmaxes */
    int window;  /* a token attends to this many last positions, its own included; 0 for all. See window.h */
    float scale; /* multiplies the scores; 0 means 1 / sqrt(head_size) */
    struct rope_settings rope;
    struct indexer_settings indexer; /* for sparse attention; not with a window */
};

/* What a family's attention is where config.json does not say. */
struct attention_defaults {
    int key_heads, head_size; /* 0 to derive them from the number of query heads */
    struct rope_defaults rope;
    bool obeys_attention_bias; /* that key gives all four projections a bias */
    bool without_rope;         /* the family has no RoPE, or reads it for itself */
};

extern const struct block_kind attention_block;

/* Reads the heads, the biases and RoPE. It leaves the other settings as the family has set them. */
bool attention_read(const json_t *json, const struct model_config *config, struct attention_defaults defaults,
                    struct attention_settings *out, struct error *err);
