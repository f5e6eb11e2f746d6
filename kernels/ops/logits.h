/* Rows of logits: logprobs, the gradient of a loss, and draws. All the lists are in device memory. */
#pragma once

#include "kernels/loss_gradient.h"
#include "kernels/tensor.h"

struct device;

/* A token whose logprob is wanted for some row. A negative token gets an undefined one. */
struct cell {
    int32_t token;
    float logprob;
};

/* The logits of the tokens from `first_token` on: all of them, or one of the parts into which a replica cuts them. */
struct logits {
    struct tensor values; /* fp32 */
    int first_token, shard, shards;

    /* Row i has cells [first_cells[i], first_cells[i + 1]), and all the rows together at most `cell_count`.
     * The lists that go with the cells, such as slopes and choices, are indexed in the same way. */
    struct cell *cells;
    const int32_t *first_cells;
    int cell_count;

    /* What the parts have to add up: [parts][rows] pairs of a maximum and the sum of exp(x - maximum), and then the
     * cells' logits. Each part has zeros where another has its own. */
    float *partial_sums;
    float *logsumexps; /* [rows] */
};

static inline size_t logits_partial_sum_count(const struct logits *logits)
{
    return 2 * (size_t)logits->shards * (size_t)logits->values.rows + (size_t)logits->cell_count;
}

/* Where a part begins, when `count` things are dealt out as evenly as they go. */
static inline ON_DEVICE int part_start(int count, int shard, int shards)
{
    return (int)((int64_t)count * shard / shards);
}

enum choice_kind {
    CHOICE_GIVEN,
    CHOICE_DRAW,
    CHOICE_BEST,      /* the likeliest token, and of equal ones the first */
    CHOICE_NEXT_BEST, /* the one after that of the cell before */
};

/* How the token of a cell is chosen. A draw applies the temperature first, then top-k, then top-p, and keeps all ties
 * at a cut. The token is always in range, even if the logits are NaN. */
struct choice {
    enum choice_kind kind;
    float temperature; /* 0 takes the likeliest */
    int top_k;         /* 0 for no limit */
    float top_p;
    double uniform; /* in [0, 1) */
};

struct logit_ops {
    /* The first sets the totals. Once those of all parts have been added up, the second sets the logprobs. */
    void (*partial_sums)(struct device *device, const struct logits *logits);
    void (*logprobs)(struct device *device, const struct logits *logits);

    /* After those, given a loss's slope for each cell. `dlogits` is activations; if those are fp32, it is the logits.
     */
    void (*backward)(struct device *device, const struct logits *logits, const struct loss_gradient *loss_gradients,
                     struct tensor dlogits);

    /* For the logits of the whole vocabulary. Chooses each cell's token, and gives it the very logprob that it would
     * get from the logits' `shards` on their own. */
    size_t (*sample_workspace)(const struct device *device, int vocabulary);
    void (*sample)(struct device *device, const struct logits *logits, const struct choice *choices, void *workspace);
};
