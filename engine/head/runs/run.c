#include "engine/head/runs/run.h"

#include "base/clock.h"
#include "base/log.h"
#include "engine/head/groups/admission.h"
#include "engine/head/runs/execute.h"
#include "engine/head/runs/snapshots.h"
#include "engine/head/runs/training.h"
#include "engine/head/sampling/ephemeral.h"
#include "engine/head/sampling/eviction.h"
#include "engine/head/sessions.h"

#include <inttypes.h>
#include <stdlib.h>

#define RETRY_SECONDS 0.5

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
    bool ok = transfer_open(run->group, file, &reader, err) &&
              transfer_import(run->group, &reader, true, run->loaded.adapter, err);
    if (ok)
        run->loaded.steps = reader.header.steps;
    adapter_reader_close(&reader);
    return ok;
}

static bool restore(struct run *run, struct error *err)
{
    struct snapshot_record snapshot;
    if (!journal_read_snapshot(run->engine->store, run->record.number, &snapshot, err))
        return false;
    struct loaded_state *loaded = &run->loaded;
    loaded->cursor = loaded->boundary = loaded->snapshot_entry = snapshot.entry;
    loaded->steps = 0;
    loaded->has_gradient = loaded->step_failed = false;
    loaded->unsaved_seconds = loaded->unsaved_entries = loaded->answered = 0;
    if (run->was_loaded)
        log_info("run %s: restoring it from %s", run->record.id,
                 snapshot.file[0] ? "its snapshot and journal" : "its journal");
    run->was_loaded = true;
    eviction_free_memory(run->group);
    loaded->adapter = group_create_adapter(
        run->group, (struct command){COMMAND_CREATE, .create = {run->record.lora, true, run->record.seed}}, err);
    return loaded->adapter && (!snapshot.file[0] || load_snapshot(run, snapshot.file, err));
}

/* Stores the answer, then serves it. Work that has been done cannot be undone, so its answer waits for the disk to take
 * it, and the run with it. A save that cannot be stored has failed. A failure is served even if it cannot be stored,
 * or a full disk could never be reported; it is stored before the run goes on. */
static void answer(struct execution *execution)
{
    struct run *run = execution->run;
    struct engine *engine = run->engine;
    struct future_id future = future_of_entry(execution->entry.number);
    run->loaded.answered++;
    activity_count_answer(execution);
    /* An entry can be found as soon as it is committed, which is before its submitter adds the future. */
    struct error ignored;
    bool added;
    (void)futures_add(engine->futures, future.text, run->session->tenant, run->record.id, &added, &ignored);
    for (int tries = 0;; tries++) {
        struct error err;
        execution->answer.result.size = 0;
        struct codec writer = codec_writer(&execution->answer.result, &err);
        if (result_codec(&writer, &execution->result) &&
            journal_answer(engine->store, execution->entry.number, &execution->answer, &err))
            break;
        if (tries == 0)
            log_error("run %s waits until it can store a result: %s", run->record.id, err.message);
        if (execution->answer.checkpoint) {
            execution->answer.checkpoint = NULL;
            execution->result = (struct result){RESULT_FAILED, .error = err};
            execute_end_file(execution);
        }
        if (execution->result.kind == RESULT_FAILED)
            futures_finish_with(engine->futures, future.text, &execution->result);
        if (engine->stopping) {
            run_unload(run); /* it is ahead of the journal, and must not be snapshotted */
            return;
        }
        clock_sleep(RETRY_SECONDS);
    }
    futures_finish(engine->futures, future.text, &execution->answer.result);
}

static void fail_request(struct execution *execution, const struct error *error)
{
    execution->result = (struct result){RESULT_FAILED, .error = *error};
    if (request_adds_gradient(&execution->request)) {
        execution->answer.state = ENTRY_FAILED_STEP;
        execution->run->loaded.step_failed = true;
    }
    log_event(error->kind == ERROR_SERVER ? LOG_ERROR : LOG_DEBUG, "run %s: %s", execution->run->record.id,
              error->message);
}

static bool decode_request(struct execution *execution, struct error *err)
{
    struct codec reader = codec_reader(&execution->entry.request, &execution->arena, err);
    execution->answer.state = ENTRY_NO_OP;
    return request_codec(&reader, &execution->request) ||
           fail_within(err, "journal entry %" PRId64, execution->entry.number);
}

static void free_execution(struct execution *execution)
{
    execute_end_file(execution);
    execution->run->uncommitted_sampler = 0;
    buffer_free(&execution->entry.request);
    buffer_free(&execution->answer.result);
    arena_free(&execution->arena);
}

/* Counts the attempt first, because a request that kills the job leaves no other trace. */
static bool attempt(struct execution *execution, struct error *err)
{
    struct engine *engine = execution->run->engine;
    const struct entry *entry = &execution->entry;
    if (!engine_check_crashes(entry->attempts, err))
        return false;
    engine_begin_computing(engine, entry->attempts);
    struct error ignored; /* the count is a safeguard, and no reason to stop work on a full disk */
    (void)journal_set_attempts(engine->store, entry->number, entry->attempts + 1, &ignored);
    execution->began = clock_now();
    bool ok = execute_request(execution, err);
    execution->run->last_used = clock_now();
    execution->run->loaded.unsaved_entries++;
    if (execution->answer.state == ENTRY_APPLIED)
        execution->run->loaded.unsaved_seconds += clock_now() - execution->began;
    if (entry->state != ENTRY_PENDING || execution->abandoned)
        (void)journal_set_attempts(engine->store, entry->number, 0, &ignored);
    engine_end_computing(engine);
    return ok;
}

/* The run waits for the larger room without holding any, or two such runs would wait for each other. The journal then
 * brings it back to where the request began. */
