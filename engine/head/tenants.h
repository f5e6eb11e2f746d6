/* Who is asking. A tenant is the name of a key, and lasts as long as the engine. */
#pragma once

#include "engine/head/watching/meters.h"
#include "engine/request.h"

struct engine;

struct tenant {
    char name[TENANT_NAME_SIZE];
    bool is_admin;
    uint64_t cache_key; /* for its samples of a base model: what one tenant has asked stays hidden from the others */

    /* Under the engine's lock. */
    uint64_t last_scheduled;   /* at training */
    size_t queued_bytes;       /* of its requests that wait in the journal */
    size_t sample_bytes;       /* that its unfinished samples take */
    int sequences;             /* at work on the replica that is choosing */
    int64_t requests, samples; /* that are unfinished */
    uint64_t steps, failures;
    struct meter trained, sampled; /* tokens */
};

/* NULL if the key is wrong. It never waits for the disk. */
struct tenant *tenants_authenticate(struct engine *engine, const char *key);

/* Reads the state directory's keys anew. */
bool tenants_load_keys(struct engine *engine, struct error *err);

/* Adds it if it is new. */
struct tenant *tenants_get(struct engine *engine, const char *name, struct error *err);
