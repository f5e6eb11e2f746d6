/* A report is what the decoder has computed since its last one: the new tokens and logprobs of each sequence, and the
 * jobs that have ended. The decoder keeps no results. The head assembles them from the reports, whose size is bounded
 * however large a result is.
 *
 * A sequence's outputs come in the order of their positions, and each comes once, even if the sequence is preempted. */
#pragma once

#include "base/error.h"
#include "kernels/ops/logits.h"

/* The `completion` of an output that belongs to the prompt. */
#define OUTPUT_OF_PROMPT (-1)

/* What was computed from the logits at one position of a sequence. sampling_wanted_cells says what its cells are. */
struct decode_output {
    uint64_t job; /* the job's id */
    int completion, position;
    int first_cell; /* an index into the report's `cells` */
    bool stopped;   /* the drawn token completed a stop condition */
};

/* A job that has left the decoder, or was refused. Its last outputs may be in the same report. */
struct decode_ending {
    uint64_t job;
    int cached_tokens; /* how many of the prompt's tokens the prefix cache supplied */
    bool failed;
    struct error error;
};

struct decode_report {
    int output_count, cell_count, ending_count;
    const struct decode_output *outputs;
    const struct cell *cells;
    const struct decode_ending *endings;
};
