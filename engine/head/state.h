/* The engine's state. Sessions, runs and samplers are freed only by the keeper, once nothing refers to them. */
#pragma once

#include "base/table.h"
#include "base/thread.h"
#include "engine/head/engine.h"
#include "engine/head/files/transfer.h"
#include "engine/head/groups/group.h"
#include "engine/head/tasks.h"
#include "engine/head/watching/activity.h"
#include "engine/store/marks.h"

#include <stdatomic.h>

struct session {
    char id[ID_SIZE], resources[RESOURCES_SIZE];
    struct tenant *tenant;
    int users; /* runs and samplers, as the keeper last counted them */
    atomic_bool finished;
    _Atomic double last_heard; /* counted from this start, so time that the server was down is no silence */
};

/* A run as the workers hold it. Only the run's task touches this. */
struct residence {
    _Atomic uint64_t adapter; /* 0 if they do not; others may look at that */
    int64_t cursor;           /* the last entry that it reflects */
    int64_t boundary;         /* the last entry after which it had no gradient: where a snapshot would stand */
    int64_t snapshot_entry;
    _Atomic int64_t steps; /* others may look at this too */
    bool has_gradient, spoiled;
    bool needs_more_room;          /* its last pass was refused, and may fit once other adapters have left */
    struct crew crew;              /* the replicas that have its gradient; it changes under the engine's lock */
    bool folded;                   /* onto one of them since its last training, to let another park */
    int unsaved_entries, answered; /* since the last snapshot; since it came to the workers */
    double unsaved_seconds;        /* of work since the last snapshot */
};

/* Of what has been answered. Under the engine's lock. */
struct tally {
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
    struct group *group;         /* NULL if none can take it: its requests then stay in the journal */
    struct claim *_Atomic claim; /* on the group's budget */
    struct claim *_Atomic room;  /* for its adapter, in the workers' memory */
    struct shortage shortage;    /* the worst that its passes have met, for which it claims a larger room */
    bool queued;                 /* one of the two is waiting; under the engine's lock */
    atomic_bool yields;          /* its room is wanted by another run */
    _Atomic double last_used;
    int64_t newest_sampler;     /* its entry; under the engine's lock */
    _Atomic int64_t publishing; /* the entry of a sampler whose row may not have been written yet, or 0 */
    struct sampler *inflight;   /* the newest of its inflight samplers; under the engine's lock */
    int users;                  /* samplers, as the keeper last counted them */
    struct task task;
    struct residence residence;
    struct tally tally;
    bool has_history; /* it has been on the workers before */
    atomic_bool ended;
    atomic_bool wanted; /* a sample waits for a sampler that only a replay can bring back */
    bool lost_training; /* which the journal does not show yet; only submitting touches this */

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
struct order {
    TAILQ_ENTRY(order) link;
    struct future_id future;
    struct sampler *sampler;
    struct tenant *tenant;
    double placed_at;
    size_t size; /* that it counts for among the tenant's sample bytes */
    bool fresh;  /* it is about to be sent to the workers */
    bool cancelled;
    struct decode_order decode;
    uint64_t key; /* the same when a client sends it again */
    int crashes;
    struct buffer bytes; /* what the sampling points into */
    struct arena arena;
};

TAILQ_HEAD(order_list, order);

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
    bool collected; /* it is one unnamed sampler too many, and is on its way out */
    TAILQ_ENTRY(sampler) by_use;
    struct order_list waiting; /* for it to get there */
    struct task task;
};

#define REMEMBERED_RUNS 32

struct engine {
    struct engine_options options;
    struct store *store;
    struct group *groups;
    int group_count;
    struct marks *marks;
    struct futures *futures;
    struct tasks *tasks;

    char start_id[17]; /* in the ids of futures that do not outlive this process */
    atomic_bool stopping;

    /* Held for reading while the workers compute, and for writing by a request that is suspected of killing them. */
    pthread_rwlock_t computing;

    pthread_rwlock_t visits; /* held for reading by the API, and for writing to free what it might have found */

    pthread_mutex_t lock; /* never held while waiting for the disk or the workers */
    struct table tenants, sessions, runs, samplers;
    struct buffer keys; /* struct key_entry */
    uint64_t turns;
    struct run_view ended[REMEMBERED_RUNS]; /* a ring */
    size_t ended_count;
    TAILQ_HEAD(, sampler) held_samplers; /* the least recently used first */

    struct thread keeper;
    pthread_cond_t keeper_woken;
};

/* One of the three tables' entries, or NULL. */
void *engine_find(struct engine *engine, const struct table *table, const char *id);

/* Pokes the runs that have chores. */
void engine_poke_runs(struct engine *engine);

/* A request that was in progress at this many crashes in a row runs with nothing beside it, so that a further crash is
 * its own. At the higher number it is given up. */
#define SUSPECT_CRASHES 2
#define MOST_CRASHES 5
bool engine_check_crashes(int crashes, struct error *err);
void engine_begin_computing(struct engine *engine, int crashes);
void engine_end_computing(struct engine *engine);
