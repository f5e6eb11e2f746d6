#include "engine/head/groups/workers.h"

#include "base/log.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* What a replica has been sent. All but the count is guarded by the send lock. */
struct replica_traffic {
    atomic_int calls; /* the calls to this replica alone that have not ended */
    uint64_t last;    /* the order of its last command, or 0 if that has been withdrawn */
    bool last_is_spare;
    uint64_t withdrawn;              /* the order that `withdrawal` carries */
    struct pending_send *withdrawal; /* the last one, or NULL */
};

struct workers {
    struct communicator *world;
    struct group_layout layout;
    pthread_mutex_t send_lock; /* held while a send starts, so that all workers get commands in the same order */
    int awake_count;
    struct replica_traffic *traffic; /* by replica */
    int awake[];                     /* the replicas that are not parked, in rising order */
};

struct workers *workers_create(struct communicator *world, const struct group_layout *layout, struct error *err)
{
    struct workers *workers = memory_new(1, sizeof *workers + (size_t)layout->replicas * sizeof(int), err);
    struct replica_traffic *traffic = workers ? memory_new((size_t)layout->replicas, sizeof *traffic, err) : NULL;
    if (!traffic) {
        free(workers);
        return NULL;
    }
    *workers = (struct workers){world, *layout, PTHREAD_MUTEX_INITIALIZER, layout->replicas, traffic};
    for (int i = 0; i < layout->replicas; i++)
        workers->awake[i] = i;
    return workers;
}

void workers_stop(struct workers *workers)
{
    struct error err;
    struct pending_call call;
    if (!workers_begin_call(workers, ALL_WORKERS, &(struct command){.kind = COMMAND_EXIT}, &call, &err) ||
        !workers_collect(workers, &call, call.count, NULL, &err))
        world_abort("cannot stop the workers: %s", err.message);
    for (int i = 0; i < workers->layout.replicas; i++)
        if (workers->traffic[i].withdrawal)
            message_wait(workers->traffic[i].withdrawal);
    free(workers->traffic);
    free(workers);
}

const struct group_layout *workers_layout(const struct workers *workers)
{
    return &workers->layout;
}

struct communicator *workers_world(const struct workers *workers)
{
    return workers->world;
}

/* Checks that all workers have like devices, so that a result does not depend on which replica computes it. Shards
 * may differ in shape, and so in the algorithms chosen for them, so those are compared only between ranks with the
 * same shard. */
static bool check_devices(const struct group_layout *layout, const struct worker_report *reports, struct error *err)
{
    for (int i = 1; i < group_layout_workers(layout); i++) {
        int rank = layout->ranks[i], first = layout->ranks[0],
            same_shard = layout->ranks[i % layout->ranks_per_replica];
        struct device_difference difference;
        int other =
            device_descriptions_differ(&reports[rank].before_load, &reports[first].before_load, &difference) ? first
            : device_descriptions_differ(&reports[rank].after_load, &reports[same_shard].after_load, &difference)
                ? same_shard
                : -1;
        if (other >= 0)
            return fail(err, ERROR_USER,
                        "rank %d on %s has %s where rank %d on %s has %s, so their results would differ: the workers "
                        "of a group need the same GPU model, cuBLAS version and algorithms",
                        rank, reports[rank].host, difference.one, other, reports[other].host, difference.other);
    }
    return true;
}

bool workers_await_reports(struct workers *workers, const struct model_config *config, struct worker_report *reports,
                           struct error *err)
{
    const int *first = workers->layout.ranks, *end = first + group_layout_workers(&workers->layout);
    for (const int *rank = first; rank < end; rank++)
        message_receive_struct(workers->world, *rank, TAG_REPORT, &reports[*rank], sizeof *reports);

    for (const int *rank = first; rank < end; rank++) {
        *err = reports[*rank].error;
        if (!reports[*rank].ok)
            return fail_within(err, "rank %d on %s", *rank, reports[*rank].host);
    }
    for (const int *rank = first; rank < end; rank++) {
        const struct worker_report *report = &reports[*rank];
        if (!config_has_same_text_model(&report->config, config))
            return fail(
                err, ERROR_USER,
                "rank %d on %s has another config.json for this model than the head: every host needs the same files",
                *rank, report->host);
        if (report->fingerprint != reports[*first].fingerprint)
            return fail(
                err, ERROR_USER,
                "rank %d on %s has other weights for this model than rank %d on %s: every host needs the same files",
                *rank, report->host, *first, reports[*first].host);
    }
    return check_devices(&workers->layout, reports, err);
}

