#include "engine/head/runs/run.h"

#include "base/clock.h"
#include "base/log.h"
#include "engine/head/groups/admission.h"
#include "engine/head/runs/entries.h"
#include "engine/head/runs/snapshots.h"
#include "engine/head/runs/training.h"
#include "engine/head/sampling/ephemeral.h"
#include "engine/head/sampling/eviction.h"
#include "engine/head/sessions.h"

#include <stdlib.h>

#define RETRY_SECONDS 0.5

static const struct error session_finished = {ERROR_USER, "the run's session has finished"};

void run_move(struct run *run, enum run_event event)
{
    if (!lifecycle_move(&run->state, event))
        world_abort("run %s: event %d cannot happen in state %d", run->record.id, event, run->state);
}

void run_unload(struct run *run)
{
    if (run->loaded.adapter)
        group_drop_adapter(run->group, run->loaded.adapter);
    run->loaded.adapter = 0;
    training_end_step(run);
    admission_release_memory(run);
}

static bool load_snapshot(struct run *run, const char *file, struct error *err)
{
    struct adapter_reader reader;
    bool ok =
        transfer_open(run->group, file, &reader, err) &&
        (transfer_check_fits(&reader.header, &run->record.lora, true, err) ||
         fail_within(err, "%s is not this run's snapshot", reader.path)) &&
        transfer_import(run->group, &reader, (struct import_options){.optimizer = true}, run->loaded.adapter, err);
    if (ok)
        run->loaded.steps = reader.header.steps;
    adapter_reader_close(&reader);
    return ok;
}

/* Creates the run's adapter as its snapshot has it, and sets the cursor there. Later entries are replayed next. */
static bool restore(struct run *run, struct error *err)
{
    struct snapshot_record snapshot;
    if (!journal_read_snapshot(run->engine->store, run->record.number, &snapshot, err))
        return false;
    struct loaded_state *loaded = &run->loaded;
    loaded->cursor = loaded->last_step_entry = loaded->snapshot_entry = snapshot.entry;
    loaded->steps = 0;
    loaded->gradient = GRADIENT_NONE;
    loaded->step_lost = false;
    loaded->seconds_since_snapshot = loaded->entries_since_snapshot = loaded->answered = 0;
    if (run->was_loaded)
        log_info("run %s: restoring it from %s", run->record.id,
                 snapshot.file[0] ? "its snapshot and journal" : "its journal");
    run->was_loaded = true;
    eviction_free_memory(run->group);
    loaded->adapter = group_create_adapter(
        run->group, (struct command){COMMAND_CREATE, .create = {run->record.lora, true, run->record.seed}}, err);
    return loaded->adapter && (!snapshot.file[0] || load_snapshot(run, snapshot.file, err));
}

/* Fails every request and sample that waits for the run. A later request tries again, in case the cause has passed. */
static void fail_waiting_work(struct run *run, const struct error *cause)
{
    run->replay_requested = false;
    run_unload(run);
    if (!run->engine->stopping)
        ephemeral_fail_unrestorable(run, cause);
    entries_fail_pending(run, cause);
}

static void pause_after_read_error(const struct run *run, const struct error *err)
{
    log_error("run %s: %s", run->record.id, err->message);
    clock_sleep(RETRY_SECONDS);
}

/* Each action returns whether the task should run again at once. If not, it sleeps until something wakes it. */

static bool load_run(struct run *run)
{
    struct error err;
    bool is_new = !run->was_loaded, admitted = false, ok = admission_request(run, &admitted, &err);
    if (ok && !admitted && !run->session->finished)
        return false;
    if (!ok || !(admitted ? restore(run, &err) : fail(&err, ERROR_USER, "its session has finished"))) {
        if (!is_new)
            error_wrap(&err, "the run cannot be restored");
        fail_waiting_work(run, &err);
    }
    return true;
}

static bool take_entry(struct execution *execution)
{
    struct error err;
    if (execution->entry.unread_size > 0) {
        if (!request_memory_claim(execution->run, execution->entry.unread_size))
            return false;
        if (!journal_read_request(execution->run->engine->store, &execution->entry, &err)) {
            pause_after_read_error(execution->run, &err);
            return true;
        }
    }
    if (entries_take(execution, &err)) {
        snapshots_begin(execution->run, SNAPSHOT_IF_DUE);
    } else {
        error_wrap(&err, "the run cannot be restored");
        fail_waiting_work(execution->run, &err);
    }
    return true;
}

static bool evict(struct execution *execution)
{
    struct run *run = execution->run;
    if (snapshots_begin(run, SNAPSHOT_NOW))
        return false;
    /* If a sampler is in use and the disk will not take it, the run has to stay. It goes on working meanwhile. */
    if (!ephemeral_prepare_unload(run))
        return execution->entry.number && take_entry(execution);
    pthread_mutex_lock(&run->engine->lock);
    bool gives_way = run->state == RUN_EVICTING;
    pthread_mutex_unlock(&run->engine->lock);
    run_unload(run);
    log_info("run %s has left the workers' memory until it is used again%s", run->record.id,
             gives_way ? ", because another run needs the room: see --adapter-memory" : "");
    return true;
}

