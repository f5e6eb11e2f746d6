/* A worker's end of the commands and replies (engine/command.h).
 *
 * MPI moves a large message only while both of its ends call MPI, and a worker may not do that for a whole pass. So
 * while commands come back to back, the `mailbox` thread finishes sending the last reply and receives the next
 * command, and the worker's main thread goes straight from one command to the next. At other times that thread sleeps,
 * and the main thread waits for messages itself. Only the main thread may call these functions. */
#pragma once

#include "collectives/message.h"
#include "engine/command.h"

struct mailbox;

struct mailbox *mailbox_create(struct communicator *world, struct error *err);
void mailbox_destroy(struct mailbox *mailbox);

/* Waits for the next command's message, which stays valid until mailbox_end_command. Fails as message_receive does. */
bool mailbox_begin_command(struct mailbox *mailbox, struct message **out, struct error *err);

/* Sends the reply or, if there is no memory for it, a failure in its place. `reply` is NULL if another rank replies.
 * Nothing that it points to is needed afterwards. */
void mailbox_end_command(struct mailbox *mailbox, const struct command *command, struct reply *reply);

/* Returns whether the head has told this rank that it withdraws the spare. */
bool mailbox_is_withdrawn(struct mailbox *mailbox, const struct command *spare);
