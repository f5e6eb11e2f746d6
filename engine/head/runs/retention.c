#include "engine/head/runs/retention.h"

#include "engine/head/state.h"
#include "engine/store/journal.h"

#include <string.h>

/* A result that has been sent stays until its run has accepted KEEP_REQUESTS more. If the run's sent results take more
 * than MAX_BYTES, the oldest stay only for MIN_REQUESTS. */
#define KEEP_REQUESTS 1024
#define MIN_REQUESTS 16
#define MAX_BYTES (256 * MIB)
#define MAX_SENT_PER_TENANT (1 << 18) /* bounds the memory of the lists, if a client reads without submitting */

struct sent_result {
    int64_t entry;
    size_t size;
    uint64_t accepted; /* the run's count of requests when the result was sent */
};

void engine_note_sent(struct engine *engine, const char *run_id, int64_t entry, size_t size)
{
    struct error ignored; /* the result then stays until its run ends */
    pthread_mutex_lock(&engine->lock);
    struct run *run = table_get(&engine->runs, run_id);
    if (run && buffer_append(&run->retention.sent, &(struct sent_result){entry, size, run->retention.accepted},
                             sizeof(struct sent_result), &ignored)) {
        run->retention.sent_bytes += size;
        run->session->tenant->sent_results++;
    }
    pthread_mutex_unlock(&engine->lock);
}

static bool is_due(const struct run *run, const struct sent_result *sent, size_t count)
{
    uint64_t later_requests = run->retention.accepted - sent->accepted;
    return later_requests >= (run->retention.sent_bytes > MAX_BYTES ? MIN_REQUESTS : KEEP_REQUESTS) ||
           (run->session->tenant->sent_results > MAX_SENT_PER_TENANT && count > MIN_REQUESTS);
}

/* With the engine's lock held, moves the numbers of the run's entries whose results are due to `entries`. */
static void take_due(struct run *run, struct buffer *entries)
{
    struct retention *retention = &run->retention;
    struct sent_result *sent = (struct sent_result *)retention->sent.data;
    size_t count = retention->sent.size / sizeof *sent, due = 0;
    struct error ignored; /* the next sweep tries again */
    for (; due < count && is_due(run, &sent[due], count - due) &&
           buffer_append(entries, &sent[due].entry, sizeof sent[due].entry, &ignored);
         due++) {
        retention->sent_bytes -= sent[due].size;
        run->session->tenant->sent_results--;
    }
    retention->sent.size -= due * sizeof *sent;
    if (due > 0)
        memmove(sent, sent + due, retention->sent.size);
}

void retention_sweep(struct engine *engine)
{
    struct buffer entries = {0};
    struct run *run;
    pthread_mutex_lock(&engine->lock);
    table_foreach (run, &engine->runs)
        take_due(run, &entries);
    pthread_mutex_unlock(&engine->lock);
    struct error ignored; /* the results then stay until their runs end */
    if (entries.size > 0)
        (void)journal_forget_results(engine->store, (const int64_t *)entries.data, entries.size / sizeof(int64_t),
                                     &ignored);
    buffer_free(&entries);
}

void retention_free(struct run *run)
{
    run->session->tenant->sent_results -= run->retention.sent.size / sizeof(struct sent_result);
    buffer_free(&run->retention.sent);
}
