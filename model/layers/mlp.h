/* The tensors of the MLP, the shared expert and the routed experts. */
#pragma once

#include "kernels/device.h"

struct mlp_tensors {
    struct tensor gate_up; /* kept; the backward pass replaces it with its gradient */
    struct tensor scales;  /* kept: the shared expert's switch, or the routing's weights; left out for a plain MLP */
    struct tensor hidden, dhidden, dscales;
};

struct expert_tensors {
    struct routing routing;
    struct mlp_tensors mlp; /* with a row for each place */
    struct tensor dlogits;  /* of the router */
};
