/* The tensors of the MLP, the shared expert and the routed experts. */
#pragma once

#include "kernels/device.h"

struct mlp_tensors {
    struct tensor gate_up; /* kept; the backward pass replaces it with its gradient */
    struct tensor scales;  /* kept: the shared expert's gate logits or the routing weights; a plain MLP has none */
    struct tensor hidden, dhidden, dscales; /* scratch */
};

struct expert_tensors {
    struct routing routing;
    struct mlp_tensors mlp; /* with the routing's permuted rows: one for each pair of a row and a local expert */
    struct tensor dlogits;  /* of the router */
};
