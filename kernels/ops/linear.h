/* Linear layers ("projections"): a frozen weight plus LoRA, either dense or as a mixture of experts. */
#pragma once

#include "base/error.h"
#include "kernels/batch.h"
#include "kernels/format.h"
#include "kernels/ops/activation.h"

struct device;

/* A frozen weight matrix of [outputs][inputs], in the layout that the device's `pack` gave it. */
struct matrix {
    const void *data;
    enum dtype dtype; /* of its elements, unless it is quantized */
    int outputs, inputs;
    size_t expert_stride; /* if each expert or head has a matrix: bytes from one to the next */
    struct quantization quantization;
};

/* A GPU's unit of work in a mixture of experts: the permuted rows [first, end), all of one local expert (see `struct
 * routing`). A tile may be empty. */
struct expert_tile {
    int expert, first, end;
};

#define MIN_EXPERT_TILE_ROWS 16
#define MAX_EXPERT_GROUPS 32

/* DeepSeek-V3's router. An expert's score is the sigmoid of its logit, and experts are ranked by score + choice_bias.
 * With groups, a row chooses only within its `top_groups` best, which are ranked by the sum of their two best experts'
 * score + choice_bias. A chosen expert's weight is scale * score. If the routing `normalizes`, that is divided by
 * 1e-20 + the sum of the chosen experts' scores. */
struct sigmoid_router {
    float scale;              /* 0 if the router is a softmax instead */
    int groups, top_groups;   /* the groups are equal runs of two experts or more; 0 without groups */
    const float *choice_bias; /* [experts] */
    float *row_scales;        /* [rows]: `route` sets each to the factor that turns the row's scores into weights */
};

/* A routing says which rows of a batch go to which experts of a mixture of experts.
 *
 * The "local" experts are those whose weights this device holds. Each pair of a row and a local expert that it chose
 * gets one "permuted row". Permuted rows are sorted by expert and then by batch row, so each expert's inputs are
 * contiguous. For example, with top_k = 2, and experts 0 and 1 of three being local:
 *
 *     top_experts    = {{1, 0}, {2, 1}}      row 0 chose experts 1 and 0, and row 1 experts 2 and 1
 *     permuted_rows  = {{1, 0}, {-1, 2}}     expert 2 is not local
 *     starts         = {0, 1, 3}             expert 0 has permuted row 0, and expert 1 has 1 and 2
 *     sources        = {0, 0, 1}
 *
 * A tensor of permuted rows is allocated for the worst case, and its rows from starts[count] on are undefined. */
struct routing {
    const struct batch_description *batch; /* its padding rows go to no expert */
    int experts;                           /* the number of experts in the layer, local or not */
    int top_k;        /* how many experts a row chooses: the highest scores win, and then the lowest index */
    int first, count; /* the local experts are [first, first + count); local indexes count from `first` */
    bool normalizes;  /* the softmax is over the chosen experts only */
    struct sigmoid_router sigmoid;

    /* The caller puts the router's logits in `scores`. `route` replaces them, and fills in the lists below. */
    struct tensor scores;             /* fp32 [rows][experts]: the logits, and then their softmax or sigmoid */
    int *top_experts, *permuted_rows; /* [rows][top_k]: the experts, best first; their permuted rows, or -1 */
    int *starts;                      /* [count + 1]: each local expert's first permuted row, and then the total */
    int *sources;                     /* [permuted rows]: the batch row that each one comes from */
    float *weights;                   /* [permuted rows]: that batch row's weight for the expert */

    /* [routing_max_tiles(MIN_EXPERT_TILE_ROWS)]: how a GPU divides the permuted rows. The CPU does not use it. */
    struct expert_tile *tiles;
};

static inline HOST_DEVICE bool routing_is_sigmoid(const struct routing *routing)
{
    return routing->sigmoid.scale != 0;
}

/* Returns a row's weight for one of its chosen experts, once `route` has made the scores. Only the device may call it.
 */
static inline HOST_DEVICE float routing_weight(const struct routing *routing, size_t row, int expert)
{
    float score = tensor_floats(routing->scores, row)[expert];
    return routing_is_sigmoid(routing) ? score * routing->sigmoid.row_scales[row] : score;
}

/* Returns an upper bound on the number of permuted rows, whichever experts are chosen. */
static inline int routing_max_permuted_rows(const struct routing *routing)
{
    return routing->batch->rows * (routing->top_k < routing->count ? routing->top_k : routing->count);
}

/* Returns an upper bound on the number of tiles of `height` rows, whichever experts are chosen. */
static inline int routing_max_tiles(const struct routing *routing, int height)
{
    int permuted_rows = routing_max_permuted_rows(routing);
    return permuted_rows / height + (routing->count < permuted_rows ? routing->count : permuted_rows);
}

