/* What each kind of request does. */
#pragma once

#include "engine/head/state.h"
#include "engine/store/journal.h"

/* One entry of a run, from the journal to its answer. */
struct execution {
    struct run *run;
    struct entry entry;
    struct request request;
    struct arena arena;
    double began;

    struct result result;
    struct answer answer; /* its state starts as ENTRY_NO_OP */

    /* Unless this is RETRY_NEVER, the entry gets no answer now and will be executed again. */
    enum { RETRY_NEVER, RETRY_AFTER_RESTART, RETRY_WITH_MORE_MEMORY } retry;

    /* What the answer may point at. */
    struct checkpoint_record checkpoint;
    struct sampler_record sampler;
};

/* Carries out the request on the workers, which hold the run. Even a request that fails may have had an effect: the
 * answer's state tells. One that fails half-way takes the run off the workers, so that it is restored without it. */
bool execute_request(struct execution *execution, struct error *err);

/* Call once the answer has been stored, or will not be. */
void execute_end_file(struct execution *execution);
