#include "engine/head/runs/run.h"

#include "base/clock.h"
#include "base/log.h"
#include "engine/head/groups/admission.h"
#include "engine/head/runs/dispatch.h"
#include "engine/head/runs/perform.h"
#include "engine/head/runs/snapshots.h"
#include "engine/head/sampling/eviction.h"
#include "engine/head/sampling/unnamed.h"
#include "engine/head/sessions.h"

#include <inttypes.h>
#include <stdlib.h>

#define RETRY_SECONDS 0.5

void run_leave_workers(struct run *run)
{
    if (run->residence.adapter)
        group_drop_adapter(run->group, run->residence.adapter);
    run->residence.adapter = 0;
    dispatch_end_step(run);
    admission_free_room(run);
}

static bool load_snapshot(struct run *run, const char *file, struct error *err)
{
    struct adapter_reader reader;
    bool ok = transfer_open(run->group, file, &reader, err) &&
              transfer_import(run->group, &reader, true, run->residence.adapter, err);
    if (ok)
        run->residence.steps = reader.header.steps;
    adapter_reader_close(&reader);
    return ok;
}

static bool enter_workers(struct run *run, struct error *err)
{
    struct snapshot_record snapshot;
    if (!journal_read_snapshot(run->engine->store, run->record.number, &snapshot, err))
        return false;
    struct residence *residence = &run->residence;
    residence->cursor = residence->boundary = residence->snapshot_entry = snapshot.entry;
    residence->steps = 0;
    residence->has_gradient = residence->spoiled = false;
    residence->unsaved_seconds = residence->unsaved_entries = residence->answered = 0;
    if (run->has_history)
        log_info("run %s: restoring it from %s", run->record.id,
                 snapshot.file[0] ? "its snapshot and journal" : "its journal");
    run->has_history = true;
    eviction_make_room(run->group);
    residence->adapter = group_create_adapter(
        run->group, (struct command){COMMAND_CREATE, .create = {run->record.lora, true, run->record.seed}}, err);
    return residence->adapter && (!snapshot.file[0] || load_snapshot(run, snapshot.file, err));
}

/* Stores the answer, then serves it. Work that has been done cannot be undone, so its answer waits for the disk to take
 * it, and the run with it. A save that cannot be stored has failed. A failure is served even if it cannot be stored,
 * or a full disk could never be reported; it is stored before the run goes on. */
static void answer(struct turn *turn)
{
    struct run *run = turn->run;
    struct engine *engine = run->engine;
    struct future_id future = future_of_entry(turn->entry.number);
    run->residence.answered++;
    activity_count_answer(turn);
    /* An entry can be found as soon as it is committed, which is before its submitter adds the future. */
    struct error ignored;
    bool added;
    (void)futures_add(engine->futures, future.text, run->session->tenant, run->record.id, &added, &ignored);
    for (int tries = 0;; tries++) {
        struct error err;
        turn->answer.result.size = 0;
        struct codec writer = codec_writer(&turn->answer.result, &err);
        if (result_codec(&writer, &turn->result) &&
            journal_answer(engine->store, turn->entry.number, &turn->answer, &err))
            break;
        if (tries == 0)
            log_error("run %s waits until it can store a result: %s", run->record.id, err.message);
        if (turn->answer.checkpoint) {
            turn->answer.checkpoint = NULL;
            turn->result = (struct result){RESULT_FAILED, .error = err};
            perform_settle(turn);
        }
        if (turn->result.kind == RESULT_FAILED)
            futures_finish_with(engine->futures, future.text, &turn->result);
        if (engine->stopping) {
            run_leave_workers(run); /* it is ahead of the journal, and must not be snapshotted */
            return;
        }
        clock_sleep(RETRY_SECONDS);
    }
    futures_finish(engine->futures, future.text, &turn->answer.result);
}

