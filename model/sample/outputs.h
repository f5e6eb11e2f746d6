/* What a step of decoding takes from the logits: drawn tokens, and every logprob that was asked for. */
#pragma once

#include "model/pass/pass.h"
#include "model/sample/job.h"

#define STEP_ROWS 512

/* The rows of a step that need logits. Zeroed is empty. */
struct outputs {
    int count;
    int rows[STEP_ROWS];
    struct sequence *sequences[STEP_ROWS];
    int widest; /* the most cells that a row asks for */
    bool draws;
};

/* Adds the row if the token at that position needs it. */
void outputs_consider(struct outputs *outputs, int row, struct sequence *sequence, int position);

/* After the pass has gone through the layers. It extends the samples, and fills in their jobs' answers. */
void outputs_compute(const struct outputs *outputs, struct pass *pass, const struct detokenizer *detokenizer);
