/* A mixture of experts: a router sends each token to a few of many feed-forward networks. The ranks of a replica divide
 * the experts between them. */
#pragma once

#include "model/block_kind.h"
#include "model/blocks/activation.h"

#define MAX_EXPERTS 4096
#define MAX_EXPERT_SIZE (1 << 16)

struct experts_settings {
    int experts, experts_per_token, size; /* `size` is an expert's intermediate size */
    bool normalizes;                      /* the weights of a token's experts are scaled to sum to 1 */
    struct activation_function activation;
    bool has_bias; /* the router and every projection of every expert have one */

    /* The files have gpt-oss's layout, in which the stacks of experts have the inputs first, the outputs of gate and up
     * alternate, and the router is called "router" and not "gate". */
    bool interleaved;

    /* Only for a sigmoid router: see struct sigmoid_router. Without a scale, the router is a softmax. */
    float sigmoid_scale;
    int groups, top_groups;

    /* Latent experts work on vectors of this size, to which a dense projection takes the block's input, and from which
     * another takes their sum back. The router still reads the whole input. It is 0 for ordinary experts. */
    int latent_size;
    bool latent_has_bias;
};

extern const struct block_kind experts_block;

/* Reads the settings under the names that Qwen's models give them. */
bool experts_read(const json_t *json, struct experts_settings *out, struct error *err);
