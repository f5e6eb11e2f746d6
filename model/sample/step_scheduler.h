/* Chooses the rows of each decode step, and gives their sequences pages.
 *
 * The tenants take one row each in turn until the step is full, so they get equal shares of it, and what one does not
 * need goes to the others. Each tenant's rows go to its oldest sequences, whether those are prefilling or decoding.
 *
 * If a tenant's completions are more work than it may have in a step, its next step goes on with the younger sequences,
 * until as many have had rows as one step could hold. So a short sample does not wait for a long one to finish.
 *
 * A replica with pipeline stages has a step in flight on each (step_pipeline.h), and the longest sets the pace of all.
 * So the rows are divided evenly among that many steps. A completion waits for the step that draws its token, but a
 * prompt's pieces, and then its completions, follow each other at once. */
#pragma once

#include "model/sample/cache.h"
#include "model/sample/job_queues.h"
#include "model/sample/step.h"
#include "model/sample/work.h"

struct step_scheduler {
    struct model *model;
    struct cache cache;
    struct job_queues queues;
    struct work_model work;
    int max_rows;   /* of a step; below MAX_STEP_ROWS while memory is short */
    uint64_t steps; /* how many it has made, which decides the tenant that takes the first row */
};

/* Collective. Makes the next step, all but its page tables. It may have no rows. A job whose sequence can never get its
 * pages fails. */
void step_scheduler_next(struct step_scheduler *scheduler, struct step *out);

/* Limits steps to half of `rows` until the next job ends, so that they need a smaller pass buffer. */
void step_scheduler_halve_rows(struct step_scheduler *scheduler, int rows);
