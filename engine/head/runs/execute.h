/* Executes one request of a run on the workers: a forward_backward, an optimizer step, saving or loading a checkpoint,
 * and so on. */
#pragma once

#include "engine/head/state.h"
#include "engine/store/journal.h"

/* Everything about one journal entry while the run executes or replays it. */
struct execution {
    struct run *run;
    struct journal_entry entry;
    /* The entry's request, parsed. */
    struct request request;
    struct arena arena;
    double began;

    struct result result;
    struct journal_answer answer; /* what the journal will store; its state starts as ENTRY_NO_OP */

    /* Unless this is RETRY_NEVER, the entry gets no answer now and will be executed again. */
    enum { RETRY_NEVER, RETRY_AFTER_RESTART, RETRY_WITH_MORE_MEMORY } retry;

    /* The answer points to one of these if the request made a checkpoint or a sampler. */
    struct checkpoint_record checkpoint;
    struct sampler_record sampler;
};

/* Executes the request for a run that is loaded, and sets the result. Even a request that fails may have changed the
 * run, and the answer's state says whether it did. A checkpoint that fails to load half-way unloads the run, so that it
 * is restored as it was. */
bool execute_request(struct execution *execution, struct error *err);

/* Lets the store's sweep see the checkpoint file that the request wrote, if any. Call once the answer is stored or
 * given up: the file is deleted unless the answer was stored. */
void execute_unprotect_file(struct execution *execution);
