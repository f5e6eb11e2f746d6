/* The decode scheduler keeps each replica of a group decoding for as long as it has samples, on the threads of a
 * dispatcher (groups/dispatcher.h).
 *
 * Each COMMAND_DECODE carries the new and the cancelled samples. The replica then decodes a few steps of all that it
 * has, and replies with their new tokens, from which the scheduler assembles the results. A training command can run
 * between two such commands. */
#pragma once

#include "engine/head/state.h"

struct decode_scheduler *decode_scheduler_create(struct group *group, struct error *err);

/* Call once the dispatcher has stopped. Pending samples are dropped, and their clients will send them again. */
void decode_scheduler_destroy(struct decode_scheduler *scheduler);

/* Call the functions below with the engine's lock held. */

/* Takes over a sample whose adapter is loaded, and queues it for the active replica with the least work. */
void decode_scheduler_add(struct decode_scheduler *scheduler, struct pending_sample *pending);

/* Has the replica drop a running sample that is no longer wanted. */
void decode_scheduler_cancel(struct decode_scheduler *scheduler, const struct pending_sample *pending);

/* Call after a replica's state has changed. */
void decode_scheduler_wake(struct decode_scheduler *scheduler);
