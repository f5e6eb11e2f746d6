/* Signs that a worker is getting somewhere, which the watchdog's thread collects. There is one set for the process.
 *
 * The watched thread is the one that carries out the head's commands. At any moment it computes, polls for the head or
 * polls for other workers, and each leaves a sign. Code that may compute for more than a second must therefore call
 * progress_advance whenever it has finished a piece of its work. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define PROGRESS_NO_COMMAND UINT64_MAX

struct progress {
    /* What has happened since the last progress_take. Waiting for the head counts as advancing, since it may go on for
     * as long as the head likes. */
    bool advanced, polled_peers;

    int stage;                     /* the worker's pipeline stage; stages differ in their collectives */
    uint64_t command;              /* the current command's place in the head's order, or PROGRESS_NO_COMMAND */
    uint64_t blocking_collectives; /* how many the current command has begun */
};

/* Starts or stops watching the calling thread. While no thread is watched, the process counts as advancing. */
void progress_watch(bool watched);

void progress_set_stage(int stage);

/* Says that the watched thread has moved on to a command, or to waiting for one. */
void progress_set_command(uint64_t command);

/* Says that a piece of work is finished. Any computing thread may call it, and it costs about as much as a load. */
void progress_advance(void);

/* Any thread may call these three, but only the watched one leaves a sign. The first is for code that other threads run
 * too, and the second for a loop that polls for other workers. The last precedes a collective that may block the thread
 * until other workers have joined in: at once or, on a GPU, later. */
void progress_advance_if_watched(void);
void progress_poll_peers(void);
void progress_begin_blocking_collective(void);

struct progress progress_take(void);
