/* The engine of the head: everything that the API can ask of sessions, runs and samplers.
 *
 * A function that takes a tenant sees only what belongs to that tenant. Any thread may call any function, unless its
 * section says otherwise. */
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
    const char *tokenizer;                  /* the name from which a client should load the tokenizer */
    const char *directory;                  /* where the head finds the model's own files */
    const char *family;                     /* see family_label */
    struct model_config config;
    uint64_t fingerprint;
    uint64_t format_1_fingerprint; /* what adapter files of that format have instead */
    uint64_t vision_fingerprint;   /* 0 if it takes no images */
};

/* A group is a set of like replicas that serve one model. */
struct group_options {
    const char *name;
    struct workers *workers;
    struct served_model model;
    struct bundle replica_resources; /* the custom resources that each replica provides to runs */
    size_t adapter_memory;           /* bytes on each worker for runs and samplers; what does not fit waits on disk */
    size_t offload_above;            /* as in struct memory_limits, for the worker with the least memory */
    enum dtype activations;          /* the workers' type of activations, which decides an adapter's size */
    int token_budget;                /* tokens in a micro-batch, for new runs */
    int first_replica;               /* the first replica's number within the whole job */
    int min_replicas;                /* how many replicas never park */
    int max_replicas;                /* how many replicas the job may be resized to when work queues up */
    double idle_timeout;             /* seconds before a replica parks */
    double release_timeout;          /* seconds before the job is resized to release a parked replica */
};

struct engine_options {
    struct store *store;
    const struct group_options *groups;
    int group_count;

    /* Asks for the job to be restarted with `replicas` replicas of a group. The function must return at once, and
     * may be called again before the restart. It is NULL if nothing could restart the job. */
    void (*resize)(void *context, int group, int replicas, int max_replicas);
    void *context;

    double snapshot_interval; /* the most seconds of a run's work that a restart should have to repeat */
    double session_timeout;   /* seconds of silence after which a session's adapters leave the workers */
    double session_lifetime;  /* seconds of silence after which a session is finished */
    int unnamed_samplers;     /* how many ephemeral samplers a run keeps */
    size_t queue_limit;       /* bytes of a tenant's requests that may wait in the journal */
    double record_lifetime;   /* seconds for which a sample's record is kept after its last use */
    size_t record_limit;      /* bytes of a tenant's records */
    size_t result_memory;     /* bytes for a tenant's results, or 0 for the default */
};

/* Resumes the sessions, runs and pending requests that the store holds. The store and the groups' options must
 * outlive the engine. */
struct engine *engine_start(const struct engine_options *options, struct error *err);

/* Stops and frees the engine. Unfinished requests stay in the journal, and every run with new steps gets a snapshot. */
void engine_stop(struct engine *engine);

/* The API calls the functions below between engine_enter and engine_leave, which keep housekeeping from freeing a
 * session, run or sampler that the call has found. */
void engine_enter(struct engine *engine);
void engine_leave(struct engine *engine);

/* The functions of this section never wait for the database or a sync, so HTTP threads may call them. */

struct store *engine_store(struct engine *engine);

/* Returns the model of a group, or NULL if `group` is past the last one. */
const struct served_model *engine_model(const struct engine *engine, int group);

struct futures *engine_futures(struct engine *engine);
struct failure_log *engine_failures(struct engine *engine);

/* Notes that the client is alive. Returns false if the session is unknown or finished. */
bool engine_heartbeat(struct engine *engine, struct tenant *tenant, const char *session);

enum replica_state engine_replica_state(struct engine *engine, int group, int replica);

/* Sets how many replicas of a group are active. `group` may be NULL if there is only one. `restarts` is set if the
 * job has to be restarted at a new size for that. */
bool engine_scale(struct engine *engine, const char *group, int replicas, bool *restarts, struct error *err);

/* Returns whether the run is waiting for resources or for a replica to wake, and if so sets `reason`. The SDK calls
 * such a run paused. */
bool engine_is_paused(struct engine *engine, const char *run, struct error *reason);

