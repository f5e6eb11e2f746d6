/* The slots that hold recurrent states, in a model with Gated DeltaNet layers.
 *
 * A sequence holds one slot from when it is scheduled until it is released. Any other slot is idle, and is either empty
 * or holds a cached state. A cached state is the state at the end of a page in the prefix cache, and a later prompt can
 * resume only from a page that has one. */
#pragma once

#include "model/model.h"
#include "model/sample/copies.h"

#include <sys/queue.h>

struct state_slot {
    TAILQ_ENTRY(state_slot) link;
    float *data;               /* on the device: the states of all layers, end to end */
    struct state_slot **owner; /* for a cached state, the page's pointer to it; otherwise NULL */
};

struct states {
    struct memory_pool *pool;
    struct copies *copies;
    size_t size;                   /* bytes of a slot, or 0 if the model has no states */
    TAILQ_HEAD(, state_slot) idle; /* empty slots, and then cached states from the least recently used on */
    int count, in_use;             /* all slots, and those that sequences have */
};

/* Collective. Starts without slots. Copies of states are added to `copies`. */
void states_create(struct states *states, struct model *model, struct copies *copies);

/* Collective. Adds an empty slot, or returns false if there is no memory for one. */
bool states_add(struct states *states);

/* Frees idle slots until at most `count` slots remain. `count` must be at least `in_use`. */
void states_shrink(struct states *states, int count);

/* Returns whether a slot can be taken without evicting a cached state. */
bool states_has_empty(const struct states *states);

/* Takes an idle slot for a sequence; there must be one. The slot starts as a copy of `source`, or with undefined
 * contents if that is NULL. */
struct state_slot *states_take(struct states *states, const struct state_slot *source);
void states_release(struct states *states, struct state_slot *state);

/* Copies `source` into an idle slot, if there is one, and points `*owner` at it. When the slot is later reused,
 * `*owner` is set to NULL. */
void states_cache_copy(struct states *states, const struct state_slot *source, struct state_slot **owner);

/* Empties the slot of a cached state, and sets its owner's pointer to NULL. */
void states_evict(struct states *states, struct state_slot *cached_state);
