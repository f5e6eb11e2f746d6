#include "engine/head/sequences/recorder.h"

#include "base/clock.h"
#include "base/text.h"
#include "engine/head/state.h"
#include "engine/store/sequence_store.h"

#include <stdlib.h>
#include <string.h>

#define SUMMARY_SIZE (SUMMARY_CELLS * sizeof(struct cell))
#define MAX_QUEUED_BYTES (512 * MIB) /* for each tenant */
#define MAX_TRANSACTION_BYTES (8 * MIB)
#define MAX_TRANSACTION_WRITES 1024

struct queued_write {
    TAILQ_ENTRY(queued_write) link;
    struct recording *recording;
    int completion, part;
    struct buffer cells;
};

struct recording {
    struct record_key key;
    struct group *group;
    char sampler[ID_SIZE], session[ID_SIZE];
    struct future_id future;
    size_t size; /* of the parts that have been queued */

    /* The recording's last write has no part. It finishes the record and the future, or else drops the record. */
    struct queued_write last;
    bool is_committed;
    struct buffer result, digests;

    atomic_bool failed; /* the recorder sets this after `error` */
    struct error error;

    int count;
    struct open_part {
        int number;
        struct buffer cells;
    } open_parts[]; /* for each completion */
};

static void free_recording(struct recording *recording)
{
    for (int i = 0; i < recording->count; i++)
        buffer_free(&recording->open_parts[i].cells);
    buffer_free(&recording->result);
    buffer_free(&recording->digests);
    free(recording);
}

static bool is_last(const struct queued_write *write)
{
    return write == &write->recording->last;
}

static bool finishes_future(const struct queued_write *write)
{
    return is_last(write) && write->recording->is_committed;
}

static size_t memory_of(const struct queued_write *write)
{
    return sizeof *write + write->cells.capacity;
}

static void free_write(struct queued_write *write)
{
    if (is_last(write)) {
        free_recording(write->recording);
        return;
    }
    buffer_free(&write->cells);
    free(write);
}

static void mark_failed(struct recording *recording, const struct error *cause)
{
    if (recording->failed)
        return;
    recording->error = *cause;
    error_wrap(&recording->error, "record_stability_info: the sample's record cannot be stored");
    recording->failed = true;
}

static void perform(struct sequence_store *store, struct queued_write *write)
{
    struct recording *recording = write->recording;
    struct error err;
    bool ok = true;
    if (!recording->failed && !is_last(write))
        ok = sequence_store_add_part(store, &recording->key, write->completion, write->part, &write->cells, &err);
    else if (!recording->failed && finishes_future(write))
        ok = sequence_store_finish(store, &recording->key, recording->future.text, recording->size, &recording->digests,
                                   &err);
    if (!ok)
        mark_failed(recording, &err);
    if (!ok || (is_last(write) && (recording->failed || !recording->is_committed)))
        sequence_store_drop(store, &recording->key);
}

static void perform_all(struct sequence_store *store, struct queued_write *const *writes, int count)
{
    bool finishes_records = false;
    for (int i = 0; i < count; i++)
        finishes_records = finishes_records || finishes_future(writes[i]);
    struct error err;
    bool ok = sequence_store_begin(store, finishes_records, &err);
    for (int i = 0; ok && i < count; i++)
        perform(store, writes[i]);
    ok = ok && sequence_store_end(store);
    for (int i = 0; !ok && i < count; i++) {
        mark_failed(writes[i]->recording, &err);
        if (is_last(writes[i]))
            sequence_store_drop_later(store, &writes[i]->recording->key);
    }
}

static void finish_future(struct tenant *tenant, struct recording *recording)
{
    struct futures *futures = tenant->recorder.engine->futures;
    if (!recording->failed) {
        futures_finish(futures, recording->future.text, &recording->result);
        return;
    }
    activity_count_failed_sample(recording->group, tenant, recording->sampler, &recording->error);
    futures_fail(futures, recording->future.text, &recording->error);
}

static void count_stored_bytes(struct engine *engine, struct tenant *tenant)
{
    size_t size = sequence_store_usage(engine->sequence_store, tenant->name);
    pthread_mutex_lock(&engine->lock);
    tenant->recorder.stored_bytes = size;
    pthread_mutex_unlock(&engine->lock);
}

static void recorder_task(void *owner)
{
    struct tenant *tenant = owner;
    struct recorder *recorder = &tenant->recorder;
    struct engine *engine = recorder->engine;
    struct queued_write *writes[MAX_TRANSACTION_WRITES];
    int count = 0;
    size_t size = 0;
    pthread_mutex_lock(&engine->lock);
    for (struct queued_write *write = TAILQ_FIRST(&recorder->queue), *next;
         write && count < MAX_TRANSACTION_WRITES && size < MAX_TRANSACTION_BYTES; write = next) {
        next = TAILQ_NEXT(write, link);
        TAILQ_REMOVE(&recorder->queue, write, link);
        writes[count++] = write;
        size += memory_of(write);
    }
    recorder->queued_bytes -= size;
    if (!TAILQ_EMPTY(&recorder->queue) && !engine->stopping)
        tasks_wake(engine->tasks, &recorder->task);
    pthread_mutex_unlock(&engine->lock);
    if (count == 0)
        return;

    perform_all(engine->sequence_store, writes, count);
    count_stored_bytes(engine, tenant);
    for (int i = 0; i < count; i++) {
        if (finishes_future(writes[i]))
            finish_future(tenant, writes[i]->recording);
        free_write(writes[i]);
    }
    (void)sequence_store_collect(engine->sequence_store); /* what these writes pushed out; the sweep does any rest */
}

