/* A small network of projections with LoRA adapters, which the checks run forward and backward in several batches. */
#pragma once

#include "launcher/selftest/checks/harness.h"

#define NETWORK_ADAPTERS 2
#define NETWORK_LORAS LINEAR_MAX_PARTS /* entries in an adapter's table */

/* A dense network is one `struct linear`. The others are MLPs: gate and up, or up alone, and then down to the input's
 * width. With one part and a gated activation, there is no activation: its outputs go straight into the down
 * projection. */
enum network_kind { NETWORK_DENSE, NETWORK_MLP, NETWORK_SHARED_EXPERT, NETWORK_EXPERTS };

enum adapter_layout {
    /* Some rows have no adapter, the second adapter has a lower LoRA rank and leaves the second part alone, and batches
     * are padded. */
    LAYOUT_IRREGULAR,
    /* As in a real model, the adapters have one LoRA rank, and cover every row and every part. */
    LAYOUT_REGULAR,
    /* One adapter covers all but the first third of the rows. Neither batches nor the rows of factors are padded. */
    LAYOUT_SINGLE,
};

struct network_shape {
    enum network_kind kind;
    int rows, inputs;
    int outputs[LINEAR_MAX_PARTS]; /* of each part of the first projection, up to a zero */
    int lora_rank;
    enum dtype weights;
    bool biased, fp32_output, accumulates;
    enum adapter_layout layout;
    struct routing routing; /* for experts: a shape as routing_make() takes it */
    struct activation_function activation;
    struct quantization quantization[NETWORK_LORAS]; /* of each part; entry 2 is also the down projection's */
};

struct network {
    struct harness *h;
    struct network_shape shape;
    struct linear up, down;                     /* only their parts are set; a dense network has no `down` */
    struct tensor plain_weights[NETWORK_LORAS]; /* of the part with each entry in the adapters' tables */
    struct lora_span spans[NETWORK_ADAPTERS];
    struct lora loras[NETWORK_ADAPTERS][NETWORK_LORAS]; /* with the gradients that every batch starts from */
    struct tensor x, dy;
    struct tensor gates;                 /* the router's logits, or the shared expert's gate */
    struct tensor initial_y, initial_dx; /* if the network accumulates */
};

/* What a batch does to the adapters. */
enum network_adapters { ADAPTERS_AS_GIVEN, ADAPTERS_SECOND_IS_NAN, ADAPTERS_B_IS_ZERO, ADAPTERS_NONE };

struct network_batch {
    int first, rows; /* among the network's rows */
    enum network_adapters adapters;
    bool timed;
};

/* The tensors leave out the batch's padding. One that does not apply has no data. */
struct network_results {
    struct tensor y, dx, dgates;
    struct tensor gradients[NETWORK_ADAPTERS][2 * NETWORK_LORAS]; /* of each A and B */
};

/* Draws the weights, adapters and inputs. */
const struct network *network_make(struct harness *h, const struct network_shape *shape);

/* Runs both passes. If the batch is the whole network as given, each operation is also held to its formula. */
struct network_results network_run(const struct network *network, struct network_batch batch);
