/* The life of a run, as a state machine. It is plain data and two pure functions; run.c carries out what they decide.
 *
 * A run always exists on disk, as a snapshot and a journal. To execute a request it must also be loaded on the workers,
 * and for that it needs two things from its group (see groups/admission.h): the custom resources (named amounts, such
 * as a licence) that its client asked for, if any, and memory for its adapter.
 *
 *   State                  Meaning
 *   UNSERVED               No group has its base model or resources. Its requests stay in the journal.
 *   UNLOADED               It is only on disk. It may still hold its resources.
 *   WAITING_FOR_RESOURCES  Other runs hold the resources that it needs.
 *   WAITING_FOR_MEMORY     It holds its resources, and other runs hold the adapter memory.
 *   LOADED                 It holds both, and its adapter is on the workers or is being put there.
 *   EVICTING               Another run waits for its memory. It unloads between steps, or when it has no work.
 *   ENDED                  Its session has finished, and its journal is gone. Its checkpoints stay.
 *
 * A run starts as UNLOADED, or as UNSERVED. These events move it:
 *
 *   From                                        Event               To
 *   UNLOADED, WAITING_FOR_RESOURCES             RESOURCES_QUEUED    WAITING_FOR_RESOURCES
 *   UNLOADED, WAITING_FOR_RESOURCES             RESOURCES_GRANTED   UNLOADED
 *   UNLOADED, WAITING_FOR_MEMORY                MEMORY_QUEUED       WAITING_FOR_MEMORY
 *   UNLOADED, WAITING_FOR_MEMORY                MEMORY_GRANTED      LOADED
 *   LOADED, EVICTING                            EVICTION_REQUESTED  EVICTING
 *   UNLOADED, WAITING_FOR_*, LOADED, EVICTING   CLAIM_RELEASED      UNLOADED
 *   UNSERVED, UNLOADED                          JOURNAL_DELETED     ENDED
 *
 * Any thread may request an eviction. Once the server has started, all other events come from the run's own task, which
 * asks lifecycle_next_action what to do each time it wakes. */
#pragma once

#include <stdbool.h>

enum run_state {
    RUN_UNSERVED,
    RUN_UNLOADED,
    RUN_WAITING_FOR_RESOURCES,
    RUN_WAITING_FOR_MEMORY,
    RUN_LOADED,
    RUN_EVICTING,
    RUN_ENDED,
    RUN_STATE_COUNT,
};

enum run_event {
    EVENT_RESOURCES_QUEUED,
    EVENT_RESOURCES_GRANTED,
    EVENT_MEMORY_QUEUED,
    EVENT_MEMORY_GRANTED,
    EVENT_EVICTION_REQUESTED,
    EVENT_CLAIM_RELEASED, /* the run gave back its memory or its resources, or left the queue for them */
    EVENT_JOURNAL_DELETED,
    RUN_EVENT_COUNT,
};

/* Moves the state by the table above. Returns false, and changes nothing, if the table has no such move. */
bool lifecycle_move(enum run_state *state, enum run_event event);

static inline bool lifecycle_is_loaded(enum run_state state)
{
    return state == RUN_LOADED || state == RUN_EVICTING;
}

static inline bool lifecycle_is_waiting(enum run_state state)
{
    return state == RUN_WAITING_FOR_RESOURCES || state == RUN_WAITING_FOR_MEMORY;
}

/* What a run's next action depends on, beside its state. */
struct run_conditions {
    bool has_work;      /* the journal has an entry for the run to take, or a sample waits for the run to be replayed */
    bool between_steps; /* the run holds no gradient, and has answered a request since it was loaded */
    bool snapshotting;  /* a snapshot of the run is being written */
    bool claims_resources; /* the run holds its resources, or waits for them */
    bool session_inactive; /* the client has been silent for the session timeout, or has finished */
    bool session_finished;
    bool replica_draining;  /* a replica that holds some of the run's gradient is to be parked */
    bool no_active_replica; /* the group's last replica is to be parked, which needs every adapter gone */
    bool server_stopping;
};

enum run_action {
    ACTION_SLEEP,             /* do nothing until the task is woken again */
    ACTION_LOAD,              /* ask for resources and memory, and once they are granted restore the snapshot */
    ACTION_TAKE_ENTRY,        /* execute or replay the next journal entry */
    ACTION_MOVE_GRADIENT,     /* reduce the gradient onto a replica that stays active */
    ACTION_SNAPSHOT,          /* write a snapshot, so that the next start has little to replay */
    ACTION_EVICT,             /* unload, after writing a snapshot if there are new steps */
    ACTION_RELEASE_RESOURCES, /* let other runs have the resources until the client is back */
    ACTION_END,               /* unload, release everything and delete the journal */
    ACTION_REJECT,            /* fail the requests that arrived just as the run ended */
};

enum run_action lifecycle_next_action(enum run_state state, struct run_conditions now);