void recorder_init(struct engine *engine, struct tenant *tenant)
{
    tenant->recorder =
        (struct recorder){engine, {recorder_task, tenant}, TAILQ_HEAD_INITIALIZER(tenant->recorder.queue)};
}

void recorder_free(struct recorder *recorder)
{
    for (struct queued_write *write = TAILQ_FIRST(&recorder->queue), *next; write; write = next) {
        next = TAILQ_NEXT(write, link);
        free_write(write);
    }
}

/* Call with the engine's lock held. */
static void enqueue(struct recorder *recorder, struct queued_write *write)
{
    TAILQ_INSERT_TAIL(&recorder->queue, write, link);
    recorder->queued_bytes += memory_of(write);
    if (!recorder->engine->stopping)
        tasks_wake(recorder->engine->tasks, &recorder->task);
}

static bool queue_part(struct recorder *recorder, struct recording *recording, int completion, struct error *err)
{
    struct open_part *part = &recording->open_parts[completion];
    struct queued_write *write = memory_new(1, sizeof *write, err);
    if (!write)
        return false;
    *write = (struct queued_write){.recording = recording, completion, part->number, part->cells};
    recording->size += part->cells.size;
    *part = (struct open_part){part->number + 1};
    pthread_mutex_lock(&recorder->engine->lock);
    bool fits = recorder->queued_bytes < MAX_QUEUED_BYTES;
    if (fits)
        enqueue(recorder, write);
    pthread_mutex_unlock(&recorder->engine->lock);
    if (fits)
        return true;
    buffer_free(&write->cells);
    free(write);
    return fail(err, ERROR_SERVER,
                "record_stability_info: the server's disk is too slow, and %s of this key's records wait for it",
                text_size(MAX_QUEUED_BYTES).text);
}

static struct recording *create_recording(const struct pending_sample *pending, struct error *err)
{
    int count = pending->item.request.sampling.completion_count;
    struct recording *recording = memory_new(1, sizeof *recording + (size_t)count * sizeof(struct open_part), err);
    if (!recording)
        return NULL;
    recording->group = pending->group;
    text_copy(recording->sampler, sizeof recording->sampler, pending->sampler_id);
    /* The session itself may have been freed. A sampler's id starts with its session's. */
    text_format(recording->session, sizeof recording->session, "%.*s", (int)strcspn(pending->sampler_id, ":"),
                pending->sampler_id);
    recording->key =
        sequence_store_new_key(pending->group->engine->sequence_store, pending->tenant->name, recording->session);
    recording->future = pending->future;
    recording->last.recording = recording;
    recording->count = count;
    return recording;
}

bool recorder_add(struct pending_sample *pending, int completion, const struct cell *summary, struct error *err)
{
    if (!pending->recording && !(pending->recording = create_recording(pending, err)))
        return false;
    struct recording *recording = pending->recording;
    if (recording->failed) {
        *err = recording->error;
        return false;
    }
    struct buffer *cells = &recording->open_parts[completion].cells;
    return buffer_append(cells, summary, SUMMARY_SIZE, err) &&
           (cells->size < RECORD_PART_TOKENS * SUMMARY_SIZE ||
            queue_part(&pending->tenant->recorder, recording, completion, err));
}

bool recorder_complete(struct pending_sample *pending, struct result *result, const struct sample_digests *digests,
                       struct error *err)
{
    struct recording *recording = pending->recording;
    for (int i = 0; i < recording->count; i++)
        if (recording->open_parts[i].cells.size > 0 && !queue_part(&pending->tenant->recorder, recording, i, err))
            return false;
    struct codec writer = codec_writer(&recording->result, err);
    return buffer_append(&recording->digests, digests->digests, digests->count * sizeof *digests->digests, err) &&
           result_codec(&writer, result);
}

void recorder_commit(struct pending_sample *pending)
{
    pending->recording->is_committed = true;
    enqueue(&pending->tenant->recorder, &pending->recording->last);
    pending->recording = NULL;
}

void recorder_abandon(struct pending_sample *pending)
{
    if (pending->recording && pending->recording->size > 0)
        enqueue(&pending->tenant->recorder, &pending->recording->last);
    else if (pending->recording)
        free_recording(pending->recording);
    pending->recording = NULL;
}

static bool session_is_open(struct engine *engine, const char *id)
{
    pthread_mutex_lock(&engine->lock);
    const struct session *session = table_get(&engine->sessions, id);
    bool is_open = session && !session->finished;
    pthread_mutex_unlock(&engine->lock);
    return is_open;
}

/* Call between two batches of upkeep. Returns whether to go on. */
static bool give_way(const struct engine *engine)
{
    clock_sleep(0.001); /* lets a thread that waits for the store's lock take it */
    return !engine->stopping;
}

void recorder_sweep(void *owner)
{
    struct engine *engine = owner;
    struct sequence_store *store = engine->sequence_store;
    while (sequence_store_expire(store) && give_way(engine))
        continue;
    for (char session[ID_SIZE] = ""; !engine->stopping && sequence_store_next_session(store, session);)
        while (!session_is_open(engine, session) && sequence_store_drop_session(store, session) && give_way(engine))
            continue;
    for (size_t cursor = 0;;) {
        pthread_mutex_lock(&engine->lock);
        struct tenant *tenant = table_next(&engine->tenants, &cursor); /* one that is missed is counted next time */
        pthread_mutex_unlock(&engine->lock);
        if (!tenant)
            break;
        count_stored_bytes(engine, tenant);
    }
    while (sequence_store_collect(store) && give_way(engine))
        continue;
}
