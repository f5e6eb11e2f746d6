#include "engine/head/files/transfer.h"

#include "engine/head/state.h"

#include <math.h>
#include <stdlib.h>

#define WITH_OPTIMIZER ADAPTER_GRADIENT /* the number of arrays that come before the gradient */

bool transfer_begin_export(struct group *group, uint64_t adapter, const struct run_record *run, int64_t steps,
                           struct adapter_export *out, struct error *err)
{
    const struct served_model *model = group->model;
    *out = (struct adapter_export){
        .tag = workers_new_tag(),
        .run = run,
        .header = {steps < 0 ? 1 : WITH_OPTIMIZER, lora_parameter_count(&model->config, &run->lora), MAX(steps, 0),
                   model->fingerprint, run->lora},
    };
    struct command command = {COMMAND_EXPORT, out->tag, adapter, .arrays = out->header.arrays};
    struct pending_call call;
    return workers_begin_call(group->workers, ONE_AWAKE_WORKER, &command, &call, err) &&
           workers_collect(group->workers, &call, 1, NULL, err);
}

bool transfer_write_export(struct group *group, const struct adapter_export *export,
                           struct checkpoint_record *checkpoint, char file[STORE_FILE_NAME_SIZE], struct error *err)
{
    struct adapter_writer writer;
    files_create(group->engine->store, export->run, checkpoint, &export->header, file, &writer, err);
    /* The worker sends every chunk, so they have to be received even if the file cannot be written. */
    for (size_t left = adapter_header_payload(&export->header); left > 0; left -= MIN(left, TRANSFER_CHUNK)) {
        struct message chunk;
        if (workers_receive_chunk(group->workers, export->tag, &chunk, err))
            adapter_writer_add(&writer, chunk.bytes.data, chunk.bytes.size);
        else
            adapter_writer_discard(&writer);
        message_free(&chunk);
    }
    bool ok = adapter_writer_commit(&writer);
    if (checkpoint)
        checkpoint->size = (int64_t)writer.size;
    return ok;
}

bool transfer_open(struct group *group, const char *file, struct adapter_reader *reader, struct error *err)
{
    const struct served_model *model = group->model;
    char path[PATH_MAX];
    reader->file = NULL;
    if (!files_path(group->engine->store, file, path, err) || !adapter_reader_open(reader, path, err) ||
        !lora_check(&reader->header.lora, err))
        return false;
    uint64_t fingerprint = reader->header.fingerprint;
    return ((fingerprint == model->fingerprint || fingerprint == model->format_1_fingerprint) &&
            reader->header.count == lora_parameter_count(&model->config, &reader->header.lora)) ||
           fail(err, ERROR_USER, "%s is an adapter for another base model than %s", path, model->names[0]);
}

/* Returns the index of the first number that is not finite, or `count`. */
static size_t find_not_finite(const float *numbers, size_t count)
{
    size_t i = 0;
    while (i < count && isfinite(numbers[i]))
        i++;
    return i;
}

bool transfer_import(struct group *group, struct adapter_reader *reader, struct import_options options,
                     uint64_t adapter, struct error *err)
{
    struct command command = {COMMAND_IMPORT, workers_new_tag(), adapter,
                              .arrays = options.optimizer ? reader->header.arrays : 1};
    struct pending_call call;
    float *chunk = memory_new(TRANSFER_CHUNK, 1, err);
    if (!chunk || !workers_begin_call(group->workers, AWAKE_WORKERS, &command, &call, err)) {
        free(chunk);
        return false;
    }
    bool ok = true;
    size_t total = (size_t)command.arrays * reader->header.count, finite = 0; /* floats before the first other one */
    for (size_t done = 0, count; ok && done < total; done += count) {
        count = MIN(total - done, TRANSFER_CHUNK / sizeof *chunk);
        ok = adapter_reader_read(reader, chunk, count * sizeof *chunk, err);
        workers_send_chunk(group->workers, &call, chunk, ok ? count * sizeof *chunk : 0);
        if (finite == done)
            finite += options.only_finite ? find_not_finite(chunk, count) : count;
    }
    free(chunk);
    if (!workers_collect(group->workers, &call, call.count, NULL, err) || !ok || !adapter_reader_verify(reader, err))
        return false;
    if (finite < reader->header.count)
        return fail(err, ERROR_USER, "its weights are not finite");
    return finite == total || fail(err, ERROR_USER, "its optimizer state is not finite: load it without the optimizer");
}
