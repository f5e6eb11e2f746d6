#include "engine/head/files/transfer.h"

#include "engine/head/state.h"

#include <math.h>
#include <stdlib.h>

/* Free the stream's arena whether or not this succeeds. */
static bool prepare_stream(struct group *group, const struct lora_config *lora, struct piece_stream *out,
                           struct error *err)
{
    const struct model_config *config = &group->model->config;
    const struct group_layout *layout = workers_layout(group->workers);
    *out = (struct piece_stream){group->workers, workers_new_tag(), .ranks = layout->ranks_per_replica};
    out->layouts = arena_new(&out->arena, (size_t)out->ranks, sizeof *out->layouts, err);
    for (int rank = 0; out->layouts && rank < out->ranks; rank++) {
        struct shard shard = config_shard(config, rank, out->ranks, layout->stages);
        if (!lora_layout_make(config, lora, &shard, &out->arena, &out->layouts[rank], err))
            return false;
    }
    out->values = out->layouts ? arena_new(&out->arena, TRANSFER_WINDOW_FLOATS, sizeof(float), err) : NULL;
    return out->values != NULL;
}

/* Starts sending the command that starts the stream. */
static bool begin_stream(struct piece_stream *stream, int recipients, struct command command, struct pending_call *call,
                         struct error *err)
{
    command.transfer.tag = stream->tag;
    if (!workers_begin_call(stream->workers, recipients, &command, call, err))
        return false;
    stream->replica = call->first_replica;
    return true;
}

static int worker_of(const struct piece_stream *stream, int rank)
{
    return stream->replica * stream->ranks + rank;
}

bool transfer_begin_export(struct group *group, uint64_t adapter, const struct run_record *run, int64_t steps,
                           struct adapter_export *out, struct error *err)
{
    const struct served_model *model = group->model;
    *out = (struct adapter_export){
        .run = run,
        .header = {steps < 0 ? 1 : adapter_arrays_with_state(&run->lora),
                   lora_parameter_count(&model->config, &run->lora), MAX(steps, 0), model->fingerprint, run->lora},
    };
    struct command command = {COMMAND_EXPORT, .adapter = adapter, .transfer.arrays = out->header.arrays};
    struct pending_call call;
    bool ok = prepare_stream(group, &run->lora, &out->stream, err) &&
              begin_stream(&out->stream, FIRST_AWAKE_REPLICA, command, &call, err) &&
              workers_collect(group->workers, &call, 1, NULL, err);
    if (!ok)
        arena_free(&out->stream.arena);
    return ok;
}

/* Receives all of a window's pieces into the stream's values, even if there is no memory for one. */
static bool receive_window(const struct piece_stream *stream, struct parameter_range window, struct error *err)
{
    bool ok = true;
    for (int rank = 0; rank < stream->ranks; rank++) {
        for (enum matrix_kind kind = 0; kind < MATRIX_KINDS; kind++) {
            if (lora_layout_piece(&stream->layouts[rank], kind, window).count == 0)
                continue;
            struct message piece;
            ok = workers_receive_piece(stream->workers, worker_of(stream, rank), stream->tag, &piece, err) && ok;
            if (ok)
                lora_layout_scatter(&stream->layouts[rank], kind, window, stream->values,
                                    (const float *)piece.bytes.data);
            message_free(&piece);
        }
    }
    return ok;
}

