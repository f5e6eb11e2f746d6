/* The worker's side of moving adapters to and from the head, in chunks. */
#pragma once

#include "engine/command.h"

#include <sys/queue.h>

/* The exports in progress. Each has a copy of the arrays and a thread that sends them, so training does not wait for
 * the head's disk. */
LIST_HEAD(exports, adapter_export);

/* Copies an adapter's arrays for an export. Nothing is sent yet, so that the command's reply can go first. */
bool worker_transfer_export(struct exports *exports, struct communicator *world, const struct adapter *adapter,
                            const struct command *command, struct error *err);

/* Starts sending the export that was just copied, if any, and frees those that have been sent. */
void worker_transfer_send_exports(struct exports *exports);

/* Waits until all exports have been sent. */
void worker_transfer_finish_exports(struct exports *exports);

/* Receives the arrays of a COMMAND_IMPORT into the adapter. After a failure, the adapter holds only some of them. */
bool worker_transfer_import(struct communicator *world, struct adapter *adapter, const struct command *command,
                            struct error *err);
