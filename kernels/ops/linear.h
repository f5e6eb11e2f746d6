/* Projections by frozen matrices with LoRA, dense or through routed experts. */
#pragma once

#include "base/error.h"
#include "kernels/batch.h"

struct device;

/* A frozen weight, [outputs][inputs] in whatever layout the device's `pack` gave it. */
struct matrix {
    const void *data;
    enum dtype dtype;
    int outputs, inputs;
    size_t expert_stride; /* bytes to the next expert's, if it is the first of several */
};

/* Places [first, end), which belong to one of the experts that are held here. It may be empty. */
struct expert_tile {
    int expert, first, end;
};

#define SHORTEST_EXPERT_TILE 16

/* Which rows go to which experts. A pair of a row and an expert that is held here has a place, in order of experts and
 * then of rows. Tensors that are grouped by expert have a row for each place, and those past the last mean nothing. */
struct routing {
    const struct batch_description *batch; /* its padding rows get no places */
    int experts;
    int top_k;        /* experts for each row: those with the highest scores, and of equal ones the first */
    int first, count; /* the experts that are held here */
    bool normalizes;  /* the softmax is over the chosen alone */

    /* Given the router's logits in `scores`, `route` fills in the rest. */
    struct tensor scores;             /* fp32 [rows][experts]: they become the softmax */
    int *top_experts, *permuted_rows; /* [rows][chosen]: the experts, best first, and their places or -1 */
    int *starts;                      /* [count + 1]: each expert's first place, and then the number of places */
    int *sources;                     /* [places]: the row of each */
    float *weights;                   /* [places] */

    /* [routing_tiles(SHORTEST_EXPERT_TILE)]: the places as a GPU shares them out. Other devices leave it alone. */
    struct expert_tile *tiles;
};

static inline int routing_permuted_rows(const struct routing *routing)
{
    return routing->batch->rows * (routing->top_k < routing->count ? routing->top_k : routing->count);
}

/* How many tiles of this height are enough, whichever experts are chosen. */
static inline int routing_tiles(const struct routing *routing, int height)
{
    int permuted_rows = routing_permuted_rows(routing);
    return permuted_rows / height + (routing->count < permuted_rows ? routing->count : permuted_rows);
}

/* hidden = silu(gate) * up * scale, with one scale for each row. Gate and up are first rounded to the activations'
 * type. */
struct swiglu {
    struct tensor hidden; /* activations */
    struct tensor scales; /* fp32 [rows][1], or left out for ones */
    bool sigmoid;         /* a row's scale is the sigmoid of what is given */
    const int *used_rows; /* if not NULL, the rows from this number on mean nothing, and may be skipped */
};

#define LINEAR_MOST_PARTS 4

struct linear_part {
    struct matrix weight;
    const float *bias; /* [outputs], or NULL; experts have none */
    int lora;          /* its entry in the adapters' tables, or -1 if it is never trained */
};

/* Projections that share an input. For each part, y = x W' + bias + low b, where low = scale x a' for the rows that a
 * span covers. The parts' columns lie side by side in y. Without a routing, their packed weights lie end to end. */
struct linear {
    struct linear_part parts[LINEAR_MOST_PARTS];
    int part_count;
    struct lora_spans spans;
    struct tensor x; /* activations */
    struct tensor y; /* activations, or fp32 for logits and gates; left out if only `intermediate` is wanted */
    /* The LoRA intermediate: activations with no gap between rows, each of part_count * spans.rank columns. The forward
     * pass writes it, and the backward pass reads it. */
    struct tensor intermediate;

    /* If `activation.hidden` is given, the two parts are a gate and an up projection, and it gets their SwiGLU. */
    struct swiglu activation;
    bool keeps_y; /* with an activation: y is needed afterwards, and is not mere scratch */

    /* With a routing there is a weight for each expert, and `intermediate` has a row for each place. So has y, while x
     * has the batch's rows. If the projection `combines`, it is the other way round: a row of y is the sum of its
     * places. All experts share the LoRA factor on the side of the batch's rows, so a device may use fewer rows of
     * `intermediate`. */
    const struct routing *routing;
    bool combines;
    bool accumulates; /* only if it combines: the sum is added to y */

    void *workspace; /* as many bytes as `linear_ops.workspace` asks for */
};

/* The gradients around a `struct linear`. All are activations. */
struct linear_gradients {
    struct tensor y;
    struct tensor intermediate; /* written by `backward`, and read by `lora_gradients` */
    struct tensor x;            /* left out if nothing needs it; it does not overlap y */
    bool accumulates;           /* the gradient of x is added to what is there */
};

struct linear_ops {
    /* Called once for each shape of projection before any is computed, and free to allocate, compute and wait. Only the
     * op's weights, the types and strides of x and y, and whether it has a routing are given. NULL if not needed. */
    bool (*prepare)(struct device *device, const struct linear *op, struct error *err);

    /* Looks at shapes alone, so any pointer to device memory may be NULL. The workspace holds nothing between calls. */
    size_t (*workspace)(const struct device *device, const struct linear *op, bool backward);

    void (*forward)(struct device *device, const struct linear *op);

    /* The backward pass comes in two halves, so that x can be computed again between them: the first sets the gradients
     * of low and x without reading x, and the second adds to the gradients of the factors. Neither reads y. */
    void (*backward)(struct device *device, const struct linear *op, const struct linear_gradients *d);
    void (*lora_gradients)(struct device *device, const struct linear *op, const struct linear_gradients *d);

    void (*route)(struct device *device, const struct routing *routing);

    /* From the gradient of the weights to that of the router's logits, which are activations. */
    void (*route_backward)(struct device *device, const struct routing *routing, const float *dweights,
                           struct tensor dlogits);

    /* Computes `hidden` again, and replaces gate and up with their gradients. `dscales` is given if the scales are,
     * as fp32 or as activations. */
    void (*swiglu_backward)(struct device *device, const struct swiglu *op, struct tensor gate_up,
                            struct tensor dhidden, struct tensor dscales);
};
