/* The slots for recurrent states, in a model that has any.
 *
 * Each sequence that has pages has one. Slots that no sequence needs keep checkpoints: the state at the end of a
 * remembered page, without which that page is no use to a later prompt. */
#pragma once

#include "model/model.h"

#include <sys/queue.h>

struct state {
    TAILQ_ENTRY(state) link;
    float *data;          /* all layers', end to end */
    struct state **owner; /* of a checkpoint */
};

struct states {
    struct memory_pool *pool;
    size_t size;                        /* bytes of a slot, or 0 if the model has no states */
    TAILQ_HEAD(state_list, state) idle; /* empty ones first, and then checkpoints, the least recently used first */
    int count, in_use;
};

/* It starts without slots. Collective. */
void states_create(struct states *states, struct model *model);

/* Collective. */
bool states_add(struct states *states);

/* Gives up slots until it has `count`, which must be no fewer than are held. */
void states_shrink(struct states *states, int count);

/* Whether a slot can be taken without losing a checkpoint. */
bool states_has_empty(const struct states *states);

/* One must be free. It starts as a copy of `source`, which may be NULL. */
struct state *states_take(struct states *states, const struct state *source);
void states_release(struct states *states, struct state *state);

/* Keeps a copy in `*owner` if a slot is free, and sets that to NULL again when the slot is needed. */
void states_checkpoint(struct states *states, const struct state *source, struct state **owner);

/* Frees a checkpoint's slot. */
void states_drop_checkpoint(struct states *states, struct state *checkpoint);
