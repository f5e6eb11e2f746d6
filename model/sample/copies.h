/* The copies within the KV cache that are to be made before the next step: of a page, or of a recurrent state.
 *
 * A copy is not made when it is asked for, because on a later pipeline stage its source may have yet to be computed,
 * and its destination may still be read. It goes through the stages with the next step instead (step_pipeline.h). */
#pragma once

#include "model/memory/pool.h"

#define MAX_COPIES 1024 /* enough for a step whose sequences all start from their prompts */

struct copy {
    struct tensor to, from; /* fp32, of one shape */
};

struct copies {
    int count;
    struct copy each[MAX_COPIES];
};

/* Collective. Adds a copy to the list. If that is full, it first drains the pool's steps, which must empty it. */
void copies_add(struct copies *copies, struct memory_pool *pool, struct copy copy);

/* Moves all copies to another list, which must be empty. */
void copies_move(struct copies *to, struct copies *from);

/* Makes the copies in their order, and empties the list. */
void copies_run(struct copies *copies, struct device *device);