int workers_new_tag(void)
{
    static atomic_uint_least64_t tags;
    return FIRST_REPLY_TAG + (int)(atomic_fetch_add(&tags, 1) % (uint64_t)(message_max_tag() - FIRST_REPLY_TAG));
}

uint64_t workers_new_handle(void)
{
    static atomic_uint_least64_t handles;
    return atomic_fetch_add(&handles, 1) + 1;
}

static int first_rank(const struct workers *workers, int replica)
{
    return workers->layout.ranks[(size_t)replica * (size_t)workers->layout.ranks_per_replica];
}

/* Call with the send lock held. A spare that cannot be withdrawn just now is carried out, which only costs time. */
static void withdraw_spare(struct workers *workers, int replica)
{
    struct replica_traffic *traffic = &workers->traffic[replica];
    if (!traffic->last_is_spare || (traffic->withdrawal && !message_test(traffic->withdrawal)))
        return;
    struct error ignored;
    int rank = first_rank(workers, replica);
    traffic->withdrawn = traffic->last;
    traffic->withdrawal = message_start_send(workers->world, &rank, 1, TAG_WITHDRAW, &traffic->withdrawn,
                                             sizeof traffic->withdrawn, &ignored);
    traffic->last = 0;
    traffic->last_is_spare = false;
    log_debug("the replica of rank %d is asked to decline its spare command", rank);
}

void workers_withdraw_spare(struct workers *workers, int replica)
{
    pthread_mutex_lock(&workers->send_lock);
    withdraw_spare(workers, replica);
    pthread_mutex_unlock(&workers->send_lock);
}

/* Call with the send lock held, for each replica that has a rank to which the command is about to go. */
static void note_command(struct workers *workers, int replica, const struct command *command)
{
    if (command->follows)
        log_debug("the replica of rank %d is sent a spare command", first_rank(workers, replica));
    else
        withdraw_spare(workers, replica);
    workers->traffic[replica].last = command->order;
    workers->traffic[replica].last_is_spare = command->follows != 0;
}

bool workers_is_only_call(struct workers *workers, const struct pending_call *call)
{
    pthread_mutex_lock(&workers->send_lock);
    bool is_only = call->replica->calls == 1 && call->replica->last == call->order;
    pthread_mutex_unlock(&workers->send_lock);
    return is_only;
}

/* Call with the send lock held. */
static bool send_command(struct workers *workers, int recipients, struct command *command, struct pending_call *call,
                         struct error *err)
{
    const struct group_layout *layout = &workers->layout;
    int size = layout->ranks_per_replica;
    int count = recipients == ALL_WORKERS     ? group_layout_workers(layout)
                : recipients == AWAKE_WORKERS ? workers->awake_count * size
                                              : size;
    if (!command->tag)
        command->tag = workers_new_tag();
    command->order = workers_new_handle();
    *call = (struct pending_call){command->tag, memory_new((size_t)count, sizeof(int), err), count,
                                  .order = command->order};
    struct codec writer = codec_writer(&call->bytes, err);
    for (int i = 0; call->ranks && i < count; i++) {
        int replica = recipients >= 0 ? recipients : recipients == ALL_WORKERS ? i / size : workers->awake[i / size];
        call->first_replica = i == 0 ? replica : call->first_replica;
        call->ranks[i] = layout->ranks[replica * size + i % size];
        if (i % size == 0)
            note_command(workers, replica, command);
    }
    if (call->ranks && command_codec(&writer, command))
        call->pending_send = message_start_send(workers->world, call->ranks, count, TAG_COMMAND, call->bytes.data,
                                                call->bytes.size, err);
    if (call->pending_send && recipients >= 0) {
        call->replica = &workers->traffic[recipients];
        call->replica->calls++;
    }
    if (call->pending_send)
        return true;
    free(call->ranks);
    buffer_free(&call->bytes);
    return fail_within(err, "the head cannot send a command");
}

bool workers_begin_call(struct workers *workers, int recipients, struct command *command, struct pending_call *call,
                        struct error *err)
{
    pthread_mutex_lock(&workers->send_lock);
    bool ok = send_command(workers, recipients, command, call, err);
    pthread_mutex_unlock(&workers->send_lock);
    return ok;
}

void workers_end_call(struct pending_call *call)
{
    message_wait(call->pending_send);
    if (call->replica)
        call->replica->calls--;
    buffer_free(&call->bytes);
    free(call->ranks);
    *call = (struct pending_call){0};
}

