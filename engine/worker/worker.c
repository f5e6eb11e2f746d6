#include "engine/worker/worker.h"

#include <inttypes.h>
#include <malloc.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/text.h"
#include "collectives/message.h"
#include "engine/worker/streams.h"
#include "model/sample/decoder.h"
#include "model/train/trainer.h"

struct held_adapter {
    LIST_ENTRY(held_adapter) link;
    uint64_t handle;
    struct adapter *adapter;
};

struct worker {
    const struct worker_options *options;
    struct model *model;
    struct decoder *decoder;
    LIST_HEAD(, held_adapter) adapters;
    struct exports exports;

    /* What the current command and its reply point into. */
    struct arena arena;
    struct job_list finished;
};

static struct held_adapter *find_held(const struct worker *worker, uint64_t handle)
{
    struct held_adapter *held = LIST_FIRST(&worker->adapters);
    while (held && held->handle != handle)
        held = LIST_NEXT(held, link);
    return held;
}

/* The head uses a handle only after every worker has confirmed it. */
static struct adapter *adapter_of(const struct worker *worker, uint64_t handle)
{
    struct held_adapter *held = find_held(worker, handle);
    if (!held)
        world_fail("the head named adapter %" PRIu64 ", which this worker does not hold", handle);
    return held->adapter;
}

static struct adapter *add_adapter(struct worker *worker, uint64_t handle, const struct lora_config *lora,
                                   bool trainable, struct error *err)
{
    struct held_adapter *held = memory_new(1, sizeof *held, err);
    struct adapter *adapter =
        held ? adapter_create(worker->model->device, &worker->model->config, lora, trainable, err) : NULL;
    if (!adapter) {
        free(held);
        return NULL;
    }
    *held = (struct held_adapter){.handle = handle, .adapter = adapter};
    LIST_INSERT_HEAD(&worker->adapters, held, link);
    return adapter;
}

static void release_held(struct held_adapter *held)
{
    LIST_REMOVE(held, link);
    adapter_destroy(held->adapter);
    free(held);
}

static bool create(struct worker *worker, const struct command *command, struct reply *reply)
{
    struct adapter *adapter =
        add_adapter(worker, command->adapter, &command->create.lora, command->create.trainable, &reply->error);
    if (adapter && adapter->trainable)
        adapter_randomize(adapter, &worker->model->config, command->create.seed);
    return adapter != NULL;
}

static bool freeze(struct worker *worker, const struct command *command, struct reply *reply)
{
    const struct adapter *source = adapter_of(worker, command->source);
    struct adapter *copy = add_adapter(worker, command->adapter, &source->config, false, &reply->error);
    if (copy)
        copy->device->copy(copy->device, copy->arrays, source->arrays, copy->layout.count * sizeof(float));
    return copy != NULL;
}

/* The adapter may be missing: the head also drops one that only some workers could make. */
static bool drop(struct worker *worker, const struct command *command, struct reply *reply)
{
    (void)reply;
    struct held_adapter *held = find_held(worker, command->adapter);
    if (held)
        release_held(held);
    return true;
}

static bool import(struct worker *worker, const struct command *command, struct reply *reply)
{
    (void)reply;
    streams_import(worker->options->world, adapter_of(worker, command->adapter), command);
    return true;
}

static bool export(struct worker *worker, const struct command *command, struct reply *reply)
{
    return streams_export(&worker->exports, worker->options->world, adapter_of(worker, command->adapter), command,
                          &reply->error);
}

static bool step(struct worker *worker, const struct command *command, struct reply *reply)
{
    reply->gradient_norm = optimizer_step(adapter_of(worker, command->adapter), &command->step.settings,
                                          command->step.number, worker->options->workers);
    return true;
}

static bool discard(struct worker *worker, const struct command *command, struct reply *reply)
{
    (void)reply;
    optimizer_discard_gradient(adapter_of(worker, command->adapter));
    return true;
}

static bool finish(struct worker *worker, const struct command *command, struct reply *reply)
{
    (void)command, (void)reply;
    streams_finish_exports(&worker->exports);
    return true;
}

static bool train(struct worker *worker, const struct command *command, struct reply *reply)
{
    for (int i = 0; i < command->training.datum_count; i++)
        reply->logprob_count += datum_target_count(&command->training.datums[i]);
    reply->logprobs = trainer_run(worker->model, adapter_of(worker, command->adapter), &command->training,
                                  &worker->arena, &reply->error);
    return reply->logprobs != NULL;
}

