/* The engine's state. Sessions, runs and samplers are freed only by the keeper, once nothing refers to them. */
#pragma once

#include "base/table.h"
#include "base/thread.h"
#include "engine/head/engine.h"
#include "engine/head/files/transfer.h"
#include "engine/head/groups/group.h"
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

/* A run as the workers hold it. Only the run's task touches this. */
struct loaded_state {
    _Atomic uint64_t adapter; /* 0 if they do not; others may look at that */
    int64_t cursor;           /* the last entry that it reflects */
    int64_t boundary;         /* the last entry after which it had no gradient: where a snapshot would stand */
    int64_t snapshot_entry;
    _Atomic int64_t steps; /* others may look at this too */
    bool has_gradient, step_failed;
    bool needs_more_memory;         /* its last pass was refused, and may fit once other adapters have left */
    struct replica_set replica_set; /* the replicas that have its gradient; it changes under the engine's lock */
    bool reduced;                   /* onto one of them since its last training, to let another park */
    int unsaved_entries, answered;  /* since the last snapshot; since it came to the workers */
    double unsaved_seconds;         /* of work since the last snapshot */
};

/* Of what has been answered. Under the engine's lock. */
struct run_stats {
    int64_t requests; /* still to be */
    struct {
        double tokens, seconds, loss, weight;
    } step; /* so far */
    struct curve curve;
};

struct run {
    struct engine *engine;
    struct run_record record;
    struct session *session;
    struct group *group;                  /* NULL if none can take it: its requests then stay in the journal */
    struct claim *_Atomic resource_claim; /* on the group's budget */
    struct claim *_Atomic memory_claim;   /* for its adapter, in the workers' memory */
    struct memory_shortage shortage;      /* the worst that its passes have met, for which it claims a larger room */
    bool queued;                          /* one of the two is waiting; under the engine's lock */
    atomic_bool yields;                   /* its room is wanted by another run */
    _Atomic double last_used;
    int64_t newest_sampler;              /* its entry; under the engine's lock */
    _Atomic int64_t uncommitted_sampler; /* the entry of a sampler whose row may not have been written yet, or 0 */
    struct sampler *inflight;            /* the newest of its inflight samplers; under the engine's lock */
    int users;                           /* samplers, as the keeper last counted them */
    struct task task;
    struct loaded_state loaded;
    struct run_stats stats;
    bool was_loaded; /* it has been on the workers before */
    atomic_bool ended;
    atomic_bool wanted; /* a sample waits for a sampler that only a replay can bring back */
    bool lost_gradient; /* which the journal does not show yet; only submitting touches this */

    /* Writing in the background. The run's task owns `snapshot` until it sets `snapshotting`, and gets it back when the
     * saving task clears that. */
    struct task saving_task;
    atomic_bool snapshotting;
    struct {
        struct export export;
        int64_t entry;
        bool failed;
        double seconds, ended_at; /* of the last one */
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
