/* Decides from all ranks' progress (base/progress.h) whether one of them hangs, and which. Time is counted in the
 * watchdog's ticks.
 *
 * A rank is stalled while it does not advance. A rank that waits for other workers is excused as long as any worker
 * advances in the same command or an earlier one, because all workers get commands in one order, and it may be waiting
 * for that one. A rank that stays stalled without an excuse means a hang.
 *
 * A hang soon stalls other ranks too. The suspects are the stalled ranks of the first of these kinds that has any:
 *
 * 1. Ranks that do not wait for others.
 * 2. Ranks that may be blocked in a collective, as every GPU of a replica is when one of them hangs. Of these, the
 *    suspects are the ones that are furthest behind in their pipeline stage.
 * 3. Ranks that poll for others, or whose GPU is known to wait for another stage. */
#pragma once

#include "base/progress.h"

/* What is known of one rank. It starts as zeros. */
struct stall {
    struct progress latest;
    int64_t stalled_ticks, ticks_since_poll;
    bool advanced; /* during this tick */
    bool suspect;
};

void stalls_record(struct stall *rank, const struct progress *progress);

/* Ends a tick. If a rank has now been stalled for more than `limit` ticks, marks the suspects and returns true. */
bool stalls_tick(struct stall *ranks, int count, double limit);
