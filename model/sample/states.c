#include "model/sample/states.h"

#include "base/memory.h"
#include "model/model.h"

#include <stdlib.h>

void states_create(struct states *states, struct model *model, struct copies *copies)
{
    size_t size = shard_cache(&model->config, &model->shard).state_floats * sizeof(float);
    *states = (struct states){&model->pool, copies, memory_pool_agree_size(&model->pool, size),
                              TAILQ_HEAD_INITIALIZER(states->idle)};
}

bool states_add(struct states *states)
{
    struct error ignored; /* the cache manages with the slots that it has */
    struct state_slot *state = memory_new(1, sizeof *state, &ignored);
    bool ok = collective_agree(states->pool->replica, state != NULL, &ignored);
    float *data = ok ? memory_pool_add_cache(states->pool, states->size) : NULL;
    if (!data || !state) {
        free(state);
        return false;
    }
    state->data = data;
    TAILQ_INSERT_HEAD(&states->idle, state, link);
    states->count++;
    return true;
}

/* Takes an empty slot if there is one, and otherwise the slot of the least recently used cached state. */
static struct state_slot *take_idle(struct states *states)
{
    struct state_slot *state = TAILQ_FIRST(&states->idle);
    TAILQ_REMOVE(&states->idle, state, link);
    if (state->owner)
        *state->owner = NULL;
    state->owner = NULL;
    return state;
}

void states_shrink(struct states *states, int count)
{
    for (; states->count > count; states->count--) {
        struct state_slot *state = take_idle(states);
        memory_pool_remove_cache(states->pool, state->data, states->size);
        free(state);
    }
}

bool states_has_empty(const struct states *states)
{
    return !TAILQ_EMPTY(&states->idle) && !TAILQ_FIRST(&states->idle)->owner;
}

static struct tensor as_tensor(const struct states *states, const struct state_slot *state)
{
    size_t floats = states->size / sizeof(float);
    return (struct tensor){state->data, DTYPE_F32, 1, (int)floats, floats};
}

static struct state_slot *take_copy(struct states *states, const struct state_slot *source)
{
    struct state_slot *state = take_idle(states);
    if (source && source != state)
        copies_add(states->copies, states->pool, (struct copy){as_tensor(states, state), as_tensor(states, source)});
    return state;
}

struct state_slot *states_take(struct states *states, const struct state_slot *source)
{
    if (source && source->owner) {
        struct state_slot *used = *source->owner;
        TAILQ_REMOVE(&states->idle, used, link);
        TAILQ_INSERT_TAIL(&states->idle, used, link);
    }
    states->in_use++;
    return take_copy(states, source);
}

void states_release(struct states *states, struct state_slot *state)
{
    states->in_use--;
    TAILQ_INSERT_HEAD(&states->idle, state, link);
}

void states_cache_copy(struct states *states, const struct state_slot *source, struct state_slot **owner)
{
    if (states->in_use == states->count)
        return;
    struct state_slot *state = take_copy(states, source);
    state->owner = owner;
    *owner = state;
    TAILQ_INSERT_TAIL(&states->idle, state, link);
}

void states_evict(struct states *states, struct state_slot *cached_state)
{
    *cached_state->owner = NULL;
    cached_state->owner = NULL;
    TAILQ_REMOVE(&states->idle, cached_state, link);
    TAILQ_INSERT_HEAD(&states->idle, cached_state, link);
}
