#include "engine/head/runs/entries.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "engine/head/runs/run.h"
#include "engine/store/blobs.h"

#include <inttypes.h>

#define RETRY_SECONDS 0.5
#define MAX_REPLAY_CRASHES 8 /* fewer than the restarts that tinkerd launch makes by default */

/* Stores the answer in the journal, and then finishes its future.
 *
 * If the disk fails, the run waits here and tries again, because work on the adapter cannot be undone. A checkpoint is
 * the exception: its request becomes a failure. If a failure cannot be stored, the client gets it anyway, so that a
 * full disk is reported. */
static void answer(struct execution *execution)
{
    struct run *run = execution->run;
    struct engine *engine = run->engine;
    struct future_id future = future_of_entry(execution->entry.number);
    run->loaded.answered++;
    activity_count_answer(execution);
    if (execution->result.kind == RESULT_FAILED)
        activity_count_failed_entry(execution);
    /* The run may have taken the entry before the thread that submitted it has added its future. */
    struct error ignored;
    bool added;
    (void)futures_add(engine->futures, future.text, run->session->tenant, run->record.id, &added, &ignored);
    for (int tries = 0;; tries++) {
        struct error err;
        execution->answer.result.size = 0;
        struct codec writer = codec_writer(&execution->answer.result, &err);
        if (result_codec(&writer, &execution->result) &&
            journal_store_answer(engine->store, execution->entry.number, &execution->answer, &err))
            break;
        if (tries == 0)
            log_error("run %s waits until it can store a result: %s", run->record.id, err.message);
        if (execution->answer.checkpoint) {
            execution->answer.checkpoint = NULL;
            execution->result = (struct result){RESULT_FAILED, .error = err};
            activity_count_failed_entry(execution);
            execute_unprotect_file(execution);
        }
        if (execution->result.kind == RESULT_FAILED)
            futures_finish_with(engine->futures, future.text, &execution->result);
        if (engine->stopping) {
            run_unload(run); /* its adapter is ahead of the journal, and must not be snapshotted */
            return;
        }
        clock_sleep(RETRY_SECONDS);
    }
    execute_unprotect_file(execution); /* so that a client who replaces a checkpoint has the old one's room back */
    if (execution->entry.request.size > BLOB_MAX_IN_DATABASE)
        files_sweep(engine->store); /* the request has a file, which may be unused now */
    run->last_answered_entry = execution->entry.number;
    futures_finish(engine->futures, future.text, &execution->answer.result);
}

/* Notes what it means for the run's gradient that an entry has this state. */
static void note_loss(struct loaded_state *loaded, enum entry_state state)
{
    if (state == ENTRY_LOST_GRADIENT)
        loaded->gradient = GRADIENT_INCOMPLETE;
    loaded->step_lost = state == ENTRY_LOST_STEP && loaded->gradient != GRADIENT_NONE;
}

/* Makes the error the request's result. A forward_backward that passed its checks and then fails also fails its step,
 * whose gradient would lack a part. */
static void fail_request(struct execution *execution, const struct error *error)
{
    execution->result = (struct result){RESULT_FAILED, .error = *error};
    bool adds_gradient = request_adds_gradient(&execution->request);
    if (execution->answer.state == ENTRY_NO_OP && (adds_gradient || request_is_step(&execution->request))) {
        execution->answer.state = adds_gradient ? ENTRY_LOST_GRADIENT : ENTRY_LOST_STEP;
        note_loss(&execution->run->loaded, execution->answer.state);
    }
}

static bool parse_request(struct execution *execution, struct error *err)
{
    struct codec reader = codec_reader(&execution->entry.request, &execution->arena, err);
    execution->answer.state = ENTRY_NO_OP;
    return request_codec(&reader, &execution->request) ||
           fail_within(err, "journal entry %" PRId64, execution->entry.number);
}

void entries_free_execution(struct execution *execution)
{
    execute_unprotect_file(execution);
    execution->run->uncommitted_sampler_entry = 0;
    buffer_free(&execution->entry.request);
    buffer_free(&execution->answer.result);
    arena_free(&execution->arena);
}

