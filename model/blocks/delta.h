/* Gated DeltaNet: short convolutions of q, k and v, the delta rule, and a gated norm of its output. */
#pragma once

#include "model/block_kind.h"

struct delta_settings {
    int value_heads, key_heads, key_size, value_size;
    bool sigmoid_gate; /* the gated norm has a sigmoid in place of silu */
};

extern const struct block_kind delta_block;

bool delta_read(const json_t *json, struct delta_settings *out, struct error *err);

/* Reads output_gate_type, for a family that obeys it. Qwen3.5's gate is always silu. */
bool delta_read_output_gate(const json_t *json, struct delta_settings *out, struct error *err);
