/* What the checks of experts need from the checks of routing. */
#pragma once

#include "launcher/selftest/checks/formula.h"

/* Returns a routing with its own copy of the logits and `padding` more rows. Its lists are not filled in. The checks
 * write `shape` as {NULL, experts, top k, first local expert, local experts}, and may set `normalizes` and `sigmoid`.
 */
struct routing *routing_make(struct harness *h, struct routing shape, struct tensor logits, int padding);

/* Gives a shape with a sigmoid router its random choice bias. */
void routing_draw_bias(struct harness *h, struct routing *shape);

/* The permuted rows by their definition, for formulas. */
struct routes {
    const struct routing *routing; /* NULL for a dense projection, where permuted row i is row i of expert 0 */
    struct tensor logits;
    int count;
    int *rows, *experts; /* [count]; each permuted row's batch row, and its expert's local index */
    bool *chosen;        /* [batch rows][experts] */
};

/* Lists the routes of a routing that the device has filled in from `logits`, and requires the counts to agree. The
 * device's memory must be the host's. */
struct routes routing_list_routes(struct harness *h, const struct routing *routing, struct tensor logits);
