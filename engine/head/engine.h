/* The head's engine, as the API sees it. Any thread may call any function, unless its section says otherwise. */
#pragma once

#include "engine/head/futures.h"
#include "engine/head/groups/scaling.h"
#include "engine/head/groups/workers.h"
#include "engine/head/tenants.h"
#include "engine/resources/bundle.h"
#include "engine/store/records.h"

#define MAX_MODEL_NAMES 16

struct engine;

struct served_model {
    const char *names[MAX_MODEL_NAMES + 1]; /* ends with NULL */
    const char *tokenizer;                  /* what a client should load its tokenizer from */
    struct model_config config;
    uint64_t fingerprint;
};

struct group_options {
    const char *name;
    struct workers *workers;
    struct served_model model;
    struct bundle offer;    /* of each replica, to runs */
    size_t adapter_memory;  /* that runs and samplers may take on each worker; the rest wait on disk */
    enum dtype activations; /* of the workers' device, on which an adapter's size depends */
    int token_budget;       /* for new runs */
    int first_replica;      /* replicas are numbered through the whole job */
    int least;              /* replicas that never park */
    int ceiling;            /* replicas that the job may be resized to when work queues up */
    double idle_timeout;    /* seconds before a replica parks */
    double release_timeout; /* and before the job is resized to be rid of it */
};

struct engine_options {
    struct store *store;
    const struct group_options *groups;
    int group_count;

    /* Asks for the job to be restarted with so many replicas of a group. It must return at once, and may be called
     * again meanwhile. NULL if nothing could restart the job. */
    void (*resize)(void *context, int group, int replicas, int ceiling);
    void *context;

    double snapshot_interval; /* seconds of a run's work that a restart should have to repeat at most */
    double session_timeout;   /* seconds of silence after which a session's adapters leave the workers */
    double session_lifetime;  /* and after which it is finished */
    int unnamed_samplers;     /* that a run keeps */
    size_t queue_limit;       /* bytes of a tenant's requests that may wait in the journal */
};

/* Takes up whatever the store holds. The store and the groups' options must outlive the engine. */
struct engine *engine_start(const struct engine_options *options, struct error *err);

/* Leaves unfinished requests in the journal, and snapshots every run that has taken a step since its last. */
void engine_stop(struct engine *engine);

/* Call the functions below between these two, which keep what they find from being freed. They take a tenant where that
 * matters, and then know nothing of what belongs to others. */
void engine_enter(struct engine *engine);
void engine_leave(struct engine *engine);

/* These never wait for the disk. */
struct store *engine_store(struct engine *engine);

/* That of each group in turn, and then NULL. */
const struct served_model *engine_model(const struct engine *engine, int group);

struct futures *engine_futures(struct engine *engine);

/* False if the session is unknown or finished. */
bool engine_heartbeat(struct engine *engine, struct tenant *tenant, const char *session);

enum replica_state engine_replica_state(struct engine *engine, int group, int replica);

/* Has that many replicas of the group active, and no more. `group` may be NULL if there is only one. */
bool engine_scale(struct engine *engine, const char *group, int replicas, bool *restarts, struct error *err);

/* Whether the run is waiting for capacity, and why. */
bool engine_is_paused(struct engine *engine, const char *run, struct error *reason);

/* For what a client gives as user_metadata["resources"], which may be NULL. */
bool engine_check_resources(const char *text, struct error *err);

bool engine_describe_run(struct engine *engine, struct tenant *tenant, const char *id, struct run_record *out,
                         const struct served_model **model, struct error *err);
bool engine_describe_sampler(struct engine *engine, struct tenant *tenant, const char *id, struct sampler_record *out,
                             struct error *err);

struct sample_request {
    const char *sampler;    /* or NULL, with */
    const char *base_model; /* instead */
    bool has_seq_id;
    uint64_t seq_id;             /* a repeated one returns the first request's future */
    const struct error *refusal; /* if the request could not be read, which fails its future */
    struct sampling_params sampling;
};

bool engine_sample(struct engine *engine, struct tenant *tenant, const struct sample_request *request,
                   struct future_id *out, struct error *err);

/* Does nothing unless it is a sample that has not finished. */
void engine_cancel(struct engine *engine, struct tenant *tenant, const char *future);

/* These wait for the disk, and only one thread at a time may call them. A repeated call returns what the first did. */

bool engine_create_session(struct engine *engine, struct tenant *tenant, const char *details, const char *resources,
                           char id[ID_SIZE], struct error *err);
bool engine_finish_session(struct engine *engine, struct tenant *tenant, const char *id, const char *reason,
                           const char *detail, struct error *err);

struct run_request {
    const char *session;
    uint64_t seq_id;
    const char *base_model; /* may be NULL with a checkpoint */
    const char *metadata;
    const char *resources; /* NULL for the session's */
    struct lora_config lora;
    uint64_t seed;
    struct load from; /* if it has a path, the run starts from that checkpoint and takes its LoRA settings */
};

bool engine_create_run(struct engine *engine, struct tenant *tenant, const struct run_request *request,
                       struct future_id *out, struct error *err);

/* Queues a request behind the run's earlier ones. Bad input fails its future, not this call. A seq_id of 0 is none. */
bool engine_submit(struct engine *engine, struct tenant *tenant, const char *run, int64_t seq_id,
                   struct request *request, struct future_id *out, struct error *err);

struct sampler_request {
    const char *session;
    uint64_t seq_id;
    const char *base_model, *path; /* at least one */
};

bool engine_create_sampler(struct engine *engine, struct tenant *tenant, const struct sampler_request *request,
                           char id[ID_SIZE], struct error *err);
bool engine_describe_checkpoint(struct engine *engine, struct tenant *tenant, const char *path, struct run_record *out,
                                struct error *err);

/* Brings the future of an answered entry back from the journal, if its result is still there. */
bool engine_recall(struct engine *engine, struct tenant *tenant, const char *future, struct error *err);
