/* The samples that one replica has been given, and the order in which they start. Running samples are those that have
 * been sent to the replica. All of it is guarded by the engine's lock.
 *
 * Each tenant's samples start in the order of their arrival, until it has enough running to fill a step on each
 * pipeline stage. No tenant waits here for another: the decoder shares its steps among them. */
#pragma once

#include "engine/head/state.h"

struct sample_queue {
    TAILQ_HEAD(, tenant_samples) tenants; /* those that have samples here */
    struct pending_sample_list running;
    int running_count;
    int64_t tokens; /* of all the samples' prompts and longest completions, as a measure of the replica's work */
};

void sample_queue_init(struct sample_queue *queue);

/* Adds a waiting sample. Fails only for lack of memory. */
bool sample_queue_add(struct sample_queue *queue, struct pending_sample *pending, struct error *err);

/* Returns the waiting sample that should start next, or NULL if none may. A sample that is suspected of crashing the
 * workers has the replica to itself. */
struct pending_sample *sample_queue_next(const struct sample_queue *queue, int stages);
void sample_queue_start(struct pending_sample *pending);

/* Makes a running sample the first of its tenant's waiting ones again. */
void sample_queue_undo_start(struct pending_sample *pending);

/* Takes a waiting or running sample out of its queue. */
void sample_queue_remove(struct pending_sample *pending);

/* Moves all samples to `out`, keeping each tenant's in order. */
void sample_queue_take_all(struct sample_queue *queue, struct pending_sample_list *out);