static void fail_request(struct turn *turn, const struct error *error)
{
    turn->result = (struct result){RESULT_FAILED, .error = *error};
    if (request_adds_gradient(&turn->request)) {
        turn->answer.state = ENTRY_SPOILED;
        turn->run->residence.spoiled = true;
    }
    log_event(error->kind == ERROR_SERVER ? LOG_ERROR : LOG_DEBUG, "run %s: %s", turn->run->record.id, error->message);
}

static bool decode_request(struct turn *turn, struct error *err)
{
    struct codec reader = codec_reader(&turn->entry.request, &turn->arena, err);
    turn->answer.state = ENTRY_INERT;
    return request_codec(&reader, &turn->request) || fail_within(err, "journal entry %" PRId64, turn->entry.number);
}

static void free_turn(struct turn *turn)
{
    perform_settle(turn);
    turn->run->publishing = 0;
    buffer_free(&turn->entry.request);
    buffer_free(&turn->answer.result);
    arena_free(&turn->arena);
}

/* Counts the attempt first, because a request that kills the job leaves no other trace. */
static bool attempt(struct turn *turn, struct error *err)
{
    struct engine *engine = turn->run->engine;
    const struct entry *entry = &turn->entry;
    if (!engine_check_crashes(entry->attempts, err))
        return false;
    engine_begin_computing(engine, entry->attempts);
    struct error ignored; /* the count is a safeguard, and no reason to stop work on a full disk */
    (void)journal_set_attempts(engine->store, entry->number, entry->attempts + 1, &ignored);
    turn->began = clock_now();
    bool ok = perform(turn, err);
    turn->run->last_used = clock_now();
    turn->run->residence.unsaved_entries++;
    if (turn->answer.state == ENTRY_APPLIED)
        turn->run->residence.unsaved_seconds += clock_now() - turn->began;
    if (entry->state != ENTRY_PENDING || turn->abandoned)
        (void)journal_set_attempts(engine->store, entry->number, 0, &ignored);
    engine_end_computing(engine);
    return ok;
}

/* The run waits for the larger room without holding any, or two such runs would wait for each other. The journal then
 * brings it back to where the request began. */
static void leave_for_more_room(struct run *run)
{
    log_info("run %s: a pass needs memory that other adapters hold, so they are asked to leave", run->record.id);
    run->residence.needs_more_room = false;
    run->wanted = true; /* it may be replaying for a sampler, with no request pending */
    run_leave_workers(run);
}

/* Fails if the entry was answered before and cannot be replayed. */
static bool take_entry(struct turn *turn, struct error *err)
{
    struct residence *residence = &turn->run->residence;
    residence->cursor = turn->entry.number;
    if (turn->entry.state == ENTRY_SPOILED) {
        residence->spoiled = true;
        return true;
    }
    bool ok = decode_request(turn, err) && attempt(turn, err);
    if (residence->needs_more_room)
        leave_for_more_room(turn->run);
    if (turn->abandoned)
        return true;
    if (turn->entry.state == ENTRY_APPLIED)
        return turn->answer.state == ENTRY_APPLIED || fail_within(err, "replaying an earlier request");
    if (!ok)
        fail_request(turn, err);
    answer(turn);
    return true;
}

/* Everything that waits for the run fails. A run that `is_new` had nothing to restore, so its error is the cause alone.
 * A later request will try again, in case the cause has passed. */
static void give_up_restoring(struct run *run, bool is_new, struct error *cause)
{
    if (!is_new)
        error_wrap(cause, "the run cannot be restored");
    run_leave_workers(run);
    if (!run->engine->stopping)
        unnamed_fail_unrestorable(run, cause);
    for (int64_t after = 0; !run->engine->stopping;) {
        struct turn turn = {.run = run};
        struct error ignored;
        if (!journal_next(run->engine->store, run->record.number, after, true, &turn.entry, &ignored) ||
            !turn.entry.number)
            break;
        after = turn.entry.number;
        (void)decode_request(&turn, &ignored);
        fail_request(&turn, cause);
        answer(&turn);
        free_turn(&turn);
    }
}

