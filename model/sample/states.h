/* The slots for recurrent states, in a model that has any.
 *
 * Each sequence that has pages has one. Slots that no sequence needs keep checkpoints: the state at the end of a
 * remembered page, without which that page is no use to a later prompt. */
#pragma once

#include "model/pass/pass.h"

#include <sys/queue.h>

struct states {
    struct device *device;
    struct state_cache cache;
    struct state *all;
    TAILQ_HEAD(state_list, state) idle; /* empty ones first, and then checkpoints, the least recently used first */
    int count, touched, free_count;
};

/* As many slots as fit in `budget` bytes on every rank of the replica. Collective, but it does not agree on success. */
bool states_create(struct states *states, const struct model *model, size_t budget, struct error *err);
void states_destroy(struct states *states);

/* One must be free. It starts as a copy of `source`, which may be NULL. */
struct state *states_take(struct states *states, const struct state *source);
void states_release(struct states *states, struct state *state);
int states_slot(const struct states *states, const struct state *state);

/* Keeps a copy in `*owner` if a slot is free, and sets that to NULL again when the slot is needed. */
void states_checkpoint(struct states *states, const struct state *source, struct state **owner);

/* Frees a checkpoint's slot. */
void states_forget(struct states *states, struct state *checkpoint);
