#include "engine/head/runs/snapshots.h"

#include "base/clock.h"
#include "base/log.h"
#include "engine/head/sampling/ephemeral.h"
#include "engine/store/journal.h"

#include <math.h>

/* A run works at least this many times as long as its last snapshot took before the next, so a slow disk can keep
 * up. */
#define WORK_PER_SNAPSHOT 10
#define MAX_ENTRIES_SINCE_SNAPSHOT 256 /* a snapshot is due after this many entries, however quick they were */
#define SECONDS_AFTER_FAILURE 30

static void note_failure(struct run *run, const struct error *err)
{
    log_warning("run %s has no new snapshot, so its journal is kept: %s", run->record.id, err->message);
    run->snapshot.failed = true;
    run->snapshot.failed_at = clock_now();
}

bool snapshots_begin(struct run *run, enum snapshot_urgency urgency)
{
    struct loaded_state *loaded = &run->loaded;
    if (run->snapshotting)
        return true;
    if (!run->snapshot.failed)
        loaded->snapshot_entry = MAX(loaded->snapshot_entry, run->snapshot.entry);
    bool due = loaded->cursor == loaded->last_step_entry &&
               loaded->seconds_since_snapshot >= WORK_PER_SNAPSHOT * run->snapshot.seconds &&
               (loaded->seconds_since_snapshot >= run->engine->options.snapshot_interval ||
                loaded->entries_since_snapshot >= MAX_ENTRIES_SINCE_SNAPSHOT);
    bool resting = run->snapshot.failed && clock_now() - run->snapshot.failed_at < SECONDS_AFTER_FAILURE;
    if (!loaded->adapter || loaded->last_step_entry <= loaded->snapshot_entry || run->session->finished || resting ||
        (urgency == SNAPSHOT_IF_DUE && !due))
        return false;

    struct error err;
    if (!transfer_begin_export(run->group, loaded->adapter, &run->record, loaded->steps, &run->snapshot.export, &err)) {
        note_failure(run, &err);
        return false;
    }
    loaded->seconds_since_snapshot = loaded->entries_since_snapshot = 0;
    run->snapshot.entry = loaded->last_step_entry;
    run->snapshotting = true;
    tasks_wake(run->engine->tasks, &run->writer_task);
    return true;
}

static void write_snapshot(struct run *run)
{
    struct engine *engine = run->engine;
    struct snapshot_record record = {.entry = run->snapshot.entry};
    struct error err;
    double start = clock_now();
    bool ok = transfer_write_export(run->group, &run->snapshot.export, NULL, record.file, &err);
    run->snapshot.seconds = clock_now() - start;
    /* Once the journal is trimmed, replay cannot rebuild the samplers made before the snapshot, so they are saved
     * first. */
    ok = ok && ephemeral_save(run, record.entry, &err) &&
         journal_write_snapshot(engine->store, run->record.number, &record, &err);
    files_unprotect(engine->store, record.file);
    run->snapshot.failed = false;
    if (!ok)
        note_failure(run, &err);
    run->snapshotting = false;
    tasks_wake(engine->tasks, &run->task);
}

void snapshots_writer_task(void *owner)
{
    struct run *run = owner;
    struct error err;
    if (run->snapshotting)
        write_snapshot(run);
    ephemeral_retire_surplus(run);
    if (!run->engine->stopping && !ephemeral_save(run, 0, &err))
        log_warning("run %s keeps its unnamed samplers in memory: %s", run->record.id, err.message);
}
