/* Ends the job when a rank stops answering, or a transfer between GPUs fails: either would be waited out for ever.
 *
 * Every rank has a thread that exchanges beats with the head on a communicator of its own. They flow however long the
 * rank computes, and cease only if the process is stopped or the link is cut. */
#pragma once

#include "collectives/world.h"

struct watchdog;

/* Collective over the world. On the head, `on_failure` is called just before the process ends. */
struct watchdog *watchdog_start(struct communicator *world, double timeout, void (*on_failure)(void *), void *context,
                                struct error *err);
void watchdog_stop(struct watchdog *watchdog);
