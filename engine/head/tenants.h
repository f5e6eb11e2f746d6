/* A tenant is a user of the server, known by the name of its API key. A tenant is never freed before the engine. */
#pragma once

#include "engine/head/monitoring/failures.h"
#include "engine/head/monitoring/meters.h"
#include "engine/head/sequences/recorder.h"
#include "engine/head/tasks.h"
#include "engine/request.h"

#include <sys/queue.h>

struct engine;
TAILQ_HEAD(pending_sample_list, pending_sample);

/* What a tenant may have only so many of. */
enum held_kind {
    HELD_SESSIONS,
    HELD_RUNS,
    HELD_SAMPLERS,
    HELD_REQUESTS, /* pending journal entries */
    HELD_KINDS,
};

/* A tenant's part of one group's adapter memory. It is scratch for the functions that decide about samplers. */
struct sampler_share {
    size_t bytes;
    int idle;
    bool is_full, gives_way;
};

struct tenant {
    char name[TENANT_NAME_SIZE];
    bool is_admin;
    /* The workers know the tenant by this handle. It is also the prefix cache's key for its samples of a base model, so
     * that tenants share no pages. */
    uint64_t handle;
    struct task_share threads; /* for the tasks of its runs and samplers */
    struct key_failures failures;

    /* The fields below are guarded by the engine's lock. */
    bool is_revoked;         /* there is no key of its name now */
    uint64_t last_scheduled; /* when one of its micro-batches was last computed */
    size_t queued_bytes;     /* the size of its pending journal entries */
    size_t sample_bytes;     /* the size of its pending samples */
    int64_t held[HELD_KINDS];
    int64_t samples;                    /* how many are pending */
    struct pending_sample_list backlog; /* its samples that wait for memory for their results */
    size_t sent_results;                /* how many results its runs' struct retention list */
    size_t executing_bytes;             /* the size of the large requests that its runs have in memory */
    TAILQ_HEAD(, run) awaiting_memory;  /* its runs whose next requests do not fit beside those */
    struct sampler_share share;
    uint64_t steps;
    struct meter trained, sampled; /* tokens */
    struct tenant_digests digests;
    struct recorder recorder;
};

/* Returns the tenant that has this API key, or NULL. It never waits for the disk. */
struct tenant *tenants_authenticate(struct engine *engine, const char *key);

/* Reads the keys from the state directory, replacing those in memory. Cancels the samples of revoked keys. */
bool tenants_load_keys(struct engine *engine, struct error *err);

/* Returns the tenant of that name, and adds it first if it is new. */
struct tenant *tenants_get(struct engine *engine, const char *name, struct error *err);

/* Fails, naming the limit, if the tenant may not have one more of that kind. What a start finds stored is not checked.
 */
bool tenants_check_room(struct engine *engine, const struct tenant *tenant, enum held_kind kind, struct error *err);
