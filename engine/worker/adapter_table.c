#include "engine/worker/adapter_table.h"

#include "base/memory.h"
#include "collectives/message.h"

#include <inttypes.h>
#include <stdlib.h>

#define TAG_DESCRIPTION 1 /* tensors that go over MPI have the tag 0 */

struct table_entry {
    LIST_ENTRY(table_entry) link;
    uint64_t handle;
    struct adapter *adapter;
};

struct adapter *adapter_table_add(struct adapter_table *table, struct model *model, uint64_t handle,
                                  const struct lora_config *lora, bool trainable, struct error *err)
{
    struct table_entry *entry = memory_new(1, sizeof *entry, err);
    bool ok = collective_agree(model->replica, entry != NULL, err);
    struct adapter *adapter = ok ? adapter_create(model, lora, trainable, err) : NULL;
    if (!adapter || !entry) {
        free(entry);
        return NULL;
    }
    *entry = (struct table_entry){.handle = handle, .adapter = adapter};
    LIST_INSERT_HEAD(table, entry, link);
    return adapter;
}

static struct table_entry *find(const struct adapter_table *table, uint64_t handle)
{
    struct table_entry *entry = LIST_FIRST(table);
    while (entry && entry->handle != handle)
        entry = LIST_NEXT(entry, link);
    return entry;
}

struct adapter *adapter_table_get(const struct adapter_table *table, uint64_t handle)
{
    struct table_entry *entry = find(table, handle);
    if (!entry)
        world_abort("the head named adapter %" PRIu64 ", which this worker does not hold", handle);
    return entry->adapter;
}

static void release(struct table_entry *entry)
{
    LIST_REMOVE(entry, link);
    adapter_destroy(entry->adapter);
    free(entry);
}

void adapter_table_remove(struct adapter_table *table, uint64_t handle)
{
    struct table_entry *entry = find(table, handle);
    if (entry)
        release(entry);
}

void adapter_table_clear(struct adapter_table *table)
{
    for (struct table_entry *entry = LIST_FIRST(table), *next; entry; entry = next) {
        next = LIST_NEXT(entry, link);
        release(entry);
    }
}

/* What a peer is told of an adapter before it gets its arrays. */
struct adapter_description {
    uint64_t handle; /* 0 after the last */
    struct lora_config lora;
    bool trainable;
};

void adapter_table_send(const struct adapter_table *table, struct communicator *peers, int receiver)
{
    for (const struct table_entry *entry = LIST_FIRST(table); entry; entry = LIST_NEXT(entry, link)) {
        struct adapter_description description = {entry->handle, entry->adapter->config, entry->adapter->trainable};
        message_send(peers, receiver, TAG_DESCRIPTION, &description, sizeof description);
        adapter_send(entry->adapter, peers, receiver);
    }
    message_send(peers, receiver, TAG_DESCRIPTION, &(struct adapter_description){0},
                 sizeof(struct adapter_description));
}

void adapter_table_receive(struct adapter_table *table, struct model *model, struct communicator *peers, int sender)
{
    for (;;) {
        struct adapter_description next;
        struct error err;
        message_receive_struct(peers, sender, TAG_DESCRIPTION, &next, sizeof next);
        if (!next.handle)
            return;
        struct adapter *adapter = adapter_table_add(table, model, next.handle, &next.lora, next.trainable, &err);
        if (!adapter)
            world_abort("a waking replica cannot take the adapters: %s", err.message);
        adapter_receive(adapter, peers, sender);
    }
}
