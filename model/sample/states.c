#include "model/sample/states.h"

#include "model/layers/layer.h"

#include <stdlib.h>

#define MOST_STATES ((size_t)4096)
#define CHECKPOINT_SHARE 4 /* checkpoints alone touch one slot in so many */

struct state {
    TAILQ_ENTRY(state) link;
    struct state **owner; /* of a checkpoint */
};

bool states_create(struct states *states, const struct model *model, size_t budget, struct error *err)
{
    *states = (struct states){model->device, .idle = TAILQ_HEAD_INITIALIZER(states->idle)};
    states->cache.slot_floats =
        (size_t)config_count(&model->config, BLOCK_DELTA, model->config.layers) * delta_slot_floats(model);
    size_t size = states->cache.slot_floats * sizeof(float);
    if (size == 0)
        return true;
    /* A job needs one for its prompt and one for a sample. */
    states->count = states->free_count =
        collective_minimum(model->replica, (int)MAX(MIN(budget / size, MOST_STATES), 2));
    states->cache.data = model->device->allocate(model->device, (size_t)states->count * size, err);
    states->all = memory_new((size_t)states->count, sizeof *states->all, err);
    return states->cache.data && states->all;
}

void states_destroy(struct states *states)
{
    if (states->device)
        states->device->release(states->device, states->cache.data);
    free(states->all);
}

int states_slot(const struct states *states, const struct state *state)
{
    return state ? (int)(state - states->all) : -1;
}

static float *data_of(const struct states *states, const struct state *state)
{
    return states->cache.data + (size_t)states_slot(states, state) * states->cache.slot_floats;
}

static struct state *take(struct states *states, const struct state *source, int most_touched)
{
    struct state *state = TAILQ_FIRST(&states->idle);
    if (!state || (state->owner && states->touched < most_touched)) {
        state = &states->all[states->touched++];
    } else {
        TAILQ_REMOVE(&states->idle, state, link);
        if (state->owner)
            *state->owner = NULL;
        state->owner = NULL;
    }
    if (source && source != state)
        states->device->copy(states->device, data_of(states, state), data_of(states, source),
                             states->cache.slot_floats * sizeof(float));
    return state;
}

struct state *states_take(struct states *states, const struct state *source)
{
    if (source && source->owner) {
        struct state *used = *source->owner;
        TAILQ_REMOVE(&states->idle, used, link);
        TAILQ_INSERT_TAIL(&states->idle, used, link);
    }
    states->free_count--;
    return take(states, source, states->count);
}

void states_release(struct states *states, struct state *state)
{
    states->free_count++;
    TAILQ_INSERT_HEAD(&states->idle, state, link);
}

void states_checkpoint(struct states *states, const struct state *source, struct state **owner)
{
    if (states->free_count == 0)
        return;
    struct state *state =
        take(states, source,
             MIN(states->count - states->free_count + CEIL_DIV(states->count, CHECKPOINT_SHARE), states->count));
    state->owner = owner;
    *owner = state;
    TAILQ_INSERT_TAIL(&states->idle, state, link);
}

void states_forget(struct states *states, struct state *checkpoint)
{
    *checkpoint->owner = NULL;
    checkpoint->owner = NULL;
    TAILQ_REMOVE(&states->idle, checkpoint, link);
    TAILQ_INSERT_HEAD(&states->idle, checkpoint, link);
}
