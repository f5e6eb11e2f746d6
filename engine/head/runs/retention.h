/* Decides when the journal may forget a result.
 *
 * The server cannot know that a response has arrived, and a link may be down for any length of time. So no clock
 * removes a result. One that has been sent goes only once its run has accepted many further requests, which shows that
 * the client has moved on. One that has not been sent stays until the run ends. */
#pragma once

#include "base/buffer.h"

#include <stdatomic.h>

struct engine;
struct run;

/* Part of a run. */
struct retention {
    _Atomic uint64_t accepted; /* counts the run's requests */

    /* These are guarded by the engine's lock. */
    struct buffer sent; /* struct sent_result, the oldest first */
    size_t sent_bytes;
};

/* Removes the results that are due from the journal. Housekeeping calls this. */
void retention_sweep(struct engine *engine);

/* Call with the engine's lock held, before the run is freed. */
void retention_free(struct run *run);