bool transfer_write_export(struct group *group, struct adapter_export *export, struct checkpoint_record *checkpoint,
                           char file[STORE_FILE_NAME_SIZE], struct error *err)
{
    struct adapter_writer writer;
    files_create(group->engine->store, export->run, checkpoint, &export->header, file, &writer, err);
    /* The workers send every piece, so they have to be received even if the file cannot be written. */
    for (int array = 0; array < export->header.arrays; array++) {
        for (struct parameter_range window = {0}; command_next_window(export->header.count, &window);) {
            if (receive_window(&export->stream, window, err))
                adapter_writer_add(&writer, export->stream.values, window.count * sizeof(float));
            else
                adapter_writer_discard(&writer);
        }
    }
    arena_free(&export->stream.arena);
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

bool transfer_check_fits(const struct adapter_header *header, const struct lora_config *lora, bool with_state,
                         struct error *err)
{
    if (header->lora.rank != lora->rank)
        return fail(err, ERROR_USER, "it has LoRA rank %d, and this run has %d", header->lora.rank, lora->rank);
    if (header->lora.train_attention != lora->train_attention || header->lora.train_mlp != lora->train_mlp ||
        header->lora.train_unembed != lora->train_unembed)
        return fail(err, ERROR_USER, "its train_attn, train_mlp and train_unembed differ from this run's");
    if (with_state && header->arrays == 1)
        return fail(err, ERROR_USER, "it has only weights, and no optimizer state");
    return !with_state || header->lora.optimizer == lora->optimizer ||
           fail(err, ERROR_USER,
                "it has the state of the optimizer %s, and this run uses %s: load it without the optimizer's state",
                optimizer_kind_of(header->lora.optimizer)->name, optimizer_kind_of(lora->optimizer)->name);
}

static bool are_finite(const float *numbers, size_t count)
{
    size_t i = 0;
    while (i < count && isfinite(numbers[i]))
        i++;
    return i == count;
}

/* An import in progress. */
struct adapter_import {
    struct piece_stream stream;
    struct adapter_reader *reader;
    struct import_piece *piece; /* has room for a whole window */
    int arrays;
    bool only_finite;
    int finite_arrays; /* how many come before the first that was found to have another number */
};

static void send_window(const struct adapter_import *import, int array, struct parameter_range window)
{
    const struct piece_stream *stream = &import->stream;
    for (int rank = 0; rank < stream->ranks; rank++) {
        const struct lora_layout *layout = &stream->layouts[rank];
        for (enum matrix_kind kind = 0; kind < MATRIX_KINDS; kind++) {
            struct parameter_range piece = lora_layout_piece(layout, kind, window);
            if (piece.count == 0)
                continue;
            import->piece->first = (size_t)array * layout->owned_count + piece.first;
            lora_layout_gather(layout, kind, window, stream->values, import->piece->values);
            workers_send_piece(stream->workers, worker_of(stream, rank), stream->tag, import->piece,
                               sizeof *import->piece + piece.count * sizeof(float));
        }
    }
}

static bool send_arrays(struct adapter_import *import, struct error *err)
{
    float *values = import->stream.values;
    for (int array = 0; array < import->arrays; array++) {
        for (struct parameter_range window = {0}; command_next_window(import->reader->header.count, &window);) {
            if (!adapter_reader_read(import->reader, values, window.count * sizeof *values, err))
                return false;
            if (import->only_finite && !are_finite(values, window.count))
                import->finite_arrays = MIN(import->finite_arrays, array);
            send_window(import, array, window);
        }
    }
    return true;
}

/* Has every awake replica receive the arrays, without putting them into the adapter. */
static bool spread_file(struct adapter_import *import, uint64_t adapter, struct error *err)
{
    struct piece_stream *stream = &import->stream;
    struct command command = {COMMAND_RECEIVE, .adapter = adapter, .transfer.arrays = import->arrays};
    struct pending_call call;
    import->piece = arena_new(&stream->arena, 1, sizeof *import->piece + TRANSFER_WINDOW_FLOATS * sizeof(float), err);
    if (!import->piece || !begin_stream(stream, AWAKE_WORKERS, command, &call, err))
        return false;
    bool ok = send_arrays(import, err);
    for (int rank = 0; rank < stream->ranks; rank++)
        workers_send_piece(stream->workers, worker_of(stream, rank), stream->tag, import->piece, 0);
    return workers_collect(stream->workers, &call, 1, NULL, err) && ok;
}

static bool check_file(const struct adapter_import *import, struct error *err)
{
    if (!adapter_reader_verify(import->reader, err))
        return false;
    if (import->finite_arrays == 0)
        return fail(err, ERROR_USER, "its weights are not finite");
    return import->finite_arrays == import->arrays ||
           fail(err, ERROR_USER, "its optimizer state is not finite: load it without the optimizer");
}

bool transfer_import(struct group *group, struct adapter_reader *reader, struct import_options options,
                     uint64_t adapter, struct error *err)
{
    /* One replica is kept from parking, so that those which wake meanwhile can get the arrays from it. */
    struct replica_set kept;
    if (!group_acquire_replicas(group, 1, true, &kept, err))
        return false;
    int arrays = options.optimizer ? reader->header.arrays : 1;
    struct adapter_import import = {
        .reader = reader, .arrays = arrays, .only_finite = options.only_finite, .finite_arrays = arrays};
    struct command command = {COMMAND_IMPORT, .adapter = adapter, .transfer.arrays = arrays};
    bool ok = prepare_stream(group, &reader->header.lora, &import.stream, err) && spread_file(&import, adapter, err) &&
              check_file(&import, err) && workers_call(group->workers, command, NULL, err);
    arena_free(&import.stream.arena);
    group_release_replicas(group, &kept);
    return ok;
}