static void end(struct run *run)
{
    struct error err;
    run_leave_workers(run);
    admission_leave(run);
    run->ended = records_end_run(run->engine->store, &run->record, &err);
    if (run->ended)
        store_sweep(run->engine->store);
}

static bool must_leave(const struct run *run)
{
    return session_is_away(run->engine, run->session) || run->group->emptying || run->yields;
}

static void do_chores(struct run *run)
{
    if (run->snapshotting || run->ended)
        return;
    if (run->session->finished) {
        end(run);
        return;
    }
    if (!run->group)
        return;
    if (run->residence.adapter && !must_leave(run)) {
        dispatch_leave_draining(run);
    } else if (run->residence.adapter && !snapshots_begin(run, true) && unnamed_release_unsaved(run)) {
        run_leave_workers(run);
        log_info("run %s has left the workers' memory until it is used again", run->record.id);
    }
    if (!run->residence.adapter && session_is_away(run->engine, run->session))
        admission_leave(run);
}

bool run_has_chores(const struct run *run)
{
    if (run->session->finished)
        return !run->ended;
    if (!run->residence.adapter)
        return run->claim && !run->queued && session_is_away(run->engine, run->session);
    return run->engine->stopping || must_leave(run) || group_is_draining(run->group, &run->residence.crew);
}

/* False if it has to wait for its resources. */
static bool bring_back(struct run *run)
{
    struct error err;
    bool is_new = !run->has_history, admitted = false, ok = admission_enter(run, &admitted, &err);
    if (ok && !admitted && !run->session->finished)
        return false;
    run->wanted = false;
    if (!ok || !(admitted ? enter_workers(run, &err) : fail(&err, ERROR_USER, "its session has finished")))
        give_up_restoring(run, is_new, &err);
    return true;
}

static void take_turn(void *owner)
{
    struct run *run = owner;
    struct engine *engine = run->engine;
    struct residence *residence = &run->residence;
    if (engine->stopping) {
        snapshots_begin(run, true);
        return;
    }
    /* A snapshot in progress is about to trim the entries that a restoration would start from. */
    if (!residence->adapter && run->snapshotting)
        return;

    /* A run that always has work makes room between two steps. */
    if (run->yields && residence->adapter && residence->answered > 0 && residence->cursor == residence->boundary) {
        do_chores(run);
        if (run->snapshotting || run->ended)
            return;
    }

    struct turn turn = {.run = run};
    struct error err;
    bool resident = residence->adapter != 0, goes_on = true;
    if (run->group && !journal_next(engine->store, run->record.number, resident ? residence->cursor : 0, !resident,
                                    &turn.entry, &err)) {
        log_error("run %s: %s", run->record.id, err.message);
        clock_sleep(RETRY_SECONDS);
    } else if (!turn.entry.number && (resident || !run->wanted)) {
        do_chores(run);
        goes_on = false;
    } else if (!resident) {
        goes_on = bring_back(run);
    } else if (take_entry(&turn, &err)) {
        snapshots_begin(run, false);
    } else {
        give_up_restoring(run, false, &err);
    }

    free_turn(&turn);
    if (goes_on)
        tasks_poke(engine->tasks, &run->task);
}

struct group *run_find_group(struct engine *engine, const struct run_record *record, struct error *err)
{
    return admission_choose(
        engine,
        &(struct wish){NULL, record->fingerprint, record->id, record->base_model, record->resources, record->group},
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
    run->residence.steps = -1;
    run->task = (struct task){.perform = take_turn, .owner = run};
    run->saving_task = (struct task){.perform = snapshots_save, .owner = run};
    pthread_mutex_lock(&engine->lock);
    run->session = table_get(&engine->sessions, record->session);
    bool ok = table_add(&engine->runs, run->record.id, run, err);
    pthread_mutex_unlock(&engine->lock);
    if (ok)
        return run;
    free(run);
    return NULL;
}
