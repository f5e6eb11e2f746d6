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

/* Returns the adapter. The head uses a handle only after every replica has confirmed it, so a missing one ends the
 * job. */
struct adapter *adapter_table_get(const struct adapter_table *table, uint64_t handle);

/* Frees the adapter, if the table has it. The head also drops an adapter that only some replicas could create. */
void adapter_table_remove(struct adapter_table *table, uint64_t handle);
void adapter_table_clear(struct adapter_table *table);

/* These copy all adapters, without their gradients, to a peer whose table is empty. All ranks of the receiver's replica
 * must receive at once. */
void adapter_table_send(const struct adapter_table *table, struct communicator *peers, int receiver);
void adapter_table_receive(struct adapter_table *table, struct model *model, struct communicator *peers, int sender);