static void unload_for_more_memory(struct run *run)
{
    log_info("run %s: a pass needs memory that other adapters hold, so they are asked to leave", run->record.id);
    run->loaded.needs_more_memory = false;
    run->wanted = true; /* it may be replaying for a sampler, with no request pending */
    run_unload(run);
}

/* Fails if the entry was answered before and cannot be replayed. */
static bool take_entry(struct execution *execution, struct error *err)
{
    struct loaded_state *loaded = &execution->run->loaded;
    loaded->cursor = execution->entry.number;
    if (execution->entry.state == ENTRY_FAILED_STEP) {
        loaded->step_failed = true;
        return true;
    }
    bool ok = decode_request(execution, err) && attempt(execution, err);
    if (loaded->needs_more_memory)
        unload_for_more_memory(execution->run);
    if (execution->abandoned)
        return true;
    if (execution->entry.state == ENTRY_APPLIED)
        return execution->answer.state == ENTRY_APPLIED || fail_within(err, "replaying an earlier request");
    if (!ok)
        fail_request(execution, err);
    answer(execution);
    return true;
}

/* Everything that waits for the run fails. A run that `is_new` had nothing to restore, so its error is the cause alone.
 * A later request will try again, in case the cause has passed. */
static void give_up_restoring(struct run *run, bool is_new, struct error *cause)
{
    if (!is_new)
        error_wrap(cause, "the run cannot be restored");
    run_unload(run);
    if (!run->engine->stopping)
        ephemeral_fail_unrestorable(run, cause);
    for (int64_t after = 0; !run->engine->stopping;) {
        struct execution execution = {.run = run};
        struct error ignored;
        if (!journal_next(run->engine->store, run->record.number, after, true, &execution.entry, &ignored) ||
            !execution.entry.number)
            break;
        after = execution.entry.number;
        (void)decode_request(&execution, &ignored);
        fail_request(&execution, cause);
        answer(&execution);
        free_execution(&execution);
    }
}

static void end(struct run *run)
{
    struct error err;
    run_unload(run);
    admission_release_all(run);
    run->ended = records_end_run(run->engine->store, &run->record, &err);
    if (run->ended)
        store_sweep(run->engine->store);
}

static bool must_leave(const struct run *run)
{
    return session_is_inactive(run->engine, run->session) || run->group->no_active_replica || run->yields;
}

static void do_housekeeping(struct run *run)
{
    if (run->snapshotting || run->ended)
        return;
    if (run->session->finished) {
        end(run);
        return;
    }
    if (!run->group)
        return;
    if (run->loaded.adapter && !must_leave(run)) {
        training_leave_draining(run);
    } else if (run->loaded.adapter && !snapshots_begin(run, true) && ephemeral_release_unsaved(run)) {
        run_unload(run);
        log_info("run %s has left the workers' memory until it is used again", run->record.id);
    }
    if (!run->loaded.adapter && session_is_inactive(run->engine, run->session))
        admission_release_all(run);
}

bool run_needs_housekeeping(const struct run *run)
{
    if (run->session->finished)
        return !run->ended;
    if (!run->loaded.adapter)
        return run->resource_claim && !run->queued && session_is_inactive(run->engine, run->session);
    return run->engine->stopping || must_leave(run) || group_is_draining(run->group, &run->loaded.replica_set);
}

/* False if it has to wait for its resources. */
static bool bring_back(struct run *run)
{
    struct error err;
    bool is_new = !run->was_loaded, admitted = false, ok = admission_request(run, &admitted, &err);
    if (ok && !admitted && !run->session->finished)
        return false;
    run->wanted = false;
    if (!ok || !(admitted ? restore(run, &err) : fail(&err, ERROR_USER, "its session has finished")))
        give_up_restoring(run, is_new, &err);
    return true;
}

static void run_task(void *owner)
{
    struct run *run = owner;
    struct engine *engine = run->engine;
    struct loaded_state *loaded = &run->loaded;
    if (engine->stopping) {
        snapshots_begin(run, true);
        return;
    }
    /* A snapshot in progress is about to trim the entries that a restoration would start from. */
    if (!loaded->adapter && run->snapshotting)
        return;

    /* A run that always has work makes room between two steps. */
    if (run->yields && loaded->adapter && loaded->answered > 0 && loaded->cursor == loaded->boundary) {
        do_housekeeping(run);
        if (run->snapshotting || run->ended)
            return;
    }

    struct execution execution = {.run = run};
    struct error err;
    bool resident = loaded->adapter != 0, goes_on = true;
    if (run->group && !journal_next(engine->store, run->record.number, resident ? loaded->cursor : 0, !resident,
                                    &execution.entry, &err)) {
        log_error("run %s: %s", run->record.id, err.message);
        clock_sleep(RETRY_SECONDS);
    } else if (!execution.entry.number && (resident || !run->wanted)) {
        do_housekeeping(run);
        goes_on = false;
    } else if (!resident) {
        goes_on = bring_back(run);
    } else if (take_entry(&execution, &err)) {
        snapshots_begin(run, false);
    } else {
        give_up_restoring(run, false, &err);
    }

    free_execution(&execution);
    if (goes_on)
        tasks_wake(engine->tasks, &run->task);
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
    run->loaded.steps = -1;
    run->task = (struct task){.function = run_task, .owner = run};
    run->saving_task = (struct task){.function = snapshots_save, .owner = run};
    pthread_mutex_lock(&engine->lock);
    run->session = table_get(&engine->sessions, record->session);
    bool ok = table_add(&engine->runs, run->record.id, run, err);
    pthread_mutex_unlock(&engine->lock);
    if (ok)
        return run;
    free(run);
    return NULL;
}
