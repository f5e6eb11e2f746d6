/* One batch on its way through the model, and the memory planned for it. */
#pragma once

#include "model/lora/adapter.h"
#include "model/model.h"

/* The recurrent states of the sequences that are being decoded. */
struct state_cache {
    float *data;
    size_t slot_floats; /* all layers', end to end */
};

/* A forest of segments, each tree's together and parents first. The same structure serves training, prefill and
 * decoding. All of it is host memory. */
struct batch {
    int rows, segment_count;
    const struct segment *segments;
    const int32_t *tokens, *positions;     /* [rows] */
    const struct adapter *const *adapters; /* [rows]; NULL for the base model */
    const struct kv_cache *cache;          /* if the segments have pages */
    const struct state_cache *states;      /* likewise */

    int output_rows;    /* at most this many rows need logits, */
    int output_cells;   /* and at most this many logprobs are asked of them */
    bool draws;         /* tokens will be drawn or ranked */
    bool backward;      /* the unembedding will be run backward, */
    bool deep_backward; /* and so will the layers */
};

/* Some rows on their way to logprobs. There is never a whole tokens x vocabulary matrix. */
struct chunk {
    int capacity, rows;
    const int *index;                 /* the batch row of each */
    float *hidden, *normed, *low;     /* [capacity][width] */
    float *logits;                    /* [capacity][the slice's vocabulary] */
    float *all_logits, *draw_scratch; /* [capacity][the whole vocabulary], for draws */

    float *totals, *log_sums;
    float *logprobs; /* [output_cells] */
    struct logits scored;

    /* On the host, for the caller: [output_cells] each. */
    struct cell *asked;
    struct slope *slopes;
    float *fetched;
    int32_t *tokens;
};

struct pass {
    struct model *model;
    const struct batch *batch;
    int low_stride; /* the highest LoRA rank of the batch */

    int context;                  /* the end of the segment that reaches furthest */
    struct recurrence recurrence; /* its slots are each block's own */

    /* The last `kept` layers have activations of their own. Earlier ones share memory with the first of those, and are
     * recomputed. */
    int kept;
    struct layer *layers;
    float **stream; /* [layers + 1]: each layer's input, and the last one's output */
    float *angles, *normed, *branch;
    struct lora_span *spans; /* [rows], on the host */
    struct chunk chunk;

    /* For the backward pass. */
    float *dstream, *dlow;
};

/* Lays the pass out in the model's workspace, which it holds until the next pass begins. Either every rank of the
 * replica succeeds or none does, and nothing after this can fail. */
bool pass_begin(struct pass *pass, struct model *model, const struct batch *batch, struct error *err);

static inline int pass_outputs_of(const struct pass *pass, enum projection projection)
{
    return pass->model->slice.projections[projection].outputs.count;
}

/* A projection of `rows` rows of x, with the adapters of the batch rows in `index`, or of all rows for NULL. It is
 * valid until the next call. */
struct linear pass_linear(struct pass *pass, int layer, enum projection projection, const int *index, int rows,
                          const float *x, float *low);

static inline struct norm pass_norm(const struct pass *pass, const float *x, const float *weight, size_t rows,
                                    int width)
{
    return (struct norm){x, weight, rows, width, pass->model->config.norm_epsilon};
}
