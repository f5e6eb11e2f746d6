/* Ends the job when a rank stops answering, a worker stops making progress, or a transfer between GPUs fails. Otherwise
 * the other ranks would wait for ever.
 *
 * Every rank has a thread that exchanges heartbeats with the head, on a communicator of its own. The heartbeats go
 * on however long the rank computes, and stop only if the process is stopped or the network link is cut. Each carries
 * the rank's progress, from which the head finds a thread, kernel or collective that hangs (engine/stalls.h). */
#pragma once

#include "collectives/world.h"

struct watchdog;

struct watchdog_options {
    double silence_timeout, progress_timeout; /* seconds */

    /* The head calls this just before it ends the job because of a silent or hanging rank. */
    void (*on_failure)(void *context);
    void *context;
};

/* Collective over the world. */
struct watchdog *watchdog_start(struct communicator *world, const struct watchdog_options *options, struct error *err);
void watchdog_stop(struct watchdog *watchdog);
