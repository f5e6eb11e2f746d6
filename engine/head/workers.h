/* The head's line to the workers. Any thread may use it: each waits for the replies under its own ticket. */
#pragma once

#include "collectives/message.h"
#include "engine/command.h"

struct workers;

struct workers *workers_create(struct communicator *world, const struct layout *layout, struct error *err);

/* Tells them to exit, and waits until every one has agreed to. */
void workers_dismiss(struct workers *workers);

const struct layout *workers_layout(const struct workers *workers);

/* Waits for every worker's report, in rank order, and fails with the first failure among them. It also fails unless
 * all have loaded the model that `config` describes, from the same weights. */
bool workers_await_reports(struct workers *workers, const struct model_config *config, struct report *reports,
                           struct error *err);

int workers_new_ticket(struct workers *workers);
uint64_t workers_new_handle(struct workers *workers);

/* A command on its way. A worker may be unable to take it until another one's reply has been received, so end a call
 * only after its replies are in. */
struct call {
    struct buffer bytes;
    struct posting *posting;
};

enum { ALL_WORKERS = -1, FIRST_WORKER = -2 }; /* or a replica's index */

bool workers_begin_call(struct workers *workers, int target, struct command *command, struct call *call,
                        struct error *err);
void workers_end_call(struct call *call);

/* A reply, and the memory that it points into. */
struct received {
    struct reply reply;
    int replica;
    struct buffer bytes;
    struct arena arena;
};

void workers_receive(struct workers *workers, int ticket, struct received *out);
void received_free(struct received *received);

/* Receives a reply from every worker. Gives the first failure, or else the gradient's norm if that is wanted. */
bool workers_collect(struct workers *workers, int ticket, double *gradient_norm, struct error *err);

/* A whole call of all workers, under a new ticket. */
bool workers_call(struct workers *workers, struct command command, double *gradient_norm, struct error *err);
void workers_drop(struct workers *workers, uint64_t adapter);

/* The chunks of a stream: to all workers, and from the first. */
void workers_send_chunk(struct workers *workers, int ticket, const void *data, size_t size);
void workers_receive_chunk(struct workers *workers, int ticket, struct buffer *out);
