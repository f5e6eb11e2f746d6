/* The adapters that a worker holds, under the handles that the head gave them. */
#pragma once

#include "collectives/world.h"
#include "model/lora/adapter.h"
#include "model/model.h"

#include <sys/queue.h>

LIST_HEAD(adapter_table, table_entry);

/* Creates an adapter that is all zeros. Collective over the replica. */
struct adapter *adapter_table_add(struct adapter_table *table, struct model *model, uint64_t handle,
                                  const struct lora_config *lora, bool trainable, struct error *err);

/* Returns the adapter. The head uses a handle only after every worker has confirmed it, so a missing one ends the
 * job. */
struct adapter *adapter_table_get(const struct adapter_table *table, uint64_t handle);

/* Frees the adapter, if the table has it. The head also drops an adapter that only some workers could create. */
void adapter_table_remove(struct adapter_table *table, uint64_t handle);
void adapter_table_clear(struct adapter_table *table);

/* Copies the adapters of rank 0 of `ranks`, without their gradients, to the other ranks, whose tables are empty.
 * Collective. */
void adapter_table_broadcast(struct adapter_table *table, struct model *model, struct communicator *ranks);
