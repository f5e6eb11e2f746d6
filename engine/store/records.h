/* Sessions, runs, samplers and checkpoints, as rows of the database. */
#pragma once

#include "base/age.h"
#include "engine/request.h"
#include "engine/store/store.h"

struct session_record {
    char id[ID_SIZE], tenant[TENANT_NAME_SIZE], resources[RESOURCES_SIZE];
    bool finished;
};

struct run_record {
    int64_t number;
    char id[ID_SIZE], session[ID_SIZE], base_model[MODEL_NAME_SIZE];
    uint64_t fingerprint; /* of the base model's weights */
    struct lora_config lora;
    uint64_t seed;
    int token_budget;
    char tenant[TENANT_NAME_SIZE], group[GROUP_NAME_SIZE], resources[RESOURCES_SIZE];
};

struct sampler_record {
    char id[ID_SIZE], session[ID_SIZE], base_model[MODEL_NAME_SIZE];
    uint64_t fingerprint;
    char path[CHECKPOINT_PATH_SIZE]; /* the checkpoint that it was made from, if any */
    char run[ID_SIZE];               /* empty for the base model */
    int64_t entry;                   /* the journal entry that made it, if it is ephemeral; otherwise 0 */
    /* An inflight sampler answers each new sample with the weights of its run's latest save with kind="inflight". */
    bool inflight;
    char file[STORE_FILE_NAME_SIZE];
};

struct checkpoint_record {
    char path[CHECKPOINT_PATH_SIZE];
    int64_t run;
    enum checkpoint_kind kind;
    char file[STORE_FILE_NAME_SIZE];
    int64_t size, lifetime;
    const char *metadata;
    char recipients[AGE_RECIPIENTS_SIZE];
};

/* records_visit shows a visitor everything that is still in use: first sessions, then runs, samplers and pending
 * entries. */
struct record_visitor {
    void *context;
    bool (*session)(void *context, const struct session_record *session, struct error *err);
    bool (*run)(void *context, const struct run_record *run, struct error *err);
    bool (*sampler)(void *context, const struct sampler_record *sampler, struct error *err);
    bool (*pending_entry)(void *context, const char *run, int64_t entry, size_t size, struct error *err);
};

bool records_visit(struct store *store, const struct record_visitor *visitor, struct error *err);

bool records_add_session(struct store *store, const struct session_record *session, const char *details,
                         struct error *err);

/* Marks the session as finished, and removes its samplers. */
bool records_finish_session(struct store *store, const char *id, const char *reason, const char *detail,
                            struct error *err);

/* Adds the run together with its first request, and fills in its number. If an earlier try has added the run
 * already, this gives that one. */
bool records_add_run(struct store *store, struct run_record *run, const char *metadata, const struct buffer *request,
                     int64_t *entry, struct error *err);

/* Removes the journal and snapshot of a run whose session has finished. Its checkpoints stay. */
bool records_end_run(struct store *store, const struct run_record *run, struct error *err);

/* Adds a sampler. If it has a path, this fills in its file from that checkpoint, and the sampler then keeps the file
 * alive. */
bool records_add_sampler(struct store *store, const char *tenant, struct sampler_record *sampler, struct error *err);
bool records_set_sampler_file(struct store *store, const char *id, const char *file, struct error *err);

bool records_remove_sampler(struct store *store, const char *id, struct error *err);

/* In the functions below, a tenant finds its own checkpoints and published ones, and a NULL tenant finds all. Any
 * other checkpoint, and an expired one, fails with ERROR_NOT_FOUND. */

/* Gives the checkpoint's kind, file, size and recipients, and the run that saved it. */
bool records_find_checkpoint(struct store *store, const char *tenant, const char *path,
                             struct checkpoint_record *checkpoint, struct run_record *run, struct error *err);

/* Finds the checkpoint's file, and keeps it alive for as long as the entry may be replayed. */
bool records_pin_checkpoint(struct store *store, const char *tenant, const char *path, int64_t entry,
                            char file[STORE_FILE_NAME_SIZE], struct error *err);

/* Adds a copied or uploaded checkpoint, with an ended run of its own to hold it. With `source`, it shares that
 * checkpoint's file. If the run exists already, nothing is added. */
bool records_add_copy(struct store *store, struct run_record *run, const char *project, const char *source,
                      struct checkpoint_record *checkpoint, struct error *err);