/* Fails if the entry has crashed the server too often to be tried. An entry that was answered before is unlikely to be
 * the cause, and giving it up stops its run. So a replay gets more tries, and one more with each later request. */
static bool check_crashes(const struct execution *execution, uint64_t key, int crashes, struct error *err)
{
    if (execution->entry.state == ENTRY_PENDING)
        return engine_check_crashes(crashes, err);
    if (crashes < MAX_REPLAY_CRASHES)
        return true;
    crash_counters_set(execution->run->engine->crash_counters, key, MAX_REPLAY_CRASHES - 1);
    return fail(
        err, ERROR_SERVER,
        "the server crashed %d times in a row meanwhile; nothing is lost, and the run's next request tries again",
        crashes);
}

/* Executes the request. A request that crashes the server leaves no trace, so it is marked beforehand. */
static bool execute_counting_crashes(struct execution *execution, struct error *err)
{
    struct engine *engine = execution->run->engine;
    uint64_t key = random_at(execution->run->record.seed, (uint64_t)execution->entry.number);
    int crashes = crash_counters_get(engine->crash_counters, key);
    if (!check_crashes(execution, key, crashes, err))
        return false;
    engine_begin_computing(engine, crashes);
    crash_counters_begin(engine->crash_counters, key);
    execution->began = clock_now();
    bool ok = execute_request(execution, err);
    execution->run->last_used = clock_now();
    execution->run->loaded.entries_since_snapshot++;
    if (execution->answer.state == ENTRY_APPLIED)
        execution->run->loaded.seconds_since_snapshot += clock_now() - execution->began;
    crash_counters_end(engine->crash_counters, key);
    engine_end_computing(engine);
    return ok;
}

/* The run gives up its memory while it waits for the larger claim, or two such runs would wait for each other.
 * Replaying the journal then brings it back to where the request began. */
static void unload_for_more_memory(struct run *run)
{
    log_info("run %s: a pass needs memory that other adapters hold, so they are asked to leave", run->record.id);
    run->replay_requested = true; /* makes the task load the run again, even if no request is pending */
    run_unload(run);
}

bool entries_take(struct execution *execution, struct error *err)
{
    struct loaded_state *loaded = &execution->run->loaded;
    loaded->cursor = execution->entry.number;
    if (execution->entry.state == ENTRY_DAMAGED)
        return journal_fail_damaged(execution->run->engine->store, execution->entry.number, err);
    if (execution->entry.state == ENTRY_LOST_GRADIENT || execution->entry.state == ENTRY_LOST_STEP) {
        note_loss(loaded, execution->entry.state);
        return true;
    }
    bool ok = parse_request(execution, err) && execute_counting_crashes(execution, err);
    if (execution->retry == RETRY_WITH_MORE_MEMORY)
        unload_for_more_memory(execution->run);
    if (execution->retry != RETRY_NEVER)
        return true;
    /* A replay stores no answer. It has succeeded if it changed the run again, even if `ok` is false: an optim_step
     * that discards its gradient fails, and is still ENTRY_APPLIED. */
    if (execution->entry.state == ENTRY_APPLIED)
        return execution->answer.state == ENTRY_APPLIED || fail_within(err, "replaying an earlier request");
    if (!ok)
        fail_request(execution, err);
    answer(execution);
    return true;
}

void entries_fail_pending(struct run *run, const struct error *cause)
{
    for (int64_t after = 0; !run->engine->stopping;) {
        struct execution execution = {.run = run};
        struct error ignored;
        if (!journal_next_pending(run->engine->store, run->record.number, after, SIZE_MAX, &execution.entry,
                                  &ignored) ||
            !execution.entry.number)
            break;
        after = execution.entry.number;
        if (execution.entry.state == ENTRY_DAMAGED)
            execution.answer.state = ENTRY_DAMAGED;
        else
            (void)parse_request(&execution, &ignored);
        fail_request(&execution, cause);
        answer(&execution);
        entries_free_execution(&execution);
    }
}
