#include "engine/worker/adapter_table.h"

#include "base/memory.h"
#include "collectives/collective.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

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

void adapter_table_broadcast(struct adapter_table *table, struct model *model, struct communicator *ranks)
{
    struct error err;

    /* Only rank 0 has entries to walk through. The other ranks learn of each adapter from its header. */
    for (struct table_entry *entry = LIST_FIRST(table);; entry = entry ? LIST_NEXT(entry, link) : NULL) {
        struct {
            uint64_t handle; /* 0 after the last */
            struct lora_config lora;
            bool trainable;
        } header = {0};
        if (entry) {
            header.handle = entry->handle;
            header.lora = entry->adapter->config;
            header.trainable = entry->adapter->trainable;
        }
        collective_broadcast(ranks, &header, sizeof header);
        if (!header.handle)
            break;
        struct adapter *adapter =
            entry ? entry->adapter
                  : adapter_table_add(table, model, header.handle, &header.lora, header.trainable, &err);
        if (!adapter)
            world_abort("a waking replica cannot take the adapters: %s", err.message);
        size_t arrays = adapter->trainable ? ADAPTER_GRADIENT : 1; /* all that come before the gradient */
        tensors_broadcast(ranks, adapter->arrays, arrays * adapter->parameter_count);
        adapter_note_overwritten(adapter);
    }
    tensors_barrier(ranks);
}
