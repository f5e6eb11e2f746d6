/* The micro-batches that wait for one replica, and the commands that are made of them. All of it is guarded by the
 * engine's lock.
 *
 * Tenants take turns by the micro-batch, and so do the runs of one tenant. Small micro-batches of different runs share
 * a pass. A command is one pass, unless the replica has pipeline stages, which only several passes keep busy. None of
 * this changes a bit of a result, because a run's micro-batches stay in the order of its plan. */
#pragma once

#include "engine/head/runs/train_scheduler.h"

/* What the task that waits for a job shares with the queues. */
struct train_progress {
    struct train_job *job;
    int unfinished; /* how many of the job's assignments are still in queues */
    bool failed;
    struct error *err;
    pthread_cond_t finished;
};

/* One replica's part of a job: the micro-batches that the plan gives it, in the plan's order. */
struct assignment {
    TAILQ_ENTRY(assignment) link;
    struct train_progress *progress;
    const struct micro_batch **micro_batches;
    int count;
    int computed;    /* how many of them are done */
    int next;        /* the first that no command has taken */
    int outstanding; /* how many are in commands whose replies are still to come */
    int alone;       /* those before this index get a command each, since a command with several did not fit */

    /* Scratch for making a command: when it and its tenant last had a turn, and the last pass that it is in. */
    uint64_t turn, tenant_turn;
    int pass;
};

struct train_queue {
    struct group *group;
    int replica;
    TAILQ_HEAD(, assignment) assignments;
};

/* The micro-batches of one COMMAND_TRAIN. */
struct train_command {
    int count, passes;
    struct train_choice {
        struct assignment *assignment;
        const struct micro_batch *micro_batch;
        bool shares_pass; /* with the one before it */
    } choices[MAX_TRAIN_ITEMS];
};

void train_queue_init(struct train_queue *queue, struct group *group, int replica);

/* The assignment must have a micro-batch. It leaves the queue once all are computed, or once its job has failed and no
 * command has any of them. The job's last assignment then signals `finished`. */
void train_queue_add(struct train_queue *queue, struct assignment *assignment);

/* Makes the next command, and returns false if there is nothing to compute. `present` is the command that the replica
 * has to finish first, or NULL. */
bool train_queue_take(struct train_queue *queue, const struct train_command *present, struct train_command *out);

/* Takes in the outcome of a command. The caller has stored its logprobs. The micro-batches of a declined command
 * wait again, and lose no turn. */
void train_queue_finish(struct train_queue *queue, const struct train_command *command, const struct reply *reply);
