#include "engine/worker/worker.h"

#include "base/progress.h"
#include "base/text.h"
#include "engine/worker/adapter_table.h"
#include "engine/worker/mailbox.h"
#include "engine/worker/transfer.h"
#include "model/files/identity.h"
#include "model/sample/decoder.h"
#include "model/train/trainer.h"

#include <inttypes.h>
#include <malloc.h>
#include <stdlib.h>
#include <unistd.h>

struct worker {
    const struct worker_options *options;
    struct model *model; /* NULL while the worker is parked */
    struct decoder *decoder;
    struct adapter_table adapters;
    struct peers peers;
    struct model_identity identity; /* of the model that was loaded at start, which a wake must find again */
    struct model_identity on_disk;  /* of the files, when they were last looked at */
    struct transfers transfers;
    const struct worker_report *report; /* what the worker reported at start */

    /* Memory that the current command and its reply point into. */
    struct arena arena;

    struct mailbox *mailbox;
    uint64_t succeeded; /* the order of the last command if that was carried out and succeeded, or 0 */
};

static bool create(struct worker *worker, const struct command *command, struct reply *reply)
{
    struct adapter *adapter = adapter_table_add(&worker->adapters, worker->model, command->adapter,
                                                &command->create.lora, command->create.trainable, &reply->error);
    if (adapter && adapter->trainable)
        adapter_randomize(adapter, command->create.seed);
    return adapter != NULL;
}

static bool copy_weights(struct worker *worker, const struct command *command, struct reply *reply)
{
    const struct adapter *source = adapter_table_get(&worker->adapters, command->source);
    struct adapter *copy =
        adapter_table_add(&worker->adapters, worker->model, command->adapter, &source->config, false, &reply->error);
    if (!copy)
        return false;
    copy->device->copy(copy->device, copy->arrays, source->arrays, adapter_arrays_size(copy));
    adapter_note_overwritten(copy);
    return true;
}

static bool drop(struct worker *worker, const struct command *command, struct reply *reply)
{
    (void)reply;
    worker_transfer_abandon(&worker->transfers, command->adapter);
    decoder_forget_adapter(worker->decoder, command->adapter);
    adapter_table_remove(&worker->adapters, command->adapter);
    return true;
}

static bool receive(struct worker *worker, const struct command *command, struct reply *reply)
{
    (void)reply;
    worker_transfer_receive(&worker->transfers, adapter_table_get(&worker->adapters, command->adapter), command);
    return true;
}

static bool import(struct worker *worker, const struct command *command, struct reply *reply)
{
    return worker_transfer_import(&worker->transfers, adapter_table_get(&worker->adapters, command->adapter), command,
                                  &reply->error);
}

static bool export(struct worker *worker, const struct command *command, struct reply *reply)
{
    return worker_transfer_export(&worker->transfers, adapter_table_get(&worker->adapters, command->adapter), command,
                                  &reply->error);
}

static bool step(struct worker *worker, const struct command *command, struct reply *reply)
{
    reply->step =
        optimizer_step(adapter_table_get(&worker->adapters, command->adapter), &command->step, worker->peers.chain);
    return true;
}

static bool discard(struct worker *worker, const struct command *command, struct reply *reply)
{
    (void)reply;
    optimizer_discard_gradient(adapter_table_get(&worker->adapters, command->adapter));
    return true;
}

static bool finish_transfers(struct worker *worker, const struct command *command, struct reply *reply)
{
    (void)command, (void)reply;
    progress_watch(false); /* the exports wait for the head's disk */
    worker_transfer_finish(&worker->transfers);
    return true;
}

