#include "engine/head/sampling/ephemeral.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "engine/head/sampling/eviction.h"
#include "engine/head/sampling/samplers.h"

/* How many of a run's ephemeral samplers may have no file. When there are more, the oldest is written. */
#define MAX_UNSAVED 4

bool ephemeral_create(struct run *run, const struct sampler_record *record, bool is_replay, struct error *err)
{
    struct engine *engine = run->engine;
    pthread_mutex_lock(&engine->lock);
    struct sampler *sampler = table_get(&engine->samplers, record->id);
    bool needless = sampler ? sampler->adapter || sampler->record.file[0] || sampler->retired : is_replay;
    if (sampler && !needless)
        sampler->users++;
    pthread_mutex_unlock(&engine->lock);
    if (needless)
        return true;
    if (!sampler && !tenants_check_room(engine, run->session->tenant, HELD_SAMPLERS, err))
        return false;
    run->uncommitted_sampler_entry = record->entry;
    struct command copy = {COMMAND_COPY, .source = run->loaded.adapter};
    size_t size = group_adapter_memory(run->group, &run->record.lora, false);
    uint64_t adapter = eviction_create_adapter(run->group, copy, size, err);
    struct sampler *known = sampler;
    if (adapter && !known && !(sampler = samplers_add(engine, record, err)))
        eviction_drop_adapter(run->group, adapter, size);
    pthread_mutex_lock(&engine->lock);
    if (known)
        known->users--;
    if (adapter && sampler)
        samplers_set_loaded(sampler, adapter, size);
    pthread_mutex_unlock(&engine->lock);
    tasks_wake(engine->tasks, &run->writer_task);
    return adapter && sampler;
}

/* With the engine's lock held, returns the sampler to retire next, or NULL. It is never the newest, whose database
 * row may not have been written yet. */
static struct sampler *find_surplus(const struct run *run)
{
    struct sampler *sampler, *oldest = NULL;
    int count = 0;
    LIST_FOREACH(sampler, &run->session->samplers, session_link)
    {
        if (sampler->run != run || sampler->retired || sampler == run->newest_inflight)
            continue;
        count++;
        if (sampler->users == 0 && (!oldest || sampler->last_used < oldest->last_used))
            oldest = sampler;
    }
    return count > run->engine->options.unnamed_samplers && oldest && oldest->record.entry < run->newest_sampler_entry
               ? oldest
               : NULL;
}

void ephemeral_retire_surplus(struct run *run)
{
    struct engine *engine = run->engine;
    for (;;) {
        char id[ID_SIZE] = "";
        pthread_mutex_lock(&engine->lock);
        struct sampler *sampler = find_surplus(run);
        if (sampler) {
            sampler->retired = true;
            run->session->retired_samplers++;
            text_copy(id, sizeof id, sampler->record.id);
        }
        pthread_mutex_unlock(&engine->lock);
        struct error ignored; /* the sampler then comes back with the next start */
        if (!sampler || !records_remove_sampler(engine->store, id, &ignored))
            return;
        eviction_sweep(engine);
    }
}

/* With the engine's lock held, returns the run's oldest sampler that should be saved, or NULL. */
static struct sampler *find_unsaved(const struct run *run, int64_t through)
{
    struct sampler *sampler, *oldest = NULL;
    int count = 0;
    TAILQ_FOREACH (sampler, &run->engine->loaded_samplers, lru_link) {
        if (sampler->run != run || sampler->record.file[0] || sampler->retired)
            continue;
        count++;
        if (!oldest || sampler->record.entry < oldest->record.entry)
            oldest = sampler;
    }
    return oldest && (count > MAX_UNSAVED || oldest->record.entry <= through) ? oldest : NULL;
}

bool ephemeral_save(struct run *run, int64_t through, struct error *err)
{
    struct engine *engine = run->engine;
    bool ok = true;
    pthread_mutex_lock(&engine->lock);
    for (struct sampler *sampler; ok && !run->session->finished && (sampler = find_unsaved(run, through));) {
        if (sampler->saving) { /* another thread is saving it, and may fail */
            pthread_cond_wait(&run->group->samplers.changed, &engine->lock);
            continue;
        }
        ok = eviction_save(sampler, err);
        pthread_mutex_unlock(&engine->lock);
        eviction_sweep(engine);
        pthread_mutex_lock(&engine->lock);
    }
    pthread_mutex_unlock(&engine->lock);
    return ok;
}

/* Drops the run's unsaved samplers. If one of them is in use, drops none and returns false: only a restore of the run
 * rebuilds a dropped sampler, and the run may then have to stay loaded. */
static bool drop_unsaved(struct run *run)
{
    struct engine *engine = run->engine;
    struct buffer adapters = {0};
    struct error ignored; /* at worst, the workers keep some memory */
    struct sampler *sampler;
    bool in_use = false;
    pthread_mutex_lock(&engine->lock);
    TAILQ_FOREACH (sampler, &engine->loaded_samplers, lru_link)
        in_use = in_use || (sampler->run == run && !sampler->record.file[0] && sampler->users > 0);
    for (struct sampler *next = TAILQ_FIRST(&engine->loaded_samplers); !in_use && (sampler = next);) {
        next = TAILQ_NEXT(sampler, lru_link);
        if (sampler->run != run || sampler->record.file[0])
            continue;
        (void)buffer_append(&adapters, &sampler->adapter, sizeof sampler->adapter, &ignored);
        sampler->adapter = 0;
        TAILQ_REMOVE(&engine->loaded_samplers, sampler, lru_link);
    }
    pthread_mutex_unlock(&engine->lock);
    size_t size = group_adapter_memory(run->group, &run->record.lora, false);
    for (size_t i = 0; i < adapters.size / sizeof(uint64_t); i++)
        eviction_drop_adapter(run->group, ((const uint64_t *)adapters.data)[i], size);
    buffer_free(&adapters);
    return !in_use;
}

bool ephemeral_prepare_unload(struct run *run)
{
    if (drop_unsaved(run))
        return true;
    pthread_mutex_lock(&run->engine->lock);
    bool disk_failed = clock_now() < run->group->samplers.next_save;
    pthread_mutex_unlock(&run->engine->lock);
    struct error err;
    if (!disk_failed && !ephemeral_save(run, INT64_MAX, &err))
        log_warning("run %s keeps its unnamed samplers in memory: %s", run->record.id, err.message);
    return drop_unsaved(run);
}

void ephemeral_fail_unrestorable(struct run *run, const struct error *cause)
{
    struct sampler *sampler;
    pthread_mutex_lock(&run->engine->lock);
    LIST_FOREACH(sampler, &run->session->samplers, session_link)
    if (sampler->run == run && !sampler->adapter && !sampler->record.file[0])
        samplers_fail_waiting(sampler, cause);
    pthread_mutex_unlock(&run->engine->lock);
}
