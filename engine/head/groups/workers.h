/* The head's line to the workers of one group. Any thread may use it: each waits for the replies to its own call. */
#pragma once

#include "collectives/message.h"
#include "engine/command.h"

struct layout {
    int replicas, ranks_per_replica;
    const int *ranks; /* of the world: [replicas][ranks_per_replica] */
};

static inline int layout_workers(const struct layout *layout)
{
    return layout->replicas * layout->ranks_per_replica;
}

struct workers;

/* The layout's ranks must outlive it. All replicas start awake. */
struct workers *workers_create(struct communicator *world, const struct layout *layout, struct error *err);

/* Tells them to exit, and waits until every one has agreed to. */
void workers_dismiss(struct workers *workers);

const struct layout *workers_layout(const struct workers *workers);

/* Waits for every worker's report, and puts it in `reports` under its rank. Fails with the first failure among them,
 * or unless all have loaded the model that `config` describes, from the same weights, on like devices. */
bool workers_await_reports(struct workers *workers, const struct model_config *config, struct report *reports,
                           struct error *err);

/* Unique in the job. */
int workers_new_tag(void);
uint64_t workers_new_handle(void);

/* A command on its way. A worker may be unable to take it until another one's reply has been received, so end a call
 * only after its replies are in. */
struct call {
    int tag;
    int *ranks, count; /* that it went to */
    struct buffer bytes;
    struct pending_send *pending_send;
};

enum { AWAKE_WORKERS = -1, ONE_AWAKE_WORKER = -2, ALL_WORKERS = -3 }; /* or a replica's index */

/* A command without a ticket gets a new one. */
bool workers_begin_call(struct workers *workers, int target, struct command *command, struct call *call,
                        struct error *err);
void workers_end_call(struct call *call);

/* A reply, and the memory that it points into. */
struct received_reply {
    struct reply reply;
    int rank;
    struct buffer bytes;
    struct arena arena;
};
void workers_receive(struct workers *workers, int tag, struct received_reply *out);
void received_reply_free(struct received_reply *received);

/* Receives so many replies, and ends the call. Gives the first failure, or else the gradient's norm if it is wanted. */
bool workers_collect(struct workers *workers, struct call *call, int replies, double *gradient_norm, struct error *err);

/* A whole call of the workers that are awake. */
bool workers_call(struct workers *workers, struct command command, double *gradient_norm, struct error *err);

/* Only one thread may call these. A replica that parks must have no gradient, and nothing more may be asked of it. */
bool workers_wake(struct workers *workers, int replica, struct error *err);
void workers_park(struct workers *workers, int replica);

/* The chunks of a stream. */
void workers_send_chunk(struct workers *workers, const struct call *call, const void *data, size_t size);
void workers_receive_chunk(struct workers *workers, int tag, struct buffer *out);
