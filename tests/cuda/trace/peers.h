/* Lets the one process of gpu-trace act as one rank of a larger replica. The other ranks are absent: in agreements on
 * the host they answer as this rank does, and transfers of tensors to and from them are only counted. */
#pragma once

#include "collectives/tensors.h"

/* Returns a communicator in which this process is `rank` of `size`. `world` must have one rank. */
struct communicator *peers_create(struct communicator *world, int rank, int size);

/* Attaches such a communicator to a transport that takes as much of the device's memory as NCCL is estimated to.
 * `spacing` is that of tensors_transport_memory. */
bool peers_attach(struct communicator *communicator, struct device *device, int spacing, struct error *err);
