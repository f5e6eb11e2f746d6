/* The worker's side of moving adapters to and from the head. Each transfer has a copy, in host memory, of the
 * parameters that the rank owns, and a thread that sends or fills it. So no command waits for the head's disk.
 *
 * An export makes its copy at COMMAND_EXPORT, and sends it piece by piece, in the order of the file.
 *
 * An import starts at COMMAND_RECEIVE. The head sends each piece to its owner in the first awake replica, and from
 * there it spreads down a binary tree of that rank's peers. COMMAND_IMPORT then puts the copies into the adapter. A
 * replica that parks in between goes on forwarding. One that wakes in between, or that had no memory for its copies,
 * gets the adapter from its neighbour at COMMAND_IMPORT. */
#pragma once

#include "engine/command.h"
#include "engine/worker/peers.h"

#include <sys/queue.h>

struct transfers {
    struct communicator *world;
    const struct peers *peers;
    LIST_HEAD(, adapter_transfer) list; /* the newest first */
};

/* Each carries out the command that it is named after. The first is collective over the replica, and the last over all
 * awake replicas. If the last fails, the adapter is unchanged. */
bool worker_transfer_export(struct transfers *transfers, const struct adapter *adapter, const struct command *command,
                            struct error *err);
void worker_transfer_receive(struct transfers *transfers, const struct adapter *adapter, const struct command *command);
bool worker_transfer_import(struct transfers *transfers, struct adapter *adapter, const struct command *command,
                            struct error *err);

/* Gives up the import into an adapter, if there is one, or with a handle of 0 all imports. */
void worker_transfer_abandon(struct transfers *transfers, uint64_t handle);

/* Starts the thread of the transfer that the last command has made, if any, and frees the transfers that have ended. It
 * is called once that command's reply has been sent. */
void worker_transfer_start(struct transfers *transfers);

/* Abandons all imports, and waits until all threads have ended. */
void worker_transfer_finish(struct transfers *transfers);
