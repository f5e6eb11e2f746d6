/* One thread for each replica, which gives it training a pass at a time.
 *
 * Tenants take turns, and within a tenant so do its runs, so a long request holds up a short one by one pass at most.
 * Small pieces of several runs go into the same pass. */
#pragma once

#include "engine/head/state.h"
#include "model/train/plan.h"

/* A request that has been planned. */
struct train_job {
    struct run *run;
    const struct replica_set *replica_set; /* the plan counts replicas within it */
    const struct train_request *training;
    struct train_plan plan;
    struct datum *ordered; /* in the plan's order */
    size_t *starts;        /* of each datum's logprobs, in the request's order */
    float *logprobs;
    bool *computed;                  /* for each of the plan's pieces */
    bool may_overdraw;               /* see memory_pool_allow_overdraft */
    struct memory_shortage shortage; /* set if it fails */
};

struct train_scheduler *train_scheduler_create(struct group *group, struct error *err);

/* Once no lesson is in progress. */
void train_scheduler_destroy(struct train_scheduler *scheduler);

/* Waits until every piece has been computed, and its logprobs are in. After a failure, or if the server is stopping,
 * some may have added to the gradient; a second call goes on with the rest. */
bool train_scheduler_run(struct train_scheduler *scheduler, struct train_job *job, struct arena *arena,
                         struct error *err);
