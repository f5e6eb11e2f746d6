/* What is going on, for those who watch. It is kept in memory alone, and counts from the server's start. */
#pragma once

#include "engine/head/tenants.h"
#include "engine/head/watching/meters.h"

struct run_view {
    char id[ID_SIZE], base_model[MODEL_NAME_SIZE], group[GROUP_NAME_SIZE];
    const struct tenant *tenant;
    enum run_status { STATUS_IDLE, STATUS_BUSY, STATUS_WAITING, STATUS_ON_DISK, STATUS_ENDED } state;
    int lora_rank;
    int64_t requests; /* that have not been answered */
    int64_t step;     /* -1 until the run has been on the workers */
    struct curve curve;
};

extern const char *const run_state_names[];

/* A copy of what one tenant may see: its own, or for the administrator everybody's. */
struct activity {
    struct tenant *tenants;
    struct run_view *runs; /* by id; a few that have ended lately are among them */
    size_t tenant_count, run_count;
};

bool activity_look(struct engine *engine, const struct tenant *viewer, struct arena *arena, struct activity *out,
                   struct error *err);

/* The rest are for the engine. */
struct run;
struct execution;
/* An entry of that size is joining the run's queue. */
void activity_count_queued(struct run *run, size_t size);
/* It could not be stored after all. */
void activity_count_unstored(struct run *run, size_t size);
/* It is about to be answered. */
void activity_count_answer(const struct execution *execution);
/* With the engine's lock held. */
void activity_count_samples(struct tenant *tenant, const struct result *result, double began);
void activity_remember(struct run *run);
