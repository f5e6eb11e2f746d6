/* Ends the job when a rank stops answering or a transfer between GPUs fails. Otherwise the other ranks would wait
 * for ever.
 *
 * Every rank has a thread that exchanges heartbeats with the head, on a communicator of its own. The heartbeats go
 * on however long the rank computes, and stop only if the process is stopped or the network link is cut. */
#pragma once

#include "collectives/world.h"

struct watchdog;

/* Collective over the world. When the head finds a silent rank, it calls `on_failure` just before it ends the job. */
struct watchdog *watchdog_start(struct communicator *world, double timeout, void (*on_failure)(void *), void *context,
                                struct error *err);
void watchdog_stop(struct watchdog *watchdog);