static bool train(struct worker *worker, const struct command *command, struct reply *reply)
{
    struct train_input inputs[MAX_TRAIN_ITEMS];
    for (int i = 0; i < command->train.count; i++) {
        const struct train_item *item = &command->train.items[i];
        inputs[i] = (struct train_input){adapter_table_get(&worker->adapters, item->adapter), &item->training,
                                         item->token_budget, item->shares_pass, item->tenant};
        reply->output_count += train_request_output_count(&item->training);
    }
    struct memory_pool *pool = &worker->model->pool;
    pool->refused_size = 0;
    memory_pool_allow_overcommit(pool, command->train.may_overcommit);
    reply->outputs = trainer_run(worker->model, inputs, command->train.count, &worker->arena, &reply->error);
    memory_pool_allow_overcommit(pool, false);
    reply->shortage =
        (struct memory_shortage){pool->refused_size > 0, pool->capacity - MIN(pool->refused_size, pool->capacity)};
    reply->changed_nothing = !reply->outputs;
    return reply->outputs != NULL;
}

static bool decode(struct worker *worker, const struct command *command, struct reply *reply)
{
    if (command->decode.clears)
        decoder_clear(worker->decoder);
    for (const struct decode_item *item = command->decode.items; item < command->decode.items + command->decode.count;
         item++) {
        if (item->cancels)
            decoder_cancel(worker->decoder, item->request.id);
        else
            decoder_add(worker->decoder, &item->request,
                        item->adapter ? adapter_table_get(&worker->adapters, item->adapter) : NULL);
    }
    reply->decoded = decoder_run(worker->decoder);
    return true;
}

static int own_replica(const struct worker *worker)
{
    return communicator_rank(worker->options->group) / communicator_size(worker->options->replica);
}

static bool reduce(struct worker *worker, const struct command *command, struct reply *reply)
{
    (void)reply;
    optimizer_reduce_gradient(adapter_table_get(&worker->adapters, command->adapter), worker->peers.chain,
                              own_replica(worker) == command->root);
    return true;
}

/* A replica that has just woken gets the adapters from its neighbour, each rank from its own peer. */
static bool set_awake(struct worker *worker, const struct command *command, struct reply *reply)
{
    (void)reply;
    peers_set(&worker->peers, command->awake.replicas, command->awake.count);
    if (command->awake.newcomer < 0 || command->awake.count == 1)
        return true;
    struct communicator *chain = worker->peers.chain;
    int newcomer = 0;
    while (command->awake.replicas[newcomer] != command->awake.newcomer)
        newcomer++;
    int source = newcomer > 0 ? newcomer - 1 : 1;
    if (communicator_rank(chain) == source)
        adapter_table_send(&worker->adapters, chain, newcomer);
    if (communicator_rank(chain) == newcomer)
        adapter_table_receive(&worker->adapters, worker->model, chain, source);
    return true;
}

static void unload_model(struct worker *worker)
{
    decoder_destroy(worker->decoder);
    worker_transfer_abandon(&worker->transfers, 0);
    adapter_table_clear(&worker->adapters);
    model_destroy(worker->model);
    worker->decoder = NULL;
    worker->model = NULL;
    malloc_trim(0);
}

/* Finds out which model the files hold, which must be the same one every time. Collective over `ranks`. */
static bool identify_model(struct worker *worker, struct communicator *ranks, struct error *err)
{
    const struct model_options *model = &worker->options->model;
    *err = worker->options->failure;
    struct weights_source source = model->source;
    if (worker->identity.fingerprint) /* a model that began without images goes on without them */
        source.vision_refusal = worker->identity.config.vision.refusal;
    if (!identity_find(model->device ? &source : NULL, ranks, &worker->on_disk, err))
        return false;
    if (!worker->identity.fingerprint)
        memcpy(&worker->identity, &worker->on_disk, sizeof worker->identity);
    if (!identity_check_unchanged(&worker->identity, &worker->on_disk, model->source.directory, err))
        return false;
    /* The config stays as it was at start, so that all replicas have the same end tokens and context length. */
    worker->identity.files_version = worker->on_disk.files_version;
    return true;
}

/* Loads the model. Collective over `ranks`, which include the replica. Every rank of the replica fails if one does. */
static bool load_model(struct worker *worker, struct communicator *ranks, struct error *err)
{
    const struct worker_options *options = worker->options;
    worker->model = identify_model(worker, ranks, err) ? model_load(&options->model, &worker->identity, err) : NULL;
    bool ok = collective_agree(options->replica, worker->model != NULL, err) && worker->model;
    if (ok) {
        model_start(worker->model);
        worker->decoder = decoder_create(worker->model, options->model.source.directory, err);
        ok = worker->decoder != NULL;
    }
    if (!ok)
        unload_model(worker);
    malloc_trim(0); /* parsing a tokenizer leaves much free memory behind */
    return ok;
}