/* Checks the JSON that a client gives as user_metadata["resources"]. The text may be NULL. */
bool engine_check_resources(const char *text, struct error *err);

bool engine_describe_run(struct engine *engine, struct tenant *tenant, const char *id, struct run_record *out,
                         const struct served_model **model, struct error *err);
bool engine_describe_sampler(struct engine *engine, struct tenant *tenant, const char *id, struct sampler_record *out,
                             struct error *err);

struct sample_request {
    const char *sampler; /* the sampler's id, or NULL to sample from `base_model` */
    const char *base_model;
    bool has_seq_id;
    uint64_t seq_id;             /* a request that repeats a seq_id gets the first one's future */
    const struct error *refusal; /* set if the request could not be parsed; its future then fails with this */
    struct sampling_params sampling;
};

/* Returns the model that would compute the sample, which needs no `sampling` yet, or NULL. */
const struct served_model *engine_sample_model(struct engine *engine, struct tenant *tenant,
                                               const struct sample_request *request, struct error *err);

/* Queues a sample, and gives the id of its future. Bad sampling parameters fail the future, not this call. */
bool engine_sample(struct engine *engine, struct tenant *tenant, const struct sample_request *request,
                   struct future_id *out, struct error *err);

/* Cancels the sample that has this future. Does nothing if the sample has finished, or the future is not a sample's. */
void engine_cancel(struct engine *engine, struct tenant *tenant, const char *future);

/* A poll for a sample counts as a heartbeat of its session, since a client that is waiting is not dead. Returns the
 * seconds for which the poll may be held before the next one is due, which may be infinite. */
double engine_note_poll(struct engine *engine, const struct tenant *tenant, const char *future);

/* Notes that the result of one of the run's journal entries is being sent, so that the journal need not keep it for
 * ever. `size` is that of the encoded result. */
void engine_note_sent(struct engine *engine, const char *run_id, int64_t entry, size_t size);

/* The functions of this section wait for the disk. The engine's own threads call them too. */

bool engine_finish_session(struct engine *engine, struct tenant *tenant, const char *id, const char *reason,
                           const char *detail, struct error *err);

/* Gives the run that saved a checkpoint which the tenant may read. */
bool engine_describe_checkpoint(struct engine *engine, struct tenant *tenant, const char *path, struct run_record *out,
                                struct error *err);

/* The functions of this section wait for the disk, and for each tenant only one thread at a time may call them. When a
 * client repeats a request, they return what they returned the first time. */

bool engine_create_session(struct engine *engine, struct tenant *tenant, const char *details, const char *resources,
                           char id[ID_SIZE], struct error *err);

struct create_run_request {
    const char *session;
    uint64_t seq_id;
    const char *base_model; /* may be NULL with a checkpoint */
    const char *metadata;
    const char *resources; /* NULL to use the session's */
    struct lora_config lora;
    uint64_t seed;
    struct load_request from; /* with a path, the run starts from that checkpoint and takes its LoRA settings */
};

bool engine_create_run(struct engine *engine, struct tenant *tenant, const struct create_run_request *request,
                       struct future_id *out, struct error *err);

/* Commits a request to the run's journal, and gives the id of its future. Bad input fails the future, not this call.
 * A `seq_id` of 0 means that the client gave none. `name` is what the log calls the request if it is refused. */
bool engine_submit(struct engine *engine, struct tenant *tenant, const char *run, int64_t seq_id, const char *name,
                   struct request *request, struct future_id *out, struct error *err);

struct create_sampler_request {
    const char *session;
    uint64_t seq_id;
    const char *base_model, *path; /* at least one of the two is given */
};

bool engine_create_sampler(struct engine *engine, struct tenant *tenant, const struct create_sampler_request *request,
                           char id[ID_SIZE], struct error *err);

/* Does what futures_poll does for a future that is no longer in memory, by reading its result from the journal. It
 * leaves `status` as it is if the journal has no such result. */
bool engine_recall_result(struct engine *engine, struct tenant *tenant, const char *future,
                          struct future_status *status, struct error *err);
