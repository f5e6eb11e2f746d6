/* What a step of decoding takes from the logits: drawn tokens, and every logprob that was asked for. */
#pragma once

#include "model/pass/batch.h"
#include "model/sample/decode_job.h"

#define MAX_STEP_ROWS 512
#define MAX_STEP_CELLS 65536

/* The rows of a step that need logits, with their cells. */
struct outputs {
    int count;
    int32_t rows[MAX_STEP_ROWS], first_cells[MAX_STEP_ROWS + 1];
    struct sequence *sequences[MAX_STEP_ROWS];
    struct chunk chunks[MAX_STEP_ROWS];
    struct cell cells[MAX_STEP_CELLS];
    struct choice choices[MAX_STEP_CELLS];
    bool chooses_tokens; /* some token is to be drawn or ranked */
};

void outputs_clear(struct outputs *outputs);

/* Whether any row at all could still be added. */
bool outputs_can_add_row(const struct outputs *outputs);

/* Adds the row if the token at that position needs it. */
void outputs_add_if_needed(struct outputs *outputs, int row, struct sequence *sequence, int position);

/* Makes them the batch's, in chunks of that many rows at most. */
void outputs_attach(struct outputs *outputs, struct batch *batch, int chunk_rows);

/* Given the cells after the pass, extends the samples and fills in their jobs' answers. */
void outputs_deliver(const struct outputs *outputs, const struct batch *batch, const struct cell *cells,
                     const struct model_config *config, const struct detokenizer *detokenizer);