/* The first agreement makes sure that all ranks have finished their earlier commands before any frees its memory.
 * The second makes sure that all have freed it before the head gets the reply. */
static bool park(struct worker *worker, const struct command *command, struct reply *reply)
{
    (void)command;
    (void)collective_agree(worker->options->replica, true, &reply->error);
    unload_model(worker);
    return collective_agree(worker->options->replica, true, &reply->error);
}

static void describe_device(const struct device *device, struct device_description *out)
{
    out->text[0] = '\0';
    if (device && device->describe)
        device->describe(device, out->text, sizeof out->text);
}

/* Checks that the device is as it was at start, when the head compared it with those of the other replicas. */
static bool check_device(const struct worker *worker, struct error *err)
{
    struct device_description now;
    struct device_difference difference;
    describe_device(worker->options->model.device, &now);
    return !device_descriptions_differ(&now, &worker->report->after_load, &difference) ||
           fail(err, ERROR_SERVER, "rank %d on %s now has %s where its group has %s, so its results would differ",
                communicator_rank(worker->options->world), worker->report->host, difference.one, difference.other);
}

static bool wake(struct worker *worker, const struct command *command, struct reply *reply)
{
    (void)command;
    progress_watch(false); /* as at start, since loading may wait for a slow disk or for another job's lock */
    bool ok = load_model(worker, worker->options->replica, &reply->error) && check_device(worker, &reply->error);
    progress_watch(true);
    if (collective_agree(worker->options->replica, ok, &reply->error))
        return true;
    unload_model(worker);
    return false;
}

static bool (*const handlers[])(struct worker *worker, const struct command *command, struct reply *reply) = {
    [COMMAND_CREATE] = create,         [COMMAND_COPY] = copy_weights, [COMMAND_DROP] = drop,
    [COMMAND_IMPORT] = import,         [COMMAND_STEP] = step,         [COMMAND_DISCARD] = discard,
    [COMMAND_EXIT] = finish_transfers, [COMMAND_TRAIN] = train,       [COMMAND_DECODE] = decode,
    [COMMAND_EXPORT] = export,         [COMMAND_REDUCE] = reduce,     [COMMAND_SET_AWAKE] = set_awake,
    [COMMAND_RECEIVE] = receive,       [COMMAND_PARK] = park,         [COMMAND_WAKE] = wake,
};

/* Waits for the next command, and returns whether there was memory for it. Even if not, its kind and tag are known.
 *
 * Only the commands that carry clients' data need memory. They go to one replica, whose ranks agree to refuse one that
 * any of them cannot hold. */
static bool receive_command(struct worker *worker, struct command *out, struct error *err)
{
    progress_set_command(PROGRESS_NO_COMMAND);
    struct message *message;
    bool ok = mailbox_begin_command(worker->mailbox, &message, err);
    struct codec reader = codec_reader(&message->bytes, &worker->arena, err);
    if (ok)
        ok = command_codec(&reader, out);
    else
        command_header_codec(&reader, out);
    progress_set_command(out->order);
    if (!ok)
        error_wrap(err, "rank %d cannot read a command", communicator_rank(worker->options->world));
    if (command_is_scheduled(out))
        return collective_agree(worker->options->replica, ok, err);
    if (!ok)
        world_abort("%s", err->message);
    return true;
}

/* If the weights' file has been touched, this reads all of it, which shows no progress. */
static bool check_weights(struct model *model)
{
    progress_watch(false);
    bool intact = weights_are_intact(&model->weights);
    progress_watch(true);
    return intact;
}

/* Carries out a command, and makes sure that no result comes from damaged weights. Damage that was done before the
 * command is repaired. After damage during the command, only a replay can give the right gradient. */
