/* The decode scheduler has one thread for each replica, which keeps that replica decoding for as long as it has
 * samples.
 *
 * Each COMMAND_DECODE carries the new and the cancelled samples. The replica then decodes a few steps of all that it
 * has, and replies with their new tokens, from which the thread assembles the results. A training pass can run
 * between two such commands. */
#pragma once

#include "engine/head/state.h"

struct decode_scheduler *decode_scheduler_create(struct group *group, struct error *err);

/* Call once the engine is stopping. Pending samples are dropped, and their clients will send them again. */
void decode_scheduler_destroy(struct decode_scheduler *scheduler);

/* Call the functions below with the engine's lock held. */

/* Takes over a sample whose adapter is loaded, and queues it for the active replica with the least work. */
void decode_scheduler_add(struct decode_scheduler *scheduler, struct pending_sample *pending);

/* Wakes every replica's thread. Call after a replica's state has changed. */
void decode_scheduler_wake(struct decode_scheduler *scheduler);
