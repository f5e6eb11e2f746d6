/* A mixture of experts: a router sends each token to a few of many feed-forward networks. The ranks of a replica divide
 * the experts between them. */
#pragma once

#include "model/block_kind.h"

struct experts_settings {
    int experts, experts_per_token, size; /* `size` is an expert's intermediate size */
    bool normalizes;                      /* the weights of a token's experts are scaled to sum to 1 */
};

extern const struct block_kind experts_block;

/* Reads the settings under the names that Qwen's models give them. */
bool experts_read(const json_t *json, struct experts_settings *out, struct error *err);
