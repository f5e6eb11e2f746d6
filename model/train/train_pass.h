/* One training pass on one stage: its batch, its forward pass with the loss's gradient, and its results. */
#pragma once

#include "model/pass/pass.h"
#include "model/train/packing.h"

struct train_pass {
    /* The caller sets these. */
    const struct train_input *inputs;
    int input_count;
    struct pass *pass;
    float *outputs; /* gets those of each datum in turn: see datum_output_count */

    struct packed_batch packed;
    struct output_chunk *chunks;
    int loss_chunk_count;                 /* the chunks with a loss, which come first */
    struct loss_gradient *loss_gradients; /* for each cell */
    double *sequence_log_ratios;          /* for each datum */
};

/* Builds the batch in `arena`, and initializes the pass. It fails only for lack of memory, and is not collective. */
bool train_pass_prepare(struct train_pass *training, struct model *model, struct arena *arena, struct error *err);

/* On the last stage, after transformer_forward: computes the logprobs, and runs the unembedding backward. */
void train_pass_compute_loss(struct train_pass *training);

/* On the last stage: waits for the device, and sets `outputs`. */
void train_pass_download_outputs(struct train_pass *training);