void workers_receive(struct workers *workers, int tag, struct received_reply *out)
{
    struct error err;
    out->reply = (struct reply){0};
    out->arena = (struct arena){0};
    bool whole = message_receive(workers->world, ANY_RANK, tag, &out->message, &err);
    struct codec reader = codec_reader(&out->message.bytes, &out->arena, &err);
    if (whole && reply_codec(&reader, &out->reply))
        return;
    error_wrap(&err, "the head cannot read a reply");
    out->reply = (struct reply){.failed = true, .error = err};
}

void received_reply_free(struct received_reply *received)
{
    message_free(&received->message);
    arena_free(&received->arena);
}

bool workers_collect(struct workers *workers, struct pending_call *call, int replies, struct step_outcome *step,
                     struct error *err)
{
    bool ok = true;
    for (; replies > 0; replies--) {
        struct received_reply received;
        workers_receive(workers, call->tag, &received);
        if (ok && received.reply.failed) {
            *err = received.reply.error;
            ok = false;
        }
        if (step)
            *step = received.reply.step;
        received_reply_free(&received);
    }
    workers_end_call(call);
    return ok;
}

/* Returns how many replies a command gets that goes to so many ranks. */
static int reply_count(const struct workers *workers, enum command_kind kind, int ranks)
{
    enum repliers repliers = command_repliers(kind);
    return repliers == EACH_WORKER ? ranks : repliers == EACH_REPLICA ? ranks / workers->layout.ranks_per_replica : 1;
}

bool workers_call(struct workers *workers, struct command command, struct step_outcome *step, struct error *err)
{
    struct pending_call call;
    return workers_begin_call(workers, AWAKE_WORKERS, &command, &call, err) &&
           workers_collect(workers, &call, reply_count(workers, command.kind, call.count), step, err);
}

static bool call_replica(struct workers *workers, int replica, enum command_kind kind, struct error *err)
{
    struct pending_call call;
    return workers_begin_call(workers, replica, &(struct command){.kind = kind}, &call, err) &&
           workers_collect(workers, &call, 1, NULL, err);
}

static void store_awake(struct workers *workers, const int *replicas, int count)
{
    memcpy(workers->awake, replicas, (size_t)count * sizeof *replicas);
    workers->awake_count = count;
}

/* Adds a replica to the awake ones, or removes it. The change is itself a command: earlier commands are carried out
 * by the old set of replicas and later ones by the new, so nothing has to pause. Both sets get the command, because
 * all ranks of the old one have to destroy their communicator together. */
static void set_awake_replicas(struct workers *workers, int replica, bool joins)
{
    struct error err;
    struct pending_call call;
    int after[workers->layout.replicas], count = 0;
    pthread_mutex_lock(&workers->send_lock);
    for (int each = 0, index = 0; each < workers->layout.replicas; each++) {
        bool is_awake = index < workers->awake_count && workers->awake[index] == each;
        index += is_awake;
        if (each == replica ? joins : is_awake)
            after[count++] = each;
    }
    struct command command = {COMMAND_SET_AWAKE, .awake = {count, after, joins ? replica : -1}};
    if (joins)
        store_awake(workers, after, count);
    bool ok = send_command(workers, AWAKE_WORKERS, &command, &call, &err);
    store_awake(workers, after, count);
    pthread_mutex_unlock(&workers->send_lock);
    if (!ok || !workers_collect(workers, &call, call.count, NULL, &err))
        world_abort("cannot regroup the workers: %s", err.message);
}

bool workers_wake(struct workers *workers, int replica, struct error *err)
{
    if (!call_replica(workers, replica, COMMAND_WAKE, err))
        return false;
    set_awake_replicas(workers, replica, true);
    return true;
}

void workers_park(struct workers *workers, int replica)
{
    struct error err;
    set_awake_replicas(workers, replica, false);
    if (!call_replica(workers, replica, COMMAND_PARK, &err))
        world_abort("cannot park a replica: %s", err.message);
}

void workers_send_piece(struct workers *workers, int worker, int tag, const void *data, size_t size)
{
    message_send(workers->world, workers->layout.ranks[worker], tag, data, size);
}

bool workers_receive_piece(struct workers *workers, int worker, int tag, struct message *out, struct error *err)
{
    return message_receive(workers->world, workers->layout.ranks[worker], tag, out, err);
}
