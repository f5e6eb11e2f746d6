#include "engine/worker/transfer.h"

#include "base/thread.h"
#include "collectives/message.h"

#include <stdatomic.h>
#include <stdlib.h>

struct adapter_export {
    LIST_ENTRY(adapter_export) link;
    struct communicator *world;
    int tag;
    char *bytes;
    size_t size;
    struct thread thread;
    atomic_bool sent;
};

bool worker_transfer_export(struct exports *exports, struct communicator *world, const struct adapter *adapter,
                            const struct command *command, struct error *err)
{
    size_t size = (size_t)command->arrays * adapter->parameter_count * sizeof(float);
    struct adapter_export *export = memory_new(1, sizeof *export, err);
    char *bytes = export ? memory_new(size, 1, err) : NULL;
    if (!bytes) {
        free(export);
        return false;
    }
    adapter->device->download(adapter->device, bytes, adapter->arrays, size);
    *export = (struct adapter_export){.world = world, .tag = command->tag, .bytes = bytes, .size = size};
    LIST_INSERT_HEAD(exports, export, link);
    return true;
}

static void *send_export(void *argument)
{
    struct adapter_export *export = argument;
    for (size_t done = 0; done < export->size; done += TRANSFER_CHUNK)
        message_send(export->world, 0, export->tag, export->bytes + done, MIN(export->size - done, TRANSFER_CHUNK));
    free(export->bytes);
    atomic_store(&export->sent, true);
    return NULL;
}

/* Frees the exports that have been sent, or with `wait` all of them, once they have. */
static void free_sent_exports(struct exports *exports, bool wait)
{
    for (struct adapter_export *export = LIST_FIRST(exports), *next; export; export = next) {
        next = LIST_NEXT(export, link);
        if (wait || atomic_load(&export->sent)) {
            thread_join(&export->thread);
            LIST_REMOVE(export, link);
            free(export);
        }
    }
}

void worker_transfer_send_exports(struct exports *exports)
{
    struct adapter_export *newest = LIST_FIRST(exports);
    struct error ignored;
    if (newest && !newest->thread.started && !thread_start(&newest->thread, "export", send_export, newest, &ignored))
        send_export(newest);
    free_sent_exports(exports, false);
}

void worker_transfer_finish_exports(struct exports *exports)
{
    free_sent_exports(exports, true);
}

bool worker_transfer_import(struct communicator *world, struct adapter *adapter, const struct command *command,
                            struct error *err)
{
    struct device *device = adapter->device;
    size_t array_size = adapter->parameter_count * sizeof(float), size = (size_t)command->arrays * array_size;
    bool ok = true, aborted = false;
    for (size_t done = 0; done < size && !aborted; done += TRANSFER_CHUNK) {
        struct message chunk;
        ok = message_receive(world, 0, command->tag, &chunk, err) && ok;
        aborted = chunk.bytes.size == 0;
        if (ok && !aborted)
            device->upload(device, (char *)adapter->arrays + done, chunk.bytes.data, chunk.bytes.size);
        message_free(&chunk);
    }
    adapter_note_overwritten(adapter);
    if (adapter->trainable) {
        device->zero(device, (char *)adapter->arrays + size, ADAPTER_GRADIENT * array_size - size);
        device->zero(device, adapter->gradient, array_size);
    }
    return ok;
}