#define LINEAR_MAX_PARTS 4

/* One of the projections of a `struct linear`. */
struct linear_part {
    struct matrix weight;
    const float *bias; /* [outputs], or with a routing [local experts][outputs]; or NULL */
    int lora;          /* the projection's index in each span's `loras`, or -1 if it never has LoRA */
};

/* Projections ("parts") that share an input, such as q, k and v, computed by one call. With W a part's weight, and A
 * and B the LoRA factors of a row's span, each part computes
 *
 *     intermediate = scale * x A'                  the LoRA "shrink", to [rows][LoRA rank]
 *     y            = x W' + bias + intermediate B  whose last term is the LoRA "expand"
 *
 * A row outside all spans has no LoRA term. The parts' outputs lie side by side in y. Without a routing, their packed
 * weights must lie end to end in memory. The parts may differ in format. */
struct linear {
    struct linear_part parts[LINEAR_MAX_PARTS];
    int part_count;
    struct lora_spans spans;
    struct tensor x; /* activations */
    struct tensor y; /* activations or fp32, as for logits and a router; omitted if only `intermediate` is wanted */
    /* The LoRA intermediate: activations of part_count * spans.rank columns, with no padding between rows. The forward
     * pass writes it, and the backward pass reads it. */
    struct tensor intermediate;

    /* If `activation.hidden` is given, the parts are the activation's gate, if it has one, and its up projection. The
     * activation of y is then written to `activation.hidden`. */
    struct activation activation;
    bool keeps_y; /* with an activation: the caller needs y afterwards; if false, y is only scratch memory */

    /* With a routing, each part has one weight for each local expert, and `intermediate` has permuted rows. Without
     * `combines` (gate and up), x has the batch's rows and y has permuted rows. With `combines` (down), x has permuted
     * rows, and each batch row of y is the sum of the results for its permuted rows. Since that x comes scaled
     * by the routing's weights, each permuted row's bias is scaled by its weight too.
     *
     * All experts share the LoRA factor on the side that has the batch's rows: A without `combines`, and B with it. A
     * device may therefore use fewer rows of `intermediate`. */
    const struct routing *routing;
    bool combines;
    bool accumulates; /* the result is added to y, which must be activations, and have the batch's rows */

    void *workspace; /* as many bytes as `linear_ops.workspace` asks for */
};

/* The gradients of a `struct linear`'s tensors, under the same names. All are activations. The caller gives y. */
struct linear_gradients {
    struct tensor y;
    struct tensor intermediate; /* written by `backward`, and read by `lora_gradients` */
    struct tensor x;            /* omitted if the caller does not need it; must not overlap y */
    bool accumulates;           /* the gradient is added to x instead of replacing it */
};

struct linear_ops {
    /* Lets the device choose kernels for a shape of projection. It is called at least once for each shape and format
     * before any projection is computed, and may allocate, compute and wait. The op has only its weights, the types and
     * strides of x and y, and whether there is a routing. NULL on a device that needs no preparation. */
    bool (*prepare)(struct device *device, const struct linear *op, struct error *err);

    /* Returns the workspace's size in bytes. It reads only shapes, so the op's device pointers may be NULL. A workspace
     * need not keep its contents from one call to the next. */
    size_t (*workspace)(const struct device *device, const struct linear *op, bool backward);

    void (*forward)(struct device *device, const struct linear *op);

    /* The backward pass is two calls, so that the caller can recompute op->x between them. `backward` sets
     * d->intermediate and d->x without reading op->x. `lora_gradients` then adds to the gradients of the LoRA factors.
     * Neither reads op->y. */
    void (*backward)(struct device *device, const struct linear *op, const struct linear_gradients *d);
    void (*lora_gradients)(struct device *device, const struct linear *op, const struct linear_gradients *d);

    /* Chooses each row's experts from routing->scores, and fills in the routing's lists. */
    void (*route)(struct device *device, const struct routing *routing);

    /* For an op that combines, and whose one part has a bias: adds the bias's term of the gradient of routing->weights
     * to `dweights`. */
    void (*expert_bias_backward)(struct device *device, const struct linear *op, struct tensor dy, float *dweights);

    /* Given the gradient of routing->weights, sets `dlogits` (activations) to the gradient of the router's logits. */
    void (*route_backward)(struct device *device, const struct routing *routing, const float *dweights,
                           struct tensor dlogits);

    /* Recomputes op->hidden, and replaces `gate_up` with its gradient. If the op has scales, `dscales` must be given,
     * as fp32 or activations, and gets their gradient. */
    void (*activation_backward)(struct device *device, const struct activation *op, struct tensor gate_up,
                                struct tensor dhidden, struct tensor dscales);
};
