/* Chooses the rows of each decode step, and gives their sequences pages.
 *
 * The tenants take one row each in turn until the step is full, so they get equal shares of it, and what one does not
 * need goes to the others. Each tenant's rows go to its oldest sequences, whether those are prefilling or decoding.
 *
 * If a tenant's completions are more work than it may have in a step, its next step goes on with the younger sequences,
 * until as many have had rows as one step could hold. So a short sample does not wait for a long one to finish. */
#pragma once

#include "model/sample/cache.h"
#include "model/sample/decoder.h"
#include "model/sample/job_queues.h"
#include "model/sample/outputs.h"
#include "model/sample/work.h"

/* The batch of one step, and the arrays that it points at. Segment i belongs to sequences[i]. */
struct step {
    struct batch batch;
    struct segment segments[DECODER_MAX_STEP_SEQUENCES];
    void *const *window_pages[DECODER_MAX_STEP_SEQUENCES];
    struct sequence *sequences[DECODER_MAX_STEP_SEQUENCES];
    struct preceding_tokens preceding_tokens[DECODER_MAX_STEP_SEQUENCES];
    int32_t tokens[MAX_STEP_ROWS], positions[MAX_STEP_ROWS];
    const struct adapter *adapters[MAX_STEP_ROWS];
    struct outputs outputs;
    int64_t work; /* see work.h */
};

struct step_scheduler {
    struct model *model;
    struct cache cache;
    struct job_queues queues;
    struct work_model work;
    int max_rows;   /* of a step; below MAX_STEP_ROWS while memory is short */
    uint64_t steps; /* how many it has made, which decides the tenant that takes the first row */
};

/* Collective. Makes the next step, which may have no rows. A job whose sequence can never get its pages fails. */
void step_scheduler_next(struct step_scheduler *scheduler, struct step *out);

/* Limits steps to half of `rows` until the next job ends, so that they need a smaller pass buffer. */
void step_scheduler_halve_rows(struct step_scheduler *scheduler, int rows);
