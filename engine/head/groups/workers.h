/* Sends commands to the workers of one group, and receives their replies. Any thread may make a call, and each waits
 * only for the replies to its own. */
#pragma once

#include "collectives/message.h"
#include "engine/command.h"

struct group_layout {
    int replicas, ranks_per_replica;
    const int *ranks; /* ranks of the world communicator: [replicas][ranks_per_replica] */
    int stages;       /* of each replica, whose ranks go stage after stage */
};

static inline int group_layout_workers(const struct group_layout *layout)
{
    return layout->replicas * layout->ranks_per_replica;
}

struct workers;

/* The layout's array of ranks must outlive the result. All replicas start awake, which means not parked. */
struct workers *workers_create(struct communicator *world, const struct group_layout *layout, struct error *err);

/* Tells the workers to exit, waits for their replies, and frees `workers`. */
void workers_stop(struct workers *workers);

const struct group_layout *workers_layout(const struct workers *workers);
struct communicator *workers_world(const struct workers *workers);

/* Waits for every worker's report, and puts it in `reports` under the worker's rank. Fails if a worker failed, or
 * unless all have loaded the model that `config` describes, from the same weights, on like devices. */
bool workers_await_reports(struct workers *workers, const struct model_config *config, struct worker_report *reports,
                           struct error *err);

/* Each returns a new number: an MPI tag for a command's replies, or a handle, such as an adapter's, which is
 * never 0 and is larger than all earlier handles. */
int workers_new_tag(void);
uint64_t workers_new_handle(void);

/* A command that is being sent. A worker may be unable to receive it until another worker's reply has been received,
 * so end a call only after its replies are in. */
struct pending_call {
    int tag;
    int *ranks, count; /* the ranks that the command goes to */
    struct buffer bytes;
    struct pending_send *pending_send;
    int first_replica; /* of those ranks */
    uint64_t order;
    struct replica_traffic *replica; /* NULL unless the call goes to one replica */
};

/* A call's `recipients` is one of these, or a replica's index. */
enum { AWAKE_WORKERS = -1, FIRST_AWAKE_REPLICA = -2, ALL_WORKERS = -3 };

/* Starts sending a command, and withdraws its recipients' spares unless it is one itself. If the command has no tag
 * yet, it gets a new one. */
bool workers_begin_call(struct workers *workers, int recipients, struct command *command, struct pending_call *call,
                        struct error *err);
void workers_end_call(struct pending_call *call);

/* Returns whether a call to one replica is the only such call that has not ended, and is the last command that the
 * replica was sent, and has not been withdrawn. */
bool workers_is_only_call(struct workers *workers, const struct pending_call *call);

/* Asks the replica to decline its spare, if it has one that it has not begun. This does not wait. */
void workers_withdraw_spare(struct workers *workers, int replica);

/* A reply, and the memory that it points into. */
struct received_reply {
    struct reply reply;
    struct message message;
    struct arena arena;
};

/* Waits for the next reply that has this tag, from any worker. A reply for which the head has no memory becomes a
 * failed one. */
void workers_receive(struct workers *workers, int tag, struct received_reply *out);
void received_reply_free(struct received_reply *received);

/* Receives that many replies and ends the call. Fails with the first failure among them. `step` may be
 * NULL. */
bool workers_collect(struct workers *workers, struct pending_call *call, int replies, struct step_outcome *step,
                     struct error *err);

/* Sends a command to all awake workers, and collects their replies. */
bool workers_call(struct workers *workers, struct command command, struct step_outcome *step, struct error *err);

/* Only the group's scaler may call these. A replica that parks must hold no gradient, and get no further commands. */
bool workers_wake(struct workers *workers, int replica, struct error *err);
void workers_park(struct workers *workers, int replica);

/* These send and receive a piece of an adapter, after a COMMAND_RECEIVE or COMMAND_EXPORT. `worker` is an index into
 * the layout's ranks. A received piece is a message of message_receive. */
void workers_send_piece(struct workers *workers, int worker, int tag, const void *data, size_t size);
bool workers_receive_piece(struct workers *workers, int worker, int tag, struct message *out, struct error *err);
