#include "engine/worker/transfer.h"

#include "base/progress.h"
#include "base/thread.h"
#include "collectives/message.h"
#include "model/model.h"

#include <stdatomic.h>
#include <stdlib.h>

/* Where an import's pieces come from and go to. */
struct import_route {
    struct communicator *from, *to;
    int parent, children[2], child_count;
};

struct adapter_transfer {
    LIST_ENTRY(adapter_transfer) link;
    void (*run)(struct adapter_transfer *transfer); /* the thread's work */
    bool has_started;
    struct thread thread;
    int tag;

    float *copy;      /* as adapter_download lays it out */
    atomic_int users; /* of the copy, which the last one frees: the thread, and a COMMAND_IMPORT that is yet to come */

    /* Only for an export. The adapter may be dropped meanwhile, so the layout is the export's own. */
    struct communicator *world;
    int arrays;
    struct lora_layout layout;
    struct arena arena;

    /* Only for an import. */
    uint64_t handle; /* of the adapter, or 0 once no COMMAND_IMPORT is to come */
    struct import_route route;
    size_t count, received; /* floats of the copy */
    struct error failure;   /* why it is incomplete, if it is */
};

static void release_copy(struct adapter_transfer *transfer)
{
    if (atomic_fetch_sub(&transfer->users, 1) == 1)
        free(transfer->copy);
}

static void transfer_free(struct adapter_transfer *transfer)
{
    if (transfer)
        arena_free(&transfer->arena);
    free(transfer);
}

static void send_window(const struct adapter_transfer *export, const float *array, struct parameter_range window)
{
    for (enum matrix_kind kind = 0; kind < MATRIX_KINDS; kind++) {
        struct parameter_range piece = lora_layout_piece(&export->layout, kind, window);
        if (piece.count > 0)
            message_send(export->world, 0, export->tag, array + piece.first, piece.count * sizeof *array);
    }
}

static void send_pieces(struct adapter_transfer *export)
{
    const struct lora_layout *layout = &export->layout;
    for (size_t array = 0; array < (size_t) export->arrays; array++)
        for (struct parameter_range window = {0}; command_next_window(layout->file_count, &window);)
            send_window(export, export->copy + array * layout->owned_count, window);
}

bool worker_transfer_export(struct transfers *transfers, const struct adapter *adapter, const struct command *command,
                            struct error *err)
{
    const struct model *model = adapter->model;
    int arrays = command->transfer.arrays;
    struct adapter_transfer *export = memory_new(1, sizeof *export, err);
    float *copy = NULL;
    if (export &&
        lora_layout_make(&model->config, &adapter->config, &model->shard, &export->arena, &export->layout, err))
        copy = memory_new((size_t)arrays * export->layout.owned_count, sizeof *copy, err);
    if (!collective_agree(model->replica, copy != NULL, err) || !copy) {
        free(copy);
        transfer_free(export);
        return false;
    }
    adapter_download(adapter, arrays, copy);
    export->run = send_pieces;
    export->tag = command->transfer.tag;
    export->copy = copy;
    export->users = 1;
    export->world = transfers->world;
    export->arrays = arrays;
    LIST_INSERT_HEAD(&transfers->list, export, link);
    return true;
}

static void store_piece(struct adapter_transfer *import, const struct buffer *bytes)
{
    const struct import_piece *piece = (const struct import_piece *)bytes->data;
    size_t count = (bytes->size - sizeof *piece) / sizeof(float);
    if (!import->copy || piece->first + count > import->count)
        return;
    memcpy(import->copy + piece->first, piece->values, count * sizeof(float));
    import->received += count;
}

/* The ranks further down the tree wait for this one, so it goes on to the end whatever fails. */
static void receive_pieces(struct adapter_transfer *import)
{
    const struct import_route *route = &import->route;
    for (bool has_ended = false; !has_ended;) {
        struct message piece;
        if (message_receive(route->from, route->parent, import->tag, &piece, &import->failure)) {
            message_send_to_each(route->to, route->children, route->child_count, import->tag, piece.bytes.data,
                                 piece.bytes.size);
            has_ended = piece.bytes.size == 0;
            if (!has_ended)
                store_piece(import, &piece.bytes);
        }
        message_free(&piece);
    }
}

static struct import_route find_route(const struct transfers *transfers)
{
    const struct peers *peers = transfers->peers;
    int own = communicator_rank(peers->chain);
    struct import_route route = {.from = own > 0 ? peers->group : transfers->world,
                                 .to = peers->group,
                                 .parent = own > 0 ? peers->ranks[(own - 1) / 2] : 0};
    for (int child = 2 * own + 1; child <= 2 * own + 2 && child < communicator_size(peers->chain); child++)
        route.children[route.child_count++] = peers->ranks[child];
    return route;
}

