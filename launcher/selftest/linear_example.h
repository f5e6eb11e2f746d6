/* Projections with two adapters, which the checks run forward and backward in several batches. */
#pragma once

#include "launcher/selftest/trial.h"

#define EXAMPLE_ADAPTERS 2
#define EXAMPLE_ENTRIES LINEAR_MOST_PARTS /* in an adapter's table */

/* A group is one projection. The others are SwiGLU networks: gate and up, and then down to the width of the input. */
enum example_kind { EXAMPLE_GROUP, EXAMPLE_MLP, EXAMPLE_SHARED_EXPERT, EXAMPLE_EXPERTS };

struct example_shape {
    enum example_kind kind;
    int rows, inputs, outputs[LINEAR_MOST_PARTS], rank;
    enum dtype weights;
    bool biased, precise, accumulates;

    /* Like a real model's: the adapters have one LoRA rank, and cover every row and every part. Otherwise there are
     * rows without one, the second has a lower LoRA rank and leaves the second part alone, and batches are padded. */
    bool regular;

    struct routing routing; /* of experts: its numbers alone */
};

struct example {
    struct trial *trial;
    struct example_shape shape;
    struct linear up, down; /* their parts alone; a group has no down */
    struct lora_span spans[EXAMPLE_ADAPTERS];
    struct lora loras[EXAMPLE_ADAPTERS][EXAMPLE_ENTRIES]; /* with the gradients that every batch starts from */
    struct tensor x, dy, gates, old_y, old_dx;            /* the gates are the router's logits, or the switch */
};

enum example_adapters { ADAPTERS_AS_GIVEN, ADAPTERS_SECOND_IS_NAN, ADAPTERS_B_IS_ZERO, ADAPTERS_NONE };

struct example_batch {
    int first, rows; /* among the example's */
    enum example_adapters adapters;
    bool timed;
};

struct example_results {
    struct tensor y, dx, dgates;
    struct tensor gradients[EXAMPLE_ADAPTERS][2 * EXAMPLE_ENTRIES]; /* of each A and B; empty if there is none */
};

struct example *example_make(struct trial *trial, const struct example_shape *shape);
struct example_results example_run(const struct example *example, struct example_batch batch);

/* A tensor of NaNs. */
struct tensor example_blank(struct trial *trial, enum dtype dtype, int rows, int width);

/* A routing with these numbers and its own copy of the logits, to which it adds `padding` rows. */
struct routing *example_routing(struct trial *trial, const struct routing *numbers, struct tensor logits, int padding);
