/* The resource manager that assigns bundles to hosts, cores and GPUs.
 *
 * Within a host, the bundles of a request are kept to as few PCI switches, NUMA nodes and sockets as will hold them,
 * and a bundle gets the cores that are nearest to its GPU. */
#pragma once

#include "base/memory.h"
#include "engine/resources/manager.h"
#include "launcher/placement/hardware_units.h"

/* A host's ranks are counted as a custom resource, and each bundle that needs a process asks for one. */
#define RANKS_RESOURCE "ranks"

/* The host, cores and GPUs that one bundle was given. A grant is an array with a slot for each bundle. */
struct slot {
    int host;
    struct unit_share cpus, gpus;
};

/* The resources that are free on one host. */
struct host_state {
    struct bundle amounts;
    struct hardware_units cpus, gpus;
    int used_by_request; /* how many bundles of the request that is being spread are on this host */
};

struct host_allocator {
    struct manager manager;
    const struct host *hosts;
    int host_count;
    bool counts_smt_threads;              /* a bundle's cpu counts hardware threads, rather than whole cores */
    struct host_state *current, *initial; /* by host: what is free now, and with nothing granted */
    struct arena arena;
};

/* The hosts must outlive the allocator. Call host_allocator_free even if this call fails, and only after freeing the
 * allocator's claims. */
bool host_allocator_init(struct host_allocator *allocator, const struct host *hosts, int count, bool counts_smt_threads,
                         struct error *err);
void host_allocator_free(struct host_allocator *allocator);

/* Sets `err` to say why a request does not fit beside the requests that are already granted. */
void host_allocator_explain(const struct host_allocator *allocator, const struct resource_request *request,
                            struct error *err);

/* Gives the OS indexes of a slot's processors. */
void host_allocator_slot_processors(const struct host_allocator *allocator, const struct slot *slot,
                                    struct bitmask *out);

/* Divides a host's free cores among `slots`, which are all on that host and have no cores yet. Returns false if
 * there are too few, in which case the slots share cores. No request may be made after this call. */
bool host_allocator_divide_free_cores(struct host_allocator *allocator, struct slot *const *slots, int count);
