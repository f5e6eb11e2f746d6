/* The blocks that layers are made of, and what they share.
 *
 * A block reads the normalized stream and contributes to the pass's `branch`: its rank's term of a sum over the
 * replica. Going backward it reads `dstream`, and contributes in the same way to the gradient of the normalized stream.
 */
#pragma once

#include "model/pass/carver.h"
#include "model/pass/pass.h"

/* Each block's tensors, [rows][width]: first those that are kept for the backward pass, and then its scratch. */
struct attention_tensors {
    float *raw_q, *raw_k; /* before the head norms; without those, the same memory as q and k */
    float *q, *k, *v, *gates, *attended, *log_sums;

    float *with_gates, *gated; /* without gates, the same memory as raw_q and attended */
    float *dq, *dk, *dv, *dattended, *dgates;
    void *workspace;
};

struct delta_tensors {
    float *sums[3], *mixed[3]; /* of q, k and v, in their convolutions and after them */
    float *z, *a, *b, *decays, *strengths, *surprises, *out;

    float *raw, *q, *k, *normed, *gated, *slots;
    struct delta_gradients d;
};

struct mlp_tensors {
    float *gate, *up;
    float *openness; /* of a shared expert's switch, or the weights of routed ones */

    float *hidden, *gated, *dhidden, *dopenness;
};

struct expert_tensors {
    struct routing routing;
    struct mlp_tensors mlp;

    float *grouped, *dgrouped;
};

struct layer {
    struct pass *pass;
    struct device *device;
    const struct model_config *config;
    const struct layer_weights *weights;
    int index, rows;
    float *middle; /* the residual stream between its halves */
    float *low[PROJECTION_COUNT];
    struct attention_tensors attention;
    struct delta_tensors delta;
    struct mlp_tensors mlp;
    struct expert_tensors experts;
};

/* The first block of a half sets its result, and a later one adds to it. `dnormed` is NULL if nothing needs it. */
struct block_kind {
    void (*carve)(struct layer *layer, struct carver *kept, struct carver *scratch);
    void (*forward)(const struct layer *layer, const float *normed);
    void (*backward)(const struct layer *layer, const float *normed, float *dnormed);
};

extern const struct block_kind attention_block, delta_block, mlp_block, shared_expert_block, experts_block;

/* Returns how much scratch it needs, which may be NULL while sizes are added up. */
size_t layer_carve(struct layer *layer, struct pass *pass, int index, struct carver *kept, char *scratch);

void layer_forward(const struct layer *layer);
void layer_backward(const struct layer *layer);

/* For the blocks. */

enum { SET = false, ADD = true };

void layer_project(const struct layer *layer, enum projection projection, const float *x, float *y);
void layer_project_backward(const struct layer *layer, enum projection projection, const float *x, const float *dy,
                            bool accumulate, float *dx);

/* As wide as the projection's output. */
static inline float *layer_carve_like(const struct layer *layer, struct carver *carver, enum projection projection)
{
    return carve_rows(carver, layer->rows, pass_outputs_of(layer->pass, projection));
}

/* One slot of the state cache has this many for each delta layer. */
size_t delta_slot_floats(const struct model *model);