static bool decode(struct worker *worker, const struct command *command, struct reply *reply)
{
    /* A slice ends with the step in which a job finishes, so no more can finish than a step has sequences. */
    reply->outcomes = arena_new(&worker->arena, (size_t)command->decode.count + DECODER_STEP_SEQUENCES,
                                sizeof *reply->outcomes, &reply->error);
    if (!reply->outcomes)
        world_fail("%s", reply->error.message);
    for (const struct decode_order *order = command->decode.orders;
         order < command->decode.orders + command->decode.count; order++) {
        struct decode_outcome refusal = {.id = order->id, .result.kind = RESULT_FAILED};
        if (!decoder_add(worker->decoder, order->id, order->adapter ? adapter_of(worker, order->adapter) : NULL,
                         &order->sampling, &refusal.result.error))
            reply->outcomes[reply->outcome_count++] = refusal;
    }
    decoder_run(worker->decoder, &worker->finished);
    struct job *job;
    TAILQ_FOREACH (job, &worker->finished, link) {
        struct result result = job->failed ? (struct result){RESULT_FAILED, .error = job->error}
                                           : (struct result){RESULT_SAMPLED, .samples = job->answer};
        reply->outcomes[reply->outcome_count++] = (struct decode_outcome){job->id, result};
    }
    return true;
}

static const struct {
    bool (*perform)(struct worker *worker, const struct command *command, struct reply *reply);
    bool one_reply_for_replica;
} handlers[] = {
    [COMMAND_CREATE] = {create}, [COMMAND_FREEZE] = {freeze},     [COMMAND_DROP] = {drop},
    [COMMAND_IMPORT] = {import}, [COMMAND_STEP] = {step},         [COMMAND_DISCARD] = {discard},
    [COMMAND_EXIT] = {finish},   [COMMAND_TRAIN] = {train, true}, [COMMAND_DECODE] = {decode, true},
    [COMMAND_EXPORT] = {export},
};

static void send_reply(const struct worker *worker, int ticket, struct reply *reply)
{
    struct buffer bytes = {0};
    struct error err;
    struct codec writer = codec_writer(&bytes, &err);
    if (!reply_codec(&writer, reply))
        world_fail("cannot reply to the head: %s", err.message);
    message_send(worker->options->world, 0, ticket, bytes.data, bytes.size);
    buffer_free(&bytes);
}

static enum command_kind serve_one_command(struct worker *worker)
{
    struct buffer bytes = {0};
    struct command command = {0};
    struct reply reply = {0};
    message_receive(worker->options->world, 0, TAG_COMMAND, &bytes);
    struct codec reader = codec_reader(&bytes, &worker->arena, &reply.error);
    if (!command_codec(&reader, &command))
        world_fail("cannot read a command: %s", reply.error.message);

    reply.failed = !handlers[command.kind].perform(worker, &command, &reply);
    if (!handlers[command.kind].one_reply_for_replica || communicator_rank(worker->options->replica) == 0)
        send_reply(worker, command.ticket, &reply);
    streams_send_exports(&worker->exports);

    job_list_destroy(&worker->finished);
    arena_free(&worker->arena);
    buffer_free(&bytes);
    return command.kind;
}

static void start(struct worker *worker, struct report *report)
{
    const struct worker_options *options = worker->options;
    struct model_options model = {options->model_directory, options->cache_directory, options->device, options->replica,
                                  options->activation_budget};
    gethostname(report->host, sizeof report->host - 1);
    report->error = options->failure;
    worker->model = options->device ? model_load(&model, &report->error) : NULL;
    if (!collective_agree(options->replica, worker->model != NULL, &report->error) || !worker->model)
        return;
    worker->decoder = decoder_create(worker->model, options->model_directory, options->kv_cache_budget, &report->error);
    malloc_trim(0); /* parsing a tokenizer leaves much free memory behind */
    report->ok = worker->decoder != NULL;
    memcpy(&report->config, &worker->model->config, sizeof report->config);
    report->fingerprint = worker->model->weights.fingerprint;
    report->weight_bytes = worker->model->weights.packed.size;
    text_copy(report->device, sizeof report->device, worker->model->device->name);
}

void worker_run(const struct worker_options *options)
{
    struct worker worker = {.options = options, .finished = TAILQ_HEAD_INITIALIZER(worker.finished)};
    struct report report = {0};
    start(&worker, &report);
    message_send(options->world, 0, TAG_REPORT, &report, sizeof report);
    while (serve_one_command(&worker) != COMMAND_EXIT)
        continue;
    decoder_destroy(worker.decoder);
    for (struct held_adapter *held = LIST_FIRST(&worker.adapters), *next; held; held = next) {
        next = LIST_NEXT(held, link);
        release_held(held);
    }
    model_destroy(worker.model);
}
