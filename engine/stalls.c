#include "engine/stalls.h"

#include <stddef.h>

/* Heartbeats are not in step with the head's ticks, so a sign counts for this share of the limit. */
#define RECENT 0.25

enum stall_kind { STALL_ALONE, STALL_MAYBE_BLOCKED, STALL_POLLING };

void stalls_record(struct stall *rank, const struct progress *progress)
{
    rank->latest = *progress;
    rank->advanced = rank->advanced || progress->advanced;
    if (progress->polled_peers)
        rank->ticks_since_poll = 0;
}

static enum stall_kind kind_of(const struct stall *rank, double limit)
{
    if ((double)rank->ticks_since_poll <= RECENT * limit)
        return STALL_POLLING;
    return rank->latest.blocking_collectives > 0 ? STALL_MAYBE_BLOCKED : STALL_ALONE;
}

static bool is_more_suspect(const struct stall *a, const struct stall *b, double limit)
{
    enum stall_kind kind = kind_of(a, limit);
    if (kind != kind_of(b, limit) || kind != STALL_MAYBE_BLOCKED)
        return kind < kind_of(b, limit);
    return a->latest.command != b->latest.command
               ? a->latest.command < b->latest.command
               : a->latest.stage == b->latest.stage && a->latest.blocking_collectives < b->latest.blocking_collectives;
}

/* A rank that polled just before it hung is excused for a little longer, so one that has been stalled for half the
 * limit is a candidate too. */
static void mark_suspects(struct stall *ranks, int count, double limit)
{
    for (struct stall *rank = ranks; rank < ranks + count; rank++)
        rank->suspect = (double)rank->stalled_ticks > limit / 2;
    for (struct stall *rank = ranks; rank < ranks + count; rank++)
        for (const struct stall *other = ranks; rank->suspect && other < ranks + count; other++)
            rank->suspect = !other->suspect || !is_more_suspect(other, rank, limit);
}

bool stalls_tick(struct stall *ranks, int count, double limit)
{
    uint64_t earliest = PROGRESS_NO_COMMAND; /* the earliest command that has advanced */
    for (const struct stall *rank = ranks; rank < ranks + count; rank++)
        if (rank->advanced && rank->latest.command < earliest)
            earliest = rank->latest.command;
    bool hangs = false;
    for (struct stall *rank = ranks; rank < ranks + count; rank++) {
        bool excused =
            earliest != PROGRESS_NO_COMMAND && earliest <= rank->latest.command && kind_of(rank, limit) != STALL_ALONE;
        rank->stalled_ticks = rank->advanced || excused ? 0 : rank->stalled_ticks + 1;
        rank->ticks_since_poll++;
        rank->advanced = false;
        hangs = hangs || (double)rank->stalled_ticks > limit;
    }
    if (hangs)
        mark_suspects(ranks, count, limit);
    return hangs;
}
