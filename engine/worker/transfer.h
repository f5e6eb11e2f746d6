/* Adapters on their way between the head and a worker. */
#pragma once

#include "engine/command.h"

#include <sys/queue.h>

/* Exports in progress. Each has a copy of its arrays and a thread to send them, so training need not wait for a disk.
 */
LIST_HEAD(exports, export);

/* Copies the arrays. Nothing is sent before worker_transfer_send_exports, so that the reply can go first. */
bool worker_transfer_export(struct exports *exports, struct communicator *world, const struct adapter *adapter,
                            const struct command *command, struct error *err);
void worker_transfer_send_exports(struct exports *exports);
void worker_transfer_finish_exports(struct exports *exports);

void worker_transfer_import(struct communicator *world, struct adapter *adapter, const struct command *command);