static bool perform(struct worker *worker, const struct command *command, struct reply *reply)
{
    if (!command_is_scheduled(command))
        return handlers[command->kind](worker, command, reply);
    const struct weights_source *source = &worker->options->model.source;
    struct model *model = worker->model;
    struct error err;
    if (!check_weights(model)) {
        progress_watch(false); /* as when waking */
        weights_free(&model->weights);
        if (!weights_load(&model->weights, source, &worker->identity, &model->shard, model->device, &err))
            world_abort("the packed weights in %s are damaged, and cannot be rebuilt: %s", source->cache_directory,
                        err.message);
        progress_watch(true);
    }
    bool ok = handlers[command->kind](worker, command, reply);
    if (!check_weights(model))
        world_abort("the packed weights in %s were damaged during a pass", source->cache_directory);
    return ok;
}

/* The last stage has the logprobs, so its first rank replies for the replica. */
static bool replies_for_replica(const struct model_options *model)
{
    return communicator_rank(model->replica) == communicator_size(model->replica) - communicator_size(model->stage);
}

static bool should_reply(const struct worker *worker, enum command_kind kind)
{
    enum repliers repliers = command_repliers(kind);
    return repliers == EACH_WORKER || (replies_for_replica(&worker->options->model) &&
                                       (repliers == EACH_REPLICA || communicator_rank(worker->peers.chain) == 0));
}

/* Collective over the replica. */
static bool declines(struct worker *worker, const struct command *spare)
{
    bool own = mailbox_is_withdrawn(worker->mailbox, spare) || spare->follows != worker->succeeded;
    return collective_maximum(worker->options->replica, own);
}

static enum command_kind serve_one_command(struct worker *worker)
{
    struct command command = {0};
    struct reply reply = {0};
    bool received = receive_command(worker, &command, &reply.error);
    reply.changed_nothing = !received;
    /* A spare that some rank had no memory for gets another try, as an ordinary command. */
    reply.declined = command.follows && (!received || declines(worker, &command));
    reply.failed = !reply.declined && (!received || !perform(worker, &command, &reply));
    worker->succeeded = reply.declined || reply.failed ? 0 : command.order;
    mailbox_end_command(worker->mailbox, &command, should_reply(worker, command.kind) ? &reply : NULL);
    worker_transfer_start(&worker->transfers);

    arena_free(&worker->arena);
    return command.kind;
}

static void start(struct worker *worker, struct worker_report *report)
{
    gethostname(report->host, sizeof report->host - 1);
    peers_init(&worker->peers, worker->options->group, communicator_size(worker->options->replica));
    worker->report = report;
    describe_device(worker->options->model.device, &report->before_load);
    report->ok = load_model(worker, worker->options->group, &report->error);
    if (!report->ok)
        return;
    describe_device(worker->options->model.device, &report->after_load);
    memcpy(&report->config, &worker->model->config, sizeof report->config);
    report->fingerprint = worker->identity.fingerprint;
    report->format_1_fingerprint = worker->identity.format_1_fingerprint;
    report->vision_fingerprint = worker->identity.vision_fingerprint;
    report->pool_size = worker->model->limits.pool;
    report->image_cache = worker->model->limits.image_cache;
    report->on_gpu = device_is_gpu(worker->model->device);
    report->activations = worker->model->device->activations;
    text_copy(report->device_reason, sizeof report->device_reason, worker->options->device_reason);
    report->weight_bytes = worker->model->weights.size;
    text_copy(report->device, sizeof report->device, worker->model->device->name);
}

void worker_run(const struct worker_options *options)
{
    struct worker worker = {.options = options, .transfers = {options->world, &worker.peers}};
    struct worker_report report = {0};
    worker.mailbox = mailbox_create(options->world, &report.error);
    if (!worker.mailbox)
        world_abort("%s", report.error.message);
    start(&worker, &report);
    message_send(options->world, 0, TAG_REPORT, &report, sizeof report);
    progress_watch(true);
    while (serve_one_command(&worker) != COMMAND_EXIT)
        continue;
    unload_model(&worker);
    peers_free(&worker.peers);
    mailbox_destroy(worker.mailbox);
}
