/* The manager that puts bundles on hosts, cores and GPUs.
 *
 * Within a host, the bundles of a request are kept to as few PCI switches, NUMA nodes and sockets as will hold them,
 * and a bundle's cores are those nearest to its GPU. */
#pragma once

#include "base/memory.h"
#include "engine/resources/manager.h"
#include "launcher/placement/hardware_units.h"

/* A host's ranks are a resource like any other: a bundle that has to run somewhere takes one. */
#define RANKS_RESOURCE "ranks"

/* A grant is one of these for each bundle. */
struct slot {
    int host;
    struct unit_share cpus, gpus;
};

/* What is free on a host. */
struct host_state {
    struct bundle amounts;
    struct hardware_units cpus, gpus;
    int used_by_request;
};

struct host_allocator {
    struct manager manager;
    const struct host *hosts;
    int host_count;
    bool counts_smt_threads; /* a cpu is a hardware thread, and otherwise a whole core */
    struct host_state *current, *initial;
    struct arena arena;
};

/* The hosts must outlive it. Free it whether or not this succeeds, after its claims. */
bool host_allocator_init(struct host_allocator *allocator, const struct host *hosts, int count, bool counts_smt_threads,
                         struct error *err);
void host_allocator_free(struct host_allocator *allocator);

/* Says why a request cannot be granted beside those that have been. */
void host_allocator_explain(const struct host_allocator *allocator, const struct resource_request *request,
                            struct error *err);

/* The OS indexes of a site's processors. */
void host_allocator_slot_processors(const struct host_allocator *allocator, const struct slot *slot,
                                    struct bitmask *out);

/* Divides the cores that nobody has among the sites of one host that have none. Returns false if there are too few, so
 * that they have to share. Nothing more can be placed afterwards. */
bool host_allocator_divide_free_cores(struct host_allocator *allocator, struct slot *const *slots, int count);