static bool end(struct run *run)
{
    struct engine *engine = run->engine;
    struct error ignored; /* housekeeping wakes the run to try again */
    fail_waiting_work(run, &session_finished);
    admission_release_all(run);
    if (!records_end_run(engine->store, &run->record, &ignored))
        return false;
    pthread_mutex_lock(&engine->lock);
    run_move(run, EVENT_JOURNAL_DELETED);
    pthread_mutex_unlock(&engine->lock);
    files_sweep(engine->store);
    return false;
}

static bool carry_out(enum run_action action, struct execution *execution)
{
    struct run *run = execution->run;
    switch (action) {
    case ACTION_SLEEP:
        break;
    case ACTION_LOAD:
        return load_run(run);
    case ACTION_TAKE_ENTRY:
        return take_entry(execution);
    case ACTION_MOVE_GRADIENT:
        training_move_gradient(run);
        break;
    case ACTION_SNAPSHOT:
        snapshots_begin(run, SNAPSHOT_NOW);
        break;
    case ACTION_EVICT:
        return evict(execution);
    case ACTION_RELEASE_RESOURCES:
        admission_release_all(run);
        break;
    case ACTION_END:
        return end(run);
    case ACTION_REJECT:
        fail_waiting_work(run, &session_finished);
        break;
    }
    return false;
}

/* Returns the conditions that any thread can see with the engine's lock held. Only the run's task knows the others. */
static struct run_conditions shared_conditions(const struct run *run)
{
    return (struct run_conditions){
        .snapshotting = run->snapshotting,
        .claims_resources = run->resource_claim != NULL,
        .session_inactive = session_is_inactive(run->engine, run->session),
        .session_finished = run->session->finished,
        .replica_draining = run->group && group_is_draining(run->group, &run->loaded.replica_set),
        .no_active_replica = run->group && run->group->no_active_replica,
        .server_stopping = run->engine->stopping,
    };
}

bool run_needs_housekeeping(const struct run *run)
{
    return lifecycle_next_action(run->state, shared_conditions(run)) != ACTION_SLEEP;
}

static enum run_action next_action(struct run *run, bool has_entry)
{
    const struct loaded_state *loaded = &run->loaded;
    /* A requested replay has reached the end of the journal, so a sample that still waits would wait for ever. */
    if (loaded->adapter && !has_entry && !run->engine->stopping && atomic_exchange(&run->replay_requested, false))
        ephemeral_fail_unrestorable(run,
                                    &(struct error){ERROR_SERVER, "replaying its run did not rebuild the sampler"});
    pthread_mutex_lock(&run->engine->lock);
    struct run_conditions now = shared_conditions(run);
    now.has_work = has_entry || run->replay_requested;
    now.between_steps = loaded->answered > 0 && loaded->gradient == GRADIENT_NONE;
    enum run_action action = lifecycle_next_action(run->state, now);
    pthread_mutex_unlock(&run->engine->lock);
    return action;
}

/* Reads the entry after the cursor if the run is loaded, and otherwise the first pending one. Its number is 0 if there
 * is none. */
static bool read_next_entry(const struct run *run, struct journal_entry *out, struct error *err)
{
    struct store *store = run->engine->store;
    if (!run->group || run->engine->stopping)
        return true;
    return run->loaded.adapter
               ? journal_next(store, run->record.number, run->loaded.cursor, MAX_UNCOUNTED_REQUEST_SIZE, out, err)
               : journal_next_pending(store, run->record.number, 0, MAX_UNCOUNTED_REQUEST_SIZE, out, err);
}

static void run_task(void *owner)
{
    struct run *run = owner;
    struct execution execution = {.run = run};
    struct error err;
    bool again = true;
    if (read_next_entry(run, &execution.entry, &err)) {
        again = carry_out(next_action(run, execution.entry.number != 0), &execution);
    } else {
        pause_after_read_error(run, &err);
    }
    entries_free_execution(&execution);
    request_memory_release(run);
    if (again)
        tasks_wake(run->engine->tasks, &run->task);
}

struct group *run_find_group(struct engine *engine, const struct run_record *record, struct error *err)
{
    return admission_choose_group(engine,
                                  &(struct group_constraints){NULL, record->fingerprint, record->id, record->base_model,
                                                              record->resources, record->group},
                                  err);
}

struct run *run_add(struct engine *engine, const struct run_record *record, struct group *group, struct error *err)
{
    struct run *run = memory_new(1, sizeof *run, err);
    if (!run)
        return NULL;
    run->engine = engine;
    run->record = *record;
    run->group = group;
    run->state = group ? RUN_UNLOADED : RUN_UNSERVED;
    run->loaded.steps = -1;
    run->task = (struct task){.function = run_task, .owner = run};
    run->writer_task = (struct task){.function = snapshots_writer_task, .owner = run};
    pthread_mutex_lock(&engine->lock);
    run->session = table_get(&engine->sessions, record->session);
    bool ok = table_add(&engine->runs, run->record.id, run, err);
    run->task.share = &run->session->tenant->threads;
    run->session->tenant->held[HELD_RUNS] += ok;
    pthread_mutex_unlock(&engine->lock);
    if (ok)
        return run;
    free(run);
    return NULL;
}
