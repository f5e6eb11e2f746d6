/* Writes the records of samples (engine/store/sequence_store.h) while they are decoded.
 *
 * The thread that takes in a replica's reports must not wait for the disk. It only collects summaries, and queues each
 * full part for the tenant's recorder, a task that writes what is queued in one transaction. The sample's result is
 * queued last, and the recorder finishes the future once the record is synced. */
#pragma once

#include "engine/head/sequences/digests.h"
#include "engine/head/tasks.h"
#include "engine/request.h"

struct engine;
struct pending_sample;
struct tenant;

/* One attempt at a sample's record. */
struct recording;

/* Part of a tenant. It is guarded by the engine's lock. */
struct recorder {
    struct engine *engine;
    struct task task;
    TAILQ_HEAD(, queued_write) queue;
    size_t queued_bytes;
    size_t stored_bytes; /* what the tenant's records took when they were last counted */
};

void recorder_init(struct engine *engine, struct tenant *tenant);

/* Frees what is still queued. This is for shutting down, once no task runs. */
void recorder_free(struct recorder *recorder);

/* Only the thread that serves the sample's replica calls these two, and without the engine's lock. */

/* Adds the summary of a completion's next token. Fails if the record cannot be written, now or earlier. */
bool recorder_add(struct pending_sample *pending, int completion, const struct cell *summary, struct error *err);

/* Adds what is left of a sample that has all its outputs, and keeps a copy of its result. */
bool recorder_complete(struct pending_sample *pending, struct result *result, const struct sample_digests *digests,
                       struct error *err);

/* Call one of these two last, with the engine's lock held. The first follows recorder_complete, and leaves the sample's
 * future to the recorder. The second drops what has been recorded of the sample, if anything. */
void recorder_commit(struct pending_sample *pending);
void recorder_abandon(struct pending_sample *pending);

/* The function of the engine's task that drops and deletes records which are no longer needed. */
void recorder_sweep(void *owner);
