#include "engine/head/workers.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

struct workers {
    struct communicator *world;
    struct layout layout;
    pthread_mutex_t order; /* held while a command is posted, so that all workers see the same order */
    atomic_uint_least64_t tickets, handles;
};

struct workers *workers_create(struct communicator *world, const struct layout *layout, struct error *err)
{
    struct workers *workers = memory_new(1, sizeof *workers, err);
    if (workers)
        *workers = (struct workers){.world = world, .layout = *layout, .order = PTHREAD_MUTEX_INITIALIZER};
    return workers;
}

void workers_dismiss(struct workers *workers)
{
    struct error err;
    if (!workers_call(workers, (struct command){.kind = COMMAND_EXIT}, NULL, &err))
        world_fail("cannot stop the workers: %s", err.message);
    free(workers);
}

const struct layout *workers_layout(const struct workers *workers)
{
    return &workers->layout;
}

bool workers_await_reports(struct workers *workers, const struct model_config *config, struct report *reports,
                           struct error *err)
{
    int first = workers->layout.first_worker, count = layout_workers(&workers->layout);
    struct buffer bytes = {0};
    for (int i = 0; i < count; i++) {
        message_receive(workers->world, first + i, TAG_REPORT, &bytes);
        if (bytes.size != sizeof *reports)
            world_fail("rank %d runs another build of tinkerd than the head", first + i);
        memcpy(&reports[i], bytes.data, sizeof *reports);
    }
    buffer_free(&bytes);

    for (int i = 0; i < count; i++) {
        *err = reports[i].error;
        if (!reports[i].ok)
            return fail_within(err, "rank %d on %s", first + i, reports[i].host);
    }
    for (int i = 0; i < count; i++) {
        if (!config_equal(&reports[i].config, config))
            return fail(
                err, ERROR_USER,
                "rank %d on %s has another config.json for this model than the head: every host needs the same files",
                first + i, reports[i].host);
        if (reports[i].fingerprint != reports[0].fingerprint)
            return fail(
                err, ERROR_USER,
                "rank %d on %s has other weights for this model than rank %d on %s: every host needs the same files",
                first + i, reports[i].host, first, reports[0].host);
    }
    return true;
}

int workers_new_ticket(struct workers *workers)
{
    return FIRST_TICKET +
           (int)(atomic_fetch_add(&workers->tickets, 1) % (uint64_t)(message_largest_tag() - FIRST_TICKET));
}

uint64_t workers_new_handle(struct workers *workers)
{
    return atomic_fetch_add(&workers->handles, 1) + 1;
}

bool workers_begin_call(struct workers *workers, int target, struct command *command, struct call *call,
                        struct error *err)
{
    const struct layout *layout = &workers->layout;
    *call = (struct call){0};
    struct codec writer = codec_writer(&call->bytes, err);
    if (!command_codec(&writer, command)) {
        buffer_free(&call->bytes);
        return false;
    }
    int first = layout->first_worker + MAX(target, 0) * layout->ranks_per_replica;
    int count = target == ALL_WORKERS ? layout_workers(layout) : target == FIRST_WORKER ? 1 : layout->ranks_per_replica;
    pthread_mutex_lock(&workers->order);
    call->posting = message_post(workers->world, first, count, TAG_COMMAND, call->bytes.data, call->bytes.size);
    pthread_mutex_unlock(&workers->order);
    return true;
}

void workers_end_call(struct call *call)
{
    message_wait(call->posting);
    buffer_free(&call->bytes);
}

void workers_receive(struct workers *workers, int ticket, struct received *out)
{
    *out = (struct received){0};
    int rank = message_receive(workers->world, ANY_RANK, ticket, &out->bytes);
    out->replica = (rank - workers->layout.first_worker) / workers->layout.ranks_per_replica;
    struct error err;
    struct codec reader = codec_reader(&out->bytes, &out->arena, &err);
    if (!reply_codec(&reader, &out->reply))
        world_fail("cannot read a reply of rank %d: %s", rank, err.message);
}

void received_free(struct received *received)
{
    buffer_free(&received->bytes);
    arena_free(&received->arena);
}

bool workers_collect(struct workers *workers, int ticket, double *gradient_norm, struct error *err)
{
    bool ok = true;
    for (int left = layout_workers(&workers->layout); left > 0; left--) {
        struct received received;
        workers_receive(workers, ticket, &received);
        if (ok && received.reply.failed) {
            *err = received.reply.error;
            ok = false;
        }
        if (gradient_norm)
            *gradient_norm = received.reply.gradient_norm;
        received_free(&received);
    }
    return ok;
}

bool workers_call(struct workers *workers, struct command command, double *gradient_norm, struct error *err)
{
    struct call call;
    command.ticket = workers_new_ticket(workers);
    if (!workers_begin_call(workers, ALL_WORKERS, &command, &call, err))
        return false;
    bool ok = workers_collect(workers, command.ticket, gradient_norm, err);
    workers_end_call(&call);
    return ok;
}

void workers_drop(struct workers *workers, uint64_t adapter)
{
    struct error ignored; /* at worst, the workers keep some memory */
    (void)workers_call(workers, (struct command){.kind = COMMAND_DROP, .adapter = adapter}, NULL, &ignored);
}

void workers_send_chunk(struct workers *workers, int ticket, const void *data, size_t size)
{
    message_wait(message_post(workers->world, workers->layout.first_worker, layout_workers(&workers->layout), ticket,
                              data, size));
}

void workers_receive_chunk(struct workers *workers, int ticket, struct buffer *out)
{
    message_receive(workers->world, workers->layout.first_worker, ticket, out);
}
