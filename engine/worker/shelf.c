#include "engine/worker/shelf.h"

#include "base/memory.h"
#include "collectives/collective.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

struct shelved {
    LIST_ENTRY(shelved) link;
    uint64_t handle;
    struct adapter *adapter;
};

struct adapter *shelf_add(struct shelf *shelf, struct model *model, uint64_t handle, const struct lora_config *lora,
                          bool trainable, struct error *err)
{
    struct shelved *item = memory_new(1, sizeof *item, err);
    bool ok = collective_agree(model->replica, item != NULL, err);
    struct adapter *adapter = ok ? adapter_create(model, lora, trainable, err) : NULL;
    if (!adapter || !item) {
        free(item);
        return NULL;
    }
    *item = (struct shelved){.handle = handle, .adapter = adapter};
    LIST_INSERT_HEAD(shelf, item, link);
    return adapter;
}

static struct shelved *find(const struct shelf *shelf, uint64_t handle)
{
    struct shelved *item = LIST_FIRST(shelf);
    while (item && item->handle != handle)
        item = LIST_NEXT(item, link);
    return item;
}

struct adapter *shelf_get(const struct shelf *shelf, uint64_t handle)
{
    struct shelved *item = find(shelf, handle);
    if (!item)
        world_abort("the head named adapter %" PRIu64 ", which this worker does not hold", handle);
    return item->adapter;
}

static void release(struct shelved *item)
{
    LIST_REMOVE(item, link);
    adapter_destroy(item->adapter);
    free(item);
}

void shelf_remove(struct shelf *shelf, uint64_t handle)
{
    struct shelved *item = find(shelf, handle);
    if (item)
        release(item);
}

void shelf_clear(struct shelf *shelf)
{
    for (struct shelved *item = LIST_FIRST(shelf), *next; item; item = next) {
        next = LIST_NEXT(item, link);
        release(item);
    }
}

void shelf_share(struct shelf *shelf, struct model *model, struct communicator *ranks)
{
    struct error err;

    for (struct shelved *item = LIST_FIRST(shelf);; item = item ? LIST_NEXT(item, link) : NULL) {
        struct {
            uint64_t handle; /* 0 after the last */
            struct lora_config lora;
            bool trainable;
        } label = {0};
        if (item) {
            label.handle = item->handle;
            label.lora = item->adapter->config;
            label.trainable = item->adapter->trainable;
        }
        collective_broadcast(ranks, &label, sizeof label);
        if (!label.handle)
            break;
        struct adapter *adapter =
            item ? item->adapter : shelf_add(shelf, model, label.handle, &label.lora, label.trainable, &err);
        if (!adapter)
            world_abort("a waking replica cannot take the adapters: %s", err.message);
        tensors_broadcast(ranks, adapter->arrays, (adapter->trainable ? ADAPTER_GRADIENT : 1) * adapter->count);
        adapter_refresh(adapter);
    }
    tensors_barrier(ranks);
}