static void note_incomplete(const struct transfers *transfers, struct error *err)
{
    error_set(err, ERROR_SERVER, "out of memory: rank %d has not received all of the adapter",
              communicator_rank(transfers->world));
}

void worker_transfer_receive(struct transfers *transfers, const struct adapter *adapter, const struct command *command)
{
    struct adapter_transfer made = {
        .run = receive_pieces,
        .tag = command->transfer.tag,
        .users = 2,
        .handle = command->adapter,
        .route = find_route(transfers),
        .count = (size_t)command->transfer.arrays * adapter->layout.owned_count,
    };
    note_incomplete(transfers, &made.failure);
    struct adapter_transfer *import = memory_new(1, sizeof *import, &made.failure);
    if (!import) {
        receive_pieces(&made); /* only forwards them */
        return;
    }
    made.copy = memory_new(made.count, sizeof *made.copy, &made.failure);
    *import = made;
    LIST_INSERT_HEAD(&transfers->list, import, link);
}

/* Waits for the import's thread, and returns its copy, or NULL if that is incomplete. */
static const float *await_copy(struct transfers *transfers, uint64_t handle, struct error *err)
{
    struct adapter_transfer *import = LIST_FIRST(&transfers->list);
    while (import && import->handle != handle)
        import = LIST_NEXT(import, link);
    if (!import) {
        note_incomplete(transfers, err);
        return NULL;
    }
    progress_watch(false); /* a peer that is to forward the pieces may still be at an earlier command */
    thread_join(&import->thread);
    progress_watch(true);
    *err = import->failure;
    return import->received == import->count ? import->copy : NULL;
}

/* Hands the adapter along the chain to the peers that lack it. It goes from `first`, the first that has it, down to all
 * those before it, and up from each later one to the next. */
static void fill_gaps(struct adapter *adapter, struct communicator *chain, const bool *has_it, int first)
{
    int own = communicator_rank(chain);
    if (!has_it[own])
        adapter_receive(adapter, chain, own < first ? own + 1 : own - 1);
    if (own > 0 && own <= first)
        adapter_send(adapter, chain, own - 1);
    if (own >= first && own + 1 < communicator_size(chain) && !has_it[own + 1])
        adapter_send(adapter, chain, own + 1);
}

bool worker_transfer_import(struct transfers *transfers, struct adapter *adapter, const struct command *command,
                            struct error *err)
{
    struct communicator *chain = transfers->peers->chain;
    const float *copy = await_copy(transfers, command->adapter, err);
    int replicas = communicator_size(chain), first = 0;
    bool is_complete = collective_agree(adapter->model->replica, copy != NULL, err), has_it[replicas];
    collective_all_gather(chain, &is_complete, sizeof is_complete, has_it);
    if (is_complete)
        adapter_upload(adapter, command->transfer.arrays, copy);
    worker_transfer_abandon(transfers, command->adapter);
    while (first < replicas && !has_it[first])
        first++;
    if (first == replicas)
        return false;
    fill_gaps(adapter, chain, has_it, first);
    if (adapter->trainable)
        optimizer_discard_gradient(adapter);
    return true;
}

void worker_transfer_abandon(struct transfers *transfers, uint64_t handle)
{
    for (struct adapter_transfer *each = LIST_FIRST(&transfers->list); each; each = LIST_NEXT(each, link)) {
        if (each->handle && (!handle || each->handle == handle)) {
            each->handle = 0;
            release_copy(each);
        }
    }
}

static void *run_transfer(void *argument)
{
    struct adapter_transfer *transfer = argument;
    transfer->run(transfer);
    release_copy(transfer);
    return NULL;
}

/* Frees the transfers that have ended, or with `wait` all of them, once they have. */
static void free_ended(struct transfers *transfers, bool wait)
{
    for (struct adapter_transfer *each = LIST_FIRST(&transfers->list), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        if (wait || atomic_load(&each->users) == 0) {
            thread_join(&each->thread);
            LIST_REMOVE(each, link);
            transfer_free(each);
        }
    }
}

void worker_transfer_start(struct transfers *transfers)
{
    struct adapter_transfer *newest = LIST_FIRST(&transfers->list);
    struct error ignored; /* without a thread of its own, the transfer holds up the next command */
    if (newest && !newest->has_started) {
        newest->has_started = true;
        if (!thread_start(&newest->thread, newest->handle ? "import" : "export", run_transfer, newest, &ignored))
            run_transfer(newest);
    }
    free_ended(transfers, false);
}

void worker_transfer_finish(struct transfers *transfers)
{
    worker_transfer_abandon(transfers, 0);
    free_ended(transfers, true);
}
