/* The adapters that a worker holds, under the handles that the head gave them. */
#pragma once

#include "collectives/world.h"
#include "model/lora/adapter.h"
#include "model/model.h"

#include <sys/queue.h>

LIST_HEAD(shelf, shelved);

/* All zeros. Collective over the replica. */
struct adapter *shelf_add(struct shelf *shelf, struct model *model, uint64_t handle, const struct lora_config *lora,
                          bool trainable, struct error *err);

/* The head uses a handle only after every worker has confirmed it, so a missing one ends the job. */
struct adapter *shelf_get(const struct shelf *shelf, uint64_t handle);

/* This one may be missing: the head also drops an adapter that only some workers could make. */
void shelf_remove(struct shelf *shelf, uint64_t handle);
void shelf_clear(struct shelf *shelf);

/* Collective. The other ranks, whose shelves are empty, get copies of what rank 0 has, without the gradients. */
void shelf_share(struct shelf *shelf, struct model *model, struct communicator *ranks);
