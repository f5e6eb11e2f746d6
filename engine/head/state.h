/* The engine's state. Sessions, runs and samplers are freed only by the keeper, once nothing refers to them. */
#pragma once

#include "base/table.h"
#include "base/thread.h"
#include "engine/head/engine.h"
#include "engine/head/files/transfer.h"
#include "engine/head/groups/group.h"
#include "engine/head/runs/lifecycle.h"
#include "engine/head/tasks.h"
#include "engine/head/watching/activity.h"
#include "engine/store/crash_counters.h"

#include <stdatomic.h>

struct session {
    char id[ID_SIZE], resources[RESOURCES_SIZE];
    struct tenant *tenant;
    int users; /* runs and samplers, as the keeper last counted them */
    atomic_bool finished;
    _Atomic double last_heard; /* counted from this start, so time that the server was down is no silence */
};

/* The gradient that a run has accumulated since its last optimizer step. */
enum gradient_state {
    GRADIENT_NONE,
    GRADIENT_ACCUMULATING,
    GRADIENT_INCOMPLETE, /* a forward_backward failed, so the next optim_step discards the gradient and fails too */
};

/* The state of a run's adapter on the workers. Only the run's task changes it, and other threads read only the atomic
 * fields and, with the engine's lock held, the replica set. */
struct loaded_state {
    _Atomic uint64_t adapter; /* the adapter's handle, or 0 if the run is not loaded */
    _Atomic int64_t steps;    /* optimizer steps taken, or -1 until the run is first loaded */
    int64_t cursor;           /* the last journal entry that the run has taken */
    int64_t boundary;         /* the last entry that ended a step; a snapshot always stands at such an entry */
    int64_t snapshot_entry;   /* the entry at which the stored snapshot stands */
    enum gradient_state gradient;
    struct replica_set replica_set; /* the replicas that hold parts of the gradient */

    /* Since the last forward_backward, the gradient was reduced onto one replica so that a draining one could park. */
    bool reduced;

    int answered;           /* entries answered since the run was loaded */
    int unsaved_entries;    /* entries taken since the last snapshot */
    double unsaved_seconds; /* the work that replaying those entries would repeat */
};

/* What the status page shows of a run. It is guarded by the engine's lock. */
struct run_stats {
    int64_t requests; /* not yet answered */
    struct {
        double tokens, seconds, loss, weight;
    } step; /* sums over the step in progress */
    struct curve curve;
};

/* One client's adapter and optimizer. runs/lifecycle.h describes its states. */
struct run {
    /* These fields never change. */
    struct engine *engine;
    struct run_record record;
    struct session *session;
    struct group *group; /* NULL if no group can serve the run */

    /* These are changed only with the engine's lock held. */
    enum run_state state;
    struct claim *resource_claim; /* on the group's resource budget, granted or queued; or NULL */
    struct claim *memory_claim;   /* on the group's memory budget, likewise */
    int64_t newest_sampler;       /* the journal entry of the run's newest ephemeral sampler */
    struct sampler *inflight;     /* the newest of its inflight samplers, to which the older ones forward samples */
    int users;                    /* samplers that refer to the run, as housekeeping last counted them */
    struct run_stats stats;

    /* These belong to the run's task. Other threads read the atomic ones. */
    struct task task;
    struct loaded_state loaded;
    bool was_loaded;                 /* the run is not new, so loading it counts as a restore */
    struct memory_shortage shortage; /* the worst that its passes have met, which enlarges its memory claim */
    _Atomic double last_used;
    _Atomic int64_t uncommitted_sampler; /* the entry of a new sampler whose database row is still to come, or 0 */

    /* Any thread sets this when a sample needs an ephemeral sampler that only a replay of the run can rebuild. */
    atomic_bool replay_requested;

    /* A forward_backward could not be stored, and the journal does not show that yet. Only engine_submit uses this. */
    bool lost_gradient;

    /* Snapshots are written by a second task. The run's task owns `snapshot` until it sets `snapshotting`, and owns it
     * again once the saving task has cleared that flag. */
    struct task saving_task;
    atomic_bool snapshotting;
    struct {
        struct export export;
        int64_t entry;
        bool failed;
        double seconds, ended_at; /* how long the last snapshot took, and when the last one failed */
    } snapshot;
};

/* A request for samples that the workers have not finished. */
struct pending_sample {
    TAILQ_ENTRY(pending_sample) link;
    struct future_id future;
    struct sampler *sampler;
    struct tenant *tenant;
    double submitted_at;
    size_t size; /* that it counts for among the tenant's sample bytes */
    bool fresh;  /* it is about to be sent to the workers */
    bool cancelled;
    struct decode_item item;
    uint64_t crash_key; /* the same when a client sends it again */
    int crashes;
    struct buffer bytes; /* what the sampling points into */
    struct arena arena;
};

TAILQ_HEAD(pending_sample_list, pending_sample);

/* Under the engine's lock, except for what never changes. */
struct sampler {
    struct engine *engine;
    struct sampler_record record;
    struct session *session;
    struct group *group; /* NULL if none has its weights */
    struct run *run;     /* that published it, if it is unnamed */
    uint64_t adapter;    /* 0 if the workers do not hold it */
    size_t size;         /* that it takes on each of them */
    int users;           /* orders and saves that need it to stay there */
    bool saving;         /* one of those is writing its file */
    double last_used;
    bool retired; /* it is one unnamed sampler too many, and is on its way out */
    TAILQ_ENTRY(sampler) lru_link;
    struct pending_sample_list waiting; /* for it to get there */
    struct task task;
};

#define REMEMBERED_RUNS 32

struct engine {
    struct engine_options options;
    struct store *store;
    struct group *groups;
    int group_count;
    struct crash_counters *crash_counters;
    struct futures *futures;
    struct tasks *tasks;

    char start_id[17]; /* in the ids of futures that do not outlive this process */
    atomic_bool stopping;

    /* Held for reading while the workers compute, and for writing by a request that is suspected of killing them. */
    pthread_rwlock_t isolation;

    pthread_rwlock_t api_calls; /* held for reading by the API, and for writing to free what it might have found */

    pthread_mutex_t lock; /* never held while waiting for the disk or the workers */
    struct table tenants, sessions, runs, samplers;
    struct buffer keys; /* struct key_entry */
    uint64_t scheduled_count;
    struct run_view ended[REMEMBERED_RUNS]; /* a ring */
    size_t ended_count;
    TAILQ_HEAD(, sampler) loaded_samplers; /* the least recently used first */

    struct thread housekeeper;
    pthread_cond_t housekeeping_wake;
};

/* One of the three tables' entries, or NULL. */
void *engine_find(struct engine *engine, const struct table *table, const char *id);

/* Pokes the runs that have chores. */
void engine_wake_runs(struct engine *engine);

/* A request that was in progress at this many crashes in a row runs with nothing beside it, so that a further crash is
 * its own. At the higher number it is given up. */
#define SUSPECT_CRASHES 2
#define MAX_CRASHES 5
bool engine_check_crashes(int crashes, struct error *err);
void engine_begin_computing(struct engine *engine, int crashes);
void engine_end_computing(struct engine *engine);
